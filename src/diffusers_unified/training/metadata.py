"""Read metadata.jsonl and metadata.csv, as `datasets` and spreadsheets write them."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..checkpoints.settings import shown
from ..checkpoints.text import read_text

NAMES = ("metadata.jsonl", "metadata.csv")
_COLUMNS = {
    "picture": ("file_name", "filename", "image", "target_file_name", "output_file_name", "edited_image_file_name"),
    "sources": ("source_file_name", "source_file_names", "input_file_name", "input_image_file_name"),
    "prompt": ("text", "caption", "prompt", "instruction", "edit_prompt", "question"),
    "answer": ("answer",),
}
_SEPARATORS = ",;\t|"
_UNSEEN = re.compile(r"\x1b\[[\d;]*m|[\0\x1a\ufeff]")  # a terminal's colours, padding, and marks of a file's ends


@dataclass(frozen=True)
class Row:
    origin: str
    picture: str | None
    sources: tuple[str, ...]
    prompt: str | None
    answer: str | None


def tidy(text: str) -> str:
    """Without what the writer cannot see but a tokenizer can."""
    return "\n".join(line.rstrip() for line in _UNSEEN.sub("", text).replace("\xa0", " ").split("\n")).strip()


def read_rows(file: Path) -> Iterator[Row]:
    text = read_text(file).rstrip("\x1a")
    if text.lstrip().startswith("```"):  # pasted from a chat
        text = re.sub(r"(?m)^```\w*[ \t]*$", "", text)
    for line, values in _csv_records(file, text) if file.suffix.lower() == ".csv" else _json_records(file, text):
        origin = f"{file}, line {line}"
        found = {role: _column(values, role, origin) for role in _COLUMNS}
        if found["picture"] is None and found["answer"] is None:
            raise ValueError(f"{origin} has neither a 'file_name' nor an 'answer'. Add one, or remove the line.")
        sources = found.pop("sources") or []
        sources = sources if isinstance(sources, list) else [sources]
        for value in (*found.values(), *sources):
            if not isinstance(value, str | None):
                raise ValueError(f"{origin} has {shown(value)} where a text belongs. Put it in quotes.")
        yield Row(origin, sources=tuple(filter(None, sources)), **found)


def _key(name: str) -> str:
    return re.sub(r"[\s-]+", "_", tidy(name).lower())


def _column(values: dict[str, Any], role: str, origin: str) -> Any:
    given = {key: tidy(value) if isinstance(value, str) else value for key, value in values.items()}
    filled = {key: given[key] for key in _COLUMNS[role] if given.get(key) not in (None, "")}
    if len(set(map(repr, filled.values()))) > 1:
        raise ValueError(f"{origin} has both {' and '.join(map(repr, filled))}, which mean the same. Keep one.")
    return next(iter(filled.values()), None)


def _json_records(file: Path, text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """One object a line. Indented objects, one list of them, and comments between them are read too."""
    text = re.sub(r"(?m),(?= *+\}[ ,]*+$)", "", text)  # a last comma: no JSON string can reach the end of a line
    decoder, gap, position, line = json.JSONDecoder(), re.compile(r"(?:[\s,\ufeff]+|(?:#|//).*)*+"), 0, 1
    while (start := gap.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", position, start)
        try:
            value, position = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{file}, line {line} is not valid JSON ({error}). Correct it.") from None
        for record in value if isinstance(value, list) else [value]:
            if not isinstance(record, dict):
                raise ValueError(f"{file}, line {line} holds {shown(record)}. Give a JSON object on each line.")
            yield line, {_key(key): own for key, own in record.items()}
        line += text.count("\n", start, position)


def _csv_records(file: Path, text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """The header is the first line that names a known column, so a title or a `sep=` line may come before it."""
    lines = text.split("\n")
    start, separator, header = _find_header(file, lines)
    reader = csv.reader(io.StringIO("\n".join(lines[start + 1 :])), delimiter=separator, skipinitialspace=True)
    try:
        for cells in reader:
            line = start + 1 + reader.line_num
            if any(cell.strip() for cell in cells[len(header) :]):
                raise ValueError(
                    f"{file}, line {line} has more cells than the header. Put a text with {separator!r} in quotes."
                )
            if any(cell.strip() for cell in cells) and list(map(_key, cells[: len(header)])) != header:
                yield line, dict(zip(header, cells, strict=False))
    except csv.Error as error:
        raise ValueError(f"{file}, line {start + 1 + reader.line_num} cannot be read ({error}). Correct it.") from None
    if text.count('"') % 2 and re.search(rf'(?:^|[{separator}\n] *+)"[^"\n]*+\n\s*+[^"]++\Z', text):
        raise ValueError(f"{file} has a quotation mark that is never closed. Close it, or write it twice.")


def _find_header(file: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    for index, line in enumerate(lines[:20]):
        for separator in _SEPARATORS:
            header = [_key(cell.strip().strip("\"'")) for cell in line.split(separator)]
            if set(header) & {*_COLUMNS["picture"], *_COLUMNS["answer"]}:
                while not header[-1]:
                    header.pop()
                if repeated := [name for name, count in Counter(header).items() if name and count > 1]:
                    raise ValueError(f"{file} has the column {shown(repeated[0])} twice. Keep one.")
                return index, separator, header
    raise ValueError(f"{file} has no header line with 'file_name' or 'answer'. Start it with: file_name,text")
