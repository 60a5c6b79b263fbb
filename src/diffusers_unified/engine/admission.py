"""Refuse a call that cannot fit in memory before it starts. A host that runs out kills the process without a word."""

from bisect import bisect
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

from ..lora.access import access_to
from ..memory.available import free_bytes, shares_host_memory, swap_bytes
from ..memory.budget import format_bytes
from ..memory.streaming import stores_of
from ..parallel.ranks import ranks_of
from .arguments import warn
from .sizes import Size, size_with_area

ALWAYS_FITS = 2**27  # below this, asking the system would be a cost to small calls, and no help
_SIDE_STEP = 64


class Footprint(NamedTuple):
    """A job's peak memory beside the weights."""

    least: int = 0  # it cannot run in less
    expected: int = 0  # generous, for deciding what runs together


Estimate = Callable[[int, Size | None], Footprint]  # for so many images of this size, or so many texts


def activation_room(model: nn.Module, device: torch.device) -> int:
    """The bytes that jobs may use on `device`: what is free, and what the model's running jobs expect to hold."""
    lent = sum(max(0, store.loan_in_use) for store in stores_of(model))  # the cache returns it before a large pass
    return free_bytes(device) + lent + access_to(model).activation_bytes


def admit(model: nn.Module, device: torch.device, estimate: Estimate, count: int, size: Size | None) -> Footprint:
    """The footprint of one rank. A call that may or may not fit gets a warning."""
    ranks = ranks_of(model).world.size
    least, expected = estimate(count, size)
    footprint = Footprint(least // ranks, expected // ranks)
    if footprint.expected < ALWAYS_FITS or device.type == "meta":
        return footprint
    room = activation_room(model, device)
    if footprint.expected <= room:
        return footprint

    advice = _what_fits(estimate, count, size, room * ranks)
    if not shares_host_memory(device):
        advice += " A lower `max_memory` leaves more."
    if footprint.least > room + _spill_room(model, device):
        raise ValueError(
            f"This call needs at least {format_bytes(footprint.least)} beside the weights, but {device} has "
            f"{format_bytes(room)} free. {advice}"
        )
    if 2 * room < footprint.least + footprint.expected:
        warn(f"This call may run out of memory on {device}. {advice}")
    return footprint


def _spill_room(model: nn.Module, device: torch.device) -> int:
    """Memory that the call could use besides: swap space, or that of the other GPUs with layers of the model."""
    if shares_host_memory(device):
        return swap_bytes()
    others = {weight.device for weight in model.parameters() if weight.device.type == device.type} - {device}
    return sum(map(free_bytes, others))


def _what_fits(estimate: Estimate, count: int, size: Size | None, room: int) -> str:
    fitting = bisect(range(1, count), room, key=lambda fewer: estimate(fewer, size).expected)
    if size is None:
        return f"About {fitting} of these prompts would fit at a time." if fitting else "Shorten the prompt."
    if fitting:
        return f"About {fitting} image(s) of {size.width} x {size.height} would fit at a time."
    sides = range(_SIDE_STEP, max(size), _SIDE_STEP)
    sizes = [size_with_area(side, size.height / size.width, _SIDE_STEP) for side in sides]
    fitting = bisect(sizes, room, key=lambda smaller: estimate(1, smaller).expected)
    if not fitting:
        return "Shorten the prompt, or free some memory."
    return f"One image of about {sizes[fitting - 1].width} x {sizes[fitting - 1].height} would fit."
