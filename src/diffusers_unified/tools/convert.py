"""Convert or quantise a checkpoint without loading it: the loader lists the weights, and they go to new files."""

import hashlib
import os
import shutil
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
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
from ..checkpoints.hub import Repository
from ..checkpoints.location import hub_location
from ..checkpoints.settings import Settings
from ..checkpoints.shards import lay_out_shards, weight_patterns
from ..checkpoints.transfer import Journal, Shards, Transfer, in_reading_order, run_transfers, verify_progress
from ..checkpoints.writing import check_disk_space, check_writable, staged_folder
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

_COPIED_FILES = (*saving.TOKENIZER_FILES, "generation_config.json")
_LANGUAGE_MODEL_FILES = (*weight_patterns("model"), *_COPIED_FILES)


class Conversion(ABC):
    """The weights to write. Subclasses have what differs between a pipeline and a language model."""

    def __init__(self, models: Models, source: ModelSource, options: LoadOptions) -> None:
        self.models = models
        self.source = source
        self.options = options
        listed = list_weights(models, source, options)
        self.quantizer = listed.quantizer
        self.weights = [weight for unit in listed.units for weight in unit.weights]
        self.weights += [Weight(name, stored, stored.dtype) for name, stored in listed.buffers.items()]

    @abstractmethod
    def staged(self, target: Path) -> AbstractContextManager[Path]:
        """A resumable `staged_folder`, which refuses a target with files that are not ours to replace."""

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
    def __init__(self, repository: Repository, options: LoadOptions) -> None:
        self.empty = loading.open_pipeline(repository, options)
        if isinstance(self.empty.source, LinkedSource):
            self.empty.source.fetch(self.empty.models)  # shards are fetched in turn only from the folder's repository
        super().__init__(self.empty.models, self.empty.source, options)

    def staged(self, target: Path) -> AbstractContextManager[Path]:
        return saving.staged_pipeline(self.empty.pipeline, target, resumable=True)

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

    @contextmanager
    def staged(self, target: Path) -> Iterator[Path]:
        with staged_folder(target, "config.json", _LANGUAGE_MODEL_FILES, resumable=True) as staging:
            earlier = Settings.read(target / "config.json", optional=True).values.get("quantization_config")
            is_ours = isinstance(earlier, dict) and earlier.get("quant_method") == LIBRARY
            taken = _matches(target, ("config.json", INDEX_FILE, *_LANGUAGE_MODEL_FILES))
            if taken and not is_ours:
                raise ValueError(
                    f"{target} holds another checkpoint's {taken[0].name}, which would be lost. Choose a new folder."
                )
            yield staging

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
        for file in _matches(original, _COPIED_FILES):
            copy = folder / file.relative_to(original)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, copy)
        saving.copy_licences(original, folder, target)
        if not is_users_card(target / CARD_FILE):
            location = hub_location(original)
            card = language_model_card(self.model, original, location.hub_id if location else None, repo_id)
            write_card(card, folder / CARD_FILE)
        saving.write_config(self.model, folder)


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
    with conversion.staged(target) as staging:
        destination = destination and destination.create()  # a refusal comes before hours of work
        remote_sizes = _remote_sizes(conversion)
        if remote_sizes and conversion.quantizer and conversion.quantizer.calibrates:
            check_disk_space(root, sum(remote_sizes.values()), "Calibration runs the original, which")
            conversion.source.fetch(conversion.models)
            conversion = conversion_class(repository, options)
        _write_weights(conversion, staging, target, shard_size)
        conversion.write_small_files(staging, target, destination.repo_id if destination else None)
    if destination is not None:
        destination.upload(target)


def check_output(folder: str | os.PathLike[str], checkpoint: Path) -> Path:
    target = Path(os.path.expanduser(folder)).absolute()
    if target.resolve().is_relative_to(checkpoint.resolve()):
        raise ValueError(f"{target} is inside the checkpoint that is being converted. Choose a folder outside it.")
    check_writable(target / CARD_FILE)
    return target


def _matches(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    files = []
    for pattern in patterns:
        files += [file for file in sorted(folder.glob(pattern)) if file.is_file()]
    return files


def _stamps(conversion: Conversion) -> dict[Path, tuple[int, int]]:
    """The size and time of each old file that may change. In the Hub's cache, the folder names the commit."""
    stamps = {}
    source = conversion.source
    for file in conversion.bytes_by_file():
        is_pinned = not source.repository.is_local and file.is_relative_to(source.folder)
        if not is_pinned:
            status = file.stat()
            stamps[file] = status.st_size, status.st_mtime_ns
    return stamps


def _describe_task(conversion: Conversion, shard_size: int | str | None) -> list[object]:
    """A conversion carries on only from one with the same description."""
    source = conversion.source
    layout = [(weight.name, weight.dtype, weight.stored.shape) for weight in conversion.weights]
    digest = hashlib.sha256(ascii(layout).encode())
    for config in _matches(source.folder, ("config.json", INDEX_FILE, "[!.]*/config.json")):
        digest.update(config.read_bytes())
    stamps = {str(file): stamp for file, stamp in _stamps(conversion).items()}
    quantization = vars(conversion.options.quantization) if conversion.options.quantization else None
    return [__version__, str(source.folder), stamps, digest.hexdigest(), shard_size, quantization]


def _remote_sizes(conversion: Conversion) -> dict[Path, int]:
    return {file: size for file, size in conversion.bytes_by_file().items() if not file.exists()}


def _write_weights(conversion: Conversion, staging: Path, target: Path, shard_size: int | str | None) -> None:
    """The journal, the downloads and the calibration lie beside `staging`."""
    journal = Journal(staging.parent, _describe_task(conversion, shard_size))
    downloads = staging.with_name("downloads")
    remote_sizes = _remote_sizes(conversion)
    if journal.done is None:
        journal.forget()
        shutil.rmtree(downloads, ignore_errors=True)
    for file in _matches(staging, ("**/*",)):
        if journal.done is None or file.suffix != ".safetensors":  # the small files are written anew
            file.unlink()
    if journal.done is None:
        two_downloads = sum(sorted(remote_sizes.values())[-2:])
        check_disk_space(target, sum(weight.nbytes for weight in conversion.weights) + two_downloads, "Converting")

    transfers = conversion.transfers(conversion.lay_out(staging, shard_size))
    source = conversion.source
    stamps = _stamps(conversion)
    shards = Shards(source.repository, source.folder, downloads, set(remote_sizes), stamps)
    verify_progress(transfers, shards, journal)
    quantizer = conversion.quantizer
    if quantizer and quantizer.calibrates:
        quantizer.activation_scales = _calibrate_once(conversion, quantizer.config, journal)
    run_transfers(transfers, shards, journal)
    if _stamps(conversion) != stamps:
        raise OSError(f"The weights in {source.folder} changed during the conversion. Run the same command again.")


def _calibrate_once(conversion: Conversion, config: QuantizationConfig, journal: Journal) -> dict[str, Tensor]:
    file = journal.file.with_name("activity.safetensors")
    if journal.done is None or not file.exists():
        journal.forget()
        save_file(conversion.calibrate(config, conversion.options.for_calibration(None)), file)
        journal.record(0, 0, [file])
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
