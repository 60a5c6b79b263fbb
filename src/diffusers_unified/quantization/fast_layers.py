"""Give a quantised model of transformers our layers, which decode on a CPU in fewer and faster calls.

They round differently, so a model that we have not quantised keeps transformers' layers, and their exact results.
"""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..layers.matmul import Linear, linear
from ..layers.norm import RMSNorm
from ..native import library
from .fast_attention import use_native_decoding
from .formats import Int4, Int8
from .layers import quantized_layers


class AdoptedRMSNorm(RMSNorm):
    original_class: type[nn.Module]

    def forward(self, hidden: Tensor) -> Tensor:
        if hidden.dtype is self.weight.dtype:
            return super().forward(hidden)
        return self.original_class.forward(self, hidden)  # each model has its own way with mixed dtypes


class RouterInputs(Tensor):
    """A router is no `nn.Linear`, but calls torch's `linear`, which takes long to set up. For these it calls ours."""

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., object],
        types: Sequence[type],
        arguments: Sequence[Any] = (),
        options: Mapping[str, object] | None = None,
    ) -> object:
        if function is nn.functional.linear and not options:
            return linear(arguments[0].as_subclass(Tensor), *arguments[1:])
        if function in (Tensor.reshape, Tensor.view):
            return super().__torch_function__(function, types, arguments, options)
        return nn.Parameter.__torch_function__(function, types, tuple(arguments), options or {})  # plain results


def _mark_router_inputs(_: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    if len(arguments) == 1 and library.takes(arguments[0]):
        return (arguments[0].as_subclass(RouterInputs),)
    return arguments


def use_fast_layers(model: nn.Module) -> None:
    """Each module keeps its parameters, its hooks and its place."""
    if not any(isinstance(layer.format, Int4 | Int8) for layer in quantized_layers(model).values()):
        return
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = Linear
        elif _is_plain_rms_norm(module):
            settings = vars(module)
            settings["original_class"] = type(module)
            settings["eps"] = settings["variance_epsilon"]
            settings["normalized_shape"] = tuple(module.get_parameter("weight").shape)
            settings["elementwise_affine"] = True
            module.__class__ = AdoptedRMSNorm
        elif type(module).__name__.endswith("TopKRouter"):
            module.register_forward_pre_hook(_mark_router_inputs)
        else:
            use_native_decoding(module)


def _is_plain_rms_norm(module: nn.Module) -> bool:
    """Found by trying it, as every model has a class of its own. Some add 1 to the weight, or take a gate."""
    epsilon = vars(module).get("variance_epsilon")
    if epsilon is None or [name for name, _ in (*module.named_parameters(), *module.named_buffers())] != ["weight"]:
        return False
    forward = type(module).forward
    shape = module.get_parameter("weight").shape
    if len(shape) != 1 or len(inspect.signature(forward).parameters) != 2:
        return False
    generator = torch.Generator().manual_seed(0)
    weight, hidden = torch.randn(2, 1, 1, *shape, generator=generator, device="cpu")
    weight = weight.flatten()
    hidden = (hidden + 1) * epsilon**0.5  # so that the mean and the epsilon both show
    probe = copy.copy(module)
    probe._parameters = {"weight": nn.Parameter(weight, requires_grad=False)}
    return torch.allclose(forward(probe, hidden), nn.functional.rms_norm(hidden, shape, weight, epsilon), atol=1e-5)
