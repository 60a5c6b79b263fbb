"""Give models built on the meta device their weights."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ..checkpoints.folder import Tensors


def place(models: Mapping[str, nn.Module], tensors: Mapping[str, Tensors], device_map: Any, max_memory: Any) -> None:
    """Read each tensor straight to its device, in the dtype of the parameter that it replaces."""
    if isinstance(device_map, Mapping) and list(device_map) == [""]:
        device_map = device_map[""]
    if max_memory is not None or isinstance(device_map, Mapping) or device_map == "disk":
        raise ValueError("A model cannot be split over devices yet. Give `device_map` one device, or 'auto'.")
    if device_map in ("auto", "balanced"):
        device_map = torch.accelerator.current_accelerator(check_available=True)
    device = usable_device("cpu" if device_map is None else device_map)
    for component, model in models.items():
        for name, empty in list(model.named_parameters()):
            owner, _, leaf = name.rpartition(".")
            weight = tensors[component][name].read().to(device, empty.dtype)
            setattr(model.get_submodule(owner), leaf, nn.Parameter(weight))


def usable_device(name: Any) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        reason = str(error).splitlines()[0][:100]
        raise ValueError(
            f"The device {name!r} cannot be used here ({reason}). Use 'auto', or one such as 'cpu'."
        ) from None
