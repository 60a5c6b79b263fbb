"""The one file from which a run resumes."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.optim import Optimizer

from ..lora.writing import save_atomically

STATE_FILE = ".training-state.safetensors"  # hidden, so that adapter loaders pass over it
FORMAT_VERSION = 1
_RECORD = "diffusers_unified_training"


@dataclass(frozen=True)
class Progress:
    step: int
    identity: dict[str, object]
    data: str  # a digest of the examples
    scaler: dict[str, Any]


def save_state(folder: Path, progress: Progress, weights: Mapping[str, nn.Parameter], optimizer: Optimizer) -> None:
    tensors: dict[str, Tensor] = {f"weight/{name}": weight for name, weight in weights.items()}
    for name, weight in weights.items():
        tensors |= {f"{key}/{name}": value for key, value in optimizer.state.get(weight, {}).items()}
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
        if version <= FORMAT_VERSION:
            return Progress(**record)
    except (SafetensorError, ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{file} is damaged ({error}). Delete it to start afresh.") from None
    raise ValueError(f"{file} has format {version}, but this version reads up to {FORMAT_VERSION}. Upgrade.")


@torch.no_grad()
def restore_state(folder: Path, weights: Mapping[str, nn.Parameter], optimizer: Optimizer) -> None:
    with safe_open(folder / STATE_FILE, "pt") as stored:
        tensors = {key: stored.get_tensor(key).clone() for key in stored.keys()}  # noqa: SIM118
    shapes = {key.removeprefix("weight/"): value.shape for key, value in tensors.items() if key.startswith("weight/")}
    if shapes != {name: weight.shape for name, weight in weights.items()}:
        raise ValueError(f"{folder} holds a run on other layers. Resume with the same model and the same kind of data.")
    numbers = {name: number for number, name in enumerate(weights)}
    state: dict[int, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        kind, _, name = key.partition("/")
        if kind == "weight":
            weights[name].copy_(tensor)
        else:
            state.setdefault(numbers[name], {})[kind] = tensor
    optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
