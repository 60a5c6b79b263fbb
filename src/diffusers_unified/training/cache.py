"""Keep what frozen encoders make of each image."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL import Image
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor

from ..lora.writing import save_atomically


@dataclass(frozen=True)
class ImageCache:
    """An entry is named after the very pixels, so a changed image, crop or resolution never finds a stale one."""

    folder: Path
    encoders: str  # tells one model's from another's

    def __call__(self, kind: str, image: Image.Image, compute: Callable[[], Sequence[Tensor]]) -> Sequence[Tensor]:
        description = f"{self.encoders} {kind} {image.size}".encode(errors="replace")
        digest = hashlib.sha256(description + image.tobytes())
        file = self.folder / f"{digest.hexdigest()[:32]}.safetensors"
        try:
            return [tensor for _, tensor in sorted(load(file.read_bytes()).items())]
        except (FileNotFoundError, SafetensorError):
            tensors = compute()
        save_atomically(file, {str(index): tensor for index, tensor in enumerate(tensors)}, {})
        return tensors
