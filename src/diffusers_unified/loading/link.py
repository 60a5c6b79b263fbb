"""A diffusers folder without weights: each model has a link.json that says in which checkpoint they are."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from torch import nn

from ..checkpoints.folder import Tensors
from ..checkpoints.hub import HubRepository, Repository
from ..checkpoints.location import HubLocation, cache_of, hub_location, is_downloaded, is_hub_id
from ..checkpoints.settings import Settings
from ..memory.stacked_experts import ParameterSources
from .source import DiffusersSource, ModelSource, PublishedSource

LINK_FILE = "link.json"
FORMAT_VERSION = 1
_COMMIT = re.compile(r"[0-9a-f]{40}")
_SUBFOLDER = re.compile(r"\w[\w .+-]*(/\w[\w .+-]*)*")


@dataclass(frozen=True)
class Link:
    """
    Attributes:
        checkpoint: Where the weights are.
        component: Which of that checkpoint's models this is.
        prefixes, unused_prefixes: Those of a `PublishedSource`. Without prefixes, the checkpoint is a diffusers folder.
    """

    checkpoint: HubLocation | Path
    component: str
    prefixes: Mapping[str, str] | None = None
    unused_prefixes: tuple[str, ...] = ()

    @classmethod
    def read(cls, file: Path) -> "Link":
        settings = Settings.read(file)
        version = settings.size("format_version")
        if version > FORMAT_VERSION:
            raise ValueError(
                f"{file} is a link of format {version}, but this diffusers-unified reads up to {FORMAT_VERSION}. "
                "Upgrade diffusers-unified."
            )
        checkpoint = _read_local_path(settings, file) if "path" in settings else _read_hub_location(settings)
        component = settings.get("component", str)
        if not component.isidentifier():
            raise settings.refusal("component", "the name of a component")
        if "prefixes" not in settings:
            return cls(checkpoint, component)

        prefixes = settings.section("prefixes")
        names = (*prefixes.values, component)
        settings.check_type("unused_prefixes", list[str])
        unused = tuple(settings.get("unused_prefixes", list, []))
        return cls(checkpoint, component, {name: prefixes.get(name, str) for name in names}, unused)

    def write(self, file: Path) -> None:
        values: dict[str, object] = {"format_version": FORMAT_VERSION}
        if isinstance(self.checkpoint, Path):
            values["path"] = str(self.checkpoint)
        else:
            values["repository"] = self.checkpoint.hub_id
            values["commit"] = self.checkpoint.commit
            values["subfolder"] = self.checkpoint.subfolder
        values["component"] = self.component
        if self.prefixes is not None:
            values["prefixes"] = dict(self.prefixes)
            values["unused_prefixes"] = self.unused_prefixes
        file.write_text(json.dumps(values, indent=2) + "\n", encoding="utf-8")


def _read_local_path(settings: Settings, file: Path) -> Path:
    if is_downloaded(file, root=file.absolute().parents[1]):
        raise ValueError(
            f"{file} points at a local path, which a folder from the Hub or from git may not do. "
            "Make the link again from a Hub id, with `diffusers-unified convert OWNER/NAME OUT --link`."
        )
    path = Path(settings.get("path", str))
    if not path.is_absolute():
        raise settings.refusal("path", "an absolute path")
    if not os.path.isdir(path):
        raise FileNotFoundError(
            f"{file} links to {path}, which is not a folder. If the checkpoint has moved, run `convert --link` again."
        )
    return path


def _read_hub_location(settings: Settings) -> HubLocation:
    hub_id = settings.get("repository", str)
    commit = settings.get("commit", str)
    subfolder = settings.get("subfolder", str, None)
    if not is_hub_id(hub_id):
        raise settings.refusal("repository", "a Hub id, and never a local path")
    if not _COMMIT.fullmatch(commit):
        raise settings.refusal("commit", "the 40 digits of a commit")
    if subfolder is not None and not _SUBFOLDER.fullmatch(subfolder):
        raise settings.refusal("subfolder", "a folder inside the repository")
    return HubLocation(hub_id, commit, subfolder)


class LinkedSource(DiffusersSource):
    """The configs are the folder's. A component without a link has its weights in the folder too."""

    def __init__(self, repository: Repository, folder: Path, links: Mapping[str, Link]) -> None:
        super().__init__(repository, folder)
        self.links = links
        self._opened: list[tuple[Link, ModelSource]] = []

    def tensors(self, component: str) -> Tensors:
        link = self.links.get(component)
        return super().tensors(component) if link is None else self.target(link).tensors(link.component)

    def match(self, component: str, model: nn.Module) -> ParameterSources:
        link = self.links.get(component)
        return super().match(component, model) if link is None else self.target(link).match(link.component, model)

    def lacks_weights(self, components: Iterable[str]) -> bool:
        links, unlinked = self._split(components)
        return super().lacks_weights(unlinked) or any(
            self.target(link).lacks_weights([link.component]) for link in links
        )

    def fetch(self, components: Iterable[str]) -> None:
        links, unlinked = self._split(components)
        for link in links:
            self.target(link).fetch([link.component])
        if unlinked:
            super().fetch(unlinked)

    def _split(self, components: Iterable[str]) -> tuple[list[Link], list[str]]:
        names = list(components)
        links = [self.links[name] for name in names if name in self.links]
        return links, [name for name in names if name not in self.links]

    def target(self, link: Link) -> ModelSource:
        """Each checkpoint is opened once. Links in it are not followed."""
        of_checkpoint = replace(link, component="")
        for known, source in self._opened:
            if known == of_checkpoint:
                return source
        repository = self._repository_of(link.checkpoint)
        folder = repository.open()
        if link.prefixes is None:
            source = DiffusersSource(repository, folder)
        else:
            source = PublishedSource(repository, folder, link.prefixes, link.unused_prefixes)
        self._opened.append((of_checkpoint, source))
        return source

    def _repository_of(self, checkpoint: HubLocation | Path) -> Repository:
        if isinstance(checkpoint, Path):
            return Repository(checkpoint)
        return HubRepository(
            checkpoint.hub_id,
            revision=checkpoint.commit,
            subfolder=checkpoint.subfolder,
            token=self.repository.token,
            # diffusers' loader hands a component only its path, so the caller's cache is known from that alone.
            cache_dir=self.repository.cache_dir or cache_of(self.folder),
            local_files_only=self.repository.local_files_only,
            force_download=self.repository.force_download,
        )


def saved_source(repository: Repository, folder: Path) -> DiffusersSource:
    """For the folder of a saved pipeline, or of one of its models."""
    links = {}
    for file in sorted([*folder.glob(LINK_FILE), *folder.glob(f"*/{LINK_FILE}")]):
        component = "" if file.parent == folder else file.parent.name
        if any(file.parent.glob("*.safetensors")):
            raise ValueError(f"{file} has weights beside it. Delete the link to use them, or them to use the link.")
        links[component] = Link.read(file)
    return LinkedSource(repository, folder, links) if links else DiffusersSource(repository, folder)


def link_to(source: ModelSource, component: str) -> Link:
    """A link to a link leads straight to the weights."""
    if isinstance(source, LinkedSource) and component in source.links:
        return source.links[component]
    checkpoint = hub_location(source.folder) or source.folder.resolve()
    if isinstance(source, PublishedSource):
        return Link(checkpoint, component, source.prefixes, source.unused_prefixes)
    if isinstance(source, DiffusersSource):
        return Link(checkpoint, component)
    raise ValueError(
        f"A link leads to a checkpoint's folder, which {source.repository.model_name} is not. Remove --link."
    )


def weights_location(model_folder: Path) -> HubLocation | None:
    """The checkpoint on the Hub that has the weights of this model of a saved pipeline."""
    if not (model_folder / LINK_FILE).exists():
        return hub_location(model_folder.parent)
    checkpoint = Link.read(model_folder / LINK_FILE).checkpoint
    return checkpoint if isinstance(checkpoint, HubLocation) else None
