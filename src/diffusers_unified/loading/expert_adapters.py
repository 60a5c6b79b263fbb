"""peft's adapters on stacked experts (`target_parameters`), where the stack is streamed or packed.

peft adds its update to the whole stack in each pass. No such stack is in memory, so its wrapper hands the two factors
down to the layer instead.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import peft
import torch
from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..memory.device_map import DISK
from ..memory.expert_updates import ExpertUpdate
from ..memory.stacked_experts import matrices
from ..memory.state import PlaceholderParameter
from ..memory.streaming import streaming_of
from ..quantization.unstacking import PublishedExperts


class FactoredParamWrapper(ParamWrapper):
    def forward(self, x: Tensor, *arguments: Any, updates: Sequence[ExpertUpdate] = (), **options: Any) -> Tensor:
        """`updates` come from the wrappers around this one: peft nests one for each parameter."""
        if options.pop("adapter_names", None) is not None:
            raise ValueError("peft cannot mix adapters on stacked experts in a batch. Use `set_adapter` instead.")
        active = [] if self.disable_adapters else [name for name in self.active_adapters if name in self.lora_A]
        return self.base_layer(x, *arguments, updates=[*updates, *map(self._update_of, active)], **options)

    def _update_of(self, adapter: str) -> ExpertUpdate:
        down = self.get_parameter(f"lora_A.{adapter}.weight").unflatten(0, (self.num_experts, -1))
        up = self.get_parameter(f"lora_B.{adapter}.weight").unflatten(1, (-1, self.num_experts)).permute(2, 0, 1)
        return ExpertUpdate(self.parameter_name, down, up, self.scaling[adapter])


def accept_expert_adapters(model: nn.Module, device: torch.device) -> None:
    """Prepare each layer of experts that has no stack in memory. `device` computes."""
    for name, layer in model.named_modules():
        if isinstance(layer, PublishedExperts):
            layer.show_stacks(device)
        elif hasattr(layer, "expert_feed"):
            for leaf in matrices(layer):
                layer.register_parameter(leaf, PlaceholderParameter.of(layer.get_parameter(leaf), device))
        else:
            continue
        parent, _, child = name.rpartition(".")
        model.get_submodule(parent).register_forward_pre_hook(partial(_factor_wrappers, child))
    if peft.__version__.startswith("0.19."):
        _hide_conversions(model)


def _hide_conversions(model: nn.Module) -> None:
    """peft 0.19 fails on transformers' conversions of experts, with any adapter. These models need them no more."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and _has_experts(module):
            module.is_custom_code = lambda: True  # transformers lists no conversions for such a model


def _has_experts(model: nn.Module) -> bool:
    return any(hasattr(module, "expert_feed") or isinstance(module, PublishedExperts) for module in model.modules())


def keep_adapters_resident(model: PreTrainedModel) -> None:
    """transformers' `load_adapter` follows `hf_device_map`, and would leave an adapter on a "disk" module unloaded."""
    if streaming_of(model):
        model.load_adapter = partial(_load_adapter, weakref.ref(model))


def _load_adapter(reference: Callable[[], Any], *arguments: Any, **options: Any) -> object:
    model = reference()
    device_map = model.hf_device_map
    model.hf_device_map = {name: model.device if place == DISK else place for name, place in device_map.items()}
    try:
        return type(model).load_adapter(model, *arguments, **options)
    finally:
        model.hf_device_map = device_map


def _factor_wrappers(child: str, parent: nn.Module, _: object) -> None:
    """peft may wrap the layer at any time, and tells nobody, so this looks before each pass."""
    wrapper = parent.get_submodule(child)
    while isinstance(wrapper, ParamWrapper):
        if wrapper.parameter_name not in matrices(wrapper.get_base_layer()):
            raise ValueError(
                f"An adapter on the experts' {wrapper.parameter_name} needs the experts in memory. "
                "Raise `max_memory`, or leave it out of `target_parameters`."
            )
        wrapper.__class__ = FactoredParamWrapper
        wrapper = wrapper.base_layer
