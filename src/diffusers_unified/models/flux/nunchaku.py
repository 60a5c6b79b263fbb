"""Fit diffusers' FLUX transformer to a Nunchaku file, from its header alone."""

import re
from dataclasses import replace
from pathlib import Path
from typing import cast

import torch
from diffusers import FluxTransformer2DModel
from torch import nn

from ...checkpoints.folder import Tensors
from ...checkpoints.header import StoredTensor
from .nunchaku_layers import TILE, NunchakuLinear, NunchakuModulation

_GELU_SHIFT = 0.171875  # makes the input of an int4 `mlp_fc2` positive. Its bias takes the shift out again.
_NEWER_NAMES = {"smooth_factor": "smooth", "proj_down": "lora_down", "proj_up": "lora_up"}
_QKV = ("attn.to_q", "attn.to_k", "attn.to_v")
_Layers = dict[tuple[str, ...], tuple[str, ...]]
# diffusers' layers, and the file's that they come from. Several on the left split one; several on the right add up.
_DOUBLE: _Layers = {
    _QKV: ("qkv_proj",),
    ("attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"): ("qkv_proj_context",),
    ("attn.to_out.0",): ("out_proj",),
    ("attn.to_add_out",): ("out_proj_context",),
    ("ff.net.0.proj",): ("mlp_fc1",),
    ("ff.net.2",): ("mlp_fc2",),
    ("ff_context.net.0.proj",): ("mlp_context_fc1",),
    ("ff_context.net.2",): ("mlp_context_fc2",),
}
_SINGLE: _Layers = {_QKV: ("qkv_proj",), ("proj_mlp",): ("mlp_fc1",), ("proj_out",): ("out_proj", "mlp_fc2")}
_STACKS = {
    "transformer_blocks": (_DOUBLE, ("norm1.linear", "norm1_context.linear")),
    "single_transformer_blocks": (_SINGLE, ("norm.linear",)),
}


def adopt_nunchaku(model: FluxTransformer2DModel, header: Tensors, file: Path) -> tuple[Tensors, Tensors]:
    """Give an empty model the file's layers. Returns their tensors, and the file's others, under the model's names."""
    if not any(name.endswith(".qkv_proj.qweight") for name in header):
        raise ValueError(
            f"{file} is not a Nunchaku FLUX.1 file: it has no qkv_proj.qweight. Load other single files with "
            "diffusers' FluxTransformer2DModel.from_single_file, and pass that model as `transformer`."
        )
    adopter = _FileAdopter(header, file, model.dtype)
    for stack, (linears, modulations) in _STACKS.items():
        for index in range(len(model.get_submodule(stack))):
            block = f"{stack}.{index}"
            for name in modulations:
                adopter.adopt_modulation(model, f"{block}.{name}")
            for names, sources in linears.items():
                layer_names = [f"{block}.{name}" for name in names]
                source_names = [f"{block}.{source}" for source in sources]
                adopter.adopt_linear(model, layer_names, source_names)
    others = {}
    for name, tensor in adopter.remaining.items():
        # The file has the query and key norms in the block, and diffusers has them in its attention.
        model_name = re.sub(r"(\.\d+)(\.norm_(added_)?[qk]\.)", r"\1.attn\2", name)
        others[model_name] = tensor
    return adopter.adopted, others


class _FileAdopter:
    def __init__(self, header: Tensors, file: Path, dtype: torch.dtype) -> None:
        self.file = file
        self.dtype = dtype
        self.adopted: Tensors = {}
        self.remaining: Tensors = {}
        for name, tensor in header.items():
            owner, _, leaf = name.rpartition(".")
            if leaf not in ("smooth_orig", "smooth_factor_orig"):  # a record from before the smoothing was folded in
                self.remaining[f"{owner}.{_NEWER_NAMES.get(leaf, leaf)}"] = tensor

    def adopt_linear(self, model: nn.Module, names: list[str], sources: list[str]) -> None:
        plain = cast(nn.Linear, model.get_submodule(names[0]))
        outputs, inputs = plain.out_features, plain.in_features
        widths = [inputs] if len(sources) == 1 else [outputs, inputs - outputs]
        if outputs % TILE:
            raise ValueError(f"{self.file} cannot be for this model, whose width is not a multiple of {TILE}.")
        parts = []
        by_output: Tensors = {}
        shared: Tensors = {}
        for suffix, source, width in zip(("", "_mlp"), sources, widths, strict=False):
            part_by_output, part_shared = self._svdquant(source, outputs * len(names), width)
            is_int4 = part_by_output["scales"].dtype != torch.uint8
            shift = _GELU_SHIFT if is_int4 and source.endswith("fc2") else 0.0
            parts.append((suffix, width, shift))
            by_output |= {leaf + suffix: tensor for leaf, tensor in part_by_output.items()}
            shared |= {leaf + suffix: tensor for leaf, tensor in part_shared.items()}
        for index, name in enumerate(names):
            rows = {leaf: tensor.rows(index * outputs, (index + 1) * outputs) for leaf, tensor in by_output.items()}
            self._install(model, name, NunchakuLinear(parts, outputs), rows | shared)

    def _svdquant(self, source: str, outputs: int, inputs: int) -> tuple[Tensors, Tensors]:
        """The tensors whose first axis is the outputs, and the others."""
        is_fp4 = getattr(self.remaining.get(f"{source}.wscales"), "dtype", None) == torch.float8_e4m3fn
        groups = inputs // (16 if is_fp4 else 64)
        scales = self._take(f"{source}.wscales", groups, outputs)
        down = self._take(f"{source}.lora_down", inputs, None)
        by_output = {
            "weight": self._take(f"{source}.qweight", outputs, inputs // 2, dtype=torch.int8),
            # Despite its shape, the tiles of outputs are outermost. As bytes, no cast of the model can touch them.
            "scales": replace(scales, shape=(outputs, groups), dtype=torch.uint8 if is_fp4 else scales.dtype),
            "up": self._take(f"{source}.lora_up", outputs, down.shape[1]),
            "bias": self._take(f"{source}.bias", outputs),
        }
        shared = {"down": down, "smooth": self._take(f"{source}.smooth", inputs)}
        if f"{source}.wcscales" in self.remaining:
            by_output["channel_scales"] = self._take(f"{source}.wcscales", outputs)
        if f"{source}.wtscale" in self.remaining:
            shared["tensor_scale"] = self._take(f"{source}.wtscale", 1)
        return by_output, shared

    def adopt_modulation(self, model: nn.Module, name: str) -> None:
        plain = cast(nn.Linear, model.get_submodule(name))
        outputs, inputs = plain.out_features, plain.in_features
        packed = self._take(f"{name}.qweight", outputs // 4, inputs // 2, dtype=torch.int32)
        tensors = {
            "weight": replace(packed, shape=(outputs, inputs // 2), dtype=torch.uint8),
            "bias": self._take(f"{name}.bias", outputs),
        }
        for leaf in ("scales", "zeros"):
            padded = self._take(f"{name}.w{leaf}", None, outputs)
            if padded.shape[0] < inputs // 64:
                raise self._mismatch(f"{name}.w{leaf} has {padded.shape[0]} groups, not {inputs // 64}")
            tensors[leaf] = padded.rows(0, inputs // 64)
        self._install(model, name, NunchakuModulation(inputs, outputs), tensors)

    def _take(self, name: str, *shape: int | None, dtype: torch.dtype | None = None) -> StoredTensor:
        """None stands for any size."""
        tensor = self.remaining.pop(name, None)
        if tensor is None:
            raise self._mismatch(f"it lacks {name}")
        sizes = zip(shape, tensor.shape, strict=False)
        shape_fits = len(shape) == len(tensor.shape) and all(expected in (None, found) for expected, found in sizes)
        dtype_fits = tensor.dtype.is_floating_point if dtype is None else tensor.dtype == dtype
        if not shape_fits or not dtype_fits:
            raise self._mismatch(f"{name} is {tensor.shape} of {tensor.dtype}, not {shape} of {dtype or 'floats'}")
        return tensor

    def _install(self, model: nn.Module, name: str, layer: nn.Module, tensors: Tensors) -> None:
        for leaf, tensor in tensors.items():
            if not tensor.dtype.is_floating_point:
                dtype = tensor.dtype
            elif leaf.startswith(("tensor_", "channel_")):
                dtype = torch.float32  # the scales of a whole tensor or channel can be too small for float16
            else:
                dtype = self.dtype
            empty = torch.empty(tensor.shape, dtype=dtype, device="meta")
            layer.register_parameter(leaf, nn.Parameter(empty, requires_grad=False))
            self.adopted[f"{name}.{leaf}"] = tensor
        model.set_submodule(name, layer)

    def _mismatch(self, fault: str) -> ValueError:
        return ValueError(
            f"{self.file} does not fit this model: {fault}. Use it with the FLUX.1 release that it names."
        )
