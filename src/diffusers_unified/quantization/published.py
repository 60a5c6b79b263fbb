"""Fit a language model to its publisher's FP8 or MXFP4 checkpoint.

`pair_with_scales` shows each packed matrix as the plain one that it stands for, so that names and shapes are matched as
in any checkpoint. `keep_packed` then gives the linear layers and the experts the packed parts instead.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from ..checkpoints.derived import DerivedTensor
from ..checkpoints.folder import Tensors
from ..checkpoints.header import StoredTensor
from ..checkpoints.settings import shown
from ..layers.matmul import Linear
from ..memory.stacked_experts import ParameterSources, Parts, expert_parts, matrices, stacked_layers
from .block_scaled import MXFP4_BLOCK, BlockFp8, Mxfp4, Transposed
from .formats import Format
from .layers import replace_linear
from .unstacking import PROJECTIONS, PublishedExperts, SplitLinear, StackedExperts

METHODS = ("fp8", "mxfp8", "mxfp4")  # values of `quant_method`
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_BYTES = (torch.uint8, torch.int8)
# Models cast the inputs of these layers to the dtype of their weight, which must then not be bytes.
_GIVE_THEIR_DTYPE = ("weights_proj", "wg", "classifier", "lm_head", "proj", "projection", "input_proj", "fc2", "wo")
_READ_DIRECTLY = ("dt_proj",)  # by Mamba layers, which do not call the module
# Activations are not rounded here, so their scales have no use.
_ACTIVATION_SCALES = ("activation_scale", ".input_scale")


@dataclass(frozen=True, slots=True)
class PackedTensor(DerivedTensor):
    """A matrix, or a stack of them. Its sources are the format's "weight" and "scales"."""

    format: Format
    transposed: bool  # whether it stands for the transpose of the format's matrix

    def transpose(self) -> "PackedTensor":
        codes, scales = self.sources
        return _packed(self.format, codes, scales, transposed=not self.transposed)


def published_quantization(config: PreTrainedConfig) -> Mapping[str, object] | None:
    """The config's `quantization_config`, if it names one of `METHODS`."""
    for holder in (config, config.get_text_config()):
        settings = getattr(holder, "quantization_config", None)
        if isinstance(settings, Mapping) and settings.get("quant_method") in METHODS:
            return settings
    return None


def pair_with_scales(stored: Tensors, settings: Mapping[str, object]) -> Tensors:
    """A packed tensor without scales stays as it is, for `check_match` to name."""
    tensors = {name: tensor for name, tensor in stored.items() if not name.endswith(_ACTIVATION_SCALES)}
    for name, codes in stored.items():
        scales_name = _find_scales(name, stored)
        if scales_name is None or codes.dtype not in _FP8 + _BYTES or len(codes.shape) < 2:
            continue
        del tensors[name]
        scales = tensors.pop(scales_name)
        if scales.dtype == torch.float8_e8m0fnu:
            scales = replace(scales, dtype=torch.uint8)
        if name.endswith("_blocks"):  # gpt-oss, whose model has the experts as (inputs, outputs)
            flat = replace(codes, shape=(*codes.shape[:-2], math.prod(codes.shape[-2:])))
            tensors[name.removesuffix("_blocks")] = _mxfp4(name, flat, scales).transpose()
        elif codes.dtype in _BYTES:
            tensors[name] = _mxfp4(name, codes, scales)
        else:
            tensors[name] = _fp8(name, codes, scales, settings.get("weight_block_size"))
    return tensors


def keep_packed(model: nn.Module, sources: ParameterSources) -> ParameterSources:
    """Swap the layers whose weights are packed. Any other packed weight is unpacked as it is read."""
    kept = dict(sources)
    for name, layer in list(model.named_modules()):
        weight = kept.get(f"{name}.weight")
        may_be_packed = type(layer) is nn.Linear and name.rpartition(".")[2] not in _GIVE_THEIR_DTYPE + _READ_DIRECTLY
        if may_be_packed and isinstance(weight, PackedTensor):
            kept |= _swap_linear(model, name, weight, transposed=False)
    for name, stacked in stacked_layers(model).items():
        stacks = {leaf: expert_parts(kept[f"{name}.{leaf}"]) for leaf in matrices(stacked)}
        if all(isinstance(part, PackedTensor) for parts in stacks.values() for part in parts.values()):
            _swap_experts(model, name, stacks, kept)
    return kept


def _swap_experts(
    model: nn.Module, name: str, stacks: Mapping[str, Parts], sources: dict[str, StoredTensor | Parts]
) -> None:
    layer = cast(StackedExperts, model.get_submodule(name))
    experts = PublishedExperts(layer)
    model.set_submodule(name, experts)
    for child, (leaf, parts) in zip(PROJECTIONS, stacks.items(), strict=True):
        del sources[f"{name}.{leaf}"]
        biases = expert_parts(sources.pop(f"{name}.{leaf}_bias")) if layer.has_bias else {}
        count = len(parts) // len(experts)  # two, where the gate and the up projection are stored apart
        for expert in range(len(experts)):
            projection = f"{name}.{expert}.{child}"
            modules = [projection]
            if count > 1:
                model.set_submodule(projection, SplitLinear(cast(Linear, model.get_submodule(projection)), count))
                modules = [f"{projection}.parts.{position}" for position in range(count)]
            for position, module in enumerate(modules):
                sources |= _swap_linear(model, module, cast(PackedTensor, parts[position, expert]), layer.is_transposed)
            if biases:
                sources[f"{projection}.bias"] = biases[0, expert]


def _swap_linear(model: nn.Module, name: str, weight: PackedTensor, transposed: bool) -> Tensors:
    """`transposed` says that the model had this weight as (inputs, outputs)."""
    format = weight.format
    if weight.transposed != transposed:
        format = Transposed(format.inputs, format.outputs, format)
    layer = replace_linear(model, name, format)
    tensors = {}
    for (leaf, part), source in zip(layer.parts.items(), weight.sources, strict=True):
        tensors[f"{name}.{leaf}"] = replace(source, dtype=part.dtype, shape=tuple(part.shape))
    return tensors


def _find_scales(name: str, stored: Tensors) -> str | None:
    candidates = [f"{name}_scale_inv"]
    if name.endswith("_blocks"):
        candidates.append(name.removesuffix("blocks") + "scales")
    if name.endswith(".weight"):
        candidates += [name.removesuffix("weight") + leaf for leaf in ("scale", "qscale_weight")]
    return next((candidate for candidate in candidates if candidate in stored), None)


def _mxfp4(name: str, codes: StoredTensor, scales: StoredTensor) -> PackedTensor:
    *leading, width = codes.shape
    blocks, rest = divmod(2 * width, MXFP4_BLOCK)
    if not leading or rest or scales.dtype != torch.uint8 or scales.shape != (*leading, blocks):
        raise _misfit(name, codes, scales)
    return _packed(Mxfp4(leading[-1], 2 * width), replace(codes, dtype=torch.uint8), scales)


def _fp8(name: str, codes: StoredTensor, scales: StoredTensor, declared_block: object) -> PackedTensor:
    *leading, outputs, inputs = codes.shape
    if math.prod(scales.shape) == math.prod(leading):  # one scale for each matrix
        scales = replace(scales, shape=(*leading, 1, 1))
    is_scale = scales.dtype.is_floating_point or scales.dtype == torch.uint8
    is_grid = len(scales.shape) == len(codes.shape) and list(scales.shape[:-2]) == leading
    if not (is_scale and is_grid and scales.nbytes and codes.nbytes):
        raise _misfit(name, codes, scales)
    rows, columns = scales.shape[-2:]
    blocks = []
    match declared_block:
        case [int(height), int(width)] if height > 0 and width > 0:
            blocks.append((height, width))
    if outputs % rows == 0 and inputs % columns == 0:
        blocks.append((outputs // rows, inputs // columns))
    for block in blocks:
        if (math.ceil(outputs / block[0]), math.ceil(inputs / block[1])) == (rows, columns):
            return _packed(BlockFp8(outputs, inputs, block, codes.dtype, scales.dtype), codes, scales)
    raise _misfit(name, codes, scales)


def _packed(format: Format, codes: StoredTensor, scales: StoredTensor, transposed: bool = False) -> PackedTensor:
    leading = codes.shape[:-2]
    sides = (format.inputs, format.outputs) if transposed else (format.outputs, format.inputs)
    return PackedTensor(
        file=codes.file,
        offset=codes.offset,
        dtype=torch.float32,
        shape=(*leading, *sides),
        sources=(codes, scales),
        combine=partial(_unpack, format, transposed),
        by_row=bool(leading),
        format=format,
        transposed=transposed,
    )


def _unpack(format: Format, transposed: bool, sources: Sequence[Tensor]) -> Tensor:
    codes, scales = (source.reshape(-1, *source.shape[-2:]) for source in sources)
    pairs = zip(codes, scales, strict=True)
    stack = torch.stack([format.matrix({"weight": weight, "scales": scale}) for weight, scale in pairs])
    return stack.mT if transposed else stack


def _misfit(name: str, codes: StoredTensor, scales: StoredTensor) -> ValueError:
    return ValueError(
        f"In {codes.file}, the scales of {shown(name)} ({scales.shape} of {scales.dtype}) do not fit its {codes.shape} "
        f"of {codes.dtype}. Check that the config and the weights come from the same release."
    )
