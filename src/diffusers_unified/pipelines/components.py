"""Build the components of a saved folder, and check their configs before these reach constructors that trust them."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any, TypeAlias

from diffusers import ModelMixin, SchedulerMixin
from transformers import ImageProcessingMixin, PreTrainedModel, PreTrainedTokenizerBase

from ..checkpoints.settings import Settings, shown
from ..loading.empty import empty_from_saved
from ..loading.source import INDEX_FILE
from ..models.config import MAX_LAYERS, CheckedConfig
from ..registration import LIBRARY
from .family import Family

Component: TypeAlias = ModelMixin | PreTrainedModel | PreTrainedTokenizerBase | ImageProcessingMixin | SchedulerMixin

_LIBRARIES = (LIBRARY, "diffusers", "transformers")  # only these: a folder must not choose what gets imported
_LARGEST_NUMBER = 2**20  # in a library's config


def saved_component(family: type[Family], folder: Path, entry: list[object]) -> Component:
    """`entry` is its library and class name, from model_index.json. A model is built on the meta device."""
    component_class = _find_class(family, folder, entry)
    if issubclass(component_class, PreTrainedTokenizerBase):
        return load_tokenizer(component_class, folder)
    with building(family, component_class, folder):
        if issubclass(component_class, ImageProcessingMixin):
            return component_class.from_pretrained(folder)
        if issubclass(component_class, SchedulerMixin):
            return component_class.from_config(Settings.read(folder / component_class.config_name).values)
        return empty_from_saved(component_class, folder)


def _find_class(family: type[Family], folder: Path, entry: list[object]) -> type[Component]:
    library, class_name = map(str, entry) if len(entry) == 2 else ("", "")
    found = {known.__name__: known for known in family.component_classes}.get(class_name)
    if found is None and library in _LIBRARIES:
        found = getattr(import_module(library), class_name, None)
    if not isinstance(found, type) or not issubclass(found, Component):
        raise ValueError(
            f"{folder.parent / INDEX_FILE} names {shown(entry)} for {folder.name}, which is not a known component."
        )
    return found


def load_tokenizer(tokenizer_class: type[PreTrainedTokenizerBase], folder: Path) -> PreTrainedTokenizerBase:
    """transformers would make an empty tokenizer from a folder that lacks the files."""
    has_pair = all((folder / name).exists() for name in ("vocab.json", "merges.txt"))
    if not (folder / "tokenizer.json").exists() and not has_pair:
        raise FileNotFoundError(f"{folder} has neither tokenizer.json nor vocab.json and merges.txt. Download them.")
    try:
        return tokenizer_class.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises plain Exception
        raise ValueError(f"The tokenizer files in {folder} cannot be read ({error}). Download them again.") from error


@contextmanager
def building(family: type[Family], component_class: type[Component], folder: Path) -> Iterator[None]:
    """The libraries take any size from a config, and raise errors of all kinds that do not name the file."""
    if issubclass(component_class, ImageProcessingMixin):
        file = folder / "preprocessor_config.json"
    else:
        file = folder / getattr(component_class, "config_name", "config.json")
    checks_itself = issubclass(getattr(component_class, "config_class", object), CheckedConfig)
    if not checks_itself:
        _check_config(family, component_class, Settings.read(file))
    try:
        yield
    except (OSError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, ValueError) and "config.json" in str(error):
            raise
        raise ValueError(
            f"{file} does not describe a {component_class.__name__} ({shown(str(error))}). "
            "Correct it, or download it again."
        ) from error


def _check_config(family: type[Family], component_class: type[Component], settings: Settings) -> None:
    _check_numbers(settings)
    if issubclass(component_class, ModelMixin | SchedulerMixin):
        constructor = inspect.getattr_static(component_class, "__init__")
        for name, parameter in inspect.signature(constructor).parameters.items():
            is_needed = name in settings or parameter.default
            settings.check_type(name, parameter.annotation if is_needed else Any)
    elif issubclass(component_class, PreTrainedModel):
        settings.dtype()
    family_check = family.config_checks.get(component_class.__name__)
    if family_check is not None:
        family_check(settings)


def _check_numbers(settings: Settings) -> None:
    for key, value in settings.values.items():
        most = MAX_LAYERS if key.endswith(("layers", "layers_per_block")) else _LARGEST_NUMBER
        numbers = value if isinstance(value, list) else [value]
        if len(numbers) > _LARGEST_NUMBER or any(type(number) is int and abs(number) > most for number in numbers):
            raise settings.refusal(key, f"at most {most:,}")
