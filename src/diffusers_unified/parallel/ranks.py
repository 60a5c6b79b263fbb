"""The processes of a job, as the groups of a device mesh."""

import atexit
import logging
import os
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh

from .config import ParallelConfig, mesh_shape
from .group import NO_OTHERS, Group

logger = logging.getLogger(__name__)

_LONG_TIMEOUT = timedelta(days=30)
_has_succeeded = False


@dataclass(frozen=True)
class Ranks:
    """By default, one process on its own."""

    tensor: Group = NO_OTHERS
    sequence: Group = NO_OTHERS
    guidance: Group = NO_OTHERS
    expert: Group = NO_OTHERS  # ranks that differ in nothing but their experts
    sequence_shards_experts: bool = False
    world: Group = NO_OTHERS
    # These carry decisions, on the CPU.
    control: Group = NO_OTHERS
    branch_control: Group = NO_OTHERS  # the ranks that work on the same guidance branches
    patient: Group = NO_OTHERS  # for waits that have no bound: a download, or a person at the keyboard

    def check_same(self, value: object, what: str) -> None:
        """Ranks that went different ways would wait for each other until the timeout."""
        values = self.control.gather_objects(value)
        different = [rank for rank, other in enumerate(values) if other != values[0]]
        if different:
            raise ValueError(f"Rank {different[0]} was given {what} than rank 0. Make the same call on every rank.")


ALONE = Ranks()


def ranks_of(model: nn.Module) -> Ranks:
    return getattr(model, "ranks", ALONE)


def refuse_if_sharded(model: nn.Module, action: str) -> None:
    if ranks_of(model).world.size > 1:
        raise ValueError(f"A pipeline on several ranks cannot {action}. Load it without `parallel_config`.")


def process_count() -> int:
    started = distributed.is_available() and distributed.is_initialized()
    return distributed.get_world_size() if started else int(os.environ.get("WORLD_SIZE", 1))


def join(config: ParallelConfig, device: torch.device) -> Ranks:
    """Starts torch.distributed from torchrun's variables, unless the caller has started it."""
    shape = mesh_shape(config, process_count())
    if process_count() == 1:
        return ALONE
    backend = _available_backend(device)
    if device.type != "cpu":
        torch.accelerator.set_device_index(device)
    if not distributed.is_initialized():
        distributed.init_process_group(backend)
        atexit.register(_leave, device)

    processes = process_count()
    timeout = timedelta(seconds=config.timeout)
    # Every rank must make its groups in this order.
    axes = dict(zip(shape, _groups(device.type, timeout, list(shape.values())), strict=True))
    (world,) = _groups(device.type, timeout, [processes])
    (control,) = _groups("cpu", timeout, [processes])
    _, branch_control = _groups("cpu", timeout, [config.guidance, processes // config.guidance])
    (patient,) = _groups("cpu", _LONG_TIMEOUT, [processes])
    logger.info("Rank %d of %d runs on %s, with %s.", world.rank, processes, device, config)
    return Ranks(
        tensor=axes["tensor"],
        sequence=axes["sequence"],
        guidance=axes["guidance"],
        expert=axes["expert"],
        sequence_shards_experts=shape["expert"] == 1 and config.expert not in (1, config.tensor),
        world=world,
        control=control,
        branch_control=branch_control,
        patient=patient,
    )


def _groups(device_type: str, timeout: timedelta, sizes: list[int]) -> list[Group]:
    """This rank's group on each axis of a mesh. An axis of one rank needs no process group."""
    shared_sizes = tuple(size for size in sizes if size > 1)
    shared = iter(_mesh_axes(distributed.group.WORLD, device_type, timeout, shared_sizes))
    return [next(shared) if size > 1 else NO_OTHERS for size in sizes]


@cache  # a group keeps a polling thread, sockets and device buffers until the job ends, so as few as possible are made
def _mesh_axes(
    world: "distributed.ProcessGroup | None", device_type: str, timeout: timedelta, sizes: tuple[int, ...]
) -> list[Group]:
    """`world` is only a key of the cache, so that a new job gets new groups."""
    # With a backend named, the mesh makes new groups, whose timeout is ours to set.
    names = tuple(map(str, range(len(sizes))))
    backends: Any = dict.fromkeys(names, distributed.get_default_backend_for_device(device_type))
    axes = init_device_mesh(device_type, sizes, mesh_dim_names=names, backend_override=backends).get_all_groups()
    for axis in axes:
        axis.set_timeout(timeout)
    return [Group.of(axis) for axis in axes]


def _available_backend(device: torch.device) -> str:
    if not distributed.is_available():
        raise ValueError("This build of torch has no torch.distributed. Run one process, or install another build.")
    backend = distributed.get_default_backend_for_device(device)
    if not distributed.is_backend_available(backend):
        raise ValueError(
            f"Ranks on {device.type} need {backend.upper()}, which this build of torch lacks. On Windows, use WSL 2. "
            "Or run one process: device_map='auto' (--device auto) spreads a model over every GPU."
        )
    return backend


def record_success() -> None:
    """Say that this rank has done all its work, so that it may wait for the others as it exits."""
    global _has_succeeded
    _has_succeeded = True


def _leave(device: torch.device) -> None:
    # Destroying a GPU's group waits for the other ranks. After a failure they are waiting for this one in a collective,
    # and torchrun would never see it die. An exit handler cannot see the exit status, so success must be recorded.
    if device.type != "cpu" and not _has_succeeded:
        return
    _mesh_axes.cache_clear()
    if distributed.is_initialized():
        distributed.destroy_process_group()
