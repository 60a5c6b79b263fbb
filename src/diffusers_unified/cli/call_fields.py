"""A call's settings in a file, read as the flags of `generate` would be. They have their Python names or the flags'."""

import argparse
import re
from collections.abc import Callable, Mapping
from typing import Any

from ..checkpoints.settings import shown
from . import options

_SWITCHES = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def text(value: object) -> str:
    if not isinstance(value, str):
        raise argparse.ArgumentTypeError(f"{shown(value)} is not a text")
    return value


def switch(value: object) -> bool:
    spelled = _spelled(value).lower()
    if spelled not in _SWITCHES:
        raise argparse.ArgumentTypeError(f"{shown(value)} is neither true nor false")
    return _SWITCHES[spelled]


def _spelled(value: object) -> str:
    """pandas writes the whole numbers of a column with gaps as 8.0. With more than 15 digits, it has rounded them."""
    spelled = str(value).strip()
    is_whole = re.fullmatch(r"\d{1,15}\.0", spelled)
    return spelled.removesuffix(".0") if is_whole else spelled


def _think(value: object) -> bool | str:
    return "recaption" if _spelled(value).lower() == "recaption" else switch(value)


def _as_flag(kind: Callable[[str], object]) -> Callable[[object], object]:
    return lambda value: kind(_spelled(value))


def _texts(value: object) -> list[str]:
    return [text(entry) for entry in value] if isinstance(value, list) else [text(value)]


Fields = Mapping[str, tuple[str, Callable[[object], object]]]  # for a key: the flag's attribute, and how it is read

CALL_FIELDS: Fields = {
    "prompt": ("prompt", text),
    "negative_prompt": ("negative_prompt", text),
    "system_prompt": ("system_prompt", text),
    "seed": ("seed", _as_flag(options.seed)),
    "size": ("size", _as_flag(options.size)),
    "width": ("width", _as_flag(options.positive)),
    "height": ("height", _as_flag(options.positive)),
    "steps": ("steps", _as_flag(options.positive)),
    "num_inference_steps": ("steps", _as_flag(options.positive)),
    "guidance": ("guidance", _as_flag(options.number)),
    "guidance_scale": ("guidance", _as_flag(options.number)),
    "image": ("image", _texts),
    "mask": ("mask", text),
    "mask_image": ("mask", text),
    "strength": ("strength", _as_flag(options.number)),
    "edit": ("no_edit", lambda value: not switch(value)),
    "think": ("think", _think),
    "max_new_tokens": ("max_new_tokens", _as_flag(options.positive)),
    "self_correct": ("self_correct", switch),
}


def read_fields(values: Mapping[str, object], origin: str, fields: Fields = CALL_FIELDS) -> dict[str, Any]:
    """By the flags' attributes. A null counts as absent."""
    flags: dict[str, Any] = {}
    for key, value in values.items():
        if key not in fields:
            raise ValueError(f"{origin} has the unknown key {shown(key)}. The keys are {', '.join(fields)}.")
        if value is None:
            continue
        name, read = fields[key]
        if name in flags:
            raise ValueError(f"{origin} gives {name} under two names. Remove {key!r}.")
        try:
            flags[name] = read(value)
        except argparse.ArgumentTypeError as error:
            raise ValueError(f"{origin}, {key}: {error}.") from None
    sides = flags.pop("width", None), flags.pop("height", None)
    if any(sides):
        if not all(sides) or "size" in flags:
            raise ValueError(f"{origin}: give either the size, or both the width and the height.")
        flags["size"] = sides
    return flags
