"""Recognise single files by their headers, and find the config that goes with them."""

import os
from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path

from ..checkpoints.builtin import builtin_repository
from ..checkpoints.encoded import FileTensors
from ..checkpoints.hub import Repository
from ..checkpoints.matching import describe
from ..checkpoints.single_file import find_file, names_a_file, read_single_file
from ..engine.arguments import warn
from ..loading.single_file_layout import SingleFileLayout
from ..loading.single_file_source import SingleFiles
from .family import Family
from .loading import find_family
from .registry import FAMILIES

FileName = str | os.PathLike[str]


def model_repository(
    name: FileName | None,
    revision: str | None = None,
    config: FileName | None = None,
    companions: Sequence[FileName] = (),
) -> Repository:
    """For the command line, where a model is a folder, a Hub id or a single file. None is the built-in one."""
    repository = builtin_repository(revision) if name is None else Repository(name, revision)
    if name is not None and names_a_file(os.fspath(name)):
        return open_single_files([name, *companions], config, repository)
    if config is not None or companions:
        raise ValueError("--config and --companion go with a model that is a single file. Remove them, or give one.")
    return repository


def open_single_files(names: FileName | Sequence[FileName], config: FileName | None, hub: Repository) -> SingleFiles:
    """`hub` has the Hub's arguments. Of the config's repository, only the small files are fetched."""
    listed = [names] if isinstance(names, str | os.PathLike) else names
    are_paths = isinstance(listed, Sequence) and all(isinstance(name, str | os.PathLike) for name in listed)
    if not are_paths or not listed:
        raise TypeError("Give the path of a file, or a list of the paths of a model and its companion files.")
    files = [find_file(name, hub) for name in listed]
    contents = {file: read_single_file(file) for file in files}
    family, layout, main = _recognise(contents)
    ordered = {main: contents[main], **contents}
    tensors = _merge(layout, ordered)

    repository = replace(hub, name=layout.default_config(tensors["transformer"]) if config is None else config)
    try:
        folder = repository.open()
    except OSError as error:
        raise OSError(f"{main} needs a config and a tokenizer, which `config` or --config names. {error}") from error
    config_family = find_family(repository, folder)
    if config_family.single_file is not layout:
        raise ValueError(
            f"{main} holds {family.name}, but {repository.name} is the config of {config_family.name}. "
            "Give one of the same release."
        )
    arguments = {field.name: getattr(repository, field.name) for field in fields(Repository)}
    return SingleFiles(**arguments, files=tuple(ordered), layout=layout, tensors=tensors)


def _recognise(contents: dict[Path, FileTensors]) -> tuple[type[Family], SingleFileLayout, Path]:
    """The family, and the file that holds its transformer."""
    families = [entry.family_class() for entry in FAMILIES if entry.model_type]
    found = []
    for family in families:
        if layout := family.single_file:
            found += [(family, layout, file) for file, tensors in contents.items() if layout.recognises(tensors)]
    if len(found) > 1:
        raise ValueError(f"{found[0][2]} and {found[1][2]} each hold a whole model. Give one, with its companions.")
    if found:
        return found[0]

    file, tensors = next(iter(contents.items()))
    if any("lora" in name or "lokr" in name for name in tensors):
        raise ValueError(f"{file} is an adapter, not a model. Add it to one with load_lora_weights or --lora.")
    if any(name.startswith("blk.") for name in tensors):
        raise ValueError(f"{file} has llama.cpp's names, so it cannot generate images. Use a file of the whole model.")
    supported = " or ".join(family.name for family in families if family.single_file)
    raise ValueError(
        f"{file} does not hold {supported}: it has {describe('other tensor(s)', list(tensors))}. "
        "Give the model's main file, with any companions after it."
    )


def _merge(layout: SingleFileLayout, contents: dict[Path, FileTensors]) -> dict[str, FileTensors]:
    """The tensors of each component. Where two files have the same one, the first counts."""
    components: dict[str, FileTensors] = {}
    for file, tensors in contents.items():
        is_used = False
        for published_name, tensor in layout.as_published(tensors).items():
            if place := layout.locate(published_name):
                component, name = place
                is_used |= components.setdefault(component, {}).setdefault(name, tensor) is tensor
        if not is_used:
            warn(f"{file} is not used: the files before it have all of its tensors.")
    return components
