"""A tensor of a single file, with the way in which it is encoded."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from .header import StoredTensor

INT8 = "int8_tensorwise"
W4A8 = "asym_w4a8_int8"
FP8_E4M3 = "float8_e4m3fn"
FP8_E5M2 = "float8_e5m2"


@dataclass(frozen=True)
class Encoding:
    format: str  # ComfyUI's name for it, or that of a GGUF type
    rotation: int = 1  # the size of the matrix by which runs of inputs are rotated
    group: int = 1  # the inputs that share a scale in W4A8


@dataclass(frozen=True)
class FileTensor:
    shape: tuple[int, ...]  # when it is unpacked
    parts: Mapping[str, StoredTensor]  # "weight" has the values or their codes, and any others have scales
    encoding: Encoding | None = None

    @classmethod
    def plain(cls, stored: StoredTensor) -> "FileTensor":
        return cls(stored.shape, {"weight": stored})

    @property
    def stored(self) -> StoredTensor:
        return self.parts["weight"]

    def at(self, index: int) -> "FileTensor":
        """One index of the first axis, which all parts must share."""
        parts = {name: replace(part.rows(index, index + 1), shape=part.shape[1:]) for name, part in self.parts.items()}
        return FileTensor(self.shape[1:], parts, self.encoding)


FileTensors = dict[str, FileTensor]
