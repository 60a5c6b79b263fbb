"""A digest of everything besides the input that decides what models compute. It reads no weight's values."""

import hashlib
from collections.abc import Sequence
from functools import cache
from itertools import chain

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from ..long_context.switch import has_sparse_attention
from ..lora.access import access_to
from ..lora.choice import Layer
from ..lora.modules import moves_weights


@cache
class _OptimizerSteps:
    """Counts those of the whole process from its first use, as a fused optimizer leaves no other trace."""

    def __init__(self) -> None:
        self.count = 0
        register_optimizer_step_post_hook(self._add)

    def _add(self, *_: object) -> None:
        self.count += 1


def stamp_of(models: Sequence[nn.Module], device: torch.device) -> bytes | None:
    """None under sparse attention, where the keys and values of a beginning depend on what follows it."""
    autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
    facts: list[object] = [autocast, _OptimizerSteps().count]
    for model in models:
        facts.append(access_to(model).revision)
        has_fixed_addresses = not moves_weights(model)
        for module in model.modules():
            if has_sparse_attention(module):
                return None
            if isinstance(module, Layer):
                facts.append(_adapters_in_effect(module))
            for tensor in chain(module._parameters.values(), module._buffers.values()):
                if tensor is not None and not tensor.is_meta:
                    facts.append(_identity(tensor, has_fixed_addresses))
    return hashlib.sha256(repr(facts).encode()).digest()


def _adapters_in_effect(layer: Layer) -> object:
    state = vars(layer)
    names = [] if layer.disable_adapters else layer.active_adapters
    return [(name, state.get("scaling", {}).get(name)) for name in names], state.get("merged_adapters")


def _identity(tensor: Tensor, has_fixed_address: bool) -> object:
    """torch counts the changes that are made in place, as by `load_state_dict`. A cast moves the tensor."""
    version = None if tensor.is_inference() else tensor._version
    return version, tensor.dtype, has_fixed_address and tensor.data_ptr()
