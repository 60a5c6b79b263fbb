"""Convert or quantise a checkpoint without loading it: the loader lists the weights, and they go to new files."""

import os
import shutil
from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from .. import __version__
from ..checkpoints.derived import DerivedTensor
from ..checkpoints.folder import Tensors
from ..checkpoints.header import StoredTensor
from ..checkpoints.hub import LICENCE_FILES, Repository
from ..checkpoints.location import hub_location
from ..checkpoints.settings import Settings
from ..checkpoints.transfer import Journal, Shards, Transfer, in_reading_order, run_transfers
from ..checkpoints.writing import check_disk_space, lay_out_shards, publish
from ..loading import causal_lm
from ..loading.link import LinkedSource
from ..loading.loader import Models, list_weights
from ..loading.options import LoadOptions
from ..loading.source import INDEX_FILE, ModelSource
from ..loading.transformers_source import TransformersSource
from ..memory.units import Weight
from ..pipelines import loading, saving
from ..pipelines.card_text import CARD_FILE, is_users_card, write_card
from ..pipelines.model_card import language_model_card, model_card
from ..pipelines.pushing import Destination
from ..quantization.config import QuantizationConfig
from ..quantization.packing import Packing, WeightQuantizer
from ..registration import LIBRARY

_WEIGHT_FILES = "model*.safetensors*"
_MOVING_IN = -1  # in the journal: all is written
_TOKENIZER_FILES = ("*token*", "vocab.*", "merges.txt", "*.model", "*.jinja", "generation_config.json", *LICENCE_FILES)


class Conversion(ABC):
    """The weights to write. Subclasses have what differs between a pipeline and a language model."""

    marker: str  # the file without which the result does not load

    def __init__(self, models: Models, source: ModelSource, options: LoadOptions) -> None:
        self.models = models
        self.source = source
        self.options = options
        listed = list_weights(models, source, options)
        self.quantizer = listed.quantizer
        self.weights = [weight for unit in listed.units for weight in unit.weights]
        self.weights += [Weight(name, stored, stored.dtype) for name, stored in listed.buffers.items()]

    @abstractmethod
    def check_target(self, target: Path) -> None: ...

    @abstractmethod
    def calibrate(self, config: QuantizationConfig, options: LoadOptions) -> dict[str, Tensor]: ...

    @abstractmethod
    def lay_out(self, folder: Path, shard_size: int | str | None) -> Tensors:
        """Create the new files, and return the place of each weight in them."""

    @abstractmethod
    def write_small_files(self, folder: Path, target: Path, repo_id: str | None) -> None: ...

    @property
    def copied_weights(self) -> list[Weight]:
        """Those that are not quantised on the way."""
        packed = self.quantizer.places if self.quantizer else {}
        return [weight for weight in self.weights if weight.name not in packed]

    def bytes_by_file(self) -> dict[Path, int]:
        """How much is read from each of the old files."""
        sources = [weight.stored for weight in self.copied_weights]
        for packing in self.quantizer.packings if self.quantizer else ():
            sources += packing.sources
        sizes: Counter[Path] = Counter()
        for stored in sources:
            sizes[stored.file] += stored.nbytes
        return dict(sorted(sizes.items()))

    def transfers(self, places: Tensors) -> list[Transfer]:
        transfers = []
        for weight in self.copied_weights:
            transfers.append(Transfer((weight.stored,), [_part_of(places[weight.name], weight)]))
        if self.quantizer:
            for packing in self.quantizer.packings:
                names = [f"{packing.module}.{part}" for part in packing.format.layout()]
                pack = partial(_pack, packing, self.quantizer, names)
                transfers.append(Transfer(packing.sources, [places[name] for name in names], pack))
        return in_reading_order(transfers)


class PipelineConversion(Conversion):
    marker = INDEX_FILE

    def __init__(self, repository: Repository, options: LoadOptions) -> None:
        self.empty = loading.open_pipeline(repository, options)
        if isinstance(self.empty.source, LinkedSource):
            self.empty.source.fetch(self.empty.models)  # shards are fetched in turn only from the folder's repository
        super().__init__(self.empty.models, self.empty.source, options)

    def check_target(self, target: Path) -> None:
        saving.refuse_to_replace_other_files(self.empty.pipeline, saving.check_target(target))

    def calibrate(self, config: QuantizationConfig, options: LoadOptions) -> dict[str, Tensor]:
        return loading.calibrate(self.empty, config, options)

    def lay_out(self, folder: Path, shard_size: int | str | None) -> Tensors:
        places = {}
        for component, model in self.models.items():
            for name, place in saving.lay_out_weights(model, folder / component, shard_size).items():
                places[f"{component}.{name}"] = place
        return places

    def write_small_files(self, folder: Path, target: Path, repo_id: str | None) -> None:
        saving.write_small_files(self.empty.pipeline, folder, target, model_card(self.empty.pipeline, repo_id))


class LanguageModelConversion(Conversion):
    marker = "config.json"

    def __init__(self, repository: Repository, options: LoadOptions) -> None:
        if options.quantization is None:
            raise ValueError(f"{repository.name} is a language model in transformers' layout already. Add --quantize.")
        source = TransformersSource(repository, repository.open())
        self.model = causal_lm.empty_causal_lm(source.folder, options.dtype_of(""))
        super().__init__({"": self.model}, source, options)
        packed = [source for packing in self.quantizer.packings for source in packing.sources] if self.quantizer else []
        if any(isinstance(stored, DerivedTensor) for stored in [*packed, *(weight.stored for weight in self.weights)]):
            raise ValueError(
                f"transformers rearranges the weights of {repository.name} as it loads them, which `convert` cannot. "
                "Pass `quantization_config` to load_streamed instead."
            )
        tied = self.model.get_expanded_tied_weights_keys(all_submodels=True)
        self.weights = [weight for weight in self.weights if weight.name not in tied]

    def check_target(self, target: Path) -> None:
        earlier = Settings.read(target / self.marker, optional=True).values.get("quantization_config")
        is_ours = isinstance(earlier, dict) and earlier.get("quant_method") == LIBRARY
        has_checkpoint = any(any(target.glob(pattern)) for pattern in (self.marker, INDEX_FILE, _WEIGHT_FILES))
        if has_checkpoint and not is_ours:
            raise ValueError(f"{target} holds another checkpoint, which would no longer load. Choose a new folder.")

    def calibrate(self, config: QuantizationConfig, options: LoadOptions) -> dict[str, Tensor]:
        return causal_lm.calibrate(self.source.folder, config, options)

    def lay_out(self, folder: Path, shard_size: int | str | None) -> Tensors:
        state = self.model.state_dict()
        shapes = {}
        for weight in self.weights:
            shapes[weight.name] = torch.empty_like(state[weight.name], dtype=weight.dtype, device="meta")
        folder.mkdir(parents=True, exist_ok=True)
        return lay_out_shards(folder, "model", shapes, shard_size or saving.SHARD_SIZE)

    def write_small_files(self, folder: Path, target: Path, repo_id: str | None) -> None:
        original = self.source.folder
        saving.copy_files(original, _TOKENIZER_FILES, folder)
        if not is_users_card(target / CARD_FILE):
            location = hub_location(original)
            card = language_model_card(self.model, original, location.hub_id if location else None, repo_id)
            write_card(card, folder / CARD_FILE)
        saving.write_config(self.model, folder)
        for file in list(target.glob(_WEIGHT_FILES)):  # an earlier conversion's index would hide a new single file
            file.unlink()


def convert_checkpoint(
    repository: Repository,
    folder: str | os.PathLike[str],
    options: LoadOptions | None = None,
    shard_size: int | str | None = None,
    destination: Destination | None = None,
) -> None:
    """The folder that loading with `options` and saving would give. Called again after an interruption, it carries on.

    The options' `max_memory` is for calibration, the only step that loads the model.
    """
    options = options or LoadOptions()
    root = repository.open()
    target = check_output(folder, root)
    conversion_class = PipelineConversion if loading.is_pipeline(root) else LanguageModelConversion
    conversion = conversion_class(repository, options)
    destination = destination and destination.create()  # a refusal comes before hours of work
    staging = target / ".partial"
    journal = Journal(staging, _describe_task(conversion, shard_size))
    if journal.done != _MOVING_IN:
        conversion.check_target(target)
        remote_sizes = _remote_sizes(conversion)
        if remote_sizes and conversion.quantizer and conversion.quantizer.calibrates:
            check_disk_space(root, sum(remote_sizes.values()), "Calibration runs the original, which")
            conversion.source.fetch(conversion.models)
            conversion = conversion_class(repository, options)
        _write_staged(conversion, journal, staging, target, shard_size)
        conversion.write_small_files(staging / "new", target, destination.repo_id if destination else None)
        journal.record(_MOVING_IN, set())
    publish(staging / "new", target, conversion.marker)
    journal.file.unlink()
    shutil.rmtree(staging)
    if destination is not None:
        destination.upload(target)


def check_output(folder: str | os.PathLike[str], checkpoint: Path) -> Path:
    target = Path(os.path.expanduser(folder)).absolute()
    if target.resolve().is_relative_to(checkpoint.resolve()):
        raise ValueError(f"{target} is inside the checkpoint that is being converted. Choose a folder outside it.")
    if target.exists() and not target.is_dir():
        raise NotADirectoryError(f"{target} is a file. Give a folder.")
    return target


def _describe_task(conversion: Conversion, shard_size: int | str | None) -> list[object]:
    """A conversion carries on only from one with the same description."""
    stamps = []
    source = conversion.source
    for file in conversion.bytes_by_file():
        if source.repository.is_local or not file.is_relative_to(source.folder):  # the Hub's folder names the commit
            stamps.append((str(file), file.stat().st_size, file.stat().st_mtime_ns))
    options = conversion.options
    dtype = str(options.dtype_of("default")).removeprefix("torch.")
    quantization = vars(options.quantization) if options.quantization else None
    return [__version__, str(conversion.source.folder), stamps, dtype, shard_size, quantization]


def _remote_sizes(conversion: Conversion) -> dict[Path, int]:
    return {file: size for file, size in conversion.bytes_by_file().items() if not file.exists()}


def _write_staged(
    conversion: Conversion, journal: Journal, staging: Path, target: Path, shard_size: int | str | None
) -> None:
    remote_sizes = _remote_sizes(conversion)
    if journal.done is None:
        shutil.rmtree(staging, ignore_errors=True)
        two_downloads = sum(sorted(remote_sizes.values())[-2:])
        check_disk_space(target, sum(weight.nbytes for weight in conversion.weights) + two_downloads, "Converting")
    places = conversion.lay_out(staging / "new", shard_size)
    quantizer = conversion.quantizer
    if quantizer and quantizer.calibrates:
        quantizer.activation_scales = _calibrate_once(conversion, quantizer.config, journal)
    source = conversion.source
    shards = Shards(source.repository, source.folder, staging / "downloads", set(remote_sizes))
    run_transfers(conversion.transfers(places), shards, journal)


def _calibrate_once(conversion: Conversion, config: QuantizationConfig, journal: Journal) -> dict[str, Tensor]:
    file = journal.file.with_name("activity.safetensors")
    if journal.done is None:
        save_file(conversion.calibrate(config, conversion.options.for_calibration(None)), file)
        journal.record(0, {file})
    return {name: scales.clone() for name, scales in load_file(file).items()}


def _part_of(place: StoredTensor, weight: Weight) -> StoredTensor:
    """Where in a parameter's place the weight goes. One expert fills only a part of stacked experts."""
    start = 0
    if weight.index:
        start = int(torch.empty(place.shape, device="meta")[weight.index].storage_offset())
    return replace(place, offset=place.offset + start * place.dtype.itemsize, shape=weight.stored.shape)


def _pack(packing: Packing, quantizer: WeightQuantizer, names: list[str], sources: list[Tensor]) -> list[Tensor]:
    parts = packing.pack(sources, quantizer.activation_scales)
    return [parts[name] for name in names]
