"""Checks of plain argument values."""

import math
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Integral, Real
from typing import cast

import torch

from ..checkpoints.settings import shown
from .limits import MAX_COUNTS

Generators = torch.Generator | Sequence[torch.Generator] | None

_collected: ContextVar[list[str] | None] = ContextVar("collected_warnings", default=None)


def warn(message: str) -> None:
    collected = _collected.get()
    if collected is None:
        # Attributed to this line, so that Python's default filter shows each message once, whoever calls.
        warnings.warn(message, stacklevel=1)
    elif message not in collected:
        collected.append(message)


@contextmanager
def collected_warnings() -> Iterator[list[str]]:
    """Takes this thread's warnings. `warnings.catch_warnings` would take those of every thread."""
    messages: list[str] = []
    token = _collected.set(messages)
    try:
        yield messages
    finally:
        _collected.reset(token)


def whole_number(value: object, name: str, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"`{name}` is {shown(value)}. Give a whole number of at least {least}.")
    most = MAX_COUNTS.get(name, sys.maxsize)
    if int(value) > most:
        raise ValueError(f"`{name}` is {shown(value)}, over the limit of {most:,}. Ask for less.")
    return int(value)


def optional_count(value: object, name: str, default: int) -> int:
    return default if value is None else whole_number(value, name)


def real_number(value: object, name: str, least: float = -math.inf, most: float = math.inf) -> float:
    if isinstance(value, Real):
        number = cast(float, value)  # compared before it is converted, as a whole number may be too large for a float
        if abs(number) <= sys.float_info.max and least <= number <= most:
            return float(number)
    raise ValueError(f"`{name}` is {shown(value)}. Give a finite number{_describe_bounds(least, most)}.")


def _describe_bounds(least: float, most: float) -> str:
    if least == -math.inf:
        return ""
    if most == math.inf:
        return f" of at least {least:g}"
    return f" from {least:g} to {most:g}"


def one_of(value: object, name: str, allowed: Sequence[object]) -> None:
    if value not in allowed:
        raise ValueError(f"`{name}` is {shown(value)}, but this model takes only {', '.join(map(repr, allowed))}.")


def generator_for_each(generator: Generators, count: int) -> list[torch.Generator | None]:
    """A single generator serves the items in turn."""
    generators: list[torch.Generator | None] = list(generator) if isinstance(generator, Sequence) else [generator]
    if not all(entry is None or isinstance(entry, torch.Generator) for entry in generators):
        raise TypeError(f"`generator` is {generator!r}. Give torch.Generator().manual_seed(seed), or a list of them.")
    if len(generators) not in (1, count):
        raise ValueError(f"There are {len(generators)} generators for {count} results. Give one, or one for each.")
    return generators * (count // len(generators))
