"""The linear layer whose weight stays packed."""

from typing import Any

import torch
from torch import Tensor, nn

from ..layers.matmul import frozen_matmul
from .formats import Format, Parts


class QuantizedLinear(nn.Linear):
    """Each part of its format is a frozen parameter, so it is placed, streamed and saved like any weight."""

    def __init__(self, format: Format, bias: nn.Parameter | None = None) -> None:
        nn.Module.__init__(self)
        self.format, self.in_features, self.out_features = format, format.inputs, format.outputs
        self.register_parameter("bias", bias)  # first: an embedder casts its input to its first parameter's dtype
        self.part_names = tuple(layout := format.layout())
        self.streamed_parts = [name for name in layout if name not in format.resident_parts]
        self.set_parts(layout)
        if format.stored_names:
            self.register_state_dict_post_hook(_use_stored_names)

    def set_parts(self, parts: Parts) -> None:
        for name, part in parts.items():
            self.register_parameter(name, nn.Parameter(part, requires_grad=False))

    @property
    def parts(self) -> dict[str, Any]:
        return {name: self._parameters[name] for name in self.part_names}

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs if inputs.ndim == 2 else inputs.reshape(-1, self.in_features)
        if not torch.is_grad_enabled():
            outputs = self.format.multiply(rows, self._parameters)  # type: ignore[arg-type]
        else:
            outputs = frozen_matmul(rows, self.parts, self.format.multiply, self.format.multiply_back)
        outputs = outputs if inputs.ndim == 2 else outputs.reshape(*inputs.shape[:-1], self.out_features)
        bias = self._parameters["bias"]
        return outputs if bias is None else outputs + bias

    def reset_parameters(self) -> None:
        pass

    def extra_repr(self) -> str:
        return repr(self.format)


def _use_stored_names(layer: QuantizedLinear, state: dict[str, Tensor], prefix: str, _: Any) -> None:
    for name in layer.part_names:
        state[prefix + layer.format.stored_names.get(name, name)] = state.pop(prefix + name)


def replace_linear(model: nn.Module, name: str, format: Format) -> QuantizedLinear:
    """The new layer's parts are on the meta device."""
    old: Any = model.get_submodule(name)
    model.set_submodule(name, layer := QuantizedLinear(format, old.bias).train(old.training))
    return layer


def quantized_layers(model: nn.Module) -> dict[str, QuantizedLinear]:
    return {name: module for name, module in model.named_modules() if isinstance(module, QuantizedLinear)}


def stored_names(model: nn.Module) -> dict[str, str]:
    """For the parameters that a checkpoint has under another name."""
    return {
        f"{module}.{name}": f"{module}.{layer.format.stored_names[name]}"
        for module, layer in quantized_layers(model).items()
        for name in layer.part_names
        if name in layer.format.stored_names
    }
