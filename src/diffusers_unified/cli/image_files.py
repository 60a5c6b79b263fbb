"""Images on disk, with the record of how each was made."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import cast

from PIL import Image
from PIL.PngImagePlugin import PngImageFile, PngInfo

from ..checkpoints.pinned import text_sha256
from ..checkpoints.settings import shown
from ..checkpoints.writing import check_writable, staged_file
from ..pipelines.system_prompts import UsedSystemPrompt

RECORD_KEY = "diffusers-unified"
# A chunk of its own, because readers of version 1 pass the record's unknown keys on to the pipeline.
SYSTEM_PROMPT_KEY = "diffusers-unified-system-prompt"
RECORD_VERSION = 1
FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}


def choose_output(name: str | None) -> Path:
    """A path that can be written. Without a name, one that replaces no earlier image."""
    path = _unused_output() if name is None else Path(os.path.expanduser(name))
    if os.path.isdir(path) or path.suffix.lower() not in FORMATS:
        raise ValueError(f"Cannot write an image to {path}. Give a file name that ends in {', '.join(FORMATS)}.")
    check_writable(path)
    return path


def _unused_output() -> Path:
    path = Path("out.png")
    number = 1
    while path.exists():
        number += 1
        path = Path(f"out-{number}.png")
    return path


def save_image(
    image: Image.Image, path: Path, record: Mapping[str, object], system_prompt: UsedSystemPrompt | None = None
) -> None:
    """Only a PNG keeps the record."""
    info = PngInfo()
    if system_prompt:
        summary = {"origin": system_prompt.origin, "sha256": text_sha256(system_prompt.text)}
        info.add_itxt(SYSTEM_PROMPT_KEY, json.dumps({"format_version": RECORD_VERSION, **summary}))
        # A fallback is spelled out, so that the record gives the same image once the official prompt can be had.
        if system_prompt.origin in ("stand-in", "none"):
            record = {**record, "system_prompt": system_prompt.text}
    text = json.dumps({"format_version": RECORD_VERSION, **record}, ensure_ascii=False)
    info.add_itxt(RECORD_KEY, text.encode("utf-8", "backslashreplace").decode())  # a file's name may not be UTF-8
    with staged_file(path) as staging:
        image.save(staging, FORMATS[path.suffix.lower()], pnginfo=info, quality=95)


def read_chunk(path: str, key: str) -> dict[str, object] | None:
    """None for any file without such a chunk that we can read."""
    try:
        with Image.open(Path(os.path.expanduser(path)), formats=["PNG"]) as image:
            # Optimisers move text behind the pixels, and only `text` reads that far.
            values = json.loads(image.info.get(key) or cast(PngImageFile, image).text[key])
    except Exception:  # PIL raises all kinds
        return None
    return values if isinstance(values, dict) else None


def read_record(path: str) -> dict[str, object]:
    if not os.path.isfile(os.path.expanduser(path)):
        raise FileNotFoundError(f"The image {path} does not exist.")
    record = read_chunk(path, RECORD_KEY)
    if record is None:
        raise ValueError(f"{path} has no record of how it was made. Give a PNG as `generate` wrote it.")
    if record.get("format_version") != RECORD_VERSION:
        version = shown(record.get("format_version"))
        raise ValueError(f"The record in {path} has format_version {version}. Upgrade diffusers-unified to read it.")
    return record


def recorded_seed(path: str) -> int | None:
    """If the file is no image, loading it will say so."""
    seed = (read_chunk(path, RECORD_KEY) or {}).get("seed")
    return seed if type(seed) is int else None
