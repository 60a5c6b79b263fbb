"""Where a checkpoint keeps the config and the tensors of each component."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from pathlib import Path

from torch import nn

from ..checkpoints.builtin import FIRST_VERSION, versioned_tensors
from ..checkpoints.folder import Tensors, list_tensors
from ..checkpoints.header import read_header
from ..checkpoints.hub import Repository
from ..checkpoints.matching import check_match
from ..checkpoints.settings import Settings
from ..memory.stacked_experts import ParameterSources
from ..quantization.layers import stored_names
from ..quantization.stored import adopt_formats, under_parameter_names

INDEX_FILE = "model_index.json"


class ModelSource(ABC):
    """A checkpoint in some layout. All but `fetch` work from the small files and the headers of the large ones.

    A component is a model of a pipeline, such as "transformer" or "vae". A model on its own is the component "".
    """

    def __init__(self, repository: Repository, folder: Path) -> None:
        """`folder` is the result of `repository.open()`."""
        self.repository = repository
        self.folder = folder
        self._read_header = repository.header_reader(folder)
        self._listed: dict[Path, Tensors] = {}

    @abstractmethod
    def component_folder(self, component: str) -> Path:
        """The folder of the component's config.json and its weights."""

    def config(self, component: str = "") -> Settings:
        return Settings.read(self.component_folder(component) / "config.json")

    def tensors(self, component: str) -> Tensors:
        """The component's tensors, under the names that they have in the checkpoint."""
        folder = self.component_folder(component)
        if folder not in self._listed:
            self._listed[folder] = list_tensors(folder, self._read_header)
        return self._listed[folder]

    def match(self, component: str, model: nn.Module) -> ParameterSources:
        """The tensor for each parameter of an empty model, after a check of every file, name and shape.

        The layers that are stored quantised are replaced by layers of that format.
        """
        return match_by_name(model, self.tensors(component), self.component_folder(component))

    def weight_folders(self, components: Iterable[str]) -> list[Path]:
        return list(dict.fromkeys(self.component_folder(component) for component in components))

    def lacks_weights(self, components: Iterable[str]) -> bool:
        """Whether `fetch` has anything to download."""
        return self.repository.lacks_weights(self.weight_folders(components))

    def fetch(self, components: Iterable[str]) -> None:
        """Download the weights. Tensors that were listed before this cannot be read: list them again."""
        self.repository.fetch_weights(self.folder, self.weight_folders(components))
        self._read_header = read_header
        self._listed.clear()


class DiffusersSource(ModelSource):
    """A folder for each component, as `save_pretrained` writes it."""

    def component_folder(self, component: str) -> Path:
        return self.folder / component

    def index(self) -> Settings:
        return Settings.read(self.folder / INDEX_FILE)


class FirstBuiltinSource(DiffusersSource):
    """Version 1 of the built-in model, in the folder of the latest."""

    def tensors(self, component: str) -> Tensors:
        return super().tensors(component) | versioned_tensors(FIRST_VERSION)


class PublishedSource(ModelSource):
    """A publisher's layout: one config.json, and one set of shards in which a prefix tells the components apart."""

    def __init__(
        self, repository: Repository, folder: Path, prefixes: Mapping[str, str], unused_prefixes: tuple[str, ...] = ()
    ) -> None:
        super().__init__(repository, folder)
        self.prefixes = prefixes
        self.unused_prefixes = unused_prefixes

    def component_folder(self, component: str) -> Path:
        return self.folder

    def tensors(self, component: str) -> Tensors:
        tensors = {}
        for name, tensor in super().tensors(component).items():
            if not name.startswith(self.unused_prefixes) and self._component_of(name) == component:
                tensors[name] = tensor
        return tensors

    def match(self, component: str, model: nn.Module) -> ParameterSources:
        return match_by_name(model, self.tensors(component), self.folder, self.prefixes[component])

    def _component_of(self, tensor_name: str) -> str:
        """The one with the longest prefix that fits."""
        fitting = [component for component, prefix in self.prefixes.items() if tensor_name.startswith(prefix)]
        return max(fitting or self.prefixes, key=lambda component: len(self.prefixes[component]))


def match_by_name(model: nn.Module, stored: Tensors, origin: Path | str, prefix: str = "") -> Tensors:
    """`ModelSource.match` for tensors that are named after the model's parameters, behind `prefix`."""
    without_prefix = {name.removeprefix(prefix): tensor for name, tensor in stored.items()}
    adopt_formats(model, without_prefix)
    renamed = stored_names(model)  # some formats store a parameter under another name
    expected = {prefix + renamed.get(name, name): parameter for name, parameter in model.named_parameters()}
    check_match(expected, stored, origin)
    return under_parameter_names(model, without_prefix)
