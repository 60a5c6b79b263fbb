"""Read metadata.jsonl and metadata.csv, as `datasets` and spreadsheets write them."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..checkpoints.settings import shown
from ..checkpoints.text import read_text

NAMES = ("metadata.jsonl", "metadata.csv")
_COLUMNS = {
    "image": ("file_name", "filename", "image", "target_file_name", "output_file_name", "edited_image_file_name"),
    "sources": ("source_file_name", "source_file_names", "input_file_name", "input_image_file_name"),
    "prompt": ("text", "caption", "prompt", "instruction", "edit_prompt", "question"),
    "answer": ("answer",),
}
_SEPARATORS = ",;\t|"
_INVISIBLE = re.compile(r"\x1b\[[\d;]*m|[\0\x1a\ufeff]")  # a terminal's colours, padding, and marks of a file's ends
_JSON_GAP = re.compile(r"(?:[\s,\ufeff]+|(?:#|//).*)*+")  # spaces, commas and comments between objects


@dataclass(frozen=True)
class Row:
    origin: str
    image: str | None
    sources: tuple[str, ...]
    prompt: str | None
    answer: str | None


def tidy(text: str) -> str:
    """Remove the characters that a person cannot see but a tokenizer can."""
    visible = _INVISIBLE.sub("", text).replace("\xa0", " ")
    return "\n".join(line.rstrip() for line in visible.split("\n")).strip()


def read_rows(file: Path) -> Iterator[Row]:
    text = read_text(file).rstrip("\x1a")
    if text.lstrip().startswith("```"):  # pasted from a chat
        text = re.sub(r"(?m)^```\w*[ \t]*$", "", text)
    read_records = _csv_records if file.suffix.lower() == ".csv" else _json_records
    for line, values in read_records(file, text):
        origin = f"{file}, line {line}"
        found = {role: _column(values, role, origin) for role in _COLUMNS}
        if found["image"] is None and found["answer"] is None:
            raise ValueError(f"{origin} has neither a 'file_name' nor an 'answer'. Add one, or remove the line.")
        sources = found.pop("sources") or []
        if not isinstance(sources, list):
            sources = [sources]
        for value in (*found.values(), *sources):
            if not isinstance(value, str | None):
                raise ValueError(f"{origin} has {shown(value)} where a text belongs. Put it in quotes.")
        yield Row(origin, sources=tuple(filter(None, sources)), **found)


def _key(name: str) -> str:
    return re.sub(r"[\s-]+", "_", tidy(name).lower())


def _column(values: Mapping[str, object], role: str, origin: str) -> Any:
    given = {key: tidy(value) if isinstance(value, str) else value for key, value in values.items()}
    filled = {key: given[key] for key in _COLUMNS[role] if given.get(key) not in (None, "")}
    if len(set(map(repr, filled.values()))) > 1:
        raise ValueError(f"{origin} has both {' and '.join(map(repr, filled))}, which mean the same. Keep one.")
    return next(iter(filled.values()), None)


def _json_records(file: Path, text: str) -> Iterator[tuple[int, Mapping[str, object]]]:
    """One object a line. Indented objects, one list of them, and comments between them are read too."""
    text = re.sub(r"(?m),(?= *+\}[ ,]*+$)", "", text)  # a last comma: no JSON string can reach the end of a line
    decoder = json.JSONDecoder()
    position = 0
    line = 1
    while True:
        gap = _JSON_GAP.match(text, position)
        assert gap is not None  # the pattern matches an empty text too
        start = gap.end()
        if start == len(text):
            return
        line += text.count("\n", position, start)
        try:
            value, position = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{file}, line {line} is not valid JSON ({error}). Correct it.") from None
        records = value if isinstance(value, list) else [value]
        for record in records:
            if not isinstance(record, dict):
                raise ValueError(f"{file}, line {line} holds {shown(record)}. Give a JSON object on each line.")
            yield line, {_key(key): cell for key, cell in record.items()}
        line += text.count("\n", start, position)


def _csv_records(file: Path, text: str) -> Iterator[tuple[int, Mapping[str, object]]]:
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
            is_blank = not any(cell.strip() for cell in cells)
            repeats_header = [_key(cell) for cell in cells[: len(header)]] == header
            if not is_blank and not repeats_header:
                yield line, dict(zip(header, cells, strict=False))
    except csv.Error as error:
        raise ValueError(f"{file}, line {start + 1 + reader.line_num} cannot be read ({error}). Correct it.") from None
    if text.count('"') % 2 and re.search(rf'(?:^|[{separator}\n] *+)"[^"\n]*+\n\s*+[^"]++\Z', text):
        raise ValueError(f"{file} has a quotation mark that is never closed. Close it, or write it twice.")


def _find_header(file: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    for index, line in enumerate(lines[:20]):
        for separator in _SEPARATORS:
            header = [_key(cell.strip().strip("\"'")) for cell in line.split(separator)]
            if set(header) & {*_COLUMNS["image"], *_COLUMNS["answer"]}:
                while not header[-1]:
                    header.pop()
                if repeated := [name for name, count in Counter(header).items() if name and count > 1]:
                    raise ValueError(f"{file} has the column {shown(repeated[0])} twice. Keep one.")
                return index, separator, header
    raise ValueError(f"{file} has no header line with 'file_name' or 'answer'. Start it with: file_name,text")
