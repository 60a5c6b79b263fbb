"""The marks by which ComfyUI's and SenseNova's safetensors files say how each layer is quantised.

Errors say what is wrong, to follow the file's name.
"""

import json
from collections.abc import Mapping
from typing import Any

import torch

from .encoded import FP8_E4M3, FP8_E5M2, INT8, W4A8, Encoding, FileTensor, FileTensors
from .folder import Tensors
from .header import CheckpointError, StoredTensor
from .settings import shown

_MARK = "comfy_quant"
_OLD_MARK = "scaled_fp8"
_SENSENOVA_SCHEMA = "sensenova-w8a8-v2"
_LARGEST_MARK = 2**14  # bytes
_FP8_FORMATS = {torch.float8_e4m3fn: FP8_E4M3, torch.float8_e5m2: FP8_E5M2}
_SCALES = {
    INT8: ("weight_scale",),
    W4A8: ("weight_s_rel", "weight_s_channel", "weight_codebook"),
    FP8_E4M3: ("weight_scale",),
    FP8_E5M2: ("weight_scale",),
}
_ACTIVATION_SCALES = ("input_scale", "scale_input")  # they only serve to round activations, which we do not
_OUTER_PREFIXES = ("", "model.diffusion_model.", "diffusion_model.")  # that the metadata may leave out


class UnsupportedFile(ValueError):
    """The file is whole, but is not one that we read."""


def group_by_marks(stored: Tensors, metadata: Mapping[str, str]) -> FileTensors:
    """Each quantised weight with its scales and its encoding, and the other tensors as they are."""
    rest = dict(stored)
    encodings = _take_old_marks(rest) | _take_mark_tensors(rest)
    for layer, encoding in (_sensenova_marks(metadata) | _metadata_marks(metadata)).items():
        for prefix in _OUTER_PREFIXES:
            if f"{prefix}{layer}.weight" in rest:
                encodings[prefix + layer] = encoding
                break

    tensors = {f"{layer}.weight": _take_layer(rest, layer, encoding) for layer, encoding in encodings.items()}
    for name, tensor in rest.items():
        tensors[name] = _unmarked(name, tensor)
    return tensors


def _take_layer(rest: Tensors, layer: str, encoding: Encoding) -> FileTensor:
    weight = rest.pop(f"{layer}.weight", None)
    if weight is None or not weight.shape:
        raise CheckpointError(f"marks {shown(layer)} as quantised, but has no such matrix")
    if f"{layer}.weight_correction" in rest:
        raise UnsupportedFile(f"has a weight_correction for {shown(layer)}, which is not supported")
    parts = {"weight": weight}
    for name in _SCALES[encoding.format]:
        if f"{layer}.{name}" in rest:
            parts[name] = rest.pop(f"{layer}.{name}")
        elif name != "weight_codebook":
            raise CheckpointError(f"has no {name} for the quantised layer {shown(layer)}")
    for name in _ACTIVATION_SCALES:
        rest.pop(f"{layer}.{name}", None)
    *leading, width = weight.shape
    values_per_byte = 2 if encoding.format == W4A8 else 1
    return FileTensor((*leading, width * values_per_byte), parts, encoding)


def _unmarked(name: str, tensor: StoredTensor) -> FileTensor:
    if tensor.dtype in _FP8_FORMATS:
        return FileTensor(tensor.shape, {"weight": tensor}, Encoding(_FP8_FORMATS[tensor.dtype]))
    if tensor.dtype == torch.int8 and name.endswith(".weight"):
        raise UnsupportedFile(f"has the int8 tensor {shown(name)}, but no mark that says whether it is rotated")
    return FileTensor.plain(tensor)


def _take_old_marks(rest: Tensors) -> dict[str, Encoding]:
    """It also gives the scales the names of the newer files."""
    marks = [rest.pop(name) for name in list(rest) if name.rpartition(".")[2] == _OLD_MARK]
    if not marks:
        return {}
    usual_format = _FP8_FORMATS.get(marks[0].dtype, FP8_E4M3)
    encodings = {}
    for name in list(rest):
        layer, _, leaf = name.rpartition(".")
        if leaf == "scale_weight" and f"{layer}.weight" in rest:
            rest[f"{layer}.weight_scale"] = rest.pop(name)
            encodings[layer] = Encoding(_FP8_FORMATS.get(rest[f"{layer}.weight"].dtype, usual_format))
    return encodings


def _take_mark_tensors(rest: Tensors) -> dict[str, Encoding]:
    encodings = {}
    for name in list(rest):
        layer, _, leaf = name.rpartition(".")
        if leaf != _MARK:
            continue
        mark = rest.pop(name)
        if mark.dtype != torch.uint8 or mark.nbytes > _LARGEST_MARK:
            raise _damaged(name, "is not a short text")
        encodings[layer] = _comfy_encoding(layer, _parse(mark.read().numpy().tobytes(), name))
    return encodings


def _metadata_marks(metadata: Mapping[str, str]) -> dict[str, Encoding]:
    key = "_quantization_metadata"
    if key not in metadata:
        return {}
    layers = _layers_of(_parse(metadata[key], key), key)
    return {layer: _comfy_encoding(layer, settings) for layer, settings in layers.items()}


def _comfy_encoding(layer: str, settings: Mapping[str, Any]) -> Encoding:
    format = settings.get("format")
    if not isinstance(format, str) or format not in _SCALES:
        raise UnsupportedFile(f"has {shown(layer)} in the format {shown(format)}, which is not supported")
    nested = settings.get("params") or {}
    if not isinstance(nested, dict):
        raise _damaged(layer, "has 'params' that are not a JSON object")
    options = {**nested, **settings}
    is_rotated = options.get("convrot", False)
    if is_rotated not in (False, True):
        raise _damaged(layer, f"has the convrot {shown(is_rotated)}")
    if format == W4A8:
        return Encoding(W4A8, _size(layer, options, "convrot_groupsize", 256), _size(layer, options, "group_size", 16))
    if is_rotated and format != INT8:
        raise UnsupportedFile(f"has {shown(layer)} in rotated {format}, which is not supported")
    return Encoding(format, _size(layer, options, "convrot_groupsize", 256) if is_rotated else 1)


def _sensenova_marks(metadata: Mapping[str, str]) -> dict[str, Encoding]:
    key = "quantization"
    if not metadata.get(key, "").lstrip().startswith("{"):  # other tools put a mere word under this key
        return {}
    record = _parse(metadata[key], key)
    schema = record.get("schema")
    format = record.get("format")
    if schema != _SENSENOVA_SCHEMA or format not in ("fp8", "int8-convrot"):
        raise UnsupportedFile(f"is quantised as {shown(format)} in the schema {shown(schema)}, which is not supported")
    layers = _layers_of(record, key)
    if format == "fp8":
        return dict.fromkeys(layers, Encoding(FP8_E4M3))
    # Here `group_size` is the size of the rotation.
    return {layer: Encoding(INT8, _size(layer, settings, "group_size")) for layer, settings in layers.items()}


def _parse(text: str | bytes, name: str) -> dict[str, Any]:
    try:
        values = json.loads(text)
    except (ValueError, RecursionError):
        values = None
    if not isinstance(values, dict):
        raise _damaged(name, "is not a JSON object")
    return values


def _layers_of(record: Mapping[str, object], name: str) -> dict[str, dict[str, Any]]:
    layers = record.get("layers")
    if not isinstance(layers, dict) or not all(isinstance(settings, dict) for settings in layers.values()):
        raise _damaged(name, "has no settings for its layers")
    return layers


def _size(layer: str, settings: Mapping[str, object], key: str, default: int | None = None) -> int:
    size = settings.get(key, default)
    if type(size) is not int or not 1 < size < 2**31:
        raise _damaged(layer, f"has the {key} {shown(size)}")
    return size


def _damaged(name: str, fault: str) -> CheckpointError:
    return CheckpointError(f"has a damaged mark of quantisation ({shown(name)} {fault})")
