"""The steps that our quantiser takes inside transformers' loader."""

from collections.abc import Mapping
from typing import cast

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import ConversionOps, WeightRenaming, rename_source_key

from ..checkpoints.folder import Tensors
from ..layers.experts import Experts
from ..memory.stacked_experts import matrices
from .config import QuantizationConfig
from .layers import replace_linear
from .selection import choose_layers, make_format
from .unstacking import unstacked


def with_converted_names(model: PreTrainedModel, stored: Tensors) -> Tensors:
    """The tensors under their stored names, and under those that transformers' table of conversions gives them."""
    renamings = [entry for entry in get_model_conversion_mapping(model) if isinstance(entry, WeightRenaming)]
    converted = {}
    for key, tensor in stored.items():
        converted_key, _ = rename_source_key(key, renamings, [])
        converted[converted_key] = tensor
    return converted | stored


class PackWhileLoading(ConversionOps):
    """Replaces each layer as its weight arrives."""

    def __init__(self, model: PreTrainedModel, config: QuantizationConfig) -> None:
        self.config = config
        self.formats: dict[str, str] = {}  # of the parameters that are still to come
        self.unstacked: dict[str, Experts] = {}
        for name, format in choose_layers(model, config).items():
            layer = model.get_submodule(name)
            leaves = ["weight"]
            if not isinstance(layer, nn.Linear):
                self.unstacked[name] = unstacked(layer)
                leaves = list(matrices(layer))
                if layer.has_bias:
                    leaves += [f"{leaf}_bias" for leaf in matrices(layer)]
            self.formats |= {f"{name}.{leaf}": format for leaf in leaves}

    def convert(
        self,
        input_dict: Mapping[str, Tensor | list[Tensor]],
        model: PreTrainedModel,
        missing_keys: set[str],
        **_: object,
    ) -> dict[str, Tensor]:
        """The packed parts go straight into the model, so nothing is returned for transformers to place."""
        for name, value in input_dict.items():
            tensor = value[0] if isinstance(value, list) else value
            self._pack(model, name, tensor)
            missing_keys.discard(name)
        return {}

    def _pack(self, model: PreTrainedModel, parameter: str, value: Tensor) -> None:
        name, _, leaf = parameter.rpartition(".")
        format = self.formats.pop(parameter)
        if name not in self.unstacked:
            self._pack_linear(model, name, format, value)
            return
        transposed = model.get_submodule(name).is_transposed
        for expert, tensor in zip(self.unstacked[name], value, strict=True):
            if leaf.endswith("_bias"):
                projection = getattr(expert, leaf.removesuffix("_bias"))
                projection.bias = nn.Parameter(tensor.clone())
                _mark_loaded(projection.bias)
            else:
                self._pack_linear(expert, leaf, format, tensor.T if transposed else tensor)
        if not any(other.startswith(f"{name}.") for other in self.formats):
            model.set_submodule(name, self.unstacked.pop(name))

    def _pack_linear(self, parent: nn.Module, name: str, format: str, weight: Tensor) -> None:
        original = cast(nn.Linear, parent.get_submodule(name))
        layer = replace_linear(parent, name, make_format(format, original, self.config))
        layer.set_parts(layer.format.pack(weight))
        for part in layer.parts.values():
            _mark_loaded(part)


def _mark_loaded(parameter: nn.Parameter) -> None:
    """Without this mark, transformers would fill the parameter with random values."""
    parameter._is_hf_initialized = True  # type: ignore[attr-defined]
