"""The forms in which adapters store the change of a weight."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

_Holder = TypeVar("_Holder")


class Delta(ABC):
    """What is added to a weight, without the weight itself, which may be streamed or packed."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """That of the weight."""

    @abstractmethod
    def dense(self) -> Tensor: ...

    @abstractmethod
    def select(self, axis: int, channels: Tensor) -> "Delta":
        """The change of just these outputs (`axis` 0) or inputs (1) of a layer."""

    def apply(self, layer: nn.Module, inputs: Tensor) -> Tensor:
        """What it adds to the layer's output."""
        return _run(layer, inputs, self.dense())


@dataclass(frozen=True)
class DenseUpdate(Delta):
    difference: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.difference.shape)

    def dense(self) -> Tensor:
        return self.difference

    def select(self, axis: int, channels: Tensor) -> "DenseUpdate":
        return DenseUpdate(take(self.difference, axis, channels))


@dataclass(frozen=True)
class LowRankUpdate(Delta):
    """LoRA: alpha / rank * up @ down"""

    down: Tensor
    up: Tensor
    alpha: float

    @property
    def rank(self) -> int:
        return len(self.down)

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.up), *self.down.shape[1:])

    def dense(self) -> Tensor:
        return (self.scale * self.up.flatten(1) @ self.down.flatten(1)).view(self.shape)

    def select(self, axis: int, channels: Tensor) -> "LowRankUpdate":
        if axis == 0:
            return replace(self, up=take(self.up, 0, channels))
        return replace(self, down=take(self.down, 1, channels))

    def apply(self, layer: nn.Module, inputs: Tensor) -> Tensor:
        if isinstance(layer, nn.Embedding):
            return self.up[inputs] @ self.down * self.scale
        project = functional.conv2d if isinstance(layer, nn.Conv2d) else functional.linear
        return project(_run(layer, inputs, self.down), self.up) * self.scale


@dataclass(frozen=True)
class HadamardUpdate(Delta):
    """LoHa: two low-rank matrices, multiplied entry by entry."""

    first: LowRankUpdate
    second: LowRankUpdate

    @property
    def shape(self) -> tuple[int, ...]:
        return self.first.shape

    def dense(self) -> Tensor:
        return self.first.dense() * self.second.dense()

    def select(self, axis: int, channels: Tensor) -> "HadamardUpdate":
        return HadamardUpdate(self.first.select(axis, channels), self.second.select(axis, channels))


@dataclass(frozen=True)
class KroneckerUpdate(Delta):
    """LoKr: kron(small, large). No factors give just a part of it, so a part is kept as `rows` and `columns`."""

    small: Tensor
    large: Delta
    rows: Tensor | None = None
    columns: Tensor | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        outputs, inputs, *kernel = self.large.shape
        outputs = outputs * self.small.shape[0] if self.rows is None else len(self.rows)
        inputs = inputs * self.small.shape[1] if self.columns is None else len(self.columns)
        return (outputs, inputs, *kernel)

    def dense(self) -> Tensor:
        large = self.large.dense()
        small = self.small.reshape(*self.small.shape, *[1] * (large.ndim - 2))
        whole = torch.kron(small.contiguous(), large.contiguous())
        whole = whole if self.rows is None else whole[self.rows]
        return whole if self.columns is None else whole[:, self.columns]

    def select(self, axis: int, channels: Tensor) -> "KroneckerUpdate":
        if axis == 0:
            return replace(self, rows=channels if self.rows is None else take(self.rows, 0, channels))
        return replace(self, columns=channels if self.columns is None else take(self.columns, 0, channels))

    def apply(self, layer: nn.Module, inputs: Tensor) -> Tensor:
        if not isinstance(layer, nn.Linear):
            return super().apply(layer, inputs)
        groups = self.small.shape[1]
        if self.columns is not None:
            padded = inputs.new_zeros(*inputs.shape[:-1], groups * self.large.shape[1])
            inputs = padded.index_copy(-1, self.columns, inputs)
        grouped = self.large.apply(layer, inputs.unflatten(-1, (groups, -1)))
        outputs = (self.small @ grouped).flatten(-2)
        return outputs if self.rows is None else outputs[..., self.rows]


@dataclass(frozen=True)
class Magnitude:
    """DoRA: the lengths that the changed weight's rows (`axis` 0) or columns (1) are scaled to."""

    lengths: Tensor
    axis: int
    shared_by: tuple[str, ...]  # any layers that its trainer had as one, so that a column runs through them all


@dataclass(frozen=True)
class LayerUpdate:
    """All that an adapter's file says of one module."""

    delta: Delta | None = None
    bias_difference: Tensor | None = None
    magnitude: Magnitude | None = None
    weight: Tensor | None = None  # in place of the module's
    bias: Tensor | None = None
    initialization: str | None = None  # "pissa" or "olora", which took the first `delta` out of the weight

    @property
    def plain_lora(self) -> LowRankUpdate | None:
        """Its delta, if that is a LoRA and there is nothing else."""
        others = (self.bias_difference, self.magnitude, self.weight, self.bias, self.initialization)
        if isinstance(self.delta, LowRankUpdate) and all(other is None for other in others):
            return self.delta
        return None

    def select(self, axis: int, channels: Tensor) -> "LayerUpdate":
        """The update of just these outputs (`axis` 0) or inputs (1)."""
        changes: dict[str, Any] = {}
        if self.delta is not None:
            changes["delta"] = self.delta.select(axis, channels)
        if self.magnitude is not None and self.magnitude.axis == axis:
            changes["magnitude"] = replace(self.magnitude, lengths=take(self.magnitude.lengths, 0, channels))
        for name in ("weight", "bias", "bias_difference"):
            tensor = getattr(self, name)
            if tensor is not None and tensor.ndim > axis:
                changes[name] = take(tensor, axis, channels)
        return replace(self, **changes)


def take(tensor: Tensor, axis: int, channels: Tensor) -> Tensor:
    return tensor.index_select(axis, channels.to(tensor.device))


def moved(holder: _Holder, device: torch.device | str | int, dtype: torch.dtype | None = None) -> _Holder:
    """A copy of one of these dataclasses with its tensors on the device. Indexes keep their dtype."""
    changes: dict[str, Any] = {}
    for field in fields(holder):  # type: ignore[arg-type]
        value = getattr(holder, field.name)
        if isinstance(value, Tensor):
            changes[field.name] = value.detach().to(device=device, dtype=dtype if value.is_floating_point() else None)
        elif isinstance(value, Delta):
            changes[field.name] = moved(value, device, dtype)
    return replace(holder, **changes)  # type: ignore[type-var]


def _run(layer: nn.Module, inputs: Tensor, weight: Tensor) -> Tensor:
    """The layer's operation, with another weight and no bias."""
    if isinstance(layer, nn.Conv2d):
        return functional.conv2d(inputs, weight, None, layer.stride, layer.padding, layer.dilation, layer.groups)
    if isinstance(layer, nn.Embedding):
        return functional.embedding(inputs, weight)
    return functional.linear(inputs, weight)
