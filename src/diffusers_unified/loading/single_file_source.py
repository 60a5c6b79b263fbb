"""Weights from single files, such as ComfyUI's. A checkpoint supplies the configs, and the parts that they lack."""

import glob
import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from torch import nn

from ..checkpoints.encoded import Encoding, FileTensor, FileTensors
from ..checkpoints.folder import Tensors, indexed_shards, list_tensors, read_shards
from ..checkpoints.header import CheckpointError, read_header
from ..checkpoints.hub import Repository
from ..memory.stacked_experts import ParameterSources
from ..quantization.encodings import has_whole_rows, packed_parts, unpacked_on_reading
from ..quantization.repack_record import RepackRecord
from ..quantization.selection import IN_A_ROUTER
from .single_file_layout import SingleFileLayout
from .source import ModelSource, PublishedSource, match_by_name

logger = logging.getLogger(__name__)

_TRANSFORMER = "transformer"
Shards = dict[str, list[str]]  # the names of some tensors in each file


@dataclass(frozen=True, kw_only=True)
class SingleFiles(Repository):
    """Single files, on top of the repository that has their config."""

    files: tuple[Path, ...]  # the first holds the transformer
    layout: SingleFileLayout = field(repr=False)
    tensors: Mapping[str, FileTensors] = field(repr=False, compare=False)  # by component

    @property
    def model_name(self) -> str:
        return str(self.files[0])


class SingleFileSource(ModelSource):
    """Only whole components and the text head ever come from the config's checkpoint, and only their shards."""

    repository: SingleFiles

    def __init__(self, repository: SingleFiles, config_source: ModelSource) -> None:
        super().__init__(repository, config_source.folder)
        self.config_source = config_source
        self._borrowed: dict[str, Shards] = {}

    def component_folder(self, component: str) -> Path:
        return self.config_source.component_folder(component)

    def describe_in_config(self, transformer: nn.Module) -> None:
        """Record in its config which layers of the empty transformer stay packed, and which have no weights."""
        encodings = _packed_layers(transformer, self._in_files(_TRANSFORMER))
        borrowed: set[str] = set()
        for names in self._shards(_TRANSFORMER).values():
            borrowed.update(_module_of(self._local_name(_TRANSFORMER, name) or "") for name in names)
        absent = tuple(module for module in self._lacking_head() if module not in borrowed)
        RepackRecord(encodings, absent).write_to(transformer)

    def match(self, component: str, model: nn.Module) -> ParameterSources:
        packed = RepackRecord.of(model).encodings
        stored = self._borrowed_tensors(component)
        for name, tensor in self._in_files(component).items():
            if tensor.encoding is not None and name.removesuffix(".weight") in packed:
                stored |= {f"{_module_of(name)}.{leaf}": part for leaf, part in packed_parts(name, tensor).items()}
            else:
                stored[name] = unpacked_on_reading(name, tensor)
        files = dict.fromkeys(str(tensor.stored.file) for tensor in self._in_files(component).values())
        return match_by_name(model, stored, " and ".join(files) or self.component_folder(component))

    def lacks_weights(self, components: Iterable[str]) -> bool:
        return not all(file.exists() for file in self._borrowed_files(components))

    def fetch(self, components: Iterable[str]) -> None:
        names = [file.relative_to(self.folder).as_posix() for file in self._borrowed_files(components)]
        if names and not self.repository.is_local:
            self.repository.download(map(glob.escape, names), self.folder)
        self._read_header = read_header

    def _in_files(self, component: str) -> FileTensors:
        return self.repository.tensors.get(component, {})

    def _lacking_head(self) -> list[str]:
        present = set(map(_module_of, self._in_files(_TRANSFORMER)))
        return [module for module in self.repository.layout.text_head if module not in present]

    def _local_name(self, component: str, stored_name: str) -> str | None:
        """The parameter's name for a tensor of the config's checkpoint. None if it is not this component's."""
        if not isinstance(self.config_source, PublishedSource):
            return stored_name
        place = self.repository.layout.locate(stored_name)
        return place[1] if place and place[0] == component else None

    def _borrowed_files(self, components: Iterable[str]) -> list[Path]:
        files = []
        for component in components:
            files += [self.component_folder(component) / file for file in self._shards(component)]
        return files

    def _borrowed_tensors(self, component: str) -> Tensors:
        listed = read_shards(self.component_folder(component), self._shards(component), self._read_header)
        return {self._local_name(component, name) or name: tensor for name, tensor in listed.items()}

    def _shards(self, component: str) -> Shards:
        """What the component takes from the config's checkpoint."""
        if component not in self._borrowed:
            self._borrowed[component] = self._find_shards(component)
        return self._borrowed[component]

    def _find_shards(self, component: str) -> Shards:
        is_head = component == _TRANSFORMER
        head = self._lacking_head()
        if (is_head and not head) or (not is_head and self._in_files(component)):
            return {}
        shards: Shards = {}
        for file, names in self._available_shards(self.component_folder(component)).items():
            for name in names:
                local_name = self._local_name(component, name)
                if local_name is not None and (not is_head or _module_of(local_name) in head):
                    shards.setdefault(file, []).append(name)
        if not shards and not is_head:
            raise FileNotFoundError(
                f"{self.repository.model_name} has no {component}, and {self.repository.name} does not have its "
                "weights either. Add the companion file that holds them, or give the publisher's repository as config."
            )
        return shards

    def _available_shards(self, folder: Path) -> Shards:
        """Those that are here or can be fetched. A folder that is only meant as a config has few or none."""
        repository = self.repository
        is_online = not repository.is_local and not repository.local_files_only
        on_the_hub = repository.safetensors_files(folder) if is_online else []
        shards = indexed_shards(folder)
        if shards or not (on_the_hub or any(folder.glob("*.safetensors"))):
            return {file: names for file, names in shards.items() if file in on_the_hub or (folder / file).exists()}
        try:
            tensors = list_tensors(folder, self._read_header)
        except CheckpointError as error:  # such as the folder of the single file, with several others in it
            logger.info("No weights are taken from %s: %s", repository.name, error)
            return {}
        for name, tensor in tensors.items():
            shards.setdefault(tensor.file.name, []).append(name)
        return shards


def _module_of(name: str) -> str:
    return name.rpartition(".")[0]


def _packed_layers(model: nn.Module, tensors: FileTensors) -> dict[str, Encoding]:
    first_parameter, _ = next(model.named_parameters())  # the libraries take the model's dtype from it
    encodings = {}
    for name, layer in model.named_modules():
        tensor = tensors.get(f"{name}.weight")
        if tensor is None or tensor.encoding is None or f"{name}.weight" == first_parameter:
            continue
        if _can_stay_packed(name, layer, tensor):
            encodings[name] = tensor.encoding
    return encodings


def _can_stay_packed(name: str, layer: nn.Module, tensor: FileTensor) -> bool:
    if not isinstance(layer, nn.Linear | nn.Embedding) or IN_A_ROUTER.search(name):
        return False
    return tensor.shape == layer.weight.shape and has_whole_rows(tensor)
