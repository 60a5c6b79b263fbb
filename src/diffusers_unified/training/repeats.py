"""Tell kohya's 10_cat, which repeats its images ten times, from a folder that merely starts with a number."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

_NUMBERED = re.compile(r"([0-9]{1,3})_(\D.*)")  # not a date such as 2024_05 or 12_05_trip
_FROM_A_CAMERA = re.compile(r"[1-9][0-9]{2}_[A-Z0-9_]{4}")  # the DCF standard: a number from 100, and five characters


@dataclass(frozen=True)
class Repeat:
    folder: Path
    count: int = 1
    caption: str | None = None  # the rest of the name, if the number is a count
    remark: str = ""


def find_repeats(root: Path, images: Iterable[Path], use_numbers: bool | None) -> dict[Path, Repeat]:
    """For each image under `root`. With `use_numbers=None`, the names of a folder and of those beside it decide."""
    folders_of = {}
    siblings: dict[Path, set[str]] = defaultdict(set)
    for image in images:
        if image.is_relative_to(root):
            folders = image.relative_to(root).parents[-2::-1] if image.parent != root else ()  # outermost first
            folders_of[image] = folders
            for folder in folders:
                siblings[folder.parent].add(folder.name)

    numbered = {}
    for parent, names in siblings.items():
        matches = [match for match in map(_NUMBERED.fullmatch, names) if match]
        numbers = [match[1] for match in matches]
        for match in matches:
            numbered[parent / match[0]] = _read_name(parent, match, numbers, use_numbers)

    repeats = {}
    for image, folders in folders_of.items():
        found = [numbered[folder] for folder in folders if folder in numbered]
        counts = [repeat for repeat in found if repeat.caption is not None]
        plain = Repeat(folders[0] if folders else Path())
        repeats[image] = [*counts, *found, plain][0]
    return repeats


def describe_repeats(repeats: Iterable[Repeat]) -> list[str]:
    """A line for each folder, unless none has a number."""
    images = Counter(repeats)
    if not any(repeat.caption or repeat.remark for repeat in images):
        return []
    lines = []
    for repeat in sorted(images, key=lambda repeat: repeat.folder):
        remark = f" ({repeat.remark})" if repeat.remark else ""
        lines.append(f"{repeat.folder.as_posix()!r}: {images[repeat]} image(s) x {repeat.count} repeat(s){remark}")
    lines.append("--folder-repeats takes every such number for a repeat count, and --no-folder-repeats none.")
    return lines


def _read_name(parent: Path, name: re.Match[str], numbers: list[str], use_numbers: bool | None) -> Repeat:
    folder = parent / name[0]
    if use_numbers is False:
        return Repeat(folder, remark="its number is not used")
    if use_numbers is None and _FROM_A_CAMERA.fullmatch(name[0]):
        return Repeat(folder, remark="named as a camera names its folders")
    if use_numbers is None and _is_for_sorting(name[1], numbers):
        return Repeat(folder, remark="numbered for sorting")
    return Repeat(folder, int(name[1]), caption=name[2])


def _is_for_sorting(number: str, numbers: list[str]) -> bool:
    is_padded = any(other.startswith("0") and len(other) == len(number) > 1 for other in numbers)
    values = sorted(map(int, numbers))
    counts_from_0 = values == list(range(len(values)))
    counts_from_1 = values == list(range(1, len(values) + 1)) and len(values) > 2  # 1_dog and 2_cat may well be counts
    return number == "0" or is_padded or counts_from_0 or counts_from_1
