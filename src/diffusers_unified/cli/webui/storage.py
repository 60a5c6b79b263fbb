"""The visitors' images on disk: each in a folder of its own, with a thumbnail that any browser can show."""

import base64
import io
import os
import secrets
import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from ...engine.image_input import load_image

_THUMBNAIL_SIDE = 640


@dataclass(frozen=True, eq=False)
class StoredImage:
    file: Path
    width: int
    height: int
    nbytes: int  # with the thumbnail
    is_upload: bool  # such a file may hold anything, so it is never sent to a browser

    @property
    def id(self) -> str:
        return self.file.parent.name

    @property
    def thumbnail(self) -> Path:
        return _thumbnail_of(self.file)

    def delete(self) -> None:
        shutil.rmtree(self.file.parent, ignore_errors=True)


class ImageStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir()

    def add_upload(self, upload: Path) -> StoredImage:
        """The file is moved here as it is, or deleted if it is no image."""
        try:
            image = load_image(upload)
            return self._add(image, upload.name, upload.replace, is_upload=True)
        finally:
            upload.unlink(missing_ok=True)

    def add_result(self, image: Image.Image, name: str, save: Callable[[Path], object]) -> StoredImage:
        return self._add(image, name, save, is_upload=False)

    def _add(self, image: Image.Image, name: str, save: Callable[[Path], object], is_upload: bool) -> StoredImage:
        file = self.folder / secrets.token_hex(16) / name
        file.parent.mkdir()
        try:
            save(file)
            _write_thumbnail(image, _thumbnail_of(file))
        except OSError:  # a full disk
            shutil.rmtree(file.parent)
            raise
        nbytes = file.stat().st_size + _thumbnail_of(file).stat().st_size
        return StoredImage(file, image.width, image.height, nbytes, is_upload)


def with_short_names(message: str, files: Iterable[Path]) -> str:
    """A visitor knows the names of the files, but not the temporary folders that they are in."""
    for file in files:
        folder = f"{file.parent}{os.sep}"
        message = message.replace(folder, "").replace(repr(folder)[1:-1], "")
    return message


def data_url(image: Image.Image) -> str:
    """For a preview, which is never written to disk."""
    encoded = io.BytesIO()
    _write_thumbnail(image, encoded)
    return "data:image/webp;base64," + base64.b64encode(encoded.getvalue()).decode()


def _thumbnail_of(file: Path) -> Path:
    return file.with_name(f"thumbnail{file.suffix}.webp")  # never the file's own name, as the suffixes differ


def _write_thumbnail(image: Image.Image, target: Path | io.BytesIO) -> None:
    small = image.copy()
    small.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    small.save(target, "WEBP", quality=90, method=0)
