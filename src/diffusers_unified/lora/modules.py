"""A model's modules and weights as they are without adapters, wherever the weights are kept."""

import copy
from collections.abc import Iterator, Mapping
from typing import cast

import torch
from accelerate.utils import align_module_device
from diffusers.utils.torch_utils import unwrap_module
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn

from ..memory.streaming import read_streamed
from ..parallel.sharding import shard_of
from ..quantization.layers import QuantizedLinear


def base_model(model: nn.Module) -> nn.Module:
    """Without the wrappers of torch.compile and peft, which add a prefix to every name."""
    model = unwrap_module(model)
    return model.get_base_model() if isinstance(model, PeftModel) else model


def base_modules(model: nn.Module, prefix: str = "") -> dict[str, nn.Module]:
    """The modules that have a weight, under the names that they have without adapters."""
    modules = {}
    for name, child in model.named_children():
        while isinstance(child, BaseTunerLayer | ModulesToSaveWrapper):
            child = child.base_layer if isinstance(child, BaseTunerLayer) else child.original_module
        if isinstance(getattr(child, "weight", None), Tensor):
            modules[prefix + name] = child
        modules |= base_modules(child, f"{prefix}{name}.")
    return modules


def holds_adapters(parent: nn.Module, child: nn.Module) -> bool:
    """Whether the child is one of the dicts in which peft keeps a part of each adapter."""
    return isinstance(child, nn.ModuleDict | nn.ParameterDict) and isinstance(parent, BaseTunerLayer)


def outer_modules(model: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """As `named_modules`, without the adapters' own, so that it takes no longer with many adapters than with one."""
    yield name, model
    for child_name, child in model.named_children():
        if not holds_adapters(model, child):
            yield from outer_modules(child, f"{name}.{child_name}" if name else child_name)


def moves_weights(model: nn.Module) -> bool:
    """Whether it has hooks of accelerate or diffusers, which offload or cast its weights in place as it runs."""
    for _, module in outer_modules(model):
        registry = vars(module).get("_diffusers_hook")  # a call of FLUX.1 leaves an empty one
        if "_hf_hook" in vars(module) or (registry and registry.hooks):
            return True
    return False


def whole_modules(model: nn.Module) -> dict[str, nn.Module]:
    """As `base_modules`, but of the whole model if this is one rank's part. Adapters are checked against these."""
    shard = shard_of(model)
    if shard is None:
        return base_modules(model)
    return {name: module for name, module in shard.modules.items() if isinstance(getattr(module, "weight", 0), Tensor)}


def weight_shape(module: nn.Module) -> tuple[int, ...]:
    if isinstance(module, nn.Linear):  # its weight may be packed, and then has another shape
        return (module.out_features, module.in_features)
    return tuple(module.get_parameter("weight").shape)


def is_packed(module: nn.Module) -> bool:
    return isinstance(module, QuantizedLinear) or not module.get_parameter("weight").is_floating_point()


def holds_plain_weights(module: nn.Module) -> bool:
    """Whether an adapter can be added to them in place. FP8 would round it away."""
    return not is_packed(module) and not any(weight.is_meta or weight.itemsize == 1 for weight in module.parameters())


def compute_dtype(model: nn.Module, module: nn.Module) -> torch.dtype:
    dtype = module.get_parameter("weight").dtype
    return cast(torch.dtype, model.dtype) if is_packed(module) or dtype.itemsize == 1 else dtype


def with_parameters(module: nn.Module, parameters: Mapping[str, Tensor], inputs: Tensor) -> Tensor:
    """The module's output if it had these parameters. Its hooks, which would put its own in place, do not run."""
    twin = copy.copy(module)
    twin._parameters = {**module._parameters, **parameters}  # type: ignore[dict-item]
    return type(module).forward(twin, inputs)


@torch.no_grad()
def read_weights(model: nn.Module, name: str, module: nn.Module, device: torch.device) -> tuple[Tensor, Tensor | None]:
    """The weight and the bias that the module computes with, in float32."""
    parameters = {}
    for leaf, parameter in module.named_parameters(recurse=False):
        stored = read_streamed(model, f"{name}.{leaf}")
        if stored is None:
            with align_module_device(module):
                stored = getattr(module, leaf).detach()
        parameters[leaf] = stored.to(device, parameter.dtype)
    bias = parameters.get("bias")
    if isinstance(module, QuantizedLinear):
        weight = module.format.matrix(parameters)
    elif is_packed(module):  # in a layout that only the layer knows, so it is asked
        inputs = weight_shape(module)[1]
        basis = torch.eye(inputs + 1, inputs, device=device, dtype=compute_dtype(model, module))
        outputs = with_parameters(module, parameters, basis).float()
        bias = outputs[-1]
        weight = (outputs[:-1] - bias).T
    else:
        weight = parameters["weight"]
    weight = weight.float()
    bias = None if bias is None else bias.float()
    for branch in getattr(module, "fused_branches", ()):
        weight = branch.added_to("weight", weight)
        bias = None if bias is None else branch.added_to("bias", bias)
    return weight, bias
