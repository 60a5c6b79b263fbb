"""A rank's device, and its share of the machine's memory."""

import os
from collections.abc import Mapping
from typing import Any

import torch

from ..memory.available import is_integrated
from ..memory.budget import CPU, Budget, parse_device
from ..memory.placement import AUTOMATIC

_VISIBILITY_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK")


def rank_device(device_map: Any, max_memory: Any = None) -> torch.device:
    """The GPU with the rank's number on this machine, unless the arguments ask for something else."""
    if isinstance(device_map, Mapping) or device_map == "disk":
        raise ValueError(
            f"`device_map` is {device_map!r}, but each rank has one device. Use 'auto', 'cpu', or `max_memory` alone."
        )
    if device_map in (None, *AUTOMATIC):
        kind = torch.accelerator.current_accelerator(check_available=True)
        if kind is None or kind.type == "mps" or (max_memory is not None and Budget.given(max_memory).main == CPU):
            return CPU
        device_map = kind.type
    if not isinstance(device_map, str) or not device_map.isalpha() or parse_device(device_map) == CPU:
        return parse_device(device_map)
    rank, count = int(os.environ.get("LOCAL_RANK", 0)), torch.accelerator.device_count()
    if count == 1 and any(map(os.environ.get, _VISIBILITY_VARIABLES)):  # a launcher shows each rank only its GPU
        return torch.device(device_map, 0)
    if rank >= count:
        raise ValueError(f"This machine has {count} GPU(s), too few for its rank {rank}. Lower --nproc-per-node.")
    return torch.device(device_map, rank)


def own_memory(device: torch.device, device_map: Any, max_memory: Any, activations: int) -> Any:
    """This rank's `max_memory`. The ranks of a machine all see the same free host memory, and must share it."""
    neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if device == CPU:
        if max_memory is not None or device_map not in AUTOMATIC:
            return max_memory
        return {CPU: Budget.free(activations * neighbours, CPU).devices[CPU] // neighbours}
    if is_integrated(device):
        if max_memory is None:
            return {device: Budget.free(activations * neighbours, device).devices[device] // neighbours}
        budget = Budget.given(max_memory, device)
        return {device: budget.devices[device], CPU: budget.host or 0}
    free = Budget.free(activations if max_memory is None else 0, device)
    budget = free if max_memory is None else Budget.given(max_memory, device)
    return {device: budget.devices[device], CPU: min(budget.host or 0, (free.host or 0) // neighbours)}
