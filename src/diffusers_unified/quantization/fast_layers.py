"""Give a quantised model of transformers our linear layers and norms, which decode in fewer and faster calls.

They round differently, so a model that we have not quantised keeps transformers' layers, and their exact results.
"""

import copy
import inspect

import torch
from torch import Tensor, nn

from ..layers.matmul import Linear
from ..layers.norm import RMSNorm
from .formats import Int4, Int8
from .layers import quantized_layers


class AdoptedRMSNorm(RMSNorm):
    original_class: type[nn.Module]

    def forward(self, hidden: Tensor) -> Tensor:
        if hidden.dtype is self.weight.dtype:
            return super().forward(hidden)
        return self.original_class.forward(self, hidden)  # each model has its own way with mixed dtypes


def use_fast_layers(model: nn.Module) -> None:
    """Each module changes its class, and so keeps its parameters, its hooks and its place."""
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
