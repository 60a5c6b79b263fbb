"""Give models built on the meta device their weights: plan, read what is resident, and stream the rest."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch import nn
from tqdm.auto import tqdm

from ..checkpoints.header import CheckpointError, StoredTensor
from .available import free_bytes
from .budget import CPU, Budget, check_usable, format_bytes, parse_device
from .device_map import DISK, as_device_map, plan_from_map
from .plan import PlacementPlan, plan_from_budget, total_bytes
from .reading import BufferLayout, Reader
from .streaming import stream
from .units import Unit

AUTOMATIC = ("auto", "balanced", "sequential")
_LOADING_STRETCH = 8 * 2**20

# Makes the weights that no file holds yet, and returns the names of those that it has put in their place.
Fill = Callable[[Mapping[str, nn.Module], PlacementPlan], set[str]]


@dataclass(frozen=True)
class Only:
    """A `device_map` that is like "auto", but no other device computes."""

    device: torch.device


def plan_placement(units: Sequence[Unit], device_map: Any, max_memory: Any, activations: int) -> PlacementPlan:
    """`activations` is the room to leave where no `max_memory` is given."""
    if isinstance(device_map, Only):
        only = device_map.device
        budget = Budget.free(activations, only) if max_memory is None else Budget.given(max_memory, only)
        return plan_from_budget(units, budget)
    if isinstance(device_map, Mapping) and list(device_map) == [""]:
        device_map = device_map[""]
    if isinstance(device_map, Mapping) or device_map == DISK:
        return plan_from_map(units, {"": DISK} if device_map == DISK else device_map, max_memory)
    device = None if device_map is None or device_map in AUTOMATIC else parse_device(device_map)
    if max_memory is not None:
        return plan_from_budget(units, Budget.given(max_memory, device))
    if device_map in AUTOMATIC:
        return plan_from_budget(units, Budget.free(activations))
    device, needed = device or CPU, total_bytes(units)
    check_usable(device)
    if needed > (free := free_bytes(device)):
        raise ValueError(
            f"The weights need {format_bytes(needed)}, but {device} has {format_bytes(free)} free. "
            "Pass device_map='auto' to stream them from disk."
        )
    return plan_from_budget(units, Budget({device: needed}))


def plan_before_download(
    list_units: Callable[[], Sequence[Unit]], device_map: Any, max_memory: Any, reserve: int
) -> None:
    """Raise what loading would raise later, from the headers alone."""
    try:
        units = list_units()
    except CheckpointError:
        raise
    except OSError:
        return  # a mirror that serves no ranges; the download will say if anything else is wrong
    plan = plan_placement(units, device_map, max_memory, reserve)
    for device in {plan.device, *plan.resident.values()}:
        check_usable(device)


def place(
    models: Mapping[str, nn.Module], units: Sequence[Unit], plan: PlacementPlan, fill: Fill | None = None
) -> None:
    """A model's key is the prefix of its units' names."""
    devices = {plan.device, *plan.resident.values()}
    for device in devices:
        check_usable(device)
    root = models.get("") or nn.ModuleDict(models)
    for buffer in root.buffers():
        buffer.data = buffer.to(plan.device)
    _read_resident(root, plan, fill(models, plan) if fill else set())
    for name, device in _modules_elsewhere(plan).items():
        module = root.get_submodule(name)
        for part in module.modules():
            for leaf, buffer in list(part.named_buffers(recurse=False)):
                setattr(part, leaf, buffer.to(device))
        add_hook_to_module(module, AlignDevicesHook(device, io_same_device=True))
    if plan.streamed:
        stream(root, models, plan, units)
    for prefix, model in models.items():
        model.hf_device_map = as_device_map(plan, prefix)  # type: ignore[assignment]


def _read_resident(root: nn.Module, plan: PlacementPlan, filled: set[str]) -> None:
    """Straight into each parameter, so that no weight is ever held twice."""
    weights = [(w, device) for unit, device in plan.resident.items() for w in unit.weights if w.name not in filled]
    stretch = plan.buffers.staging if plan.streamed else _LOADING_STRETCH
    reader = Reader((weight.stored.file for weight, _ in weights), BufferLayout(direct=False), stretch)
    read: dict[tuple[StoredTensor, torch.device], nn.Parameter] = {}
    total = sum({weight.stored: weight.nbytes for weight, _ in weights}.values())
    with tqdm(total=total, desc="Loading weights", unit="B", unit_scale=True, delay=2) as progress:
        for weight, device in weights:
            owner, _, leaf = weight.name.rpartition(".")
            module = root.get_submodule(owner)
            if (weight.stored, device) in read:  # tied
                setattr(module, leaf, read[weight.stored, device])
                continue
            if (parameter := getattr(module, leaf)).is_meta:
                parameter = nn.Parameter(torch.empty_like(parameter, device=device), parameter.requires_grad)
                setattr(module, leaf, parameter)
            reader.copy(weight.stored, parameter.data[weight.index])
            read[weight.stored, device] = parameter
            progress.update(weight.nbytes)


def _modules_elsewhere(plan: PlacementPlan) -> dict[str, torch.device]:
    """The largest modules that lie wholly on a GPU other than the first. Their inputs go to them and come back."""
    elsewhere = {unit: device for unit, device in plan.resident.items() if device != plan.device}
    layers: dict[str, set[torch.device | None]] = {}
    for unit in [*plan.resident, *plan.streamed] if elsewhere else []:
        layers.setdefault(unit.layer, set()).add(elsewhere.get(unit))
    return {u.layer if u.layer and len(layers[u.layer]) == 1 else u.owner: device for u, device in elsewhere.items()}
