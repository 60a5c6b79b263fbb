"""Carry out a plan: read the resident weights into models that were built empty, and stream the rest."""

from collections.abc import Callable, Mapping, Sequence

import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch import nn
from tqdm.auto import tqdm

from ..checkpoints.header import StoredTensor
from .device_map import as_device_map
from .plan import PlacementPlan
from .reading import BufferLayout, Reader
from .stacked_experts import use_streamed_experts
from .streaming import stream
from .units import Unit, Weight

_LOADING_CHUNK_BYTES = 8 * 2**20

# Makes the weights that no file holds yet, and returns the names of those that it has put in their place.
Fill = Callable[[Mapping[str, nn.Module], PlacementPlan], set[str]]


def place(
    models: Mapping[str, nn.Module], units: Sequence[Unit], plan: PlacementPlan, fill: Fill | None = None
) -> None:
    """A model's key is the prefix of its units' names."""
    root = models.get("") or nn.ModuleDict(models)
    for buffer in root.buffers():
        buffer.data = buffer.to(plan.device)
    use_streamed_experts(models, plan)
    filled = fill(models, plan) if fill else set()
    _read_resident(root, plan, filled)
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
    weights: list[tuple[Weight, torch.device]] = []
    for unit, device in plan.resident.items():
        weights += [(weight, device) for weight in unit.weights if weight.name not in filled]
    files = [weight.stored.file for weight, _ in weights]
    chunk_bytes = plan.buffers.staging if plan.streamed else _LOADING_CHUNK_BYTES
    reader = Reader(files, BufferLayout(direct=False), chunk_bytes)
    read: dict[tuple[StoredTensor, torch.device], nn.Parameter] = {}
    sizes = {weight.stored: weight.nbytes for weight, _ in weights}  # tied weights count once
    total = sum(sizes.values())
    with tqdm(total=total, desc="Loading weights", unit="B", unit_scale=True, delay=2) as progress:
        for weight, device in weights:
            owner, _, leaf = weight.name.rpartition(".")
            module = root.get_submodule(owner)
            if (weight.stored, device) in read:  # tied
                setattr(module, leaf, read[weight.stored, device])
                continue
            parameter = getattr(module, leaf)
            if parameter.is_meta:
                # `empty_like` of a meta tensor runs in Python, and takes ten times as long.
                empty = torch.empty(parameter.shape, dtype=parameter.dtype, device=device)
                parameter = nn.Parameter(empty, parameter.requires_grad)
                setattr(module, leaf, parameter)
            reader.copy(weight.stored, parameter.data[weight.index])
            read[weight.stored, device] = parameter
            progress.update(weight.nbytes)


def _modules_elsewhere(plan: PlacementPlan) -> dict[str, torch.device]:
    """The largest modules that lie wholly on a GPU other than the first. Their inputs go to them and come back."""
    elsewhere = {unit: device for unit, device in plan.resident.items() if device != plan.device}
    if not elsewhere:
        return {}
    devices_by_layer: dict[str, set[torch.device | None]] = {}
    for unit in [*plan.resident, *plan.streamed]:
        devices_by_layer.setdefault(unit.layer, set()).add(elsewhere.get(unit))
    modules = {}
    for unit, device in elsewhere.items():
        moves_with_its_layer = unit.layer and len(devices_by_layer[unit.layer]) == 1
        name = unit.layer if moves_with_its_layer else unit.owner
        modules[name] = device
    return modules
