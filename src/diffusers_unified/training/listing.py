"""The files of a training folder, found by name as forgivingly as Windows and macOS find them."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from ..engine.image_input import HEIF_SUFFIXES, reads_heif
from .images import IMAGE_SUFFIXES
from .state import STATE_FILE

CAPTION_SUFFIXES = (".txt", ".caption")
_CLUTTER = ("__MACOSX", "_latent_cache", "_t_e_cache")  # the last two are ai-toolkit's


class Listing:
    def __init__(self, folder: Path, excluded: Collection[Path] = ()) -> None:
        if not folder.is_dir():
            raise FileNotFoundError(f"{folder} is not a folder. Give the folder that holds the images.")
        self.folder = folder
        self.skipped: list[Path] = []
        self.files = list(self._walk(folder, frozenset(path.resolve() for path in excluded)))
        self.images = _images_among(self.files)
        self._by_name = {folded(file): file for file in self.files}
        self._by_stem: dict[str, list[Path]] = defaultdict(list)
        for image in self.images:
            self._by_stem[folded(image.with_suffix(""))].append(image)

    def find(self, path: Path) -> Path | None:
        return path if os.path.isfile(path) else self._by_name.get(folded(path))

    def images_named(self, stem: Path) -> list[Path]:
        """Those that are `stem` with a suffix."""
        return self._by_stem.get(folded(stem), [])

    def image_named(self, stem: Path) -> Path | None:
        images = self.images_named(stem)
        if len(images) > 1:
            raise ValueError(f"{stem.parent} has several images named {stem.name}. Keep one.")
        return images[0] if images else None

    def caption_files(self, image: Path) -> list[Path]:
        files = []
        for suffix in CAPTION_SUFFIXES:
            for name in (image.with_suffix(suffix), Path(f"{image}{suffix}")):
                if folded(name) in self._by_name:
                    files.append(name if name.is_file() else self._by_name[folded(name)])
        return files

    def _walk(self, folder: Path, excluded: frozenset[Path]) -> Iterator[Path]:
        excluded |= {folder.resolve()}  # a link may lead back to it
        for entry in sorted(folder.iterdir()):
            if entry.name.startswith(".") or entry.name in _CLUTTER or entry.is_fifo() or entry.is_char_device():
                self.skipped.append(entry)
            elif not entry.is_dir():
                yield entry
            elif any((entry / name).exists() for name in (STATE_FILE, "adapter_config.json")):
                self.skipped.append(entry)
            elif entry.resolve() not in excluded:
                yield from self._walk(entry, excluded)


def _images_among(files: list[Path]) -> list[Path]:
    """A photo that has been converted from HEIC counts once, though the original lies beside it."""
    images = [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES]
    usual = [file for file in images if file.suffix.lower() not in HEIF_SUFFIXES]
    if len(usual) == len(images) or not reads_heif():
        return usual
    converted = {folded(file.with_suffix("")) for file in usual}
    originals = {file for file in set(images).difference(usual) if folded(file.with_suffix("")) in converted}
    return [file for file in images if file not in originals]


def folded(path: Path | str) -> str:
    """Windows ignores case, and macOS writes accents apart from their letters."""
    name = os.path.normpath(path)
    with suppress(UnicodeError):  # under an ASCII locale, names come as undecoded bytes
        name = name.encode("utf-8", "surrogateescape").decode("utf-8")
    return unicodedata.normalize("NFC", name).replace("\xa0", " ").casefold()
