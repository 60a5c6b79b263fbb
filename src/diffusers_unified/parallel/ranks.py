"""The processes of a job, as the groups of a device mesh."""

import atexit
import os
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any

import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh

from .config import ParallelConfig, mesh_shape
from .group import NO_OTHERS, Group

_PATIENCE = timedelta(days=30)


@dataclass(frozen=True)
class Ranks:
    """By default, one process on its own."""

    tensor: Group = NO_OTHERS
    sequence: Group = NO_OTHERS
    guidance: Group = NO_OTHERS
    expert: Group = NO_OTHERS  # ranks that differ in nothing but their experts
    sequence_divides_experts: bool = False
    world: Group = NO_OTHERS
    # These carry decisions, on the CPU.
    control: Group = NO_OTHERS
    branch_control: Group = NO_OTHERS  # the ranks that work on the same guidance branches
    patient: Group = NO_OTHERS  # for waits that have no bound: a download, or a person at the keyboard

    def check_same(self, value: object, what: str) -> None:
        """Ranks that went different ways would wait for each other until the timeout."""
        values = self.control.every_value(value)
        if different := [rank for rank, own in enumerate(values) if own != values[0]]:
            raise ValueError(f"Rank {different[0]} was given {what} than rank 0. Make the same call on every rank.")


ALONE = Ranks()


def ranks_of(model: Any) -> Ranks:
    return getattr(model, "ranks", ALONE)


def process_count() -> int:
    started = distributed.is_available() and distributed.is_initialized()
    return distributed.get_world_size() if started else int(os.environ.get("WORLD_SIZE", 1))


def join(config: ParallelConfig, device: torch.device) -> Ranks:
    """Starts torch.distributed from torchrun's variables, unless the caller has started it."""
    mesh_shape(config, process_count())
    if process_count() == 1:
        return ALONE
    if device.type != "cpu":
        torch.accelerator.set_device_index(device)
    if not distributed.is_initialized():
        distributed.init_process_group(distributed.get_default_backend_for_device(device))
        atexit.register(_leave)
    return _ranks(config, device.type, distributed.group.WORLD)


@cache  # groups hold sockets and device buffers until the job ends, so pipelines share them
def _ranks(config: ParallelConfig, device_type: str, world: Any) -> Ranks:
    shape = mesh_shape(config, world.size())
    backend, timeout = distributed.get_default_backend_for_device(device_type), timedelta(seconds=config.timeout)

    patient = Group.of(distributed.new_group(timeout=_PATIENCE, backend="gloo"))
    # With a backend named, the mesh makes new groups, whose timeout is ours to set.
    backends: Any = dict.fromkeys(shape, backend)
    mesh = init_device_mesh(device_type, (*shape.values(),), mesh_dim_names=(*shape,), backend_override=backends)
    axes = {name: mesh.get_group(name) for name in shape}
    for axis in axes.values():
        axis.set_timeout(timeout)
    by_branch = mesh.mesh.flatten(1).tolist()
    return Ranks(
        tensor=Group.of(axes["tensor"]),
        sequence=Group.of(axes["sequence"]),
        guidance=Group.of(axes["guidance"]),
        expert=Group.of(axes["expert"]),
        sequence_divides_experts=shape["expert"] == 1 and config.expert not in (1, config.tensor),
        world=Group.of(distributed.new_group(timeout=timeout, backend=backend)),
        control=Group.of(distributed.new_group(timeout=timeout, backend="gloo")),
        branch_control=Group.of(distributed.new_subgroups_by_enumeration(by_branch, timeout, "gloo")[0]),
        patient=patient,
    )


def _leave() -> None:
    _ranks.cache_clear()
    if distributed.is_initialized():
        distributed.destroy_process_group()
