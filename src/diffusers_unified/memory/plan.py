"""Decide where each unit goes. It needs only sizes, so it works before any weight is downloaded."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch

from .available import is_integrated, shares_host_memory
from .budget import CPU, Budget, format_bytes
from .buffers import Buffers, choose_buffers, reads_directly
from .reading import BufferLayout
from .units import Kind, Unit

FEW_TOKENS = 8  # a pass of no more decodes text: it needs few of the experts, and reading them bounds its speed
LENT_SHARE = 2 / 3  # of `activation_room`, at least. The rest stays free for KV caches that grow or are copied.

Residence = Mapping[Unit, torch.device]


class DoesNotFit(ValueError):
    def __init__(self, device: torch.device, needed: int, allowed: int) -> None:
        super().__init__(
            f"This model needs at least {needed} bytes ({format_bytes(needed)}) for weights on {device}, but has "
            f"{allowed} ({format_bytes(allowed)}). Raise `max_memory`, or free some memory."
        )
        self.needed = needed


@dataclass(frozen=True)
class PlacementPlan:
    device: torch.device  # computes whatever is not resident elsewhere
    resident: Residence
    streamed: Sequence[Unit]  # large ones in pieces
    buffers: Buffers
    device_cache: int = 0  # bytes for keeping streamed units on a GPU
    host_cache: int = 0
    on_host: frozenset[Unit] = field(default_factory=frozenset)  # never evicted from the host's cache
    activation_room: int = 0  # bytes left free on a GPU, which its cache borrows while text is decoded
    cpu_experts: bool = False  # beside a GPU, the CPU multiplies a decoded token's experts that the GPU lacks

    @cached_property
    def cacheable(self) -> list[Unit]:
        return [unit for unit in self.streamed if unit.kind is not Kind.TABLE]

    @property
    def devices(self) -> list[torch.device]:
        """All that compute."""
        return list(dict.fromkeys([self.device, *self.resident.values()]))

    def resident_bytes(self, device: torch.device) -> int:
        return total_bytes(unit for unit, place in self.resident.items() if place == device)


def total_bytes(units: Iterable[Unit]) -> int:
    """Tied weights count once."""
    sizes = {}
    for unit in units:
        for weight in unit.weights:
            sizes[weight.stored] = weight.nbytes
    return sum(sizes.values())


def plan_from_budget(units: Sequence[Unit], budget: Budget) -> PlacementPlan:
    """Keep resident what is always needed, as far as the budget goes, and stream the rest."""
    elsewhere = _fill_other_devices(units, budget)
    on_main = [unit for unit in units if unit not in elsewhere]
    *larger_choices, (always_resident, _) = _resident_choices(on_main)
    for resident, also_needed in larger_choices:
        if total_bytes(resident) + also_needed > budget.devices[budget.main]:
            continue
        try:
            plan = plan_around(units, dict.fromkeys(resident, budget.main) | elsewhere, budget)
        except DoesNotFit:
            continue
        if not plan.streamed or (plan.buffers.readers > 1 and _local_cache(plan) >= also_needed):
            return plan
    return plan_around(units, dict.fromkeys(always_resident, budget.main) | elsewhere, budget)


def minimum_bytes(units: Sequence[Unit], device: torch.device) -> int:
    """The least budget that a model runs in."""
    try:
        plan_from_budget(units, Budget({device: 0}))
    except DoesNotFit as error:
        return min(error.needed, total_bytes(units))
    return 0


def plan_around(units: Sequence[Unit], resident: Residence, budget: Budget) -> PlacementPlan:
    """Share what the resident units leave between read buffers and caches."""
    device = budget.main
    allowed = budget.devices[device]
    streamed = [unit for unit in units if unit not in resident]
    held = total_bytes(unit for unit, place in resident.items() if place == device)
    stored = sum(weight.stored.nbytes for unit in streamed for weight in unit.weights)
    taken_from_host = budget.host or 0
    if shares_host_memory(device):
        taken_from_host += allowed
    layout = BufferLayout(reads_directly(stored, taken_from_host))
    # A GPU's read buffers have twins on the host, which an integrated GPU pays for unless the host has a budget.
    pays_twice = budget.host is None and is_integrated(device)
    room = (allowed - held) // 2 if pays_twice else allowed - held
    buffers = choose_buffers(streamed, min(room, budget.host or allowed), layout)
    if not streamed:
        buffers = replace(buffers, staging_bytes=0)
    needed = held + buffers.nbytes
    if pays_twice:
        needed += buffers.lane_bytes
    if needed > allowed:
        raise DoesNotFit(device, needed, allowed)
    if budget.host is not None and buffers.nbytes > budget.host:
        raise DoesNotFit(CPU, buffers.nbytes, budget.host)
    pieces: list[Unit] = []
    for unit in streamed:
        pieces += unit.pieces(buffers.piece_limit)
    spare = allowed - needed
    if device == CPU:
        return PlacementPlan(device, resident, pieces, buffers, host_cache=spare)
    host_cache = budget.host - buffers.nbytes if budget.host else 0
    return PlacementPlan(device, resident, pieces, buffers, spare, host_cache, activation_room=budget.activation_room)


def _local_cache(plan: PlacementPlan) -> int:
    """The bytes of the cache on the device that computes."""
    return plan.host_cache if plan.device == CPU else plan.device_cache


def _resident_choices(units: Sequence[Unit]) -> Iterator[tuple[list[Unit], int]]:
    """From most to least: the units to keep resident, and the room in the cache that must be left for that to pay."""
    main = [unit for unit in units if unit.kind is Kind.SMALL or not unit.auxiliary]
    yield list(units), 0
    yield main, 0
    always = [unit for unit in main if unit.kind is Kind.SMALL or (unit.kind is Kind.DENSE and unit.stage is None)]
    tied = {weight.stored for unit in always for weight in unit.weights}
    always += [unit for unit in main if unit.kind is Kind.TABLE and unit.weights[0].stored in tied]
    staged = [unit for unit in main if unit.kind is Kind.DENSE and unit.stage is not None]
    stages = {unit.stage for unit in staged}
    stage_sizes = []
    for stage in stages:
        stage_sizes.append(total_bytes(unit for unit in staged if unit.stage == stage))
    yield always, max(stage_sizes, default=0)
    yield [unit for unit in units if unit.kind is Kind.SMALL], 0


def _fill_other_devices(units: Sequence[Unit], budget: Budget) -> dict[Unit, torch.device]:
    """If the first GPU is too small, the others each take whole layers, from the last one back."""
    placed: dict[Unit, torch.device] = {}
    if len(budget.devices) == 1:
        return placed
    layers: dict[str, list[Unit]] = {}
    for unit in units:
        layer = unit.layer
        if layer and not unit.auxiliary:
            layers.setdefault(layer, []).append(unit)
    excess = total_bytes(units) - budget.devices[budget.main]
    other_devices = list(budget.devices)[1:]
    for device in reversed(other_devices):
        room = budget.devices[device]
        for layer in reversed(list(layers)):
            size = total_bytes(layers[layer])
            if excess <= 0 or size > room:
                break
            placed |= dict.fromkeys(layers.pop(layer), device)
            room -= size
            excess -= size
    return placed
