"""Make adapters part of the base model, in a way that can be undone exactly."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.hooks import RemovableHandle

from .adapters import adapted_layers

logger = logging.getLogger(__name__)


class Branch:
    """A fused update of a weight that cannot take it, being packed or not in memory. It is added to the output."""

    def __init__(self, layer: LoraLayer, adapter: str, scale: float) -> None:
        self.down = layer.lora_A[adapter].weight.detach()
        self.up = layer.lora_B[adapter].weight.detach()
        self.scale = layer.scaling[adapter] * scale

    def __call__(self, base: nn.Linear | nn.Conv2d, arguments: Sequence[Tensor], output: Tensor) -> Tensor:
        self.down = self.down.to(output)
        self.up = self.up.to(output)
        inputs = arguments[0].to(output)
        if isinstance(base, nn.Linear):
            inner = functional.linear(inputs, self.down)
            return output + functional.linear(inner, self.up) * self.scale
        inner = functional.conv2d(inputs, self.down, None, base.stride, base.padding)
        return output + functional.conv2d(inner, self.up) * self.scale

    def added_to(self, weight: Tensor) -> Tensor:
        up = self.up.flatten(1).to(weight.device, torch.float32)
        down = self.down.flatten(1).to(weight.device, torch.float32)
        fused = torch.addmm(weight.flatten(1).float(), up, down, alpha=self.scale)
        return fused.view(weight.shape).to(weight.dtype)


class Fusion:
    """What has been fused into a model since it could last be undone."""

    def __init__(self) -> None:
        self.adapters: list[str] = []
        self._originals: dict[nn.Module, Tensor] = {}  # on the host: subtracting again would round differently
        self._branches: list[tuple[Any, Branch, RemovableHandle]] = []

    @torch.no_grad()
    def fuse(self, model: nn.Module, adapters: Sequence[str], scale: float) -> None:
        branches = []
        for name, layer in adapted_layers(model).items():
            for adapter in adapters:
                if adapter not in layer.lora_A:
                    continue
                branch = Branch(layer, adapter, scale)
                if not (branch.down.isfinite().all() & branch.up.isfinite().all()):
                    raise ValueError(f"An adapter holds NaN or infinity for {name}, so nothing was fused. Delete it.")
                branches.append((layer.get_base_layer(), branch))
        self.adapters += adapters
        for base, branch in branches:
            if base.weight.is_meta or not base.weight.is_floating_point():
                hook = base.register_forward_hook(branch)
                self._branches.append((base, branch, hook))
                base.fused_branches = [*getattr(base, "fused_branches", ()), branch]
            else:
                if base not in self._originals:
                    self._originals[base] = base.weight.to("cpu", copy=True)
                base.weight.copy_(branch.added_to(base.weight))
        if self._branches:
            logger.info("%d fused updates stay branches beside streamed or quantised weights.", len(self._branches))

    @torch.no_grad()
    def undo(self) -> None:
        for base, original in self._originals.items():
            base.get_parameter("weight").copy_(original)
        for base, branch, hook in self._branches:
            hook.remove()
            base.fused_branches.remove(branch)


def with_fused_branches(module: nn.Module, weight: Tensor) -> Tensor:
    """The module's weight as it must be saved."""
    for branch in getattr(module, "fused_branches", ()):
        if not weight.is_floating_point():
            raise ValueError(
                "An adapter is fused beside quantised weights, which cannot hold it. Fuse it into the original "
                "weights, save those, and then quantise."
            )
        weight = branch.added_to(weight.float())
    return weight
