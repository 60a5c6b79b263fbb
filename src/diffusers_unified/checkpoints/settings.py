"""Read a JSON file of settings, with errors that name the file and the key."""

import json
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

MAX_JSON_BYTES = 100_000_000
MAX_SIZE = 2**30
_LARGEST_NUMBER = 1e30  # it must fit in float32
_DTYPES = ("float32", "bfloat16", "float16")
_REQUIRED: Any = object()
_SHORT = reprlib.Repr()
_SHORT.maxlevel = 2
_SHORT.maxstring = 100


def shown(value: object) -> str:
    """A value from a file, short enough for a message."""
    return f"{_SHORT.repr(value):.200}"


def is_number(value: object) -> bool:
    """Whether it is an int or a float that fits in float32. A bool is neither."""
    if type(value) is int or type(value) is float:
        return abs(value) <= _LARGEST_NUMBER
    return False


def read_json(path: Path) -> dict[str, Any]:
    if path.exists() and not (path.is_file() and path.stat().st_size <= MAX_JSON_BYTES):  # a pipe would never end
        raise ValueError(f"{path} is not a file of at most {MAX_JSON_BYTES:,} bytes. Download it again.")
    try:
        values = json.loads(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        raise FileNotFoundError(f"{path} is missing. Download the checkpoint again.") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON ({error}). Correct it, or download it again.") from None
    if not isinstance(values, dict):
        raise ValueError(f"{path} holds a {type(values).__name__}, not a JSON object. Download it again.")
    return values


@dataclass(frozen=True)
class Settings:
    """The values of a JSON object, and where it came from. A null counts as absent."""

    values: dict[str, Any]
    origin: str

    @classmethod
    def read(cls, path: Path, optional: bool = False) -> "Settings":
        if optional and not path.exists():
            return cls({}, str(path))
        return cls(read_json(path), str(path))

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def get(self, key: str, kind: type, default: object = _REQUIRED) -> Any:
        if key not in self:
            if default is _REQUIRED:
                raise ValueError(f"{self.origin} has no {key!r}. Use the publisher's file as it is.")
            return default
        value = self.values[key]
        if kind is float:
            if not is_number(value):
                raise self.refusal(key, "a finite number")
            return float(value)
        if type(value) is not kind:
            raise self.refusal(key, f"a value of type {kind.__name__}")
        return value

    def size(self, key: str, default: int = _REQUIRED, least: int = 1, most: int = MAX_SIZE) -> int:
        value: int = self.get(key, int, default)
        if not least <= value <= most:
            raise self.refusal(key, f"a number from {least} to {most:,}")
        return value

    def multiple(self, key: str, factor: int) -> None:
        if self.size(key) % factor:
            raise self.refusal(key, f"a multiple of {factor}")

    def positive(self, key: str, default: float = _REQUIRED) -> float:
        value: float = self.get(key, float, default)
        if value < 1 / _LARGEST_NUMBER:
            raise self.refusal(key, "a positive number")
        return value

    def check_type(self, key: str, annotation: object) -> None:
        if key in self.values and not _fits(self.values[key], annotation):
            raise self.refusal(key, f"a value of type {getattr(annotation, '__name__', annotation)}")

    def refusal(self, key: str, expected: str) -> ValueError:
        found = shown(self.values.get(key))
        return ValueError(
            f"{self.origin}: {shown(key)} is {found}; expected {expected}. Correct it, or download it again."
        )

    def section(self, key: str) -> "Settings":
        return Settings(self.get(key, dict), f"{self.origin} ({key})")

    def dtype(self) -> str:
        key = "dtype" if "dtype" in self else "torch_dtype"
        self.require(key, *_DTYPES)
        return str(self.get(key, str, "bfloat16"))

    def require(self, key: str, *supported: object) -> None:
        """Refuse a value that would change the arithmetic in a way that is not implemented."""
        if key in self and self.values[key] not in supported:
            raise ValueError(
                f"{self.origin}: {key!r} is {shown(self.values[key])}, which no known release uses. "
                f"Supported: {', '.join(map(repr, supported))}."
            )


def _fits(value: object, annotation: object) -> bool:
    """True for an annotation that says nothing about JSON."""
    origin = get_origin(annotation) or annotation
    parts = get_args(annotation)
    if origin in (Union, UnionType):
        return any(_fits(value, part) for part in parts)
    if origin is Literal:
        return value in parts
    if origin in (list, tuple, Sequence):
        if not isinstance(value, list | tuple):
            return False
        return not parts or all(_fits(entry, parts[0]) for entry in value)
    if origin is float:
        return is_number(value)
    if origin in (int, bool, str, dict, type(None)):
        return type(value) is origin
    return True
