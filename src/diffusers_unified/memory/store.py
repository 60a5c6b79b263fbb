"""Bring each streamed unit to the device when it is needed: from the device's cache, the host's, or the checkpoint."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NoReturn

import torch
from torch import Tensor

from ..forking import ForkSafeLock
from .copy_streams import CopyStream
from .host_memory import HostArena
from .plan import PlacementPlan
from .pool import Buffer, Pool
from .ranking import Ranking
from .reading import Reader
from .stats import StreamingStats
from .streamed_tensor import StreamedTensor
from .tier import Loaded, Tier
from .units import Kind, Unit, Weight

LOOKAHEAD = 32  # units, so that a long cached stretch is not searched at every use
_PINNED_VALUE = 1e12
_THREAD_NAME = "diffusers-unified-reader"


@dataclass
class _Use:
    """The unit being computed with. `on_host` and `on_device` are the copies that no tier has been offered yet."""

    unit: Unit
    unbind: Callable[[], None]
    on_host: Loaded | None = None
    on_device: Loaded | None = None
    weights: list[Tensor] = field(default_factory=list)


@dataclass
class _Lane:
    """Units that are used one at a time. An expert may be used inside a dense layer, so each kind has a lane."""

    slots: int  # buffers: one for the unit in use, and the others for reading ahead
    reading: dict[Unit, tuple[Buffer, Future[list[Tensor]]]] = field(default_factory=dict)
    copying: dict[Unit, Loaded] = field(default_factory=dict)  # to the device, ahead of their use
    current: _Use | None = None
    # The units that were used with gradients on, latest first.
    recent: deque[Unit] = field(default_factory=lambda: deque(maxlen=LOOKAHEAD))


class WeightStore:
    """One thread at a time may use it: hold `lock`. Other threads only read files into buffers."""

    def __init__(self, plan: PlacementPlan, copy_stream: CopyStream | None) -> None:
        self.plan = plan
        self.copy_stream = copy_stream or CopyStream(plan.device)
        self.has_device = copy_stream is not None  # one that computes, apart from the host
        self.lock = ForkSafeLock()
        self.ranking = Ranking(plan.cacheable)
        files = (weight.stored.file for unit in plan.streamed for weight in unit.weights)
        self.reader = Reader(files, plan.buffers.layout, plan.buffers.staging)
        self._threads = _reading_threads(plan)
        self._process = os.getpid()
        self._closed = False
        self.computes_beside_device = False  # the CPU is multiplying experts, though there is a device
        self._stats = StreamingStats()
        self._ranked_epoch: int = self.ranking.epoch
        self._arena = HostArena()
        self._host_pool = Pool(plan.host_cache + plan.buffers.lane_bytes, self._new_host_buffer)
        self._device_pool = Pool(plan.device_cache + plan.buffers.lane_bytes, self._new_device_buffer, rotation=2)
        self._init_bookkeeping()

    def __reduce__(self) -> NoReturn:
        raise ValueError("A model whose weights are streamed cannot be copied or pickled. Load it a second time.")

    @property
    def stats(self) -> StreamingStats:
        on_host = self._host_pool.peak + self.plan.buffers.staging_bytes
        held = self._device_pool.peak if self.has_device else on_host
        return replace(self._stats, peak_bytes=self.plan.resident_bytes(self.plan.device) + held)

    @property
    def computes_on_host(self) -> bool:
        return self.computes_beside_device or not self.has_device

    @contextmanager
    def computing_on_host(self) -> Iterator[None]:
        """Meanwhile, units are given in host memory. Do not ask for one that only the device keeps."""
        self.computes_beside_device = True
        try:
            yield
        finally:
            self.computes_beside_device = False

    def keeps(self, unit: Unit) -> bool:
        return unit in self._host.kept or unit in self._device.kept

    def keeps_on_device(self, unit: Unit) -> bool:
        return unit in self._device.kept

    def best_for_device(self, units: Sequence[Unit]) -> Unit | None:
        """The most valuable of them, if the device's cache would keep it."""
        self._follow_ranking()
        best = max(units, key=self.ranking.value, default=None)
        return best if best and self._device.may_keep(best, self.reader.layout_of(best).size) else None

    @property
    def loan_in_use(self) -> int:
        """Negative while the device's buffers take less than was planned."""
        return self._device_pool.allocated - self.plan.device_cache - self.plan.buffers.lane_bytes

    def set_loan(self, size: int) -> None:
        """Let the device's cache have this many bytes more than was planned. No unit may be in use."""
        was_lent = self._device.capacity > self.plan.device_cache
        if not size and not was_lent:
            return
        self.release_all()
        self._mid_update = True
        self._follow_ranking()
        self._device.resize(self.plan.device_cache + size)
        self._device_pool.resize(self._device.capacity + self.plan.buffers.lane_bytes)
        if was_lent != bool(size):
            self._host.rank_again()
            self.copy_stream.release_unused()  # or buffers would be cut out of the activations' blocks, and pin them
        self._mid_update = False

    def use(self, unit: Unit, upcoming: Sequence[Unit], unbind: Callable[[], None]) -> list[Tensor]:
        """The unit's weights, good until `release` or the next use of its kind, when `unbind` is called."""
        weights = self._use(unit, upcoming, unbind)
        if not torch.is_grad_enabled():
            return weights
        recent = self._lanes[unit.kind].recent
        earlier = tuple(recent)  # the backward pass will need them in this order
        recent.appendleft(unit)
        streamed: list[Tensor] = []
        for index, weight in enumerate(weights):
            refetch = partial(self._refetch, unit, earlier, index)
            streamed.append(StreamedTensor.of(weight, refetch))
        return streamed

    def use_together(self, experts: Sequence[Unit], upcoming: Sequence[Unit]) -> Iterator[dict[Unit, list[Tensor]]]:
        """Groups of these experts of one layer, each good until the next is asked for. Not for use with gradients.

        On the host, those that are kept come first while the others are read, and then the others as they arrive.
        """
        if not self.computes_on_host:
            for position, unit in enumerate(experts, start=1):
                yield {unit: self._use(unit, [*experts[position:], *upcoming], lambda: None)}
            self.release(Kind.EXPERT)
            return
        lane = self._begin_update(experts[0])
        kept = self._host.kept
        group = {unit: kept[unit].weights for unit in experts if unit in kept}
        missing = [unit for unit in experts if unit not in kept]
        self._stats.hits += len(group)
        self._stats.misses += len(missing)
        self._read_ahead(lane, [*missing, *upcoming])
        self._mid_update = False
        if group:
            yield group
        while missing:
            self._mid_update = True
            group = self._await_reads(lane, missing)
            self._mid_update = False
            yield group
            self._mid_update = True
            self._follow_ranking()
            for unit, weights in group.items():
                buffer, _ = lane.reading.pop(unit)
                self._host.offer(unit, Loaded(buffer, weights))
                missing.remove(unit)
            self._read_ahead(lane, [*missing, *upcoming])
            self._mid_update = False

    def _refetch(self, unit: Unit, upcoming: Sequence[Unit], index: int) -> Tensor:
        with self.lock:
            use = self._lanes[unit.kind].current
            if use is not None and use.unit is unit and not self._mid_update:
                return use.weights[index]
            return self._use(unit, upcoming, lambda: None)[index]

    def _use(self, unit: Unit, upcoming: Sequence[Unit], unbind: Callable[[], None]) -> list[Tensor]:
        lane = self._begin_update(unit)
        wanted = [unit, *upcoming[:LOOKAHEAD]]
        self._read_ahead(lane, wanted)
        use = lane.current = _Use(unit, unbind)
        use.weights = self._bring(lane, use) if self.computes_on_host else self._bring_to_device(lane, use, wanted)
        self._mid_update = False
        return use.weights

    def _begin_update(self, unit: Unit) -> _Lane:
        if self._closed:
            raise RuntimeError("This module is part of a streamed model that has been deleted. Keep the whole model.")
        self.release(unit.kind)
        if unit.auxiliary:  # a VAE or a vision tower needs the activations' room
            self.set_loan(0)
        self._mid_update = True
        self.ranking.enter(unit.stage)
        return self._lanes[unit.kind]

    def release(self, kind: Kind) -> None:
        if self._process != os.getpid():  # a forked child has none of the threads
            torch.set_num_threads(torch.get_num_threads())  # renews torch's pool, which new threads would race to do
            self._threads = _reading_threads(self.plan)
            self._process = os.getpid()
            for lane in self._lanes.values():
                lane.reading.clear()
            self.reset()
        if self._mid_update:  # an error or Ctrl-C cut the bookkeeping short
            self.reset()
        use = self._lanes[kind].current
        if use is None:
            return
        self._mid_update = True
        self._lanes[kind].current = None
        use.unbind()
        if use.on_device or use.on_host:
            self._follow_ranking()
        if use.on_device is not None:
            self._device.offer(use.unit, use.on_device)
            self._host.lowered(use.unit)
        if use.on_host is not None:
            self._host.offer(use.unit, use.on_host)
        self._mid_update = False

    def release_all(self) -> None:
        for kind in list(self._lanes):
            self.release(kind)

    def read_rows(self, weight: Weight, rows: Sequence[int]) -> Tensor:
        """Some rows of a table, in fresh memory on the device."""
        started = time.perf_counter()
        table = torch.empty(len(rows), *weight.stored.shape[1:], dtype=weight.dtype, device="cpu")
        for row, target in zip(rows, table, strict=True):
            self.reader.copy(weight.stored.rows(row, row + 1), target)
        self._stats.bytes_read += table.numel() * weight.stored.dtype.itemsize
        self._stats.seconds_waiting += time.perf_counter() - started
        return table.to(self.plan.device)

    def read_whole(self, weight: Weight) -> Tensor:
        """In fresh memory on the device, outside the budget."""
        target = torch.empty(weight.stored.shape, dtype=weight.dtype, device=self.plan.device)
        self._stats.bytes_read += weight.stored.nbytes
        return self.reader.copy(weight.stored, target)

    def free_device(self) -> None:
        """Drop what is cached where the computing is done. Beside a GPU, the host's cache stays."""
        if not self.has_device:
            self.reset()
            return
        self.release_all()
        self._mid_update = True
        for lane in self._lanes.values():
            self._drop_copies(lane, keep=())
        self._device.clear()
        self._device_pool.shrink(0)
        self._host.rank_again()
        self._mid_update = False

    def reset(self) -> None:
        """Drop every buffer. It trusts none of the bookkeeping."""
        self._mid_update = True
        for lane in self._lanes.values():
            running = []
            for _, future in lane.reading.values():
                if not future.cancel():
                    running.append(future)
            wait(running)
            if lane.current is not None:
                lane.current.unbind()
        self.copy_stream.drain()
        self._host_pool.forget()
        self._device_pool.forget()
        self._init_bookkeeping()

    def close(self) -> None:
        self._closed = True
        # The garbage collector may call this on a reader's own thread, which cannot wait for itself.
        if threading.current_thread().name.startswith(_THREAD_NAME):
            self._threads.shutdown(wait=False, cancel_futures=True)
        else:
            self._threads.shutdown(cancel_futures=True)
            self.reset()

    def _init_bookkeeping(self) -> None:
        self._lanes = {kind: _Lane(slots) for kind, slots in self.plan.buffers.slots.items()}
        self._host = Tier(self.plan.host_cache, self._value_on_host, self._host_pool.give_back)
        self._device_pool.limit = self.plan.device_cache + self.plan.buffers.lane_bytes
        self._device = Tier(self.plan.device_cache, self.ranking.value, self._discard_on_device)
        self._mid_update = False

    def _follow_ranking(self) -> None:
        if self._ranked_epoch != self.ranking.epoch:
            self._ranked_epoch = self.ranking.epoch
            self._device.rank_again()
            self._host.rank_again()

    def _value_on_host(self, unit: Unit) -> float:
        """A second copy of what the device has is kept only in spare room, for when the stage changes."""
        if unit in self.plan.on_host:
            return _PINNED_VALUE
        return -_PINNED_VALUE if unit in self._device.kept else self.ranking.value(unit)

    def _take(self, pool: Pool, tier: Tier, unit: Unit) -> Buffer:
        """A unit that only passes through may take any buffer up to a slot's size. In a cache that would be waste."""
        size = self.reader.layout_of(unit).size
        largest = size if tier.may_keep(unit, size) else self.plan.buffers.slot_bytes[unit.kind]
        return pool.take(size, largest)

    def _start_read(self, unit: Unit, lane: _Lane) -> None:
        buffer = self._take(self._host_pool, self._host, unit)

        def read() -> list[Tensor]:
            buffer.wait()
            return self.reader.fill(unit, buffer)

        lane.reading[unit] = buffer, self._threads.submit(read)
        self._stats.bytes_read += self.reader.layout_of(unit).stored_bytes

    def _read_ahead(self, lane: _Lane, wanted: Sequence[Unit]) -> None:
        """Start reads in this order while there are slots. A wrong guess is given up when its slot is needed."""
        on_host = self._host.kept
        on_device = self._device.kept
        copying = () if self.computes_on_host else lane.copying
        for unit in wanted:
            if unit in lane.reading or unit in on_host or unit in on_device or unit in copying:
                continue
            if len(lane.reading) >= lane.slots:
                oldest = next(iter(lane.reading))
                if oldest not in wanted:
                    self._drop_read(lane, oldest)
                elif unit is wanted[0]:
                    self._drop_read(lane, next(reversed(lane.reading)))
                else:
                    return
            self._start_read(unit, lane)

    def _drop_read(self, lane: _Lane, unit: Unit) -> None:
        buffer, future = lane.reading[unit]
        wait([future])
        del lane.reading[unit]
        self._host_pool.give_back(buffer)

    def _await_reads(self, lane: _Lane, units: Sequence[Unit]) -> dict[Unit, list[Tensor]]:
        """The weights of those that have arrived, once the first has."""
        started = time.perf_counter()
        arrived: dict[Unit, list[Tensor]] = {}
        for unit in units:
            if unit in lane.reading:
                _, future = lane.reading[unit]
                if not arrived or future.done():
                    arrived[unit] = future.result()
        self._stats.seconds_waiting += time.perf_counter() - started
        return arrived

    def _bring(self, lane: _Lane, use: _Use) -> list[Tensor]:
        """To the host."""
        if use.unit not in lane.reading:
            self._stats.hits += 1
            return self._host.kept[use.unit].weights
        self._stats.misses += 1
        buffer, future = lane.reading[use.unit]
        started = time.perf_counter()
        use.on_host = Loaded(buffer, future.result())
        self._stats.seconds_waiting += time.perf_counter() - started
        del lane.reading[use.unit]
        return use.on_host.weights

    def _bring_to_device(self, lane: _Lane, use: _Use, wanted: Sequence[Unit]) -> list[Tensor]:
        unit = use.unit
        self._drop_copies(lane, keep=wanted)
        if unit not in lane.reading and (unit in self._device.kept or unit in lane.copying):
            self._stats.hits += 1
        else:
            self._bring(lane, use)
        if unit in self._device.kept:
            on_device = self._device.kept[unit]
        else:
            copied_ahead = lane.copying.pop(unit, None)
            on_device = copied_ahead or self._start_copy(unit, use.on_host or self._host.kept[unit])
            use.on_device = on_device
            self.copy_stream.compute_after(on_device.buffer.busy)
        self._copy_ahead(lane, wanted[1:])
        return on_device.weights

    def _copy_ahead(self, lane: _Lane, upcoming: Sequence[Unit]) -> None:
        """The link then works while the device computes something else, such as the next layer's attention."""
        for unit in upcoming:
            if len(lane.copying) + 1 >= lane.slots:  # one is for the unit in use
                return
            if unit in self._device.kept or unit in lane.copying:
                continue
            source = self._host.kept.get(unit) or _finished_read(lane, unit)
            if source is None:  # a later copy would only delay this one
                return
            lane.copying[unit] = self._start_copy(unit, source)

    def _start_copy(self, unit: Unit, source: Loaded) -> Loaded:
        buffer = self._take(self._device_pool, self._device, unit)
        weights = buffer.views(self.reader.layout_of(unit).on_device)
        buffer.busy = source.buffer.busy = self.copy_stream.copy(weights, source.weights, after=buffer.busy)
        return Loaded(buffer, weights)

    def _drop_copies(self, lane: _Lane, keep: Sequence[Unit]) -> None:
        for unit in list(lane.copying):
            if unit not in keep:
                self._device_pool.give_back(lane.copying.pop(unit).buffer)

    def _new_host_buffer(self, size: int) -> Buffer:
        data = self._arena.take(size)
        self.copy_stream.pin(data)
        return Buffer(data)

    def _new_device_buffer(self, size: int) -> Buffer:
        # torch may hand out memory that queued kernels still use.
        with torch.inference_mode(False):
            data = torch.empty(size, dtype=torch.uint8, device=self.plan.device)
        return Buffer(data, busy=self.copy_stream.mark())

    def _discard_on_device(self, buffer: Buffer) -> None:
        buffer.busy = self.copy_stream.mark()
        self._device_pool.give_back(buffer)


def _finished_read(lane: _Lane, unit: Unit) -> Loaded | None:
    """A read that has failed raises its error only when the unit is used."""
    if unit not in lane.reading:
        return None
    buffer, future = lane.reading[unit]
    return Loaded(buffer, future.result()) if future.done() and future.exception() is None else None


def _reading_threads(plan: PlacementPlan) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(plan.buffers.readers, thread_name_prefix=_THREAD_NAME)
