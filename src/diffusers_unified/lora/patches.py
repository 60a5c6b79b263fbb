"""Run what peft's LoRA layer cannot: DoRA, LoKr, LoHa, biases and whole tensors, in any mix.

peft's layers for these read the base weight in every pass, or copy its module, which a streamed or packed weight does
not allow. A patch needs only the base layer's input and output.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from .modules import with_parameters
from .updates import Delta, moved

Join = Callable[[Tensor], Tensor]  # makes a sharded layer's output whole


@dataclass(frozen=True)
class Patch:
    """The weight becomes (weight + delta) * (1 + gain), and `bias` is added to the bias."""

    device: torch.device
    dtype: torch.dtype
    delta: Delta | None = None
    bias: Tensor | None = None
    row_gain: Tensor | None = None
    column_gain: Tensor | None = None
    gained_bias: Tensor | None = None  # row_gain * the layer's bias, which scaling the output must not add

    @property
    def is_empty(self) -> bool:
        return self.delta is None and self.bias is None

    def to(self, device: torch.device) -> "Patch":
        if device == self.device:
            return self
        return replace(moved(self, device), device=device)

    def difference(self, leaf: str, value: Tensor) -> Tensor | float:
        """What it adds to the layer's "weight" or "bias", which is given in float32."""
        patch = moved(self, value.device, torch.float32)
        if leaf == "bias":
            return 0.0 if patch.bias is None else patch.bias
        difference = 0.0 if patch.delta is None else patch.delta.dense()
        for axis, gain in enumerate((patch.row_gain, patch.column_gain)):
            if gain is not None:
                difference = difference + (value + difference) * along_axis(gain, axis, value.ndim)
        return difference

    def branch(self, layer: nn.Module, inputs: Tensor) -> Tensor | float:
        """What it adds to the layer's output, apart from what the gains make of the layer's own weight."""
        if not isinstance(layer, nn.Linear | nn.Conv2d | nn.Embedding):
            return self._through_module(layer, inputs)
        added: Tensor | float = 0.0
        if self.delta is not None:
            inputs = inputs.to(self.dtype) if inputs.is_floating_point() else inputs
            if self.column_gain is not None:
                inputs = inputs + inputs * _by_channel(layer, self.column_gain)
            added = self.delta.apply(layer, inputs)
            if self.row_gain is not None:
                added = added + added * _by_channel(layer, self.row_gain)
        if self.bias is not None:
            added = added + _by_channel(layer, self.bias)
        if self.gained_bias is not None:
            added = added - _by_channel(layer, self.gained_bias)
        return added

    def _through_module(self, layer: nn.Module, inputs: Tensor) -> Tensor:
        """A norm's output is affine in its parameters, so their change acts alone."""
        zeros = {}
        for leaf, parameter in layer.named_parameters(recurse=False):
            zeros[leaf] = torch.zeros(parameter.shape, device=self.device, dtype=self.dtype)
        changes = dict(zeros)
        if self.delta is not None:
            changes["weight"] = self.delta.dense()
        if self.bias is not None:
            changes["bias"] = self.bias
        return with_parameters(layer, changes, inputs) - with_parameters(layer, zeros, inputs)

    def is_finite(self) -> bool:
        return all(bool(tensor.isfinite().all()) for tensor in _tensors(self))


Weighted = Sequence[tuple[Patch, float]]  # each with its strength


def merged(leaf: str, value: Tensor, patches: Weighted) -> Tensor:
    """A layer's "weight" or "bias" with the patches in it. Each is a change of the same `value`, so they commute."""
    exact = value.float()
    total = exact
    for patch, strength in patches:
        total = total + strength * patch.difference(leaf, exact)
    return total.to(value.dtype)


def added_output(layer: nn.Module, inputs: Tensor, output: Tensor | None, patches: Weighted, join: Join) -> Tensor:
    """What the patches add to the layer's plain `output`. That is only needed for gains of rows."""
    branches = sum(strength * patch.branch(layer, inputs) for patch, strength in patches)
    added = join(cast(Tensor, branches))
    row_gains = [strength * patch.row_gain for patch, strength in patches if patch.row_gain is not None]
    if row_gains and output is not None:
        gain = cast(Tensor, sum(row_gains))
        if isinstance(layer, nn.Linear) and len(gain) != output.shape[-1]:
            gain = join(gain)
        added = added + output * _by_channel(layer, gain)
    return added


def unjoined(part: Tensor) -> Tensor:
    return part


class PatchedLayer(nn.Module, BaseTunerLayer):
    """A layer with patches, which peft and diffusers switch, scale and merge as they do their own adapters.

    It always wraps the base layer itself, inside peft's wrapper if there is one, so that a gain leaves other adapters'
    outputs alone.
    """

    other_param_names = ("patches", "scaling")

    def __init__(self, base_layer: nn.Module, join: Join = unjoined) -> None:
        super().__init__()
        self.base_layer = base_layer
        self.patches: dict[str, Patch] = {}
        self.scaling: dict[str, float] = {}
        self.merged_adapters: list[str] = []
        self._join = join
        self._merges: list[tuple[dict[str, Tensor], Weighted]] = []  # the parameters before each, on the host

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "base_layer":
                raise
            return getattr(self.base_layer, name)

    def forward(self, inputs: Tensor, *arguments: object, **options: object) -> Tensor:
        base = self.base_layer
        if self.disable_adapters:
            self.unmerge()
        patches = [] if self.disable_adapters else self._weighted(self.active_adapters, inputs.device)
        if not patches:
            return base(inputs, *arguments, **options)
        column_gains = [strength * patch.column_gain for patch, strength in patches if patch.column_gain is not None]
        if not column_gains:
            plain = output = base(inputs, *arguments, **options)
        else:
            gain = _by_channel(base, cast(Tensor, sum(column_gains)))
            output = base(inputs + (inputs * gain).to(inputs.dtype))
            plain = base(inputs) if any(patch.row_gain is not None for patch, _ in patches) else None
        return output + added_output(base, inputs, plain, patches, self._join).to(output.dtype)

    def _weighted(self, adapters: Sequence[str], device: torch.device) -> Weighted:
        patches = []
        for name in adapters:
            if self.scaling.get(name) and name not in self.merged_adapters and not self.patches[name].is_empty:
                self.patches[name] = self.patches[name].to(device)
                patches.append((self.patches[name], self.scaling[name]))
        return patches

    def set_scale(self, adapter: str, scale: float) -> None:
        if adapter in self.scaling:
            self.scaling[adapter] = scale

    def scale_layer(self, scale: float) -> None:
        for name in self.scaling.keys() & self.active_adapters:
            self.scaling[name] *= scale

    def unscale_layer(self, scale: float | None = None) -> None:
        for name in self.scaling.keys() & self.active_adapters:
            self.scaling[name] = 1.0 if scale is None else self.scaling[name] / scale

    @torch.no_grad()
    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        names = self.active_adapters if adapter_names is None else adapter_names
        patches = self._weighted(names, self.weight.device)
        if safe_merge and not all(patch.is_finite() for patch, _ in patches):
            raise ValueError(f"One of the adapters {names} holds NaN or infinity. Delete it.")
        if patches:
            self._merges.append((merge_in_place(self.base_layer, patches), patches))
        self.merged_adapters += [name for name in names if name in self.patches and name not in self.merged_adapters]

    @torch.no_grad()
    def unmerge(self) -> None:
        """It is exact, and keeps what another wrapper has merged or unmerged since."""
        while self._merges:
            originals, patches = self._merges.pop()
            for leaf, original in originals.items():
                parameter = self.base_layer.get_parameter(leaf)
                original = original.to(parameter.device)
                since = parameter.float() - merged(leaf, original, patches).float()
                parameter.copy_(original.float() + since)
        self.merged_adapters = []


def check_mergeable(layer: nn.Module, patches: Weighted) -> None:
    if getattr(layer, "bias", None) is None and any(patch.bias is not None for patch, _ in patches):
        raise ValueError("An adapter adds a bias to a layer that has none, so it cannot be fused. It works as it is.")


def merge_in_place(layer: nn.Module, patches: Weighted) -> dict[str, Tensor]:
    """Returns the parameters as they were, on the host: subtracting again would round differently."""
    check_mergeable(layer, patches)
    originals = {}
    for leaf, parameter in layer.named_parameters(recurse=False):
        if leaf in ("weight", "bias"):
            originals[leaf] = parameter.detach().to("cpu", copy=True)
            parameter.copy_(merged(leaf, parameter, patches))
    return originals


def along_axis(vector: Tensor, axis: int, ndim: int) -> Tensor:
    return vector.view(-1, *[1] * (ndim - axis - 1))


def _by_channel(layer: nn.Module, vector: Tensor) -> Tensor:
    """Shaped to broadcast over the layer's input or output."""
    return vector.view(-1, 1, 1) if isinstance(layer, nn.Conv2d) else vector


def _tensors(holder: Patch | Delta) -> list[Tensor]:
    tensors = []
    for value in vars(holder).values():
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, Delta):
            tensors += _tensors(value)
    return tensors
