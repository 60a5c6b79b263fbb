"""Copies from the host to the device that computes, and the order that they keep with its work."""

import warnings
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Protocol

import torch
from torch import Tensor

Event = torch.Event


class _CudaRuntime(Protocol):
    def cudaHostUnregister(self, address: int, /) -> object: ...


class CopyStream:
    """Copies that are over when they return, for a device without streams."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def pin(self, buffer: Tensor) -> None:
        """Prepare a host buffer to be copied from."""

    def mark(self) -> Event | None:
        """An event that follows all the computing that has been queued so far."""
        return None

    def drain(self) -> None:
        """Wait for all computing and copying."""

    def release_unused(self) -> None:
        """Give the device back the memory that torch holds for later tensors."""

    def copy(self, targets: Sequence[Tensor], sources: Sequence[Tensor], after: Event | None) -> Event | None:
        """Starts once `after` has passed. Returns its end."""
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)
        return None

    def compute_after(self, event: Event | None) -> None:
        """Make the computing that is queued from now on wait for the event."""


class AsyncCopyStream(CopyStream):
    """Copies on a stream of their own. The host queues a copy while the device still computes with earlier weights."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._stream = torch.Stream(device)
        self._may_lock = True

    def pin(self, buffer: Tensor) -> None:
        # Locked in place: torch's own pinned allocator rounds sizes up to powers of two and never gives memory back.
        if self.device.type == "cuda" and self._may_lock:
            runtime = torch.cuda.cudart()
            with torch.cuda.device(self.device):  # or the call would open a context on GPU 0
                status = runtime.cudaHostRegister(buffer.data_ptr(), buffer.nbytes, 0)
            if int(status):
                self._stop_locking()
                return
            # The storage is an argument only to keep the memory mapped until it has been unlocked.
            unlock = weakref.finalize(buffer, _unlock, runtime, self.device, buffer.untyped_storage())
            unlock.atexit = False

    def _stop_locking(self) -> None:
        self._may_lock = False
        with suppress(RuntimeError):  # CUDA reports the failure again at the next launch, so let that be this one
            torch.ones(1, device=self.device).add_(1)
        warnings.warn("The system will lock no more host memory, so some copies to the GPU are slower.", stacklevel=1)

    def mark(self) -> Event:
        return torch.accelerator.current_stream(self.device).record_event()

    def drain(self) -> None:
        torch.accelerator.synchronize(self.device)

    def release_unused(self) -> None:
        torch.accelerator.empty_cache()

    def copy(self, targets: Sequence[Tensor], sources: Sequence[Tensor], after: Event | None) -> Event:
        if after is not None:
            self._stream.wait_event(after)
        with self._stream:
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
        return self._stream.record_event()

    def compute_after(self, event: Event | None) -> None:
        if event is not None:
            torch.accelerator.current_stream(self.device).wait_event(event)


def _unlock(runtime: _CudaRuntime, device: torch.device, storage: torch.UntypedStorage) -> None:
    with torch.cuda.device(device):
        runtime.cudaHostUnregister(storage.data_ptr())


def copy_stream_to(device: torch.device) -> CopyStream | None:
    """None for the CPU, which computes where the weights are read."""
    if device.type == "cpu":
        return None
    return AsyncCopyStream(device) if device.type in ("cuda", "xpu") else CopyStream(device)
