"""The steps that our quantiser takes inside transformers' loader."""

from typing import Any

from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import ConversionOps, WeightRenaming, rename_source_key

from ..checkpoints.folder import Tensors
from ..memory.stacked_experts import matrices
from .config import QuantizationConfig
from .layers import replace_linear
from .selection import choose_layers, make_format
from .unstacking import unstacked


def with_converted_names(model: Any, stored: Tensors) -> Tensors:
    """Under their stored names, and under those that transformers' table of conversions gives them."""
    renamings = [entry for entry in get_model_conversion_mapping(model) if isinstance(entry, WeightRenaming)]
    return {rename_source_key(key, renamings, [])[0]: tensor for key, tensor in stored.items()} | stored


class PackWhileLoading(ConversionOps):
    """Replaces each layer as its weight arrives."""

    def __init__(self, model: nn.Module, config: QuantizationConfig) -> None:
        self.config = config
        self.formats: dict[str, str] = {}  # of the parameters that are still to come
        self.unstacked: dict[str, Any] = {}
        for name, format in choose_layers(model, config).items():
            layer: Any = model.get_submodule(name)
            leaves = ["weight"]
            if not isinstance(layer, nn.Linear):
                self.unstacked[name] = unstacked(layer)
                leaves = [*matrices(layer), *(f"{leaf}_bias" for leaf in matrices(layer) if layer.has_bias)]
            self.formats |= {f"{name}.{leaf}": format for leaf in leaves}

    def convert(self, input_dict: dict[str, Any], model: Any = None, missing_keys: Any = None, **_: Any) -> dict:
        for name, value in input_dict.items():
            self._pack(model, name, value[0] if isinstance(value, list) else value)
            missing_keys.discard(name)
        return {}

    def _pack(self, model: Any, parameter: str, value: Tensor) -> None:
        name, _, leaf = parameter.rpartition(".")
        format = self.formats.pop(parameter)
        if name not in self.unstacked:
            self._pack_linear(model, name, format, value)
            return
        transposed = model.get_submodule(name).is_transposed
        for expert, own in zip(self.unstacked[name], value, strict=True):
            if leaf.endswith("_bias"):
                getattr(expert, leaf.removesuffix("_bias")).bias = _loaded(nn.Parameter(own.clone()))
            else:
                self._pack_linear(expert, leaf, format, own.T if transposed else own)
        if not any(other.startswith(f"{name}.") for other in self.formats):
            model.set_submodule(name, self.unstacked.pop(name))

    def _pack_linear(self, parent: nn.Module, name: str, format: str, weight: Tensor) -> None:
        layer = replace_linear(parent, name, make_format(format, parent.get_submodule(name), self.config))
        layer.set_parts(layer.format.pack(weight))
        for part in layer.parts.values():
            _loaded(part)


def _loaded(parameter: Any) -> Any:
    parameter._is_hf_initialized = True  # or transformers would fill it with random values
    return parameter
