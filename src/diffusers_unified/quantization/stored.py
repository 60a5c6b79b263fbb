"""Fit an empty model to a checkpoint that is already quantised. The tensors say which layers are, and how."""

from collections.abc import Mapping
from typing import cast

from torch import nn

from ..checkpoints.folder import Tensors
from ..checkpoints.header import StoredTensor
from ..checkpoints.matching import USE_THE_ORIGINAL
from ..checkpoints.settings import Settings, shown
from ..memory.stacked_experts import stacked_layers
from ..registration import LIBRARY
from .config import GROUP_SIZES, QuantizationConfig
from .formats import Format, Int4, Int8
from .layers import replace_linear, stored_names
from .repack_record import adopt_recorded
from .repacks import find_repack
from .svdquant import SvdQuant
from .unstacking import StackedExperts, unstacked

_NATIVE_SCALES = ("row_scales", "group_scales")


def check_quantization(config: Settings) -> None:
    """Refuse a format that cannot be read by its config, before its weights are downloaded."""
    if "quantization_config" not in config:
        return
    repack = config.section("quantization_config").values
    method = repack.get("quant_method") or "an unnamed method"
    if method == LIBRARY:
        QuantizationConfig.from_dict(repack)
        return
    if repack.get("load_in_4bit"):
        method = f"bitsandbytes {repack.get('bnb_4bit_quant_type', 'fp4')}"
    if method != "bitsandbytes nf4" and not repack.get("load_in_8bit"):
        raise ValueError(
            f"{config.origin} describes weights quantised with {shown(method)}: not supported. {USE_THE_ORIGINAL}"
        )


def adopt_formats(model: nn.Module, stored: Mapping[str, StoredTensor]) -> None:
    """Whatever is not recognised stays as it is, for `check_match` to name."""
    adopt_recorded(model, stored)
    for name, layer in stacked_layers(model).items():
        if any(f"{name}.0.down_proj.{scales}" in stored for scales in _NATIVE_SCALES):
            model.set_submodule(name, unstacked(cast(StackedExperts, layer)))
    kept_in_float32 = set(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.Linear) and not kept_in_float32.intersection(name.split(".")):
            shape = layer.out_features, layer.in_features
            format = _find_native_format(model, stored, name, *shape) or find_repack(stored, name, *shape)
            if format is not None:
                replace_linear(model, name, format)


def under_parameter_names(model: nn.Module, stored: Tensors) -> Tensors:
    parameter_names = {stored_name: name for name, stored_name in stored_names(model).items()}
    return {parameter_names.get(name, name): tensor for name, tensor in stored.items()}


def _find_native_format(
    model: nn.Module, stored: Mapping[str, StoredTensor], module: str, outputs: int, inputs: int
) -> Format | None:
    if f"{module}.row_scales" in stored:
        return Int8(outputs, inputs)
    scales = stored.get(f"{module}.group_scales")
    if scales is None:
        return None
    int4 = _int4_with_scales(scales.shape, outputs, inputs)
    down = stored.get(f"{module}.down")
    if int4 is None or down is None or len(down.shape) != 2:
        return int4
    recorded = dict(getattr(model.config, "quantization_config", None) or {})
    rank = down.shape[0]
    return SvdQuant(outputs, inputs, int4.group, rank, bool(recorded.get("quantize_activations")))


def _int4_with_scales(shape: tuple[int, ...], outputs: int, inputs: int) -> Int4 | None:
    """The format whose group size gives its scales this shape."""
    for size in GROUP_SIZES:
        format = Int4(outputs, inputs, Int4.fitting_group(inputs, size))
        if format.layout()["group_scales"].shape == shape:
            return format
    return None
