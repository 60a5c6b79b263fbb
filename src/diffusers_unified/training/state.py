"""The one file from which a run resumes."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.optim import Optimizer

from ..lora.writing import save_atomically

STATE_FILE = ".training-state.safetensors"  # hidden, so that adapter loaders pass over it
FORMAT_VERSION = 2
_SETTINGS_OF_FORMAT_1 = {"optimizer": "adamw", "unmasked_weight": 0.0}
_RECORD = "diffusers_unified_training"


@dataclass(frozen=True)
class Progress:
    step: int
    identity: dict[str, object]
    data: str  # a digest of the examples
    scaler: dict[str, Any]
    # The optimiser's state that is not in tensors: its own, and that of each weight.
    group_numbers: dict[str, float] = field(default_factory=dict)
    weight_numbers: dict[str, float] = field(default_factory=dict)


def save_state(folder: Path, progress: Progress, weights: Mapping[str, nn.Parameter], optimizer: Optimizer) -> None:
    tensors: dict[str, Tensor] = {f"weight/{name}": weight for name, weight in weights.items()}
    weight_numbers = {}
    for name, weight in weights.items():
        for kind, value in optimizer.state.get(weight, {}).items():
            if isinstance(value, Tensor):
                tensors[f"{kind}/{name}"] = value
            else:
                weight_numbers[f"{kind}/{name}"] = value
    group_numbers = {key: value for key, value in optimizer.param_groups[0].items() if type(value) in (int, float)}
    progress = replace(progress, group_numbers=group_numbers, weight_numbers=weight_numbers)
    record = json.dumps({"format_version": FORMAT_VERSION, **vars(progress)})
    save_atomically(folder / STATE_FILE, tensors, {_RECORD: record})


def read_progress(folder: Path) -> Progress | None:
    file = folder / STATE_FILE
    if not file.exists():
        return None
    try:
        with safe_open(file, "pt") as stored:
            record = json.loads(stored.metadata()[_RECORD])
        version = record.pop("format_version")
        if version == 1:
            record["identity"] = _SETTINGS_OF_FORMAT_1 | record["identity"]
        if version <= FORMAT_VERSION:
            return Progress(**record)
    except (SafetensorError, ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{file} is damaged ({error}). Delete it to start afresh.") from None
    raise ValueError(f"{file} has format {version}, but this version reads up to {FORMAT_VERSION}. Upgrade.")


def check_layers(folder: Path, layers: Mapping[str, nn.Linear], rank: int) -> None:
    """That the saved adapter is one for these layers."""
    expected = {}
    for name, layer in layers.items():
        expected[f"weight/{name}.lora_A"] = [rank, layer.in_features]
        expected[f"weight/{name}.lora_B"] = [layer.out_features, rank]
    with safe_open(folder / STATE_FILE, "pt") as stored:
        keys = [key for key in stored.keys() if key.startswith("weight/")]  # noqa: SIM118
        shapes = {key: stored.get_slice(key).get_shape() for key in keys}
    if shapes != expected:
        raise ValueError(f"{folder} holds a run on other layers. Resume with the same model and the same kind of data.")


@torch.no_grad()
def restore_state(folder: Path, progress: Progress, weights: Mapping[str, nn.Parameter], optimizer: Optimizer) -> None:
    with safe_open(folder / STATE_FILE, "pt") as stored:
        tensors = {key: stored.get_tensor(key).clone() for key in stored.keys()}  # noqa: SIM118
    indexes = {name: index for index, name in enumerate(weights)}
    state: dict[int, dict[str, Tensor | float]] = {}
    for key, value in (tensors | progress.weight_numbers).items():
        kind, _, name = key.partition("/")
        if kind == "weight":
            weights[name].copy_(tensors[key])
        else:
            state.setdefault(indexes[name], {})[kind] = value
    (group,) = optimizer.state_dict()["param_groups"]
    optimizer.load_state_dict({"state": state, "param_groups": [group | progress.group_numbers]})
