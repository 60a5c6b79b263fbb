"""What the operator decides. It imports nothing heavy, so that the command line can show the defaults."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

ChatImages = Literal["never", "streamed", "always"]


@dataclass(frozen=True, kw_only=True)
class Limits:
    body_bytes: int = 64 * 2**20
    pixels: int = 4096**2  # of each generated image
    input_pixels: int = 64_000_000  # of a request's images together
    prompt_tokens: int = 32768  # of a request's text
    new_tokens: int = 8192
    steps: int = 200
    queue: int = 64  # requests that wait
    batch: int = 16  # requests for text that run at once, and as many for images
    activation_bytes: int | None = None  # of all that run at once; by default, what the weights leave free


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = None
    limits: Limits = Limits()
    chat_images: ChatImages = "never"  # whether a chat request without `modalities` gets an image
    image_folders: tuple[Path, ...] = ()  # that file: URLs may point into
    image_hosts: tuple[str, ...] = ()  # that http: and https: URLs may name
    drain_seconds: int | None = None
