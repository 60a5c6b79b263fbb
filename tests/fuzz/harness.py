"""Seeded damage to good input, and what counts as a clear error.

FUZZ_SEED picks other cases, and FUZZ_SCALE multiplies their number.
"""

import copy
import json
import os
import random
import signal
import sys
import traceback
import warnings
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

import diffusers_unified

SEED, SCALE = int(os.environ.get("FUZZ_SEED", 0)), float(os.environ.get("FUZZ_SCALE", 1))
CPU_SECONDS, MEMORY_BYTES = 10, 2**30  # for a case, and beyond what the process has already
PACKAGE = Path(diffusers_unified.__file__).parent
TEXTS = ["", " ", "x", "1", "false", "nan", "../x", "\0", "\x1b[2J", "\ud800", "月🦊", "a" * 100_000, "(", "%s{}"]
NUMBERS = [0, 1, -1, 2, 3, 7, 1000, 10**6, 2**31, 2**63, 10**400, 0.5, -0.0, 1e-320, 1e300, float("nan"), float("inf")]
VALUES = [*TEXTS, *NUMBERS, None, True, False, [], {}, [[]], [None], ["x", "y"], [2**40], [1] * 5000, {"x": {"y": 1}}]
PIECES = [bytes([byte]) for byte in b"\"'\\,;:[]{}-.e09 \t\r\n\0\xff"]
PIECES += [b"\xef\xbb\xbf", b"\xff\xfe", b"\\ud800", b"[" * 5000, b"9" * 5000, b" " * 20_000, b'"\n' * 5001]


class TooSlow(BaseException):
    """No `except Exception` in the code under test can hide it."""


def damaged_json(rng, values):
    """One value at any depth is replaced, scaled or removed, or one key is changed."""
    root = [copy.deepcopy(values)]
    parent, key = root, 0
    while isinstance(inner := parent[key], dict | list) and inner and rng.random() < (0.98 if parent is root else 0.8):
        parent, key = inner, rng.choice(list(inner) if isinstance(inner, dict) else range(len(inner)))
    kind = rng.random()
    if kind < 0.1 and parent is not root:
        removed = parent.pop(key)
        if isinstance(parent, dict) and kind < 0.03:
            parent[rng.choice(TEXTS)] = removed
    elif kind < 0.6 and type(parent[key]) in (int, float):
        parent[key] = rng.choice([*NUMBERS, parent[key] + 1, parent[key] - 1, parent[key] * 2, parent[key] // 2])
    else:
        parent[key] = copy.deepcopy(rng.choice(VALUES))
    return root[0]


def damaged_bytes(rng, data):
    for _ in range(rng.choice([1, 1, 2, 4])):
        start = rng.randrange(len(data) + 1)
        end = start + rng.choice([0, 1, 1, 4, 30, len(data)])
        data = data[:start] + rng.choice([b"", data[start:end] * 2, rng.randbytes(2), *PIECES]) + data[end:]
    return data


def damaged_file(rng, values):
    """The bytes of a JSON file."""
    if rng.random() < 0.15:
        return damaged_bytes(rng, json.dumps(values).encode())
    return json.dumps(damaged_json(rng, values)).encode()


def fuzz(case, count, errors=(ValueError, OSError)):
    """Calls `case(rng)`, which must return or raise a clear error. Some cases must do each."""
    outcomes, faults = Counter(), {}
    for number in range(round(count * SCALE)):
        try:
            with capped(), warnings.catch_warnings(action="ignore"):
                case(random.Random(f"{SEED} {number}"))
            outcomes["accepted"] += 1
        except (Exception, TooSlow) as error:
            outcomes["refused"] += 1
            if reason := why_unclear(error, errors):
                frames = traceback.extract_tb(error.__traceback__)
                place = [f"{Path(own.filename).name}:{own.lineno}" for own in frames if str(PACKAGE) in own.filename]
                faults.setdefault((reason, *place[-1:]), f"case {number}: {reason}: {error!a:.300} at {place[-3:]}")
    if faults:
        pytest.fail(f"With FUZZ_SEED={SEED}:\n" + "\n".join(faults.values()), pytrace=False)
    assert outcomes["accepted"] and outcomes["refused"], outcomes


def why_unclear(error, errors):
    """A clear error is of a kind that the command line shows as one line, and is one that we raise on purpose."""
    last = traceback.extract_tb(error.__traceback__)[-1]
    if not isinstance(error, errors):
        return type(error).__name__
    if not (Path(last.filename).is_relative_to(PACKAGE) and last.line.startswith("raise")):
        return "not raised by us"
    if not 20 < len(str(error)) < 3000:
        return "too short or too long"
    return None if "".join(str(error).split()).isprintable() else "unprintable"


@contextmanager
def capped():
    if sys.platform != "linux":
        pytest.skip("the caps on memory and time need Linux")
    import resource

    def too_slow(*_):
        raise TooSlow

    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    cap = psutil.Process().memory_info().data + MEMORY_BYTES
    handler = signal.signal(signal.SIGPROF, too_slow)
    try:
        resource.setrlimit(resource.RLIMIT_DATA, (cap if soft == resource.RLIM_INFINITY else min(cap, soft), hard))
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))
        signal.signal(signal.SIGPROF, handler)
