"""Adapters as their trainers define them. Each function changes layers in place, and returns the tensors for that.

Several layers stand for one of the trainer's, whose rows they share.
"""

import zlib

import torch

from tests.tiny import seeded


def noise(name, *shape):
    return 0.1 * torch.randn(shape, generator=seeded(zlib.crc32(name.encode())))


def joined(layers, leaf="weight"):
    return torch.cat([getattr(layer, leaf).data for layer in layers])


def assign(layers, value, leaf="weight"):
    for layer, rows in zip(layers, value.split([len(layer.weight) for layer in layers]), strict=True):
        getattr(layer, leaf).data.copy_(rows)


def add(layers, difference, leaf="weight"):
    value = joined(layers, leaf)
    assign(layers, value + difference.reshape(value.shape), leaf)


def lora(key, *layers, sides=("lora_down", "lora_up"), alpha=1.0):
    outputs, *inputs = joined(layers).shape
    down, up = noise(f"{key} down", 2, *inputs), noise(f"{key} up", outputs, 2, *[1] * (len(inputs) - 1))
    add(layers, (alpha or 2) / 2 * up.flatten(1) @ down.flatten(1))
    tensors = {f"{key}.{sides[0]}.weight": down, f"{key}.{sides[1]}.weight": up}
    return tensors | ({f"{key}.alpha": torch.tensor(alpha)} if alpha else {})


def lokr(key, *layers):
    outputs, inputs, *kernel = joined(layers).shape
    small = 3 * noise(f"{key} 1", 2, 2)
    up, down = noise(f"{key} a", outputs // 2, 3), noise(f"{key} b", 3, inputs // 2, *kernel)
    large = (up @ down.flatten(1)).view(outputs // 2, inputs // 2, *kernel)
    add(layers, 6 / 3 * torch.einsum("ab,cd...->acbd...", small, large))
    factors = {"lokr_w1": small, "lokr_w2_a": up, "lokr_w2_b": down.flatten(1), "alpha": torch.tensor(6.0)}
    return {f"{key}.{role}": tensor for role, tensor in factors.items()}


def whole_lokr(key, *layers):
    outputs, inputs = joined(layers).shape
    small, large = noise(f"{key} 1", 2, 2), noise(f"{key} 2", outputs // 2, inputs // 2)
    add(layers, torch.kron(small, large))
    return {f"{key}.lokr_w1": small, f"{key}.lokr_w2": large, f"{key}.alpha": torch.tensor(torch.inf)}


def loha(key, *layers):
    outputs, inputs = joined(layers).flatten(1).shape
    tensors, product = {f"{key}.alpha": torch.tensor(8.0)}, 8 / 2
    for factor in (f"{key}.hada_w1", f"{key}.hada_w2"):
        up, down = 2 * noise(f"{factor} a", outputs, 2), 2 * noise(f"{factor} b", 2, inputs)
        tensors |= {f"{factor}_a": up, f"{factor}_b": down}
        product = product * (up @ down)
    add(layers, product)
    return tensors


def dora(key, *layers, axis, direction=lora):
    tensors = direction(key, *layers)
    weight = joined(layers)
    lengths = weight.square().sum([other for other in range(weight.ndim) if other != axis], keepdim=True).sqrt()
    learned = lengths * noise(f"{key} lengths", *lengths.shape).exp()
    assign(layers, weight * learned / lengths)
    return tensors | {f"{key}.dora_scale": learned}


def row_dora(key, *layers):
    return dora(key, *layers, axis=0)


def column_dora(key, *layers):
    return dora(key, *layers, axis=1, direction=lokr)


def diff(key, *layers):
    tensors = {}
    for leaf, role in (("weight", "diff"), ("bias", "diff_b")):
        if getattr(layers[0], leaf, None) is not None:
            tensors[f"{key}.{role}"] = 0.3 * noise(key + leaf, *joined(layers, leaf).shape)
            add(layers, tensors[f"{key}.{role}"], leaf)
    return tensors


def whole(key, *layers):
    diff(key, *layers)
    return {f"{key}.{leaf}": joined(layers, leaf) for leaf, _ in layers[0].named_parameters(recurse=False)}


KINDS = (lora, lokr, loha, row_dora, column_dora, diff, whole)


def every_module(model, prefix="", start=0):
    """The kinds take turns, so other values of `start` give each layer another kind."""
    tensors = {}
    for number, (name, module) in enumerate(model.named_modules(), start):
        if getattr(module, "weight", None) is None:
            continue
        kinds = (diff, whole)
        if isinstance(module, torch.nn.Linear | torch.nn.Conv2d):
            is_even = all(size % 2 == 0 for size in module.weight.shape[:2])
            kinds = KINDS if is_even else (lora, loha, row_dora)
        elif isinstance(module, torch.nn.Embedding):
            kinds = (lora, diff, whole)
        tensors |= kinds[number % len(kinds)](prefix + name, module)
    return tensors


def dequantise(plain, quantised):
    """Gives the plain model the weights that the quantised one computes with."""
    for name, layer in quantised.named_modules():
        if hasattr(layer, "part_names"):
            plain.get_submodule(name).weight.data = layer.format.matrix(layer.parts)
