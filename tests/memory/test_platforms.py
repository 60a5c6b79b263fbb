"""Machines that are not here: integrated GPUs, Macs, Windows and a second GPU."""

import mmap
import os
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from diffusers_unified.checkpoints.header import StoredTensor
from diffusers_unified.checkpoints.hub import Repository
from diffusers_unified.loading.options import LoadOptions
from diffusers_unified.memory import available, budget, copy_streams, host_memory, reading
from diffusers_unified.memory.budget import CPU, Budget
from diffusers_unified.memory.forecast import weight_bytes_at_peak
from diffusers_unified.memory.plan import minimum_bytes, plan_from_budget, total_bytes
from diffusers_unified.parallel.devices import rank_budget
from diffusers_unified.tools.plan import read_outline
from tests import tiny

GPU, SECOND_GPU, MPS = torch.device("cuda:0"), torch.device("cuda:1"), torch.device("mps:0")


@pytest.fixture
def machine(monkeypatch):
    """The host has 1000 bytes free, and CUDA says that each GPU has 100. An argument says if a GPU is integrated."""

    def machine(*integrated):
        properties = [SimpleNamespace(is_integrated=int(flag)) for flag in integrated]
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(properties))
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties[device.index])
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
        monkeypatch.setattr(torch.accelerator, "device_count", lambda: len(properties))
        monkeypatch.setattr(torch.accelerator, "get_memory_info", lambda _: (100, 2000))
        monkeypatch.setattr(torch.accelerator, "memory_reserved", lambda _: 0)
        monkeypatch.setattr(torch.accelerator, "memory_allocated", lambda _: 0)
        monkeypatch.setattr(budget, "check_usable", lambda _: None)
        monkeypatch.setattr(available, "_free_on_host", lambda: 1000)

    return machine


@pytest.mark.parametrize(
    ("integrated", "expected"),
    [
        ([False], Budget({GPU: 80}, host=700)),
        ([True], Budget({GPU: 890})),
        ([True, True], Budget({GPU: 440, SECOND_GPU: 440})),
        ([True, False], Budget({SECOND_GPU: 80}, host=700)),
    ],
)
def test_the_hosts_memory_is_budgeted_once(machine, integrated, expected, monkeypatch):
    monkeypatch.setattr(budget, "sys", SimpleNamespace(platform="linux"))
    machine(*integrated)
    assert Budget.free(10) == expected


def test_ranks_on_integrated_gpus_split_the_hosts_memory(machine, monkeypatch):
    machine(True, True)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert rank_budget(SECOND_GPU, None, True, 10) == Budget({SECOND_GPU: 440})
    assert rank_budget(SECOND_GPU, {SECOND_GPU: 50, CPU: 20}, True, 10) == Budget({SECOND_GPU: 50}, host=20)


def test_an_integrated_gpus_budget_covers_the_read_buffers_on_both_sides(machine):
    units = read_outline(Repository(tiny.CHECKPOINTS / tiny.HUNYUAN), LoadOptions.parse("float32")).units
    machine(True)
    least = minimum_bytes(units, GPU)
    for allowed in range(least, total_bytes(units), total_bytes(units) // 9):
        plan = plan_from_budget(units, Budget({GPU: allowed}))
        on_device = plan.resident_bytes(GPU) + plan.buffers.lane_bytes + plan.device_cache
        assert on_device + plan.buffers.nbytes + plan.host_cache == allowed
        assert weight_bytes_at_peak(plan) <= allowed
    assert weight_bytes_at_peak(plan_from_budget(units, Budget({GPU: least}))) == least


@pytest.mark.parametrize(("recommended", "free"), [(700, 600), (5000, 1000), (50, 0)])
def test_a_mac_keeps_to_metals_limit(machine, recommended, free, monkeypatch):
    machine()
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: recommended)
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: 100)
    assert available.free_bytes(MPS) == free


@pytest.mark.parametrize("direct", [False, True])
def test_a_mac_reads_around_the_page_cache(direct, tmp_path, monkeypatch):
    calls, content = [], os.urandom(100)
    (tmp_path / "file").write_bytes(content)
    fcntl = SimpleNamespace(F_NOCACHE=48, fcntl=lambda _, *arguments: calls.append(arguments))
    monkeypatch.setitem(sys.modules, "fcntl", fcntl)
    monkeypatch.setattr(reading, "sys", SimpleNamespace(platform="darwin"))
    stored = StoredTensor(tmp_path / "file", 0, torch.uint8, (100,))
    reader = reading.Reader([stored.file], reading.BufferLayout(direct), 4096)
    assert bytes(reader.copy(stored, torch.empty(100, dtype=torch.uint8)).tolist()) == content
    assert calls == ([(48, 1)] if direct else [])


@pytest.mark.parametrize(("platform", "expected"), [("win32", mmap.ACCESS_DEFAULT), ("linux", mmap.ACCESS_COPY)])
def test_windows_gets_no_copy_on_write_buffer(platform, expected, monkeypatch):
    asked, real = [], mmap.mmap
    monkeypatch.setattr(host_memory, "sys", SimpleNamespace(platform=platform))
    monkeypatch.setattr(mmap, "mmap", lambda *arguments, access: asked.append(access) or real(*arguments))
    assert len(host_memory.host_bytes(4096)) == 4096
    assert asked == [expected]


def test_windows_caps_the_hosts_cache_and_says_so(machine, monkeypatch, caplog):
    machine(False)
    monkeypatch.setattr(budget, "sys", SimpleNamespace(platform="win32"))
    with caplog.at_level("INFO", budget.__name__):
        assert Budget.free(10).host == 400
    assert "40% of the free memory, because Windows" in caplog.text


def test_memory_is_locked_and_unlocked_on_the_links_gpu(monkeypatch):
    current, calls = [GPU], []

    @contextmanager
    def switch_to(device):
        current.append(device)
        yield
        current.pop()

    runtime = SimpleNamespace(
        cudaHostRegister=lambda *_: calls.append(("lock", current[-1])) or 0,
        cudaHostUnregister=lambda _: calls.append(("unlock", current[-1])),
    )
    monkeypatch.setattr(torch, "Stream", lambda _: None)
    monkeypatch.setattr(torch.cuda, "device", switch_to)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    copy_streams.copy_stream_to(SECOND_GPU).pin(host_memory.host_bytes(4096))
    assert calls == [("lock", SECOND_GPU), ("unlock", SECOND_GPU)]
