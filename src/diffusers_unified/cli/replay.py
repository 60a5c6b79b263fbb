"""`generate --from`: take the flags from an image's record.

Anyone may have written it. So it cannot start a download of its choosing, or show the model a file from outside the
current folder: for those, the user has to repeat the flag.
"""

import argparse
import os
import shlex
import warnings
from pathlib import Path
from typing import Any

from diffusers import DiffusionPipeline
from huggingface_hub import try_to_load_from_cache

from ..checkpoints.builtin import FIRST_VERSION
from ..checkpoints.pinned import text_sha256
from ..checkpoints.settings import is_number, shown
from .call_fields import CALL_FIELDS, Fields, read_fields, switch, text
from .image_files import SYSTEM_PROMPT_KEY, read_chunk, read_record
from .recording import system_prompt_of

_INFORMATION = ("format_version", "version", "parallel")  # the ranks change an image only by rounding
_CONFIG_FILES = ("config.json", "model_index.json", "adapter_config.json")


def _adapters(value: object) -> list[tuple[str, float]]:
    pairs: list[Any] = value if isinstance(value, list) else [value]
    if not all(isinstance(pair, list) and len(pair) == 2 and is_number(pair[1]) for pair in pairs):
        raise argparse.ArgumentTypeError(f"{shown(value)} is not a list of adapters with their strengths")
    return [(text(name), float(strength)) for name, strength in pairs]


_RECORD_FIELDS: Fields = {
    **CALL_FIELDS,
    **{name: (name, text) for name in ("model", "revision", "dtype", "quantize", "transformer")},
    "lora": ("lora", _adapters),
    "step_cache": ("step_cache", switch),
}


def apply_record(arguments: argparse.Namespace, file: str) -> None:
    """Fill in the flags that the command lacks."""
    record = {key: value for key, value in read_record(file).items() if key not in _INFORMATION}
    recorded = read_fields(record, f"The record in {file}", _RECORD_FIELDS)
    is_builtin = recorded.get("model") is None
    if is_builtin:
        recorded = {"revision": FIRST_VERSION, **recorded}  # which was not recorded while it was the only one
    flags = {name: value for name, value in recorded.items() if not _is_given(arguments, name)}
    if arguments.model not in (None, recorded.get("model")):
        for name in ("revision", "transformer"):  # they belong to the recorded model
            flags.pop(name, None)
    if "revision" in flags and not is_builtin and not _is_cached(recorded.get("model", ""), flags["revision"]):
        revision = shlex.quote(flags.pop("revision")[:200])
        warnings.warn(f"{file} was made with --revision {revision}. Add that to download it.", stacklevel=1)
    if unsafe := _to_repeat(flags):
        raise ValueError(
            f"The record in {file} names files that are not here, or input images outside this folder. If you trust "
            f"them, add: {shlex.join(unsafe):.2000}"
        )
    vars(arguments).update(flags)


def warn_of_other_system_prompt(pipeline: DiffusionPipeline, arguments: argparse.Namespace) -> None:
    """The record has only the hash of an official or a checkpoint's prompt."""
    used = system_prompt_of(pipeline, arguments)
    recorded = read_chunk(arguments.source, SYSTEM_PROMPT_KEY)
    if used and recorded and recorded.get("sha256") != text_sha256(used.text):
        warnings.warn(f"{arguments.source} was made with another system prompt, so this image differs.", stacklevel=1)


def _is_given(arguments: argparse.Namespace, name: str) -> bool:
    value = getattr(arguments, name)
    return value is not None and value != [] and (value is not False or name == "think")


def _to_repeat(flags: dict[str, Any]) -> list[str]:
    """The flags that a record may not give."""
    words = []
    for name in ("model", "transformer"):
        if name in flags and not _is_here(flags[name], flags.get("revision") if name == "model" else None):
            words.append(f"--{name}={flags[name]}")
    if not all(_is_here(path) for path, _ in flags.get("lora", ())):
        words += [f"--lora={path}:{strength}" for path, strength in flags["lora"]]
    if not all(map(_is_in_current_folder, flags.get("image", ()))):
        words += [f"--image={path}" for path in flags["image"]]
    if "mask" in flags and not _is_in_current_folder(flags["mask"]):
        words.append(f"--mask={flags['mask']}")
    return words


def _is_here(name: str, revision: str | None = None) -> bool:
    if name.replace("\\", "/").startswith("//"):  # on Windows, even a look at another host's share would log in there
        return False
    return os.path.exists(os.path.expanduser(name)) or _is_cached(name, revision)


def _is_cached(name: str, revision: str | None) -> bool:
    parts = name.split("/")
    if len(parts) < 2 or {"", ".."} & set(parts) or not (revision is None or revision.isalnum()):
        return False
    files = ["/".join(parts[2:])] if parts[2:] else _CONFIG_FILES
    try:
        return any(
            isinstance(try_to_load_from_cache("/".join(parts[:2]), file, revision=revision), str) for file in files
        )
    except (ValueError, OSError):  # not a name that the Hub allows
        return False


def _is_in_current_folder(name: str) -> bool:
    if "://" in name or name.startswith("~") or not Path(os.path.abspath(name)).is_relative_to(Path.cwd()):
        return False
    return os.path.isfile(name)
