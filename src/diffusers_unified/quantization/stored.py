"""Fit an empty model to a checkpoint that is already quantised. The tensors say which layers are, and how."""

from collections.abc import Mapping
from typing import Any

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
from .repacks import find_repack
from .svdquant import SvdQuant
from .unstacking import unstacked

_OUR_SCALES = ("row_scales", "group_scales")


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


def adopt_formats(model: Any, stored: Mapping[str, StoredTensor]) -> None:
    """Whatever is not recognised stays as it is, for `check_match` to name."""
    for name, layer in stacked_layers(model).items():
        if any(f"{name}.0.down_proj.{scales}" in stored for scales in _OUR_SCALES):
            model.set_submodule(name, unstacked(layer))
    exact = set(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.Linear) and not exact.intersection(name.split(".")):
            shape = layer.out_features, layer.in_features
            if format := _find_ours(model, stored, name, *shape) or find_repack(stored, name, *shape):
                replace_linear(model, name, format)


def under_parameter_names(model: nn.Module, stored: Tensors) -> Tensors:
    own = {stored_name: name for name, stored_name in stored_names(model).items()}
    return {own.get(name, name): tensor for name, tensor in stored.items()}


def _find_ours(model: Any, stored: Mapping[str, StoredTensor], module: str, outputs: int, inputs: int) -> Format | None:
    if f"{module}.row_scales" in stored:
        return Int8(outputs, inputs)
    if (scales := stored.get(f"{module}.group_scales")) is None:
        return None
    fitting = (Int4(outputs, inputs, Int4.fitting_group(inputs, size)) for size in GROUP_SIZES)
    int4 = next((own for own in fitting if own.layout()["group_scales"].shape == scales.shape), None)
    if int4 is None or (down := stored.get(f"{module}.down")) is None or len(down.shape) != 2:
        return int4
    recorded = dict(getattr(model.config, "quantization_config", None) or {})
    return SvdQuant(outputs, inputs, int4.group, down.shape[0], bool(recorded.get("quantize_activations")))
