"""How a job on GPUs starts and ends, with torch.distributed mocked."""

import argparse

import pytest
import torch
from torch import distributed

from diffusers_unified import ParallelConfig
from diffusers_unified.cli.main import run_command
from diffusers_unified.parallel import ranks
from diffusers_unified.parallel.devices import rank_device
from diffusers_unified.parallel.group import Group

GPU = torch.device("cuda:0")


@pytest.mark.parametrize("error", [None, ValueError("bad"), torch.OutOfMemoryError("out of memory"), KeyboardInterrupt])
def test_a_rank_waits_for_the_others_at_exit_only_after_success(error, monkeypatch):
    def command(_):
        ranks.join(ParallelConfig(tensor=2), GPU)
        if error:
            raise error

    at_exit, started, destroyed = [], [], []
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(ranks, "_has_succeeded", False)
    monkeypatch.setattr(ranks.atexit, "register", lambda *call: at_exit.append(call))
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda _: None)
    monkeypatch.setattr(distributed, "is_backend_available", lambda _: True)
    monkeypatch.setattr(distributed, "init_process_group", started.append)
    monkeypatch.setattr(distributed, "destroy_process_group", lambda: destroyed.append(True))
    monkeypatch.setattr(ranks, "init_device_mesh", lambda *_, **__: argparse.Namespace(get_all_groups=lambda: [Axis()]))
    try:
        status = run_command(argparse.Namespace(run=command, verbose=False))
    finally:
        ranks._mesh_axes.cache_clear()
    monkeypatch.setattr(distributed, "is_initialized", lambda: True)
    ((handler, *arguments),) = at_exit
    handler(*arguments)
    assert started == ["nccl"]
    assert (status == 0) == bool(destroyed) == (error is None)


class Axis:
    def rank(self):
        return 0

    def size(self):
        return 2

    def set_timeout(self, timeout):
        pass


@pytest.mark.parametrize(
    ("raised", "expected"),
    [(distributed.DistBackendError,) * 2, (torch.AcceleratorError,) * 2, (RuntimeError, ConnectionError)],
)
def test_a_collectives_error_keeps_its_cause(raised, expected, monkeypatch):
    def fail(*_, **__):
        raise raised("NCCL error\nLast error:\nDuplicate GPU detected")

    monkeypatch.setattr(distributed, "all_reduce", fail)
    with pytest.raises(expected, match="Duplicate GPU detected"):
        Group(0, 2).sum(torch.ones(1))


def test_a_torch_without_nccl_is_refused_by_name(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(distributed, "is_backend_available", lambda backend: backend == "gloo")
    with pytest.raises(ValueError, match=r"need NCCL.*Windows"):
        ranks.join(ParallelConfig(tensor=2), GPU)


def test_a_rank_that_is_shown_only_its_gpu_takes_that_one(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    monkeypatch.setattr("os.environ", {"LOCAL_RANK": "3", "CUDA_VISIBLE_DEVICES": "3"})
    assert rank_device("auto") == GPU
    monkeypatch.setattr("os.environ", {"LOCAL_RANK": "3"})
    with pytest.raises(ValueError, match="Lower --nproc-per-node"):
        rank_device("auto")
