"""Quantise a checkpoint's matrices one at a time, as a model is loaded or converted."""

import logging
import math
import os
import socket
import uuid
import warnings
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import psutil
import torch
from huggingface_hub import constants
from torch import Tensor, nn
from tqdm.auto import tqdm

from ..checkpoints.folder import Tensors
from ..checkpoints.header import StoredTensor
from ..checkpoints.shards import write_tensor
from ..checkpoints.writing import check_disk_space
from ..memory.budget import format_bytes
from ..memory.plan import PlacementPlan
from ..memory.reading import PAGE
from ..memory.stacked_experts import ParameterSources, Parts, expert_parts, matrices
from ..memory.units import join
from .config import SVDQUANT, QuantizationConfig
from .formats import Format
from .layers import QuantizedLinear, quantized_layers, replace_linear
from .selection import choose_layers, make_format
from .unstacking import unstacked

if TYPE_CHECKING:
    from diffusers import ModelMixin
    from transformers import PreTrainedModel

logger = logging.getLogger(__name__)

_SCRATCH_PREFIX = f"diffusers-unified-packed-{socket.gethostname()}_"  # machines may share the folder


@dataclass(frozen=True)
class Packing:
    """One matrix to quantise. Names are under the component's prefix."""

    module: str
    format: Format
    sources: tuple[StoredTensor, ...]  # its rows, in order
    transposed: bool = False
    calibration_key: str | None = None  # the stacked parameter, whose experts share their calibration

    def pack(self, sources: Sequence[Tensor], activation_scales: Mapping[str, Tensor]) -> dict[str, Tensor]:
        weight = sources[0] if len(sources) == 1 else torch.cat(list(sources))
        if not all(bound.isfinite() for bound in weight.aminmax()):
            raise ValueError(f"{self.module} in {self.sources[0].file} holds NaN or infinity. Download the file again.")
        if self.transposed:
            weight = weight.T
        parts = self.format.pack(weight, activation_scales.get(self.calibration_key or self.module))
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

    def prepare(
        self, model: "PreTrainedModel | ModelMixin", stored: ParameterSources, prefix: str = ""
    ) -> ParameterSources:
        """Swap an empty model's layers, and return its tensors with the packed ones in place of the originals."""
        if quantized_layers(model):
            raise ValueError(
                "This checkpoint is already quantised. Load it as it is, or quantise the publisher's original."
            )
        sources: dict[str, Any] = dict(stored)
        for name, format_name in choose_layers(model, self.config).items():
            layer = model.get_submodule(name)
            if isinstance(layer, nn.Linear):
                format = make_format(format_name, layer, self.config)
                packing = Packing(join(prefix, name), format, (sources[f"{name}.weight"],))
                sources |= self._add(model, name, packing)
            else:
                self._prepare_stacked(model, name, format_name, sources)
        if hasattr(model, "register_to_config"):
            model.register_to_config(quantization_config=self.config.to_dict())
        else:
            model.config.quantization_config = self.config.to_dict()
        return sources

    def _prepare_stacked(
        self, model: "PreTrainedModel", name: str, format_name: str, sources: dict[str, StoredTensor | Parts]
    ) -> None:
        layer = model.get_submodule(name)
        experts = unstacked(layer)
        model.set_submodule(name, experts)
        for leaf in matrices(layer):
            parameter = f"{name}.{leaf}"
            parts = expert_parts(sources.pop(parameter))
            parts_per_expert = len(parts) // len(experts)
            biases = expert_parts(sources.pop(f"{parameter}_bias")) if layer.has_bias else {}
            format = make_format(format_name, getattr(experts[0], leaf), self.config)
            for expert in range(len(experts)):
                module = f"{name}.{expert}.{leaf}"
                rows = tuple(parts[position, expert] for position in range(parts_per_expert))
                packing = Packing(module, format, rows, transposed=layer.is_transposed, calibration_key=parameter)
                sources |= self._add(model, module, packing)
                if biases:
                    sources[f"{module}.bias"] = biases[0, expert]

    def _add(self, model: nn.Module, name: str, packing: Packing) -> Tensors:
        """Swap one layer, and reserve a place in the scratch file for each of its parts."""
        self.packings.append(packing)
        layer = replace_linear(model, name, packing.format)
        places = {}
        for leaf, part in layer.parts.items():
            place = StoredTensor(self.file, self._end, part.dtype, tuple(part.shape))
            places[f"{name}.{leaf}"] = place
            self.places[f"{packing.module}.{leaf}"] = place
            self._end += math.ceil(part.nbytes / PAGE) * PAGE
        return places

    def fill(self, models: Mapping[str, nn.Module], plan: PlacementPlan) -> set[str]:
        """Pack what the plan needs. Returns the names of the resident parameters, which then have their values."""
        root = models.get("") or nn.ModuleDict(models)
        devices = self._resident_devices(plan)
        streamed = self._streamed_places(plan)
        if streamed:
            self._open_scratch(list(models.values()), sum(place.nbytes for place in streamed.values()))
        planned = devices.keys() | streamed.keys()
        packings = [packing for packing in self.packings if f"{packing.module}.weight" in planned]
        logger.info("Quantising %d matrices, with the format %s.", len(packings), self.config.format)
        try:
            for packing in tqdm(packings, desc="Quantising", unit=" matrices", delay=2):
                _pack_and_place(packing, self.activation_scales, root, devices, streamed)
        except BaseException:
            self.file.unlink(missing_ok=True)
            raise
        return set(devices)

    def _resident_devices(self, plan: PlacementPlan) -> dict[str, torch.device]:
        devices = {}
        for unit, device in plan.resident.items():
            for weight in unit.weights:
                if weight.name in self.places:
                    devices[weight.name] = device
        return devices

    def _streamed_places(self, plan: PlacementPlan) -> Tensors:
        places = {}
        for unit in plan.streamed:
            for weight in unit.weights:
                if weight.name in self.places:
                    places[weight.name] = weight.stored
        return places

    def _open_scratch(self, models: Sequence[nn.Module], size: int) -> None:
        folder = self.file.parent
        folder.mkdir(parents=True, exist_ok=True)
        for file in folder.glob(f"{_SCRATCH_PREFIX}*"):  # left by a process that was killed
            owner_pid = file.name.removeprefix(_SCRATCH_PREFIX).partition("-")[0]
            if owner_pid.isdecimal() and not psutil.pid_exists(int(owner_pid)):
                file.unlink(missing_ok=True)
        check_disk_space(folder, size, "Streaming quantised weights")
        warnings.warn(
            f"The quantised weights do not all fit in memory, so {format_bytes(size)} are kept in {folder} while the "
            "model is loaded. `diffusers-unified convert --quantize` does this work once.",
            stacklevel=1,
        )
        self.file.touch()
        quantized_model = next(model for model in models if quantized_layers(model))
        weakref.finalize(quantized_model, _remove, self.file, os.getpid())


def _pack_and_place(
    packing: Packing,
    activation_scales: Mapping[str, Tensor],
    root: nn.Module,
    devices: Mapping[str, torch.device],
    streamed: Tensors,
) -> None:
    """A resident part goes into its layer, and a streamed one into the scratch file."""
    parts = packing.pack([source.read() for source in packing.sources], activation_scales)
    for name, part in parts.items():
        if name in devices:
            layer = cast(QuantizedLinear, root.get_submodule(packing.module))
            leaf = name.rpartition(".")[2]
            layer.set_parts({leaf: part.to(devices[name])})
        elif name in streamed:
            write_tensor(streamed[name], part)


def _remove(file: Path, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # not a forked child
        file.unlink(missing_ok=True)
