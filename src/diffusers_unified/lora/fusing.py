"""Make adapters part of the base model, in a way that can be undone exactly."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .adapters import adapted_layers


class Branch:
    """A fused update of a weight that cannot take it, being packed or not in memory. It is added to the output."""

    def __init__(self, layer: Any, adapter: str, scale: float) -> None:
        self.down, self.up = (matrices[adapter].weight.detach() for matrices in (layer.lora_A, layer.lora_B))
        self.scale = layer.scaling[adapter] * scale

    def __call__(self, base: Any, arguments: Sequence[Tensor], output: Tensor) -> Tensor:
        self.down, self.up = self.down.to(output), self.up.to(output)
        inputs, functional = arguments[0].to(output), nn.functional
        if isinstance(base, nn.Linear):
            return output + functional.linear(functional.linear(inputs, self.down), self.up) * self.scale
        inner = functional.conv2d(inputs, self.down, None, base.stride, base.padding)
        return output + functional.conv2d(inner, self.up) * self.scale

    def added_to(self, weight: Tensor) -> Tensor:
        up, down = (factor.flatten(1).to(weight.device, torch.float32) for factor in (self.up, self.down))
        return torch.addmm(weight.flatten(1).float(), up, down, alpha=self.scale).view(weight.shape).to(weight.dtype)


class Fusion:
    """What has been fused into a model since it could last be undone."""

    def __init__(self) -> None:
        self.adapters: list[str] = []
        self._originals: dict[nn.Module, Tensor] = {}  # on the host: subtracting again would round differently
        self._branches: list[tuple[Any, Branch, Any]] = []

    @torch.no_grad()
    def fuse(self, model: nn.Module, adapters: Sequence[str], scale: float) -> None:
        layers = adapted_layers(model)
        branches = [
            (name, layer.get_base_layer(), Branch(layer, adapter, scale))
            for name, layer in layers.items()
            for adapter in adapters
            if adapter in layer.lora_A
        ]
        for name, _, branch in branches:
            if not (branch.down.isfinite().all() & branch.up.isfinite().all()):
                raise ValueError(f"An adapter holds NaN or infinity for {name}, so nothing was fused. Delete it.")
        self.adapters += adapters
        for _, base, branch in branches:
            if base.weight.is_meta or not base.weight.is_floating_point():
                self._branches.append((base, branch, base.register_forward_hook(branch)))
                base.fused_branches = [*getattr(base, "fused_branches", ()), branch]
            else:
                if base not in self._originals:
                    self._originals[base] = base.weight.to("cpu", copy=True)
                base.weight.copy_(branch.added_to(base.weight))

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
