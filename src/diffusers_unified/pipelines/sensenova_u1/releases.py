"""What the publisher says of each release and few-step adapter, and no config records."""

import re
from pathlib import Path

from ...engine.arguments import warn
from ...models.sensenova_u1.config import SenseNovaU1Config

TIMESTEP_SHIFT = 3.0  # of the publisher's scripts, for every release and adapter. The config's is not used.
U1_5_SIDES = (512, 4096)  # U1.5 and U1.6 were trained on the areas of these squares, and those between

_ADAPTER_STEPS = (
    re.compile(r"lora[-_ ]([1-9])[-_ ]?steps?(?![a-z])", re.IGNORECASE),  # the publisher's file names
    re.compile(r"(?<![\d.])([1-9])[-_ ]?steps?[-_ ]lora", re.IGNORECASE),  # those in ComfyUI's templates
)
_ADAPTER_BASE = re.compile(r"sensenova[-_ ]u(1(?:\.\d)?)[-_ ]", re.IGNORECASE)
_DISTILLED_CHECKPOINT = "sensenova-u1-8b-mot-8step-preview"


def is_u1_5_or_later(config: SenseNovaU1Config) -> bool:
    """U1.5 brought the convolutional head. No known key tells U1.6 from U1.5."""
    return config.use_pixel_head


def few_step_defaults(steps: int) -> dict[str, float]:
    return {"num_inference_steps": steps, "guidance_scale": 1.0}


def checkpoint_defaults(folder: Path) -> dict[str, float]:
    """One whole checkpoint is distilled, and only its name says so. The Hub's cache has it two folders up."""
    names = [part.lower() for part in folder.parts[-3:]]
    return few_step_defaults(8) if any(name.endswith(_DISTILLED_CHECKPOINT) for name in names) else {}


def adapter_steps(name: str) -> int | None:
    """The steps that a distilled adapter is for, by its file's name."""
    for pattern in _ADAPTER_STEPS:
        if match := pattern.search(name):
            return int(match[1])
    return None


def warn_if_adapter_is_misused(name: str, config: SenseNovaU1Config, shift: float | None) -> None:
    base = _ADAPTER_BASE.search(name)
    if base and (base[1] != "1") != is_u1_5_or_later(config):
        warn(f"{name} was distilled from SenseNova-U{base[1]}, which this checkpoint is not. Use its own adapter.")
    if shift != TIMESTEP_SHIFT:
        warn(f"{name} is for a shift of {TIMESTEP_SHIFT:g}, but the scheduler has {shift}. Pass timestep_shift=3.")
