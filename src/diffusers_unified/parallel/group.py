"""The collectives that we use, on parts of any length. A group of one rank does nothing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from ..layers.sharding_plan import share

Value = TypeVar("Value")


@dataclass(frozen=True)
class Group:
    rank: int = 0
    size: int = 1
    handle: "distributed.ProcessGroup | None" = None

    @classmethod
    def of(cls, handle: "distributed.ProcessGroup") -> "Group":
        return cls(handle.rank(), handle.size(), handle)

    def local_range(self, total: int) -> range:
        return share(total, self.rank, self.size)

    def lengths(self, total: int) -> list[int]:
        return [len(share(total, rank, self.size)) for rank in range(self.size)]

    def sum(self, part: Tensor) -> Tensor:
        """In place, if `part` is contiguous."""
        if self.size > 1:
            part = _sendable(part)
            self._run(distributed.all_reduce, part)
        return part

    def gather(self, part: Tensor, axis: int = 0, lengths: Sequence[int] | None = None) -> Tensor:
        """Every rank's part, joined along `axis`. Without `lengths` they are equally long."""
        if self.size == 1:
            return part
        lengths = lengths or [part.shape[axis]] * self.size
        missing = max(lengths) - part.shape[axis]
        if missing:
            padding_shape = list(part.shape)
            padding_shape[axis] = missing
            part = torch.cat([part, part.new_zeros(padding_shape)], axis)
        part = _sendable(part)
        parts = [torch.empty_like(part) for _ in lengths]
        self._run(distributed.all_gather, parts, part)
        unpadded = [padded.narrow(axis, 0, length) for padded, length in zip(parts, lengths, strict=True)]
        return torch.cat(unpadded, axis)

    def exchange(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """Send each rank its number of `rows`, and return those that the ranks send here."""
        if self.size == 1:
            return rows
        arrived = rows.new_empty(sum(received), *rows.shape[1:])
        self._run(distributed.all_to_all_single, arrived, _sendable(rows), list(received), list(sent))
        return arrived

    def broadcast(self, local: Tensor) -> Tensor:
        """The first rank's tensor."""
        if self.size > 1:
            local = _sendable(local) if self.rank == 0 else local.new_empty(local.shape)
            self._run(distributed.broadcast, local, group_src=0)
        return local

    def broadcast_ints(self, local: Sequence[int]) -> list[int]:
        """The first rank's numbers. The group must take CPU tensors."""
        if self.size == 1 or not local:
            return list(local)
        return self.broadcast(torch.tensor(local, dtype=torch.long, device="cpu")).tolist()

    def gather_objects(self, local: Value) -> list[Value]:
        """Every rank's value, in the order of the ranks."""
        values = [local] * self.size
        if self.size > 1:
            self._run(distributed.all_gather_object, values, local)
        return values

    def _run(self, collective: Callable[..., object], *arguments: Any, **options: Any) -> None:
        try:
            collective(*arguments, group=self.handle, **options)
        except (torch.OutOfMemoryError, torch.AcceleratorError, distributed.DistBackendError):
            raise  # NCCL starts at the first collective, and names the cause of a fault on its message's last lines
        except RuntimeError as error:  # gloo has no class of its own for a lost peer
            raise ConnectionError(
                f"Another rank has stopped, or has not answered within the timeout ({error}). "
                "See that rank's output for the cause, and start the job again."
            ) from error


NO_OTHERS = Group()


def _sendable(tensor: Tensor) -> Tensor:
    if tensor.requires_grad:
        raise ValueError(
            "A model that is divided between ranks gives no gradients. Call it under torch.no_grad(), or train it "
            "without `parallel_config`."
        )
    return tensor.contiguous()
