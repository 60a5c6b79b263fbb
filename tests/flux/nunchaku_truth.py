"""The values that Nunchaku's own packer was given to make the files in tests/data/nunchaku."""

import zlib

import numpy as np
import torch

WIDTH, RANK = 128, 32
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
DOUBLE, SINGLE = "transformer_blocks.0.", "single_transformer_blocks.0."
# The file's layer: its outputs and inputs in widths, and diffusers' layers that it stands for.
LINEARS = {
    DOUBLE + "qkv_proj": (3, 1, ["attn.to_q", "attn.to_k", "attn.to_v"]),
    DOUBLE + "qkv_proj_context": (3, 1, ["attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"]),
    DOUBLE + "out_proj": (1, 1, ["attn.to_out.0"]),
    DOUBLE + "out_proj_context": (1, 1, ["attn.to_add_out"]),
    DOUBLE + "mlp_fc1": (4, 1, ["ff.net.0.proj"]),
    DOUBLE + "mlp_fc2": (1, 4, ["ff.net.2"]),
    DOUBLE + "mlp_context_fc1": (4, 1, ["ff_context.net.0.proj"]),
    DOUBLE + "mlp_context_fc2": (1, 4, ["ff_context.net.2"]),
    SINGLE + "qkv_proj": (3, 1, ["attn.to_q", "attn.to_k", "attn.to_v"]),
    SINGLE + "mlp_fc1": (4, 1, ["proj_mlp"]),
    SINGLE + "out_proj": (1, 1, ["proj_out"]),
    SINGLE + "mlp_fc2": (1, 4, ["proj_out"]),
}
MODULATIONS = {DOUBLE + "norm1.linear": 6, DOUBLE + "norm1_context.linear": 6, SINGLE + "norm.linear": 3}


def _drawing(name):
    state = np.random.RandomState(zlib.crc32(name.encode()))  # numpy promises that this stream never changes
    return lambda low, high, *shape: torch.from_numpy(state.randint(low, high + 1, shape)).float()


def linear(name, precision):
    """All are exact in bfloat16. The layer is ((residual + up @ down) / smooth) x + bias."""
    draw, outputs, inputs = _drawing(name), LINEARS[name][0] * WIDTH, LINEARS[name][1] * WIDTH
    layer = {"smooth": 2 ** draw(-1, 1, inputs), "bias": draw(-8, 8, outputs) / 64}
    layer |= {"down": draw(-2, 2, RANK, inputs) / 32, "up": draw(-2, 2, outputs, RANK) / 32}
    if precision == "int4":
        layer |= {"codes": draw(-8, 7, outputs, inputs), "scales": draw(1, 8, outputs, inputs // 64) / 512}
        return layer | {"residual": layer["codes"] * layer["scales"].repeat_interleave(64, dim=1)}
    layer |= {"codes": draw(0, 15, outputs, inputs), "scales": draw(1, 8, outputs, inputs // 16) * 16}
    layer["outer_scales"] = draw(1, 3, outputs if "qkv" in name else 1) / 8192
    scales = layer["scales"].repeat_interleave(16, dim=1) * layer["outer_scales"][:, None]
    return layer | {"residual": E2M1[layer["codes"].long()] * scales}


def modulation(name):
    draw, outputs = _drawing(name), MODULATIONS[name] * WIDTH
    scales, zeros = draw(1, 4, outputs, WIDTH // 64) / 128, draw(6, 9, outputs, WIDTH // 64)
    weight = (draw(0, 15, outputs, WIDTH // 64, 64) - zeros[..., None]) * scales[..., None]
    return {"weight": weight.flatten(1), "bias": draw(-32, 32, outputs) / 64, "scales": scales, "zeros": zeros}


def plain_weights(precision):
    """For diffusers' own layers."""
    state = {f"{name}.{leaf}": modulation(name)[leaf] for name in MODULATIONS for leaf in ("weight", "bias")}
    for name, (_, _, targets) in LINEARS.items():
        own, block = linear(name, precision), name.rpartition(".")[0]
        weights = ((own["residual"] + own["up"] @ own["down"]) / own["smooth"]).chunk(len(targets))
        for target, weight, bias in zip(targets, weights, own["bias"].chunk(len(targets)), strict=True):
            if (key := f"{block}.{target}") + ".weight" in state:
                weight, bias = torch.cat([state[f"{key}.weight"], weight], dim=1), state[f"{key}.bias"] + bias
            state |= {f"{key}.weight": weight, f"{key}.bias": bias}
    return state
