"""How much memory is free."""

import sys
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_PROCESS_CGROUPS = Path("/proc/self/cgroup")


def is_integrated(device: torch.device) -> bool:
    """Whether it is a GPU without memory of its own, as in a Mac, a Jetson or a DGX Spark. An absent GPU is not."""
    if device.type != "cuda":
        return device.type == "mps"
    is_present = (device.index or 0) < torch.cuda.device_count() and torch.cuda.is_available()
    return is_present and bool(torch.cuda.get_device_properties(device).is_integrated)


def shares_host_memory(device: torch.device) -> bool:
    return device.type == "cpu" or is_integrated(device)


def free_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return _free_on_host()
    if device.type == "mps":  # Metal lets a process have only part of the memory
        allowed = torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
        return max(0, min(_free_on_host(), allowed))
    reusable = torch.accelerator.memory_reserved(device) - torch.accelerator.memory_allocated(device)
    if is_integrated(device):  # CUDA's figure counts the page cache as used, so it collapses after a download
        return _free_on_host() + reusable
    free, _ = torch.accelerator.get_memory_info(device)
    return free + reusable


def swap_bytes() -> int:
    """What the host can hold beyond its free memory. macOS makes swap space as it needs it."""
    return psutil.virtual_memory().total if sys.platform == "darwin" else psutil.swap_memory().free


def _free_on_host() -> int:
    return min([psutil.virtual_memory().available, *_cgroup_room()])


def _cgroup_room() -> Iterator[int]:
    """In a container the limit is the control group's. Cached files can be dropped, so they count as free."""
    try:
        groups = [line.split(":", 2) for line in _PROCESS_CGROUPS.read_text(encoding="utf-8").splitlines()]
    except OSError:
        return
    for _, controllers, name in groups:
        if controllers not in ("", "memory"):
            continue
        group = Path(name.lstrip("/"))
        is_version_1 = bool(controllers)
        limit_file = "memory.limit_in_bytes" if is_version_1 else "memory.max"
        used_key = "total_rss" if is_version_1 else "anon"
        for level in (group, *group.parents):
            folder = _CGROUP_ROOT / controllers / level
            try:
                limit = int((folder / limit_file).read_text(encoding="utf-8"))
                lines = (folder / "memory.stat").read_text(encoding="utf-8").splitlines()
                usage = dict(line.split() for line in lines)
                yield max(0, limit - int(usage[used_key]))
            except (OSError, ValueError, KeyError):  # no such group here, or its limit is "max"
                continue
