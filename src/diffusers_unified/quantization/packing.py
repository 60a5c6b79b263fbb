"""Quantise a checkpoint's matrices one at a time, as a model is loaded or converted."""

import math
import os
import socket
import uuid
import warnings
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch
from huggingface_hub import constants
from torch import Tensor, nn
from tqdm.auto import tqdm

from ..checkpoints.folder import Tensors
from ..checkpoints.header import StoredTensor
from ..checkpoints.writing import check_disk_space, write_tensor
from ..memory.budget import format_bytes
from ..memory.plan import PlacementPlan
from ..memory.reading import PAGE
from ..memory.stacked_experts import ParameterSources, Parts, expert_parts, matrices
from ..memory.units import join
from .config import SVDQUANT, QuantizationConfig
from .formats import Format
from .layers import quantized_layers, replace_linear
from .selection import choose_layers, make_format
from .unstacking import unstacked

_SCRATCH_PREFIX = f"diffusers-unified-packed-{socket.gethostname()}_"  # machines may share the folder


@dataclass(frozen=True)
class Packing:
    """One matrix to quantise. Names are under the component's prefix."""

    module: str
    format: Format
    sources: tuple[StoredTensor, ...]  # its rows, in order
    transposed: bool = False
    watched_as: str | None = None  # the stacked parameter, whose experts share their calibration

    def pack(self, sources: Sequence[Tensor], activation_scales: Mapping[str, Tensor]) -> dict[str, Tensor]:
        weight = sources[0] if len(sources) == 1 else torch.cat(list(sources))
        if not all(bound.isfinite() for bound in weight.aminmax()):
            raise ValueError(f"{self.module} in {self.sources[0].file} holds NaN or infinity. Download the file again.")
        parts = self.format.pack(
            weight.T if self.transposed else weight, activation_scales.get(self.watched_as or self.module)
        )
        return {f"{self.module}.{name}": part for name, part in parts.items()}


class WeightQuantizer:
    """To the planner, packed weights lie in a scratch file. It is written only if some of them are streamed."""

    def __init__(self, config: QuantizationConfig, folder: str | os.PathLike[str] | None = None) -> None:
        self.config = config
        self.packings: list[Packing] = []
        self.activation_scales: dict[str, Tensor] = {}
        self.places: Tensors = {}
        # Not the system's temporary folder, which is often in memory.
        parent = Path(os.path.expanduser(folder or constants.HF_ASSETS_CACHE)).absolute()
        self.file = parent / f"{_SCRATCH_PREFIX}{os.getpid()}-{uuid.uuid4().hex[:8]}"
        self._end = 0

    @property
    def calibrates(self) -> bool:
        return self.config.format == SVDQUANT

    def prepare(self, model: Any, stored: Mapping[str, Any], prefix: str = "") -> ParameterSources:
        """Swap an empty model's layers, and return its tensors with the packed ones in place of the originals."""
        if quantized_layers(model):
            raise ValueError(
                "This checkpoint is already quantised. Load it as it is, or quantise the publisher's original."
            )
        stored = dict(stored)
        for name, format in choose_layers(model, self.config).items():
            layer = model.get_submodule(name)
            if isinstance(layer, nn.Linear):
                own = make_format(format, layer, self.config)
                stored |= self._add(model, name, Packing(join(prefix, name), own, (stored[f"{name}.weight"],)))
            else:
                self._prepare_stacked(model, name, format, stored)
        if hasattr(model, "register_to_config"):
            model.register_to_config(quantization_config=self.config.to_dict())
        else:
            model.config.quantization_config = self.config.to_dict()
        return stored

    def _prepare_stacked(self, model: Any, name: str, format: str, stored: dict[str, Any]) -> None:
        layer = model.get_submodule(name)
        model.set_submodule(name, experts := unstacked(layer))
        for leaf in matrices(layer):
            parts: Parts = expert_parts(stored.pop(f"{name}.{leaf}"))
            biases = expert_parts(stored.pop(f"{name}.{leaf}_bias")) if layer.has_bias else {}
            own = make_format(format, getattr(experts[0], leaf), self.config)
            for expert in range(len(experts)):
                module = f"{name}.{expert}.{leaf}"
                sources = tuple(parts[position, expert] for position in range(len(parts) // len(experts)))
                stored |= self._add(model, module, Packing(module, own, sources, layer.is_transposed, f"{name}.{leaf}"))
                if biases:
                    stored[f"{module}.bias"] = biases[0, expert]

    def _add(self, model: nn.Module, name: str, packing: Packing) -> Tensors:
        self.packings.append(packing)
        places = {}
        for leaf, part in replace_linear(model, name, packing.format).parts.items():
            place = StoredTensor(self.file, self._end, part.dtype, tuple(part.shape))
            places[f"{name}.{leaf}"] = self.places[f"{packing.module}.{leaf}"] = place
            self._end += math.ceil(part.nbytes / PAGE) * PAGE
        return places

    def fill(self, models: Mapping[str, nn.Module], plan: PlacementPlan) -> set[str]:
        """Pack what the plan needs. Returns the names of the resident parameters, which then have their values."""
        root = models.get("") or nn.ModuleDict(models)
        devices = {w.name: d for unit, d in plan.resident.items() for w in unit.weights if w.name in self.places}
        streamed = {w.name: w.stored for unit in plan.streamed for w in unit.weights if w.name in self.places}
        if streamed:
            self._open_scratch(list(models.values()), sum(place.nbytes for place in streamed.values()))
        wanted = [own for own in self.packings if (name := f"{own.module}.weight") in devices or name in streamed]
        try:
            for packing in tqdm(wanted, desc="Quantising", unit=" matrices", delay=2):
                for name, part in packing.pack(
                    [source.read() for source in packing.sources], self.activation_scales
                ).items():
                    if name in devices:
                        layer: Any = root.get_submodule(packing.module)
                        layer.set_parts({name.rpartition(".")[2]: part.to(devices[name])})
                    elif name in streamed:
                        write_tensor(streamed[name], part)
        except BaseException:
            self.file.unlink(missing_ok=True)
            raise
        return set(devices)

    def _open_scratch(self, models: Sequence[nn.Module], size: int) -> None:
        folder = self.file.parent
        folder.mkdir(parents=True, exist_ok=True)
        for file in folder.glob(f"{_SCRATCH_PREFIX}*"):  # left by a process that was killed
            owner = file.name.removeprefix(_SCRATCH_PREFIX).partition("-")[0]
            if owner.isdecimal() and not psutil.pid_exists(int(owner)):
                file.unlink(missing_ok=True)
        check_disk_space(folder, size, "Streaming quantised weights")
        warnings.warn(
            f"The quantised weights do not all fit in memory, so {format_bytes(size)} are kept in {folder} while the "
            "model is loaded. `diffusers-unified convert --quantize` does this work once.",
            stacklevel=1,
        )
        self.file.touch()
        weakref.finalize(next(filter(quantized_layers, models)), _remove, self.file, os.getpid())


def _remove(file: Path, owner: int) -> None:
    if os.getpid() == owner:  # not a forked child
        file.unlink(missing_ok=True)
