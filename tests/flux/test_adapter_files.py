"""Adapter files as other tools write them, beside a stock pipeline whose weights were changed by hand."""

import pytest
import torch
from safetensors.torch import save_file

from tests import rank_tasks, tiny, tiny_flux
from tests.lora import by_hand
from tests.lora.by_hand import column_dora, diff, loha, lokr, lora, row_dora, whole, whole_lokr
from tests.ranks import forks, on_ranks
from tests.tiny import assert_same
from tests.tiny_flux import draw, stock

PEFT = {"sides": ("lora_A", "lora_B"), "alpha": None}


def linear_layers(model):
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)}


def flattened(prefix, model, kind=lora):
    tensors = {}
    for name, layer in linear_layers(model).items():
        tensors |= kind(prefix + name.replace(".", "_"), layer)
    return tensors


def original_layers(model):
    """By the names of Black Forest Labs' code, apart from the last modulation."""
    block, single, embed = model.transformer_blocks[1], model.single_transformer_blocks[1], model.time_text_embed
    attention = block.attn
    layers = {
        "img_in": [model.x_embedder],
        "txt_in": [model.context_embedder],
        "final_layer.linear": [model.proj_out],
        "double_blocks.1.img_mod.lin": [block.norm1.linear],
        "double_blocks.1.txt_mod.lin": [block.norm1_context.linear],
        "double_blocks.1.img_attn.qkv": [attention.to_q, attention.to_k, attention.to_v],
        "double_blocks.1.txt_attn.qkv": [attention.add_q_proj, attention.add_k_proj, attention.add_v_proj],
        "double_blocks.1.img_attn.proj": [attention.to_out[0]],
        "double_blocks.1.txt_attn.proj": [attention.to_add_out],
        "single_blocks.1.linear1": [single.attn.to_q, single.attn.to_k, single.attn.to_v, single.proj_mlp],
        "single_blocks.1.linear2": [single.proj_out],
        "single_blocks.1.modulation.lin": [single.norm.linear],
    }
    for stream, mlp in (("img", block.ff), ("txt", block.ff_context)):
        layers[f"double_blocks.1.{stream}_mlp.0"] = [mlp.net[0].proj]
        layers[f"double_blocks.1.{stream}_mlp.2"] = [mlp.net[2]]
    for name, part in (("time", "timestep"), ("vector", "text"), ("guidance", "guidance")):
        layers[f"{name}_in.in_layer"] = [getattr(embed, f"{part}_embedder").linear_1]
        layers[f"{name}_in.out_layer"] = [getattr(embed, f"{part}_embedder").linear_2]
    halves = []
    for weight, bias in zip(
        model.norm_out.linear.weight.data.chunk(2), model.norm_out.linear.bias.data.chunk(2), strict=True
    ):
        half = torch.nn.Linear(1, 1)
        half.weight.data, half.bias.data = weight, bias
        halves.append(half)
    return layers | {"final_layer.adaLN_modulation.1": halves[::-1]}


def kohya(pipe, kind=lora):
    tensors = flattened("lora_te1_text_model_", pipe.text_encoder) | flattened("lora_te3_", pipe.text_encoder_2)
    for name, layers in original_layers(pipe.transformer).items():
        tensors |= kind(f"lora_unet_{name.replace('.', '_')}", *layers)
    return tensors


def comfyui(pipe):
    """As it extracts an adapter from two checkpoints."""
    tensors = by_hand.every_module(pipe.text_encoder, "text_encoders.clip_l.transformer.text_model.")
    tensors |= by_hand.every_module(pipe.text_encoder_2.encoder.block, "text_encoders.t5xxl.transformer.encoder.block.")
    tensors |= lora("text_encoders.t5xxl.transformer.shared", pipe.text_encoder_2.shared)
    for name, layers in original_layers(pipe.transformer).items():
        tensors |= diff(f"diffusion_model.{name}", *layers)
    norm = pipe.transformer.single_transformer_blocks[0].attn.norm_k
    return tensors | diff("diffusion_model.single_blocks.0.norm.key_norm.scale", norm)


def black_forest_labs(pipe):
    tensors = {}
    for name, layers in original_layers(pipe.transformer).items():
        tensors |= lora(name, *layers, **PEFT)
        tensors[f"{name}.lora_B.bias"] = by_hand.noise(name, len(by_hand.joined(layers)))
        by_hand.add(layers, tensors[f"{name}.lora_B.bias"], "bias")
    (norm,) = whole("", pipe.transformer.transformer_blocks[0].attn.norm_added_q).values()
    return tensors | {"double_blocks.0.txt_attn.norm.query_norm.scale": norm}


def xlabs(pipe):
    layers, tensors = original_layers(pipe.transformer), {}
    for number, stream in ((1, "img"), (2, "txt")):
        for layer in ("qkv", "proj"):
            key = f"double_blocks.1.processor.{layer}_lora{number}"
            tensors |= lora(key, *layers[f"double_blocks.1.{stream}_attn.{layer}"], sides=("down", "up"), alpha=None)
    return tensors


def onetrainer(pipe):
    def dora(key, layer):
        return by_hand.dora(key, layer, axis=1)

    return flattened("lora_transformer_", pipe.transformer, dora) | flattened("lora_te2_", pipe.text_encoder_2)


def ai_toolkit(pipe):
    """The last `proj_out` has an adapter, and the blocks' layers of that name have none."""
    tensors = lora("transformer.proj_out", pipe.transformer.proj_out, **PEFT)
    key = "transformer.transformer_blocks.0.attn.to_v"
    tensors |= row_dora(key, pipe.transformer.transformer_blocks[0].attn.to_v)
    tensors[f"{key}.magnitude"] = tensors.pop(f"{key}.dora_scale").flatten()
    return tensors


TRAINERS = {
    "kohya": kohya,
    "kohya with LoHa": lambda pipe: kohya(pipe, loha),
    "kohya with LoKr and DoRA": lambda pipe: kohya(pipe, column_dora),
    "OneTrainer with DoRA": onetrainer,
    "OneTrainer in full": lambda pipe: flattened("lora_transformer_", pipe.transformer),
    "SimpleTuner": lambda pipe: flattened("lycoris_", pipe.transformer, whole_lokr),
    "ai-toolkit": ai_toolkit,
    "XLabs": xlabs,
    "ComfyUI": comfyui,
    "Black Forest Labs": black_forest_labs,
}


@pytest.fixture(scope="module")
def pipelines(flux):
    """Each test leaves them as they were, and checks that."""
    pipes = [rank_tasks.load(flux, streamed) for streamed in (False, True)]
    return [(pipe, draw(pipe), repr(pipe.components)) for pipe in pipes]


@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_trainers_file_resident_and_streamed(flux, pipelines, trainer, tmp_path):
    reference = stock(flux)
    save_file(TRAINERS[trainer](reference), tmp_path / "style.safetensors")
    expected = draw(reference)
    for pipe, plain, modules in pipelines:
        pipe.load_lora_weights(tmp_path / "style.safetensors")
        found = draw(pipe)
        pipe.unload_lora_weights()
        assert_same(found, expected)
        tiny.assert_different(found, plain)
        assert torch.equal(draw(pipe), plain) and repr(pipe.components) == modules


def test_every_kind_on_quantised_weights(flux):
    pipe, reference = tiny.load(flux, quantization_config="int4"), stock(flux)
    for component in ("transformer", "text_encoder", "text_encoder_2"):
        by_hand.dequantise(getattr(reference, component), getattr(pipe, component))
    pipe.load_lora_weights(by_hand.every_module(reference.transformer, "transformer."))
    assert_same(draw(pipe), draw(reference))


@forks
def test_every_kind_on_four_ranks(flux):
    for adapter in (lambda pipe: by_hand.every_module(pipe.transformer), lambda pipe: kohya(pipe, column_dora)):
        reference = stock(flux)
        tensors = adapter(reference)
        results = on_ranks(4, rank_tasks.draw, flux, {"parallel_config": {"tensor": 2, "sequence": 2}}, tensors)
        assert_same(results[-1][0], draw(reference))


def test_diffusers_methods_work_on_every_kind_in_every_component(flux):
    pipe, reference = tiny.load(flux), stock(flux)
    plain, modules, components = draw(pipe), repr(pipe.components), ["transformer", "text_encoder", "text_encoder_2"]
    for adapter, make in {"plain": kohya, "mixed": comfyui}.items():
        changed = stock(flux)
        pipe.load_lora_weights(make(changed), adapter)
        assert pipe.get_active_adapters() == [adapter]
        for component in components:
            weights = [getattr(model, component).parameters() for model in (reference, changed, stock(flux))]
            for total, new, old in zip(*weights, strict=True):
                total.data += 0.5 * (new - old)
    assert pipe.get_list_adapters() == {component: ["plain", "mixed"] for component in components}
    pipe.set_adapters(["plain", "mixed"])
    half = draw(reference)
    assert_same(draw(pipe, joint_attention_kwargs={"scale": 0.5}), half)
    pipe.set_adapters(["plain", "mixed"], [0.5, 0.5])
    assert_same(draw(pipe, joint_attention_kwargs={"scale": 0}), plain)  # and the strengths stay 0.5
    pipe.set_lora_device(["plain", "mixed"], "cpu")
    pipe.disable_lora()
    assert torch.equal(draw(pipe), plain)
    pipe.enable_lora()
    pipe.fuse_lora(components)
    assert pipe.num_fused_loras == 2
    assert_same(draw(pipe), half)
    pipe.unfuse_lora()
    assert pipe.num_fused_loras == 0
    assert_same(draw(pipe), half)
    pipe.delete_adapters(["plain", "mixed"])
    assert_same(draw(pipe), plain)
    assert repr(pipe.components) == modules


def test_hotswapping_and_control_loras_are_as_in_diffusers(flux):
    pipe, reference = tiny.load(flux), stock(flux)
    first, second = (tiny_flux.lora(reference.transformer, seed=seed) for seed in (0, 1))
    for own in (pipe, reference):
        own.load_lora_weights(first, "style")
        own.load_lora_weights(second, "style", hotswap=True)
    assert_same(draw(pipe), draw(reference))
    with pytest.raises(ValueError, match="Only plain LoRAs"):
        pipe.load_lora_weights(lokr("proj_out", stock(flux).transformer.proj_out), "style", hotswap=True)

    control = lora("transformer.x_embedder", torch.nn.Linear(32, 64), **PEFT)
    narrow = lora("transformer.x_embedder", torch.nn.Linear(16, 64), **PEFT)
    for own in (pipe, reference):
        own.load_lora_weights(control, "control")
        own.load_lora_weights(narrow, "narrow")
        own.set_adapters(["control", "narrow"])
    inputs = by_hand.noise("inputs", 3, 32)
    assert_same(pipe.transformer.x_embedder(inputs), reference.transformer.x_embedder(inputs))
    pipe.unload_lora_weights(reset_to_overwritten_params=True)
    assert_same(draw(pipe), draw(stock(flux)), 1e-5)


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("lora_unet_double_blocks_7_img_attn_qkv.alpha", r"match no layer \(lora_unet_double_blocks_7"),
        ("lora_te3_encoder_block_0_layer_0_SelfAttention_q.oft_blocks", r"unknown kind \(lora_te3"),
        ("lora_unet_single_blocks_1_linear1.dora_scale", r"another shape \(lora_unet_single_blocks_1_linear1"),
        ("transformer.single_transformer_blocks.1.attn.to_k.diff_b", "also named in another way"),
        ("transformer.transformer_blocks.0.attn.to_q.lora_A.weight", "part of a pair"),
    ],
)
def test_a_tensor_that_cannot_be_applied_is_named_and_nothing_changes(flux, pipelines, key, message):
    tensors = kohya(stock(flux)) | {key: torch.ones(64)}
    for pipe, _, modules in pipelines:
        with pytest.raises(ValueError, match=message):
            pipe.load_lora_weights(tensors)
        assert repr(pipe.components) == modules and not pipe.get_list_adapters()


def test_a_folder_of_several_files_with_diffusers_metadata(flux, tmp_path):
    pipe, reference = tiny.load(flux), stock(flux)
    layers = {"transformer_lora_layers": lora("proj_out", reference.transformer.proj_out, sides=PEFT["sides"], alpha=6)}
    key = "text_model.encoder.layers.0.mlp.fc1"
    layers["text_encoder_lora_layers"] = lora(
        key, reference.text_encoder.encoder.layers[0].mlp.fc1, sides=PEFT["sides"]
    )
    del layers["transformer_lora_layers"]["proj_out.alpha"], layers["text_encoder_lora_layers"][f"{key}.alpha"]
    layers["text_encoder_lora_layers"]["text_projection.lora_A.weight"] = torch.zeros(2, 16)
    configs = {"transformer": {"r": 2, "lora_alpha": 6}, "text_encoder": {"lora_alpha": 9, "alpha_pattern": {key: 1}}}
    metadata = {f"{component}_lora_adapter_metadata": config for component, config in configs.items()}
    pipe.save_lora_weights(tmp_path, weight_name="a.safetensors", **layers, **metadata)
    save_file(xlabs(stock(flux)), tmp_path / "b.safetensors")
    with pytest.warns(UserWarning, match=r"a\.safetensors is loaded|does not use CLIP's text_projection") as caught:
        pipe.load_lora_weights(tmp_path)
    assert len(caught) >= 2
    assert_same(draw(pipe), draw(reference))
