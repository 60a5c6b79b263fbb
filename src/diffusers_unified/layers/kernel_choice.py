"""Choose among the kernels of an operation: check each on the device, and time those that are right.

Kernels round differently, so a choice by timing can change results from run to run. Where results must repeat, a fixed
order of preference decides instead.
"""

import logging
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Generic, TypeVar

import torch
from torch import Tensor, distributed

logger = logging.getLogger(__name__)

TIMING_VARIABLE = "DIFFUSERS_UNIFIED_KERNEL_TIMING"
_MARGIN = 1.2  # a kernel must be this much faster to displace a preferred one, so that noise seldom decides
_TOLERANCE = 0.02  # of the output's norm

Kernel = TypeVar("Kernel")
Trial = Callable[[Kernel], Tensor]  # runs a kernel on sample inputs


@dataclass(frozen=True)
class Candidate(Generic[Kernel]):
    name: str
    kernel: Kernel
    obstacle: str | None = None  # why it cannot run here


@dataclass(frozen=True)
class Operation(Generic[Kernel]):
    name: str
    device: torch.device
    dtype: torch.dtype
    candidates: Sequence[Candidate[Kernel]]  # in order of preference
    fallback: Candidate[Kernel]  # the candidate that runs everywhere, and that the others must agree with
    make_trial: Callable[[bool], Trial[Kernel]]  # a large one for timing, or else a small one for checking


@dataclass(frozen=True)
class Choice(Generic[Kernel]):
    operation: Operation[Kernel]
    name: str
    kernel: Kernel
    reason: str
    seconds: Mapping[str, float]  # by candidate, if they were timed


def choose(operation: Operation[Kernel]) -> Choice[Kernel]:
    """The caller keeps the result, so that a process makes each choice once."""
    rule = reason_not_to_time(operation.device)
    usable, rejections = _check_candidates(operation, first_only=rule is not None)
    chosen = usable[0]
    seconds: dict[str, float] = {}
    if rule is None and len(usable) > 1:
        seconds = _time_candidates(operation, usable)
        if not seconds:
            rule = "too little memory was free for a timing"
    if seconds:
        fastest = min(seconds.values())
        chosen = next(candidate for candidate in usable if seconds[candidate.name] <= _MARGIN * fastest)
        reason = f"timed: {_describe_times(seconds)}"
    elif chosen is operation.fallback and rejections:
        reason = "; ".join(rejections)
    elif rule:
        reason = f"by fixed rule, because {rule}"
    else:
        reason = "the only kernel that runs here"
    logger.info("%s in %s on %s: %s (%s)", operation.name, operation.dtype, operation.device, chosen.name, reason)
    return Choice(operation, chosen.name, chosen.kernel, reason, seconds)


def with_timing(choice: Choice[Kernel]) -> Choice[Kernel]:
    """The same choice for a report. If a rule made it, the reason also says what a timing finds."""
    if choice.seconds:
        return choice
    usable, _ = _check_candidates(choice.operation, first_only=False)
    seconds = _time_candidates(choice.operation, usable) if len(usable) > 1 else {}
    if choice.name not in seconds:
        return choice
    reason = f"{choice.reason}; timed: {_describe_times(seconds)}"
    if seconds[choice.name] > _MARGIN * min(seconds.values()):
        reason += f"; {TIMING_VARIABLE}=1 takes the faster one"
    return replace(choice, reason=reason, seconds=seconds)


def triton_obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why our Triton kernels cannot run, if they cannot."""
    if device.type != "cuda":
        return "Triton needs a CUDA device"
    if dtype not in (torch.float16, torch.bfloat16):  # in float32 they have no tensor cores, and compile for minutes
        return "the Triton kernel needs half precision"
    if find_spec("triton") is None:
        hint = ", as torch for Windows comes without it" if sys.platform == "win32" else ""
        return f"Triton is not installed{hint}"
    return None


def best_seconds(work: Callable[[], object], device: torch.device) -> float:
    """The best of four runs. The first also compiles, and waits for earlier work."""
    times = []
    for _ in range(4):
        started = time.perf_counter()
        work()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        times.append(time.perf_counter() - started)
    return min(times)


def reason_not_to_time(device: torch.device) -> str | None:
    setting = os.environ.get(TIMING_VARIABLE, "")
    if setting not in ("", "0", "1"):
        raise ValueError(f"{TIMING_VARIABLE} is {setting!r}. Set it to 0 or 1, or unset it.")
    if distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1:
        return "all ranks must round alike"
    if setting:
        return None if setting == "1" else f"{TIMING_VARIABLE} is 0"
    if torch.are_deterministic_algorithms_enabled():
        return "torch is set to be deterministic"
    return "results on a CPU must repeat" if device.type == "cpu" else None


def _check_candidates(operation: Operation[Kernel], first_only: bool) -> tuple[list[Candidate[Kernel]], list[str]]:
    """The candidates that work here, and why the others do not."""
    usable: list[Candidate[Kernel]] = []
    rejections: list[str] = []
    for candidate in operation.candidates:
        rejection = candidate.obstacle
        if rejection is None and candidate is not operation.fallback:
            rejection = _self_test(operation, candidate)
        if rejection is None:
            usable.append(candidate)
            if first_only:
                break
        elif rejection not in rejections:
            rejections.append(rejection)
    return usable, rejections


@contextmanager
def _plain_modes(device: torch.device) -> Iterator[None]:
    """A choice holds for the whole process, so it must not depend on the modes of the call that needs it first."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


def _self_test(operation: Operation[Kernel], candidate: Candidate[Kernel]) -> str | None:
    """What is wrong with the candidate, if anything is."""
    try:
        with _plain_modes(operation.device):
            trial = operation.make_trial(False)
            expected = trial(operation.fallback.kernel).float()
            difference = trial(candidate.kernel).float() - expected
            is_right = bool(difference.norm() < _TOLERANCE * expected.norm())
    except torch.OutOfMemoryError:
        raise  # not the kernel's fault, so it must not count against it for good
    except Exception as error:  # Triton needs a C compiler and a recent GPU, and has errors of its own
        failure = f"{candidate.name} failed on {operation.device}: {error}"
        warnings.warn(f"A slower kernel runs the {operation.name}, because {failure}", stacklevel=1)
        return failure
    return None if is_right else f"{candidate.name} gave a wrong result"


def _time_candidates(operation: Operation[Kernel], candidates: Sequence[Candidate[Kernel]]) -> dict[str, float]:
    """Empty if the sample does not fit."""
    try:
        with _plain_modes(operation.device):
            trial = operation.make_trial(True)
            return {candidate.name: _time(trial, candidate, operation.device) for candidate in candidates}
    except torch.OutOfMemoryError:
        return {}


def _time(trial: Trial[Kernel], candidate: Candidate[Kernel], device: torch.device) -> float:
    return best_seconds(lambda: trial(candidate.kernel), device)


def _describe_times(seconds: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {1000 * value:.3g} ms" for name, value in seconds.items())
