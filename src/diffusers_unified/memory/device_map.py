"""accelerate's device maps: read one as a plan, and write a plan as one."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Final, Literal

import torch

from ..checkpoints.matching import describe
from .budget import CPU, Budget
from .plan import DoesNotFit, PlacementPlan, plan_around, total_bytes
from .units import Kind, Unit, join

DISK: Final = "disk"
Place = torch.device | Literal["disk"]
DeviceMap = dict[str, int | str]
_NO_LIMIT = 2**62


def plan_from_map(
    units: Sequence[Unit], places: Mapping[str, Place], device: torch.device, limit: Budget | None
) -> PlacementPlan:
    """`device` computes whatever is on "cpu" or "disk". Without a `limit`, nothing from the disk is cached."""
    chosen = _match(units, places)
    resident: dict[Unit, torch.device] = {}
    for unit, place in chosen.items():
        if isinstance(place, torch.device) and place.type == device.type:
            resident[unit] = place
        elif unit.kind is Kind.SMALL:
            resident[unit] = device
    budget = limit or Budget({device: _NO_LIMIT})
    plan = plan_around(units, resident, budget)
    if limit is None:
        plan = replace(plan, device_cache=0, host_cache=0)

    modules_on_host = {unit.module for unit, place in chosen.items() if place == CPU}
    on_host = frozenset(piece for piece in plan.cacheable if piece.module in modules_on_host and not piece.auxiliary)
    needed = sum(map(plan.buffers.layout.size, on_host))
    if budget.host is not None and needed > plan.host_cache:
        raise DoesNotFit(CPU, needed + plan.buffers.nbytes, budget.host)
    return replace(plan, on_host=on_host, host_cache=max(plan.host_cache, needed))


def _match(units: Sequence[Unit], places: Mapping[str, Place]) -> dict[Unit, Place]:
    """Each unit takes the place of the longest name that it lies under."""
    chosen: dict[Unit, Place] = {}
    known = {""}
    for unit in units:
        names = _enclosing_names(unit)
        known.update(names)
        for name in names:
            if name in places:
                chosen[unit] = places[name]
                break
    faults = {
        "name(s) of no module that can be placed alone": [name for name in places if name not in known],
        "module(s) left without a place": [unit.module for unit in units if unit not in chosen],
    }
    if any(faults.values()):
        summary = "; ".join(describe(kind, names) for kind, names in faults.items() if names)
        raise ValueError(f"`device_map` has {summary}. Use the model's module names; the name '' covers all the rest.")
    return chosen


def _enclosing_names(unit: Unit) -> list[str]:
    """The names by which a device map can place the unit, from the longest down to ""."""
    is_placed_as_module = unit.kind is Kind.EXPERT or len(unit.weights) > 1
    longest = unit.module if is_placed_as_module else unit.weights[0].name
    parts = longest.split(".")
    return [".".join(parts[:length]) for length in range(len(parts), -1, -1)]


def as_device_map(plan: PlacementPlan, prefix: str = "") -> DeviceMap:
    """The shortest map for the model under `prefix`. "disk" is the home of a weight; a cache may hold it too."""
    cached = total_bytes(unit for unit in plan.cacheable if not unit.auxiliary)
    all_on_host = plan.device != CPU and cached <= plan.host_cache
    places: dict[str, int | str] = {}
    for unit in plan.streamed:
        is_cacheable = unit.kind is not Kind.TABLE and not unit.auxiliary
        kept = unit in plan.on_host or (all_on_host and is_cacheable)
        places[unit.module] = "cpu" if kept else DISK
    for unit, device in plan.resident.items():
        if unit.kind is not Kind.SMALL:
            places[unit.module] = _map_value(device)
    start = len(prefix) + 1 if prefix else 0
    model_places = {
        name[start:]: place for name, place in places.items() if not prefix or name.startswith(f"{prefix}.")
    }
    small_units = [unit for unit in plan.resident if unit.kind is Kind.SMALL]
    small = [unit.module[start:] for unit in small_units if unit.module.startswith(prefix)]
    return _shorten(model_places, small, _map_value(plan.device), "")


def _map_value(device: torch.device) -> int | str:
    """accelerate writes a GPU as its number."""
    return device.index if device.type in ("cuda", "xpu") else device.type


def _shorten(places: DeviceMap, small: list[str], default: int | str, name: str) -> DeviceMap:
    """Norms and biases are always resident. They are listed only where no entry covers them."""
    if len(set(places.values())) <= 1:
        return {name: next(iter(places.values()), default)}
    if "" in places:  # a layer that is placed as a whole, apart from its experts
        inner = {key: place for key, place in places.items() if key}
        return {name: places[""], **_shorten_each(inner, [], default, name)}
    return _shorten_each(places, small, default, name)


def _shorten_each(places: DeviceMap, small: list[str], default: int | str, name: str) -> DeviceMap:
    places_by_child: dict[str, DeviceMap] = defaultdict(dict)
    for key, place in places.items():
        child, _, rest = key.partition(".")
        places_by_child[child][rest] = place
    small_by_child: dict[str, list[str]] = defaultdict(list)
    for key in small:
        child, _, rest = key.partition(".")
        small_by_child[child].append(rest)
    shortened: DeviceMap = {}
    for child in dict.fromkeys([*places_by_child, *small_by_child]):
        shortened |= _shorten(places_by_child[child], small_by_child[child], default, join(name, child))
    return shortened
