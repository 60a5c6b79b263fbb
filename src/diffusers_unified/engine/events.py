"""What a job reports while it runs."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class TextStarted:
    prompt_ids: list[int]  # of the job's first prompt, without its images
    prompt_tokens: int  # with them
    reused_tokens: int  # of those, how many came from the prefix cache


@dataclass(frozen=True)
class TokenDecoded:
    text_index: int  # which of the job's texts it belongs to
    token_id: int


@dataclass(frozen=True)
class TextEnded:
    """No more tokens will follow, although images may."""


@dataclass(frozen=True)
class DenoisingStarted:
    steps: int


@dataclass(frozen=True)
class StepEnded:
    step: int
    latents: Tensor  # (images, channels, height, width), for a preview


@dataclass(frozen=True)
class ImagesDecoded:
    pixels: Tensor  # (images, 3, height, width), nominally in [-1, 1]; the latents, if the call asks for those


Event = TextStarted | TokenDecoded | TextEnded | DenoisingStarted | StepEnded | ImagesDecoded
