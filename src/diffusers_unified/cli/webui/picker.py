"""The adapters on offer. A visitor sends only their labels, never a path."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from diffusers import DiffusionPipeline

from ..options import adapter_name

_USUAL_STEMS = ("adapter_model", "pytorch_lora_weights")  # these say nothing, so the folder's name is the label


@dataclass(frozen=True)
class Choice:
    source: str
    scale: float
    name: str  # in the pipeline
    preloaded: bool


def list_choices(named: Sequence[tuple[str, float]], folder: str | None) -> dict[str, Choice]:
    """By label: those of --lora, and then the files in `folder` and the adapters in its subfolders."""
    found = [] if folder is None else _adapter_files(folder)
    taken = {Path(os.path.expanduser(source)).resolve() for source, _ in named}
    offered = [(str(file), 1.0) for file in found if not {file.resolve(), file.resolve().parent} & taken]
    choices: dict[str, Choice] = {}
    for number, (source, scale) in enumerate([*named, *offered]):
        path = Path(os.path.abspath(source))
        stem = path.parent.name if path.stem in _USUAL_STEMS else path.name.removesuffix(".safetensors")
        label = stem
        duplicate = 1
        while label in choices:
            duplicate += 1
            label = f"{stem} ({duplicate})"
        choices[label] = Choice(source, scale, adapter_name(number), preloaded=number < len(named))
    return choices


def _adapter_files(folder: str) -> list[Path]:
    root = Path(os.path.expanduser(folder))
    files = list(root.glob("[!.]*.safetensors"))
    for stem in _USUAL_STEMS:
        files.extend(root.glob(f"[!.]*/{stem}.safetensors"))
    if not files:
        raise ValueError(f"--lora-folder {folder} is not a folder with .safetensors files. Check the path.")
    return sorted(files)


def use_adapters(
    pipeline: DiffusionPipeline, choices: Mapping[str, Choice], picked: Sequence[str], strength: float
) -> None:
    """Those not picked are deleted, as adapters are held outside the memory budget."""
    if unknown := [label for label in picked if label not in choices]:
        raise ValueError(f"The adapter {unknown[0]!r:.80} is not on offer. Name it with --lora when the app starts.")
    wanted = {choices[label].name: choices[label] for label in picked}
    loaded = set()
    for names in pipeline.get_list_adapters().values():
        loaded.update(names)
    if surplus := sorted(loaded - wanted.keys()):
        pipeline.delete_adapters(surplus)
    for name, choice in wanted.items():
        if name not in loaded:
            pipeline.load_lora_weights(choice.source, name)
    if wanted:
        pipeline.set_adapters(list(wanted), [choice.scale * strength for choice in wanted.values()])
