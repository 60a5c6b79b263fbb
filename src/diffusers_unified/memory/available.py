"""How much memory is free."""

from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


def free_bytes(device: torch.device) -> int:
    if device.type in ("cpu", "mps"):  # Apple's GPU shares the host's memory
        return min([psutil.virtual_memory().available, *_cgroup_room()])
    free, _ = torch.accelerator.get_memory_info(device)
    return free + torch.accelerator.memory_reserved(device) - torch.accelerator.memory_allocated(device)


def _cgroup_room() -> Iterator[int]:
    """In a container the limit is the control group's. Cached files can be dropped, so they count as free."""
    try:
        groups = [line.split(":", 2) for line in _OWN_CGROUPS.read_text(encoding="utf-8").splitlines()]
    except OSError:
        return
    for _, controllers, name in groups:
        if controllers not in ("", "memory"):
            continue
        own = Path(name.lstrip("/"))
        limit_file, used_key = ("memory.limit_in_bytes", "total_rss") if controllers else ("memory.max", "anon")
        for folder in (_CGROUP_ROOT / controllers / level for level in (own, *own.parents)):
            try:
                limit = int((folder / limit_file).read_text(encoding="utf-8"))
                usage = dict(map(str.split, (folder / "memory.stat").read_text(encoding="utf-8").splitlines()))
                yield max(0, limit - int(usage[used_key]))
            except (OSError, ValueError, KeyError):  # no such group here, or its limit is "max"
                continue
