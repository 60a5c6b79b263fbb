"""The linear layer whose weight stays packed."""

from typing import Any, cast

import torch
from torch import Tensor, nn

from ..layers.matmul import frozen_matmul
from ..native.formats import NativeFormat
from .formats import Format, Parts


class QuantizedLinear(nn.Linear):
    """Each part of its format is a frozen parameter, so it is placed, streamed and saved like any weight."""

    def __init__(self, format: Format, bias: nn.Parameter | None = None) -> None:
        nn.Module.__init__(self)
        self.format = format
        self.in_features = format.inputs
        self.out_features = format.outputs
        self.register_parameter("bias", bias)  # first: an embedder casts its input to its first parameter's dtype
        layout = format.layout()
        self.part_names = tuple(layout)
        self.streamed_parts = [name for name in layout if name not in format.resident_parts]
        self.set_parts(layout)
        native = format.native
        self._native = native if native is not None and len(native.parts) == len(layout) else None
        if format.stored_names:
            self.register_state_dict_post_hook(_use_stored_names)

    def set_parts(self, parts: Parts) -> None:
        for name, part in parts.items():
            self.register_parameter(name, nn.Parameter(part, requires_grad=False))

    @property
    def parts(self) -> dict[str, Any]:
        return {name: self._parameters[name] for name in self.part_names}

    @property
    def native_format(self) -> NativeFormat | None:
        """If one native matmul with its parameters is all that the layer does."""
        return self._native if self._parameters["bias"] is None else None

    def forward(self, inputs: Tensor) -> Tensor:
        if not inputs.is_floating_point():
            raise ValueError(
                "The model cast a quantised layer's input to the dtype of its packed weight, which destroys it. "
                "Use weights in which this layer is not quantised."
            )
        rows = inputs if inputs.ndim == 2 else inputs.reshape(-1, self.in_features)
        if not torch.is_grad_enabled():
            outputs = self.format.multiply(rows, self._parameters)  # type: ignore[arg-type]
        else:
            outputs = frozen_matmul(rows, self.parts, self.format.multiply, self.format.multiply_back)
        if inputs.ndim != 2:
            outputs = outputs.reshape(*inputs.shape[:-1], self.out_features)
        bias = self._parameters["bias"]
        return outputs if bias is None else outputs + bias

    @property
    def W_q(self) -> Tensor:
        """peft's DoRA asks a layer that has this attribute to `dequantize`. Otherwise it takes codes for weights."""
        return self.weight

    def dequantize(self) -> Tensor:
        if self.weight.is_meta:
            raise ValueError("A streamed weight cannot be read, as peft does to make a DoRA. Load the model whole.")
        return self.format.matrix(self.parts)

    def reset_parameters(self) -> None:
        pass

    def extra_repr(self) -> str:
        return repr(self.format)


def _use_stored_names(layer: QuantizedLinear, state: dict[str, Tensor], prefix: str, _metadata: object) -> None:
    for name in layer.part_names:
        stored_name = layer.format.stored_names.get(name, name)
        state[prefix + stored_name] = state.pop(prefix + name)


def replace_linear(model: nn.Module, name: str, format: Format) -> QuantizedLinear:
    """The new layer's parts are on the meta device."""
    old = cast(nn.Linear, model.get_submodule(name))
    layer = QuantizedLinear(format, old.bias).train(old.training)
    model.set_submodule(name, layer)
    return layer


def quantized_layers(model: nn.Module) -> dict[str, QuantizedLinear]:
    return {name: module for name, module in model.named_modules() if isinstance(module, QuantizedLinear)}


def stored_names(model: nn.Module) -> dict[str, str]:
    """The stored name of each parameter that a checkpoint has under another name."""
    names = {}
    for module, layer in quantized_layers(model).items():
        for part in layer.part_names:
            if part in layer.format.stored_names:
                names[f"{module}.{part}"] = f"{module}.{layer.format.stored_names[part]}"
    return names
