"""Convert or quantise a checkpoint without loading it."""

import os
import shutil
from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from .. import __version__
from ..checkpoints.folder import HeaderReader, Tensors
from ..checkpoints.hub import LICENCE_FILES, Repository
from ..checkpoints.settings import Settings
from ..checkpoints.transfer import Journal, Shards, Transfer, in_reading_order, run_transfers
from ..checkpoints.writing import check_disk_space, lay_out_shards, publish
from ..loading import causal_lm
from ..loading.component import INDEX_FILE, resolve_dtype
from ..loading.transformers_source import read_contents
from ..memory.units import Weight
from ..pipelines import loading, saving
from ..pipelines.model_card import language_model_card
from ..quantization.config import QuantizationConfig
from ..quantization.packing import Packing, WeightQuantizer
from ..registration import LIBRARY

_WEIGHT_FILES = "model*.safetensors*"
_MOVING_IN = -1  # in the journal: all is written
_TOKENIZER_FILES = ("*token*", "vocab.*", "merges.txt", "*.model", "*.jinja", "generation_config.json", *LICENCE_FILES)


class Conversion(ABC):
    """What differs between a pipeline and a language model."""

    marker: str  # the file without which the result does not load
    weights: list[Weight]
    weight_folders: list[Path]

    @abstractmethod
    def check_target(self, target: Path) -> None: ...

    @abstractmethod
    def calibrate(self, config: QuantizationConfig, max_memory: Any) -> dict[str, Tensor]: ...

    @abstractmethod
    def lay_out(self, folder: Path, shard_size: int | str | None) -> Tensors: ...

    @abstractmethod
    def write_small_files(self, folder: Path, target: Path) -> None: ...


class PipelineConversion(Conversion):
    marker = INDEX_FILE

    def __init__(self, source: Repository, dtype: Any, read: HeaderReader, quantizer: WeightQuantizer | None) -> None:
        self.blueprint, self.dtype = loading.read_blueprint(source), dtype
        self.blueprint.set_dtype(dtype)
        if not source.is_local:
            self.blueprint.pipeline.register_to_config(base_model=os.fspath(source.name))
        self.weights = [weight for unit in self.blueprint.list_units(read, quantizer) for weight in unit.weights]
        self.weight_folders = self.blueprint.weight_folders

    def check_target(self, target: Path) -> None:
        saving.refuse_to_replace_strangers(self.blueprint.pipeline, saving.check_target(target))

    def calibrate(self, config: QuantizationConfig, max_memory: Any) -> dict[str, Tensor]:
        return loading.calibrate(self.blueprint.folder, config, self.dtype, max_memory)

    def lay_out(self, folder: Path, shard_size: int | str | None) -> Tensors:
        return {
            f"{component}.{name}": place
            for component, model in self.blueprint.models.items()
            for name, place in saving.lay_out_weights(model, folder / component, shard_size).items()
        }

    def write_small_files(self, folder: Path, target: Path) -> None:
        saving.write_small_files(self.blueprint.pipeline, folder, target)


class LanguageModelConversion(Conversion):
    marker = "config.json"

    def __init__(self, source: Repository, dtype: Any, read: HeaderReader, quantizer: WeightQuantizer | None) -> None:
        if quantizer is None:
            raise ValueError(f"{source.name} is a language model in transformers' layout already. Add --quantize.")
        self.source, self.folder, self.dtype = source, source.open(), dtype
        self.model = causal_lm.empty_causal_lm(self.folder, resolve_dtype(dtype))
        contents = read_contents(self.model, self.folder, read, quantizer)
        tied = self.model.get_expanded_tied_weights_keys(all_submodels=True)
        self.weights = [weight for unit in contents.units for weight in unit.weights if weight.name not in tied]
        self.weights += [Weight(name, stored, stored.dtype) for name, stored in contents.buffers.items()]
        self.weight_folders = [self.folder]

    def check_target(self, target: Path) -> None:
        earlier = Settings.read(target / self.marker, optional=True).values.get("quantization_config")
        ours = isinstance(earlier, dict) and earlier.get("quant_method") == LIBRARY
        if not ours and any(next(target.glob(name), None) for name in (self.marker, INDEX_FILE, _WEIGHT_FILES)):
            raise ValueError(f"{target} holds another checkpoint, which would no longer load. Choose a new folder.")

    def calibrate(self, config: QuantizationConfig, max_memory: Any) -> dict[str, Tensor]:
        return causal_lm.calibrate(self.folder, config, self.dtype, max_memory)

    def lay_out(self, folder: Path, shard_size: int | str | None) -> Tensors:
        state = self.model.state_dict()
        shapes = {w.name: torch.empty_like(state[w.name], dtype=w.dtype, device="meta") for w in self.weights}
        folder.mkdir(parents=True, exist_ok=True)
        return lay_out_shards(folder, "model", shapes, shard_size or saving.SHARD_SIZE)

    def write_small_files(self, folder: Path, target: Path) -> None:
        saving.copy_files(self.folder, _TOKENIZER_FILES, folder)
        if not (target / "README.md").exists():
            base_model = None if self.source.is_local else os.fspath(self.source.name)
            language_model_card(self.model, base_model).save(folder / "README.md")
        saving.write_config(self.model, folder)
        for file in list(target.glob(_WEIGHT_FILES)):  # an earlier conversion's index would hide a new single file
            file.unlink()


def convert_checkpoint(
    source: Repository,
    folder: str | os.PathLike[str],
    dtype: Any = None,
    shard_size: int | str | None = None,
    quantization: QuantizationConfig | None = None,
    max_memory: Any = None,
) -> None:
    """The folder that loading and saving would give. Called again after an interruption, it carries on.

    `max_memory` is for calibration, the only step that loads the model.
    """
    root, target = source.open(), Path(os.path.expanduser(folder)).absolute()
    if target.resolve().is_relative_to(root.resolve()):
        raise ValueError(f"{target} is inside the checkpoint that is being converted. Choose a folder outside it.")
    if target.exists() and not target.is_dir():
        raise NotADirectoryError(f"{target} is a file. Give a folder.")
    quantizer = None if quantization is None else WeightQuantizer(quantization)
    kind = PipelineConversion if loading.is_pipeline(root) else LanguageModelConversion
    conversion = kind(source, dtype, source.header_reader(root), quantizer)
    old_bytes = _bytes_by_file(conversion, quantizer)
    remote = {file for file in old_bytes if not file.exists()}
    stamps = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in old_bytes if source.is_local]
    staging = target / ".partial"
    journal = Journal(
        staging, [__version__, str(root), stamps, str(dtype), shard_size, quantizer and vars(quantizer.config)]
    )
    if journal.done != _MOVING_IN:
        conversion.check_target(target)
        if quantizer and quantizer.calibrates and remote:
            check_disk_space(root, sum(map(old_bytes.__getitem__, remote)), "Calibration runs the original, which")
            source.fetch_weights(root, conversion.weight_folders)
            return convert_checkpoint(source, folder, dtype, shard_size, quantization, max_memory)
        if journal.done is None:
            shutil.rmtree(staging, ignore_errors=True)
            two_shards = sum(sorted(old_bytes[file] for file in remote)[-2:])
            check_disk_space(target, sum(weight.nbytes for weight in conversion.weights) + two_shards, "Converting")
        jobs = list_transfers(conversion, quantizer, conversion.lay_out(staging / "new", shard_size))
        if quantizer and quantizer.calibrates:
            quantizer.activation_scales = _calibrate_once(conversion, quantizer.config, max_memory, journal)
        run_transfers(jobs, Shards(source, root, staging / "downloads", remote), journal)
        conversion.write_small_files(staging / "new", target)
        journal.record(_MOVING_IN, set())
    publish(staging / "new", target, conversion.marker)
    journal.file.unlink()
    shutil.rmtree(staging)


def _calibrate_once(conversion: Conversion, config: QuantizationConfig, max_memory: Any, journal: Journal) -> Any:
    file = journal.file.with_name("activity.safetensors")
    if journal.done is None:
        save_file(conversion.calibrate(config, max_memory), file)
        journal.record(0, {file})
    return {name: own.clone() for name, own in load_file(file).items()}


def list_transfers(conversion: Conversion, quantizer: WeightQuantizer | None, places: Tensors) -> list[Transfer]:
    jobs = []
    for weight in conversion.weights:
        if not (quantizer and weight.name in quantizer.places):
            place = places[weight.name]
            start = int(torch.empty(place.shape, device="meta")[weight.index].storage_offset()) if weight.index else 0
            place = replace(place, offset=place.offset + start * place.dtype.itemsize, shape=weight.stored.shape)
            jobs.append(Transfer((weight.stored,), [place]))
    for packing in quantizer.packings if quantizer else ():
        names = [f"{packing.module}.{part}" for part in packing.format.layout()]
        jobs.append(
            Transfer(packing.sources, [places[name] for name in names], partial(_pack, packing, quantizer, names))
        )
    return in_reading_order(jobs)


def _pack(packing: Packing, quantizer: Any, names: list[str], sources: list[Tensor]) -> list[Tensor]:
    parts = packing.pack(sources, quantizer.activation_scales)
    return [parts[name] for name in names]


def _bytes_by_file(conversion: Conversion, quantizer: WeightQuantizer | None) -> dict[Path, int]:
    sources = [weight.stored for weight in conversion.weights if not (quantizer and weight.name in quantizer.places)]
    sizes: Counter[Path] = Counter()
    for stored in sources + [
        source for packing in (quantizer.packings if quantizer else ()) for source in packing.sources
    ]:
        sizes[stored.file] += stored.nbytes
    return dict(sorted(sizes.items()))
