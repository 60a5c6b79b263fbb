"""Carry out a plan: read the resident weights into models that were built empty, and stream the rest."""

from collections.abc import Callable, Mapping, Sequence

import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch import nn
from tqdm.auto import tqdm

from ..checkpoints.header import StoredTensor
from .budget import check_usable
from .device_map import as_device_map
from .plan import PlacementPlan
from .reading import BufferLayout, Reader
from .stacked_experts import use_streamed_experts
from .streaming import stream
from .units import Unit

_LOADING_STRETCH = 8 * 2**20

# Makes the weights that no file holds yet, and returns the names of those that it has put in their place.
Fill = Callable[[Mapping[str, nn.Module], PlacementPlan], set[str]]


def place(
    models: Mapping[str, nn.Module], units: Sequence[Unit], plan: PlacementPlan, fill: Fill | None = None
) -> None:
    """A model's key is the prefix of its units' names."""
    for device in plan.devices:
        check_usable(device)
    root = models.get("") or nn.ModuleDict(models)
    for buffer in root.buffers():
        buffer.data = buffer.to(plan.device)
    use_streamed_experts(models, plan)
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
