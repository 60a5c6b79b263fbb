"""How many bytes of weights each device may hold."""

import logging
import re
import sys
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from ..checkpoints.settings import shown
from .available import free_bytes, is_integrated, shares_host_memory

logger = logging.getLogger(__name__)

CPU = torch.device("cpu")
AUTOMATIC = ("auto", "balanced", "sequential")  # the values of `device_map` that take what is free
MAX_BYTES = 2**63 - 1
_MAX_DEVICES = 128  # torch keeps the number in a signed byte, and lets a larger one wrap round
_UNITS = {"k": 1, "m": 2, "g": 3, "t": 4}
_USABLE_SHARE = 0.9  # the rest is for fragmentation, the libraries and other programs

DeviceName = str | int | torch.device
MaxMemory = Mapping[torch.device, int]  # accelerate's `max_memory`, parsed


@dataclass(frozen=True)
class Budget:
    """The first device computes. `host` is what the CPU may hold for a GPU; None allows just read buffers."""

    devices: Mapping[torch.device, int]
    host: int | None = None
    activation_room: int = field(default=0, compare=False)  # what `free` has left on the first device

    @property
    def main(self) -> torch.device:
        return next(iter(self.devices))

    @classmethod
    def given(cls, max_memory: MaxMemory, device: torch.device | None = None) -> "Budget":
        """Every GPU that has room computes, or else the CPU. With `device`, no other does."""
        gpus = [listed for listed, size in max_memory.items() if listed != CPU and size > 0]
        if device:
            computing = [device]
        elif gpus:
            computing = gpus
        else:
            computing = [CPU]
        if computing[0] not in max_memory:
            raise ValueError(f"`max_memory` has no entry for {computing[0]}, where the model is to run. Add one.")
        devices = {listed: max_memory[listed] for listed in computing}
        if computing == [CPU]:
            return cls(devices)
        return cls(devices, host=max_memory.get(CPU) or None)

    def as_max_memory(self) -> MaxMemory:
        """The reverse of `given`."""
        return {**self.devices, CPU: self.host} if self.host else dict(self.devices)

    @classmethod
    def free(cls, activations: int, device: torch.device | None = None) -> "Budget":
        """What is free now, less the room for activations. Without `device`, every GPU is used."""
        if device:
            check_usable(device)
        usable = _usable_bytes([device] if device else _available_devices())
        most_usable = max(usable.values())
        main = next(candidate for candidate, size in usable.items() if 2 * size >= most_usable)  # not one that is busy
        reserve = min(activations, usable[main] // 2)
        if reserve < activations:
            warnings.warn(
                f"Only {format_bytes(reserve)} on {main} is left for activations, where an edit at full size may take "
                f"{format_bytes(activations)}. If memory runs out, ask for a smaller image or lower `max_memory`.",
                stacklevel=1,
            )
        devices = {main: usable[main] - reserve}
        for other, size in usable.items():
            if other != main and size > activations:
                devices[other] = size - activations
        if shares_host_memory(main):
            return cls(devices, activation_room=reserve)
        logger.info("The host's cache for %s may take %s.", main, describe_host_cache_limit())
        return cls(devices, int(free_bytes(CPU) * _pinnable_share()), reserve)


def _available_devices() -> list[torch.device]:
    """Every GPU, or else the CPU."""
    if torch.accelerator.current_accelerator(check_available=True) is None:
        return [CPU]
    return [parse_device(index) for index in range(torch.accelerator.device_count())]


def _usable_bytes(devices: list[torch.device]) -> dict[torch.device, int]:
    """Integrated GPUs count only where there is no other, and then they split the host's memory."""
    discrete = [device for device in devices if not is_integrated(device)]
    if discrete:
        return {device: int(free_bytes(device) * _USABLE_SHARE) for device in discrete}
    return {device: int(free_bytes(device) * _USABLE_SHARE) // len(devices) for device in devices}


def _pinnable_share() -> float:
    return 0.4 if sys.platform == "win32" else 0.7


def describe_host_cache_limit() -> str:
    """How much an automatic budget keeps on the host for a GPU, and why."""
    reason = "Windows locks about half at most" if sys.platform == "win32" else "locked memory cannot be swapped out"
    return f"{_pinnable_share():.0%} of the free memory, because {reason}"


def parse_max_memory(max_memory: object) -> MaxMemory:
    if not isinstance(max_memory, Mapping):
        raise TypeError(f"`max_memory` is {max_memory!r}. Give a dict, such as {{0: '20GiB', 'cpu': '48GiB'}}.")
    return {parse_device(name): parse_bytes(size) for name, size in max_memory.items() if name != "disk"}


def parse_device(name: object) -> torch.device:
    """As in accelerate, a number is a GPU."""
    number = re.fullmatch(r"(?:\w+:)?(\d+)", str(name))
    try:
        if number and int(number[1]) >= _MAX_DEVICES:
            raise ValueError
        if isinstance(name, int) or (isinstance(name, str) and name.isdecimal()):
            kind = torch.accelerator.current_accelerator()
            return torch.device(kind.type if kind else "cuda", int(name))
        device = torch.device(name)  # type: ignore[call-overload]  # torch checks the type
    except (RuntimeError, TypeError, ValueError):
        raise ValueError(
            f"{shown(name)} is not a device. Use 'auto', 'cpu', a GPU's number, or a name such as 'cuda:0'."
        ) from None
    if device.type == "cpu":
        return CPU
    if device.type == "meta":
        raise ValueError("The meta device holds no weights. Use 'auto', 'cpu' or a GPU.")
    if device.index is None:
        index = torch.accelerator.current_device_index() if torch.accelerator.is_available() else 0
        return torch.device(device.type, index)
    return device


def check_usable(device: torch.device) -> None:
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0][:100]
        raise ValueError(f"The device {device} cannot be used here ({reason}). Use 'auto' or 'cpu'.") from None


def parse_bytes(size: object) -> int:
    match = re.fullmatch(r"(\d{1,30}(?:\.\d{0,30})?(?:e\+?\d\d?)?)\s*(?:([kmgt])(i?))?b?", str(size).strip().lower())
    if not match:
        raise ValueError(f"{shown(size)} is not an amount of memory. Give bytes, or a text such as '900MB' or '24GiB'.")
    number, prefix, binary = match.groups("")
    base = 1024 if binary else 1000
    multiplier = base ** _UNITS.get(prefix, 0)
    return min(int(float(number) * multiplier), MAX_BYTES)


def format_bytes(size: float) -> str:
    for power, suffix in ((3, "GiB"), (2, "MiB"), (1, "KiB")):
        if size >= 1024**power:
            return f"{size / 1024**power:.1f} {suffix}"
    return f"{size:.0f} B"
