"""The file of `generate --prompts`: a prompt on each line, or a table that also has each prompt's settings."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..checkpoints.text import read_text, tidy, tidy_prompt, without_code_fence
from ..training import metadata
from .call_fields import CALL_FIELDS, read_fields

_STARTS_AS_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')
_HOW_TO_ADD_HEADER = "Start it with a line such as prompt,seed, or give a .txt file with a prompt on each line."


class Entry(NamedTuple):
    origin: str
    flags: dict[str, Any]  # they replace those of the command


def read_prompts(name: str) -> list[Entry]:
    file = Path(os.path.expanduser(name))
    if not file.is_file():
        raise FileNotFoundError(f"--prompts {file} is not a file. Give one with a prompt on each line.")
    text = without_code_fence(read_text(file).rstrip("\x1a"))
    suffix = file.suffix.lower()
    entries = []
    if suffix in metadata.JSON_SUFFIXES or _STARTS_AS_JSON.match(text):
        for origin, cells in metadata.json_records(file, text):
            # An empty system prompt means none, but any other empty text is a gap.
            given = {key: cell for key, cell in cells.items() if cell != "" or key == "system_prompt"}
            entries.append(_entry(file, origin, given))
    elif suffix in metadata.CSV_SUFFIXES or _starts_with_header(text):
        for origin, cells in metadata.csv_records(file, text, {"prompt"}, _HOW_TO_ADD_HEADER):
            entries.append(_entry(file, origin, _filled_cells(cells)))
    else:
        for number, line in enumerate(text.split("\n"), 1):
            if prompt := tidy_prompt(line):
                entries.append(Entry(f"{file}, line {number}", {"prompt": prompt}))
    if not entries:
        raise ValueError(f"{file} has no prompts. Write one on each line.")
    return entries


def _starts_with_header(text: str) -> bool:
    """A spreadsheet saves a table with tabs as a .txt file."""
    first_line = text.lstrip().partition("\n")[0]
    for separator in metadata.SEPARATORS:
        keys = CALL_FIELDS.keys() & metadata.header_keys(first_line, separator)
        if "prompt" in keys and len(keys) > 1:
            return True
    return False


def _filled_cells(cells: Mapping[str, object]) -> dict[str, object]:
    filled: dict[str, object] = {}
    for key, cell in cells.items():
        value = tidy(str(cell))
        is_row_number = not key and value.isdecimal()  # pandas writes them in a column without a name
        if value and not is_row_number:
            filled[key] = value
    return filled


def _entry(file: Path, origin: str, cells: Mapping[str, object]) -> Entry:
    flags = read_fields(cells, origin)
    for name in flags.keys() & {"prompt", "negative_prompt"}:
        flags[name] = tidy_prompt(flags[name])
    if not flags.get("prompt"):
        raise ValueError(f'{origin} has no prompt. Add one, as in {{"prompt": "a red circle"}}.')
    if "image" in flags:
        flags["image"] = [_beside(file, image) for image in flags["image"]]
    if "mask" in flags:
        flags["mask"] = _beside(file, flags["mask"])
    return Entry(origin, flags)


def _beside(file: Path, image: str) -> str:
    is_address = "://" in image or image.startswith("data:")
    return image if is_address else str(file.parent / os.path.expanduser(image))
