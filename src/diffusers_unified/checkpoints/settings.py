"""Read a JSON file of settings, with errors that name the file and the key."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_REQUIRED: Any = object()


def read_json(path: Path) -> dict[str, Any]:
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
    """A null counts as absent."""

    values: dict[str, Any]
    origin: str

    @classmethod
    def read(cls, path: Path, optional: bool = False) -> "Settings":
        return cls({} if optional and not path.exists() else read_json(path), str(path))

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def get(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        if key not in self:
            if default is _REQUIRED:
                raise ValueError(f"{self.origin} has no {key!r}. Use the publisher's file as it is.")
            return default
        value = self.values[key]
        if kind is float and type(value) is int:
            return float(value)
        if type(value) is not kind:
            raise ValueError(f"{self.origin}: {key!r} is {value!r}; expected a value of type {kind.__name__}.")
        return value

    def size(self, key: str, default: int = _REQUIRED) -> int:
        value: int = self.get(key, int, default)
        if value < 1:
            raise ValueError(f"{self.origin}: {key!r} is {value}; expected a positive number.")
        return value

    def section(self, key: str) -> "Settings":
        return Settings(self.get(key, dict), f"{self.origin} ({key})")

    def dtype(self) -> str:
        return str(self.get("dtype", str, None) or self.get("torch_dtype", str, "bfloat16"))

    def require(self, key: str, *supported: Any) -> None:
        """Refuse a value that would change the arithmetic in a way that is not implemented."""
        if key in self and self.values[key] not in supported:
            raise ValueError(
                f"{self.origin}: {key!r} is {self.values[key]!r}, which no known release uses. "
                f"Supported: {', '.join(map(repr, supported))}."
            )
