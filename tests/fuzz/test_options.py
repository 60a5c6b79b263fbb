"""Sizes and numbers, from the command line and from Python."""

import math
from argparse import ArgumentTypeError, Namespace

import pytest

from diffusers_unified.cli import options
from diffusers_unified.engine.arguments import real_number
from diffusers_unified.engine.limits import MAX_PIXELS
from diffusers_unified.engine.sizes import requested_size
from diffusers_unified.memory.budget import Budget, parse_max_memory
from tests.fuzz.harness import VALUES, damaged_bytes, fuzz

WORDS = ["²", "٣", "１２", "1_0", "+1", "1e9", "1e999", "inf", "x", "×", "=", "cuda:256", "GiB", "9" * 12]


def typed(rng, good):
    if rng.random() < 0.5:
        return damaged_bytes(rng, good.encode()).decode("utf-8", "surrogateescape")
    start = rng.randrange(len(good) + 1)
    return good[:start] + rng.choice(WORDS) + good[start + rng.randrange(3) :]


@pytest.mark.parametrize(
    ("kind", "good", "is_sound"),
    [
        (options.size, "1024x768", lambda size: min(size) > 0 and math.prod(size) <= MAX_PIXELS),
        (options.positive, "50", lambda count: 0 < count < 2**31),
        (options.seed, "12345", lambda seed: 0 <= seed < 2**63),
        (options.port, "7860", lambda port: 0 < port < 2**16),
        (options.number, "3.5", math.isfinite),
    ],
    ids=["size", "positive", "seed", "port", "number"],
)
def test_a_flag(kind, good, is_sound):
    def case(rng):
        assert is_sound(kind(typed(rng, good)))

    fuzz(case, 400, ArgumentTypeError)


@pytest.mark.parametrize("good", ["24.5GiB", "0=20GiB,cuda:1=9e9, cpu = 48 GB"])
def test_amounts_of_memory(good):
    def case(rng):
        budget = Budget.given(
            parse_max_memory(options.max_memory(Namespace(max_memory=typed(rng, good), device="cpu")))
        )
        assert all(0 <= size < 2**63 and (device.index or 0) >= 0 for device, size in budget.devices.items())

    fuzz(case, 600, ValueError)


def test_sizes_and_scales_in_a_call():
    def case(rng):
        height, width, scale = (rng.choice([rng.choice(VALUES), rng.randrange(1, 9999), 64]) for _ in range(3))
        size = requested_size(height, width, rng.choice([1 / 200, 1, 200]), 32)
        assert size is None or (min(size) >= 32 and math.prod(size) <= MAX_PIXELS)
        assert math.isfinite(real_number(scale, "guidance_scale"))

    fuzz(case, 600, ValueError)
