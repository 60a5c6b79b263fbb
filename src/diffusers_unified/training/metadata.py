"""Read tables in CSV and JSON, as `datasets`, other trainers and spreadsheets write them."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Set
from pathlib import Path

from ..checkpoints.settings import shown
from ..checkpoints.text import read_text, tidy, without_code_fence
from .columns import column_key

NAMES = ("metadata.jsonl", "metadata.csv")
CSV_SUFFIXES = (".csv", ".tsv")
JSON_SUFFIXES = (".jsonl", ".json")
SUFFIXES = (*CSV_SUFFIXES, *JSON_SUFFIXES)
SEPARATORS = ",;\t|"
_HOW_TO_ADD_HEADER = "Start it with file_name,text or name its column of images with --image-column."
_JSON_GAP = re.compile(r"(?:[\s,\ufeff]+|(?:#|//).*)*+")  # spaces, commas and comments between objects

Rows = Iterator[tuple[str, Mapping[str, object]]]


class _RepeatedKey(Exception):
    pass


def read_cells(file: Path, header_names: Set[str]) -> Rows:
    """Each row's origin, and its cells under their `column_key`. A header has one of the `header_names`."""
    text = without_code_fence(read_text(file).rstrip("\x1a"))
    if file.suffix.lower() in CSV_SUFFIXES:
        yield from csv_records(file, text, header_names, _HOW_TO_ADD_HEADER)
    else:
        yield from json_records(file, text)


def why_no_table(file: Path, header_names: Set[str]) -> str | None:
    """None if the file starts as a table of examples does."""
    try:
        _, cells = next(read_cells(file, header_names), (None, {}))
    except ValueError as error:
        return str(error)
    return f"{file} has no column of images. Name it with --image-column." if header_names.isdisjoint(cells) else None


def json_records(file: Path, text: str) -> Rows:
    """One object a line. Indented objects, one list of them, and comments between them are read too."""
    text = re.sub(r"(?m),(?= *+\}[ ,]*+$)", "", text)  # a last comma: no JSON string can reach the end of a line
    decoder = json.JSONDecoder(object_pairs_hook=_as_dict)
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
            records = [_under_column_keys(record) for record in _listed(value)]
        except _RepeatedKey as key:
            raise ValueError(f"{file}, line {line} has two values for {key}. Keep one.") from None
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{file}, line {line} is not valid JSON ({error}). Correct it.") from None
        for number, record in enumerate(records, 1):
            origin = f"{file}, line {line}" if len(records) == 1 else f"{file}, entry {number}"
            if not isinstance(record, dict):
                raise ValueError(f"{origin} holds {shown(record)}. Give a JSON object on each line.")
            yield origin, record
        line += text.count("\n", start, position)


def _as_dict(pairs: Iterable[tuple[str, object]]) -> dict[str, object]:
    """`dict` would drop the first of two values without a word."""
    values: dict[str, object] = {}
    for key, value in pairs:
        if key in values and values[key] != value:
            raise _RepeatedKey(shown(key))
        values[key] = value
    return values


def _under_column_keys(record: object) -> object:
    if not isinstance(record, dict):
        return record
    return _as_dict((column_key(key), cell) for key, cell in record.items())


def _listed(value: object) -> list[object]:
    """kohya's scripts and ai-toolkit keep one object, with each image's entry under its path."""
    if isinstance(value, list):
        return value
    if not isinstance(value, dict) or not value or not all(isinstance(entry, dict) for entry in value.values()):
        return [value]
    records: list[object] = []
    for path, entry in value.items():
        record = {"file_name": path, **entry}
        if isinstance(record.get("tags"), str) and isinstance(record.get("caption", ""), str):
            parts = [tidy(record.get("caption", "")), tidy(record.pop("tags"))]
            record["caption"] = ", ".join(filter(None, parts))
        records.append(record)
    return records


def csv_records(file: Path, text: str, header_names: Set[str], how_to_add_header: str) -> Rows:
    """The header is the first line that names a known column, so a title or a `sep=` line may come before it."""
    lines = text.split("\n")
    found = _find_header(file, lines, header_names)
    if found is None:
        raise ValueError(f"{file} has no header line with a known column. {how_to_add_header}")
    start, separator, header = found
    reader = csv.reader(io.StringIO("\n".join(lines[start + 1 :])), delimiter=separator, skipinitialspace=True)
    try:
        for cells in reader:
            line = start + 1 + reader.line_num
            if any(cell.strip() for cell in cells[len(header) :]):
                raise ValueError(
                    f"{file}, line {line} has more cells than the header. Put a text with {separator!r} in quotes."
                )
            is_blank = not any(cell.strip() for cell in cells)
            repeats_header = [column_key(cell) for cell in cells[: len(header)]] == header
            if not is_blank and not repeats_header:
                yield f"{file}, line {line}", dict(zip(header, cells, strict=False))
    except csv.Error as error:
        raise ValueError(f"{file}, line {start + 1 + reader.line_num} cannot be read ({error}). Correct it.") from None
    if text.count('"') % 2 and re.search(rf'(?:^|[{separator}\n] *+)"[^"\n]*+\n\s*+[^"]++\Z', text):
        raise ValueError(f"{file} has a quotation mark that is never closed. Close it, or write it twice.")


def _find_header(file: Path, lines: list[str], header_names: Set[str]) -> tuple[int, str, list[str]] | None:
    for index, line in enumerate(lines[:20]):
        for separator in SEPARATORS:
            header = header_keys(line, separator)
            if not header_names.isdisjoint(header):
                while header and not header[-1]:
                    header.pop()
                if repeated := [name for name, count in Counter(header).items() if name and count > 1]:
                    raise ValueError(f"{file} has the column {shown(repeated[0])} twice. Keep one.")
                return index, separator, header
    return None


def header_keys(line: str, separator: str) -> list[str]:
    return [column_key(cell.strip().strip("\"'")) for cell in line.split(separator)]
