"""A rank's device, and its share of the machine's memory."""

import os
from collections.abc import Mapping

import torch

from ..memory.available import is_integrated
from ..memory.budget import AUTOMATIC, CPU, Budget, MaxMemory, parse_device

_VISIBILITY_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK")


def rank_device(device_map: object, max_memory: MaxMemory | None = None) -> torch.device:
    """The GPU with the rank's number on this machine, unless the arguments ask for something else."""
    if isinstance(device_map, Mapping) or device_map == "disk":
        raise ValueError(
            f"`device_map` is {device_map!r}, but each rank has one device. Use 'auto', 'cpu', or `max_memory` alone."
        )
    if device_map in (None, *AUTOMATIC):
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        budget_is_for_cpu = max_memory is not None and Budget.given(max_memory).main == CPU
        if accelerator is None or accelerator.type == "mps" or budget_is_for_cpu:
            return CPU
        return _gpu_of_rank(accelerator.type)
    device = parse_device(device_map)
    names_no_index = isinstance(device_map, str) and device_map.isalpha()
    if names_no_index and device != CPU:
        return _gpu_of_rank(device.type)
    return device


def _gpu_of_rank(device_type: str) -> torch.device:
    rank = int(os.environ.get("LOCAL_RANK", 0))
    count = torch.accelerator.device_count()
    if count == 1 and any(map(os.environ.get, _VISIBILITY_VARIABLES)):  # a launcher shows each rank only its GPU
        return torch.device(device_type, 0)
    if rank >= count:
        raise ValueError(f"This machine has {count} GPU(s), too few for its rank {rank}. Lower --nproc-per-node.")
    return torch.device(device_type, rank)


def rank_budget(
    device: torch.device, max_memory: MaxMemory | None, automatic: bool, activation_bytes: int
) -> Budget | None:
    """The ranks of a machine all see the same free host memory, and must share it. None: all is resident."""
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    given = None if max_memory is None else Budget.given(max_memory, device)
    if device == CPU or is_integrated(device):
        if given is not None or (device == CPU and not automatic):
            return given
        shared = Budget.free(activation_bytes * local_ranks, device)
        return Budget({device: shared.devices[device] // local_ranks})

    free = Budget.free(activation_bytes if given is None else 0, device)
    budget = given or free
    host = min(budget.host or 0, (free.host or 0) // local_ranks)
    return Budget({device: budget.devices[device]}, host or None)
