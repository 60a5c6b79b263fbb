"""The file of `generate --prompts`: a prompt on each line, or a table that also has each prompt's settings."""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from ..checkpoints.text import read_text
from ..training.metadata import SUFFIXES, read_cells
from .call_fields import read_fields

_STARTS_AS_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')


class Entry(NamedTuple):
    origin: str
    flags: dict[str, Any]  # they replace those of the command


def read_prompts(name: str) -> list[Entry]:
    file = Path(os.path.expanduser(name))
    if not file.is_file():
        raise FileNotFoundError(f"--prompts {file} is not a file. Give one with a prompt on each line.")
    text = read_text(file)
    if file.suffix.lower() in SUFFIXES or _STARTS_AS_JSON.match(text):
        entries = _table_entries(file)
    else:
        entries = []
        for number, line in enumerate(text.rstrip("\x1a").split("\n"), 1):
            if prompt := line.removeprefix("\ufeff").strip():
                entries.append(Entry(f"{file}, line {number}", {"prompt": prompt}))
    if not entries:
        raise ValueError(f"{file} has no prompts. Write one on each line.")
    return entries


def _table_entries(file: Path) -> list[Entry]:
    entries = []
    for origin, cells in read_cells(file, {"prompt"}):
        # An empty cell is a gap, but in JSON an empty system prompt means none.
        keeps_empty = () if file.suffix.lower() in (".csv", ".tsv") else ("system_prompt",)
        flags = read_fields({key: cell for key, cell in cells.items() if cell != "" or key in keeps_empty}, origin)
        flags["prompt"] = flags.get("prompt", "").strip()
        if not flags["prompt"]:
            raise ValueError(f'{origin} has no prompt. Add one, as in {{"prompt": "a red circle"}}.')
        if "image" in flags:
            flags["image"] = [_beside(file, image) for image in flags["image"]]
        if "mask" in flags:
            flags["mask"] = _beside(file, flags["mask"])
        entries.append(Entry(origin, flags))
    return entries


def _beside(file: Path, image: str) -> str:
    return image if "://" in image else str(file.parent / os.path.expanduser(image))
