"""The store alone: what it keeps, and the order of its copies."""

import errno
import mmap
import random
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from diffusers_unified.checkpoints.header import read_header
from diffusers_unified.layers.forward_batch import Stage
from diffusers_unified.memory import host_memory, reading
from diffusers_unified.memory.budget import CPU, Budget
from diffusers_unified.memory.copy_streams import CopyStream
from diffusers_unified.memory.host_memory import host_bytes
from diffusers_unified.memory.plan import plan_around
from diffusers_unified.memory.pool import Buffer
from diffusers_unified.memory.reading import BufferLayout, Reader
from diffusers_unified.memory.store import WeightStore
from diffusers_unified.memory.units import Kind, Unit, Weight

EXPERT_BYTES = 4096


@pytest.fixture
def experts(tmp_path):
    """Every value of an expert is its number."""
    save_file({f"{n:02}": torch.full((32, 32), float(n)) for n in range(64)}, tmp_path / "experts.safetensors")
    stored = sorted(read_header(tmp_path / "experts.safetensors").items())
    return [Unit(name, (Weight(name, tensor, torch.float32),), Kind.EXPERT) for name, tensor in stored]


def store_of(units, link=None, host=0, device=0, slots=8):
    plan = plan_around(units, {}, Budget({CPU: 2**30}))
    plan = replace(plan, buffers=replace(plan.buffers, slots={Kind.DENSE: 1, Kind.EXPERT: slots}))
    return WeightStore(replace(plan, host_cache=host * EXPERT_BYTES, device_cache=device * EXPERT_BYTES), link)


def use_in_turn(store, units):
    for index, unit in enumerate(units):
        yield unit, store.use(unit, units[index + 1 :], lambda: None)[0]
    store.release(Kind.EXPERT)


def misses(store, units):
    before = store.stats.misses
    assert all(weight.unique().tolist() == [int(unit.module)] for unit, weight in use_in_turn(store, units))
    return store.stats.misses - before


def test_a_scan_keeps_a_fixed_share_spread_evenly(experts):
    store = store_of(experts, host=16)
    store.ranking.enter(Stage.DENOISING)
    assert [misses(store, experts) for _ in range(3)] == [64, 48, 48]
    kept = sorted(int(unit.module) for unit in store._host.kept)
    assert max(after - before for before, after in zip([-1, *kept], [*kept, 64], strict=True)) <= 8


def test_decoding_keeps_the_most_used_through_a_scan_and_follows_a_new_topic(experts):
    store, rng = store_of(experts, host=4), random.Random(0)

    def decode(favourites, tokens):
        for _ in range(tokens):
            routed = [*rng.sample(favourites, 2), rng.choice(experts[32:])]
            store.ranking.count(routed)
            misses(store, routed)

    decode(experts[:4], 30)
    misses(store, experts)
    assert set(store._host.kept) == set(experts[:4])
    decode(experts[4:8], 90)
    assert set(store._host.kept) == set(experts[4:8])


def test_the_host_keeps_what_the_device_does_not(experts):
    store = store_of(experts, CopyStream(CPU), host=24, device=16)
    assert [misses(store, experts) for _ in range(4)][-2:] == [24, 24]
    assert not set(store._host.kept) & set(store._device.kept)


def test_making_room_on_the_device_leaves_the_hosts_cache(experts):
    store = store_of(experts, CopyStream(CPU), host=24, device=16)
    store.ranking.enter(Stage.DENOISING)
    misses(store, experts)
    misses(store, experts)
    store.free_device()
    assert store._device_pool.allocated == 0 and len(store._host.kept) == 24
    assert misses(store, experts) < 64 - 16


@pytest.mark.parametrize("link", [None, CopyStream(CPU)], ids=["host", "device"])
@pytest.mark.parametrize(("slots", "host"), [(1, 0), (2, 3), (8, 20)])
def test_experts_together_are_each_given_once_within_the_budget(experts, link, slots, host):
    store, rng = store_of(experts, link, host=host, slots=slots), random.Random(0)
    for _ in range(40):
        routed, guessed = rng.sample(experts[:32], rng.choice([1, 8, 12])), rng.sample(experts[32:], rng.choice([0, 9]))
        kept, groups = {unit for unit in routed if store.keeps(unit)}, []
        store.ranking.count(routed)
        for group in store.use_together(routed, guessed):
            assert all(weights[0].unique().tolist() == [int(unit.module)] for unit, weights in group.items())
            groups.append(set(group))
        assert sum(map(len, groups)) == len(routed) and set.union(*groups) == set(routed)
        assert link or not kept or groups[0] == kept
        next(store.use_together(guessed or routed, ()))  # a caller that stops half way
    assert store._host_pool.peak <= (slots + host) * EXPERT_BYTES
    assert store._device_pool.peak <= slots * EXPERT_BYTES


def test_buffers_are_reused(experts, monkeypatch):
    store = store_of(experts, host=8)
    misses(store, experts)
    monkeypatch.delattr(mmap, "mmap")
    assert misses(store, experts) == 56


class Event:
    def __init__(self, future, skip=False):
        self.future = future
        self.synchronize = (lambda: None) if skip else future.result


class DelayedLink(CopyStream):
    """A stand-in for a GPU: a copy stream and a compute stream, which both lag behind the host."""

    def __init__(self, seed, fault=None):
        self.copying, self.computing = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self.rng, self.fault = random.Random(seed), fault

    def compute(self, work):
        delay = self.rng.choice([0, 0, 0.003])
        return self.computing.submit(lambda: time.sleep(delay) or work())

    def mark(self):
        return Event(self.computing.submit(lambda: None))

    def copy(self, targets, sources, after):
        def work(delay):
            if after and self.fault != "overwrites what is being computed with":
                after.synchronize()
            time.sleep(delay)
            CopyStream.copy(self, targets, sources, None)

        done = self.copying.submit(work, self.rng.choice([0, 0, 0.002]))
        return Event(done, skip=self.fault == "lets the source be refilled")

    def compute_after(self, event):
        if self.fault != "computes before the copy has ended":
            self.computing.submit(event.future.result)


def wrong_uses(experts, link, seed, **caches):
    store, rng, checks = store_of(experts, link, **caches), random.Random(seed), []
    for _ in range(8):
        routed = rng.sample(experts, rng.choice([3, 30]))
        store.ranking.count(routed)
        for unit, weight in use_in_turn(store, routed):
            checks.append(link.compute(lambda unit=unit, weight=weight: bool((weight != int(unit.module)).any())))
    assert store._device_pool.peak <= store._device_pool.limit
    assert store._host_pool.peak <= store._host_pool.limit
    return sum(check.result() for check in checks)


@pytest.mark.parametrize("caches", [{}, {"device": 5}, {"host": 5}, {"host": 20, "device": 5}], ids=str)
@pytest.mark.parametrize("seed", range(3))
def test_no_buffer_is_refilled_before_its_last_use_has_ended(experts, seed, caches):
    assert wrong_uses(experts, DelayedLink(seed), seed, **caches) == 0


@pytest.mark.parametrize(
    "fault",
    ["overwrites what is being computed with", "lets the source be refilled", "computes before the copy has ended"],
)
def test_that_check_catches_a_missing_wait(experts, fault):
    assert any(wrong_uses(experts, DelayedLink(seed, fault), seed) for seed in range(10))


@pytest.mark.parametrize("direct", [False, True])
@pytest.mark.parametrize("seed", range(10))
def test_reads_at_any_offset_length_and_dtype(tmp_path, seed, direct):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    values = torch.randn(rng.randint(1, 9), rng.randint(1, 3000)).to(rng.choice([torch.bfloat16, torch.float32]))
    offset, dtype = rng.choice([0, 8, 4093, 4096, 5002]), rng.choice([torch.bfloat16, torch.float32])
    (file := tmp_path / "raw").write_bytes(bytes(offset) + values.view(torch.uint8).numpy().tobytes())
    weight = Weight("w", reading.StoredTensor(file, offset, values.dtype, tuple(values.shape)), dtype)
    unit, layout = Unit("w", (weight, weight), Kind.DENSE), BufferLayout(direct)
    for view in Reader([file], layout, 4096).fill(unit, Buffer(host_bytes(layout.size(unit)))):
        assert torch.equal(view, values.to(dtype))


@pytest.mark.skipif(not hasattr(mmap, "MADV_HUGEPAGE"), reason="needs huge pages")
def test_a_large_buffer_starts_on_a_huge_page():
    buffer = host_bytes(3 * 2**20 + 8192)
    assert (len(buffer), buffer.data_ptr() % 2**21, int(buffer.fill_(1).sum())) == (3 * 2**20 + 8192, 0, len(buffer))


@pytest.mark.parametrize("hindrance", ["refused", "unknown", "short"])
def test_reads_where_direct_ones_are_not_to_be_had(experts, hindrance, monkeypatch):
    class Awkward(reading.FileIO):
        def readinto(self, target):
            if hindrance == "refused" and reader._direct:
                raise OSError(errno.EINVAL, "Invalid argument")
            return super().readinto(target[:1000])

    monkeypatch.setattr(reading, "FileIO", Awkward)
    if hindrance == "unknown":
        monkeypatch.delattr(reading.os, "O_DIRECT", raising=False)
        monkeypatch.setattr(host_memory, "_HAS_HUGE_PAGES", False)
        monkeypatch.delattr(mmap, "MADV_HUGEPAGE", raising=False)
    layout = BufferLayout(direct=hindrance != "short")
    reader = Reader([experts[7].weights[0].stored.file], layout, 4096)
    assert reader.fill(experts[7], Buffer(host_bytes(layout.size(experts[7]))))[0].unique().tolist() == [7]
