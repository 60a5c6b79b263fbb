"""A diffusers scheduler, set up for one call."""

import copy
import inspect
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from diffusers import FlowMatchEulerDiscreteScheduler, SchedulerMixin
from torch import Tensor

from .arguments import real_number, whole_number
from .limits import MAX_COUNTS
from .params import GenerationParams

_SPACINGS = ("use_karras_sigmas", "use_exponential_sigmas", "use_beta_sigmas")
_UNUSABLE_SETTINGS = ("use_dynamic_shifting", "invert_sigmas", "use_lu_lambdas", "scale_factors")
_UNUSABLE_SCHEDULERS = {
    "DPMSolverMultistepInverseScheduler": "runs from an image to noise",
    "HeliosScheduler": "steps through the stages of a video model",
    "HeliosDMDScheduler": "steps through the stages of a video model",
    "MiniMaxH3Scheduler": "expects a model whose time runs the other way",
    "PiflowScheduler": "expects a model that predicts several velocities at once",
}
_FLOW_WITHOUT_SHIFT = "LTXEulerAncestralRFScheduler"
_MOST_SOLVER_SIGMA = 0.999  # the multistep solvers take the logarithm of 1 - sigma


class Schedule:
    """The noise levels of one call. The pipeline's own scheduler is never stepped, so calls leave nothing behind.

    Attributes:
        first_index: Where the call starts among all the scheduler's timesteps. Above 0 with a `strength` under 1.
        timesteps: One for each run of the model, of which Heun's method has two a step.
        sigmas: The noise level before each run, and then 0.
        times: 1 - sigma, for each run.
    """

    def __init__(
        self, scheduler: SchedulerMixin, steps: int | Sequence[float], shift: float | None, strength: float = 1.0
    ) -> None:
        """`steps` is a count of even steps, or their sigmas before the shift."""
        _check_scheduler(scheduler)
        with torch.device("cpu"):
            if isinstance(steps, Sequence):
                unshifted = np.array(steps, dtype=np.float32)
            else:
                count = whole_number(steps, "num_inference_steps")
                unshifted = (1 - torch.linspace(0, 1, count + 1))[:-1].numpy()
            self._scheduler = _copy_with_shift(scheduler, shift)
            _set_sigmas(self._scheduler, unshifted)
        self.first_index: int = _skipped_steps(len(unshifted), strength) * self._scheduler.order
        self.timesteps: Tensor = self._scheduler.timesteps[self.first_index :]
        sigmas = self._scheduler.sigmas[self.first_index :][: len(self.timesteps)]
        self.sigmas: list[float] = [*sigmas.tolist(), 0.0]
        self.times: list[float] = (1 - sigmas).tolist()

    def start(self, generators: Sequence[torch.Generator | None], noise_scale: float) -> "Stepper":
        return Stepper(copy.deepcopy(self._scheduler), self.first_index, generators, noise_scale)


class Stepper:
    """One run from noise to image. `noise_scale` is the deviation of the noise that the model expects."""

    def __init__(
        self,
        scheduler: SchedulerMixin,
        first_index: int,
        generators: Sequence[torch.Generator | None],
        noise_scale: float,
    ) -> None:
        self.scheduler = scheduler
        scheduler.set_begin_index(first_index)
        self._index = first_index
        takes_generator = "generator" in inspect.signature(scheduler.step).parameters
        self._options = {"generator": list(generators)} if takes_generator and None not in generators else {}
        # A scheduler adds standard normal noise, so one that does is stepped in units of the model's noise.
        self._unit = noise_scale if takes_generator and _may_add_noise(scheduler) else 1.0

    def step(self, velocity: Tensor, timestep: Tensor, latents: Tensor) -> Tensor:
        sigmas = self.scheduler.sigmas
        self._index += 1
        if self._index == len(self.scheduler.timesteps) and sigmas[self._index] > 0:
            return latents - float(sigmas[self._index - 1]) * velocity  # the scheduler would stop short of the image
        if self._unit == 1:
            return self._step(velocity, timestep, latents)
        return self._step(velocity / self._unit, timestep, latents / self._unit) * self._unit

    def _step(self, velocity: Tensor, timestep: Tensor, latents: Tensor) -> Tensor:
        with torch.device("cpu"):
            return self.scheduler.step(velocity, timestep, latents, return_dict=False, **self._options)[0]


def requested_steps(params: GenerationParams, scheduler: SchedulerMixin, default: int) -> int | list[float]:
    """The `steps` of a call's `Schedule`."""
    count = params.num_inference_steps
    if params.sigmas is not None and params.timesteps is not None:
        raise ValueError("There are both `sigmas` and `timesteps`. Remove one of them.")
    if params.sigmas is not None:
        sigmas = _read_levels(params.sigmas, "sigmas", 1)
    elif params.timesteps is not None:
        sigmas = _read_levels(params.timesteps, "timesteps", scheduler.config.get("num_train_timesteps", 1000))
    else:
        return whole_number(default if count is None else count, "num_inference_steps")
    if count not in (None, len(sigmas)):
        raise ValueError(
            f"`num_inference_steps` is {count!r}, but the `sigmas` or `timesteps` make {len(sigmas)} steps. Remove it."
        )
    return sigmas


def _read_levels(given: object, name: str, pure_noise: float) -> list[float]:
    """As sigmas. A closing 0 is dropped, as every schedule ends there."""
    values = given.tolist() if isinstance(given, np.ndarray | Tensor) else given
    most_steps = MAX_COUNTS["num_inference_steps"]
    if not isinstance(values, list | tuple | range) or not 0 < len(values) <= most_steps:
        raise ValueError(f"`{name}` must be a list of 1 to {most_steps:,} numbers, not {given!r:.80}.")
    sigmas = [real_number(value, f"{name}[{index}]", 0, pure_noise) / pure_noise for index, value in enumerate(values)]
    if sigmas[-1] == 0:
        sigmas.pop()
    if not sigmas or any(later >= earlier for earlier, later in pairwise([*sigmas, 0])):
        raise ValueError(f"`{name}` must fall at every step, from at most {pure_noise} for pure noise towards 0.")
    if pure_noise > 1 and sigmas[0] * pure_noise <= 1:
        raise ValueError(f"`timesteps` run from {pure_noise} to 0. Pass values from 1 to 0 as `sigmas`.")
    return sigmas


def _skipped_steps(steps: int, strength: float) -> int:
    skipped = int(steps - steps * strength)  # rounded as in diffusers' flow pipelines
    if skipped == steps:
        raise ValueError(f"`strength` is {strength}, which leaves no step to run. Give a value above 0, and up to 1.")
    return skipped


def _settings(scheduler: SchedulerMixin) -> dict[str, Any]:
    """Those that this scheduler has. After `from_config`, its config holds the previous scheduler's too."""
    names = inspect.signature(scheduler.__init__).parameters
    return {name: value for name, value in scheduler.config.items() if name in names}


def _check_scheduler(scheduler: SchedulerMixin) -> None:
    name = type(scheduler).__name__
    settings = _settings(scheduler)
    if name in _UNUSABLE_SCHEDULERS:
        raise ValueError(f"{name} {_UNUSABLE_SCHEDULERS[name]}. Use FlowMatchEulerDiscreteScheduler.")
    for key in _UNUSABLE_SETTINGS:
        if settings.get(key):
            raise ValueError(f"This {name} has {key}, which these models cannot use. Turn it off, and give it a shift.")
    is_flow_solver = settings.get("use_flow_sigmas") and settings.get("prediction_type") == "flow_prediction"
    is_flow_only = ("shift" in settings and "prediction_type" not in settings) or name == _FLOW_WITHOUT_SHIFT
    if not is_flow_solver and not is_flow_only:
        raise ValueError(
            f"This {name} is not set up for flow matching. Use a FlowMatch scheduler, or one that is made with "
            "use_flow_sigmas=True and prediction_type='flow_prediction'."
        )


def _shift_key(scheduler: SchedulerMixin) -> str:
    return "flow_shift" if "flow_shift" in _settings(scheduler) else "shift"


def _copy_with_shift(scheduler: SchedulerMixin, shift: float | None) -> SchedulerMixin:
    key = _shift_key(scheduler)
    if shift is None and key == "flow_shift" and key in scheduler.config.get("_use_default_values", ()):
        shift = scheduler.config.get("shift")  # left there by `from_config`, which knows no other name for it
    if shift is None:
        return copy.deepcopy(scheduler)
    shift = real_number(shift, "timestep_shift", 1e-6)
    return scheduler.from_config({**scheduler.config, "_use_default_values": [], key: shift})


def _set_sigmas(scheduler: SchedulerMixin, unshifted: np.ndarray) -> None:
    """Every scheduler gets the noise levels that Euler's would have. Left to itself, one may shift them twice."""
    settings = _settings(scheduler)
    is_solver = "use_flow_sigmas" in settings
    spacings = {key: True for key in _SPACINGS if settings.get(key)}
    takes_sigmas = "sigmas" in inspect.signature(scheduler.set_timesteps).parameters
    # The solvers compute those spacings for another kind of sigma.
    if takes_sigmas and _shift_key(scheduler) in settings and not (is_solver and spacings):
        scheduler.set_timesteps(sigmas=unshifted)
        return

    shift = scheduler.config.get(_shift_key(scheduler), 1.0)
    euler = FlowMatchEulerDiscreteScheduler(shift=shift, shift_terminal=settings.get("shift_terminal"), **spacings)
    euler.set_timesteps(sigmas=unshifted)
    sigmas = euler.sigmas[:-1].clamp(max=_MOST_SOLVER_SIGMA if is_solver else 1)
    sigmas = sigmas.repeat_interleave(scheduler.order)[scheduler.order - 1 :]  # Heun's visits all but the first twice
    scheduler.set_timesteps(len(unshifted))
    scheduler.timesteps = (sigmas * scheduler.config.num_train_timesteps).to(scheduler.timesteps.dtype)
    scheduler.sigmas = torch.cat([sigmas, scheduler.sigmas[-1:]])  # some cannot step to 0, and end above it


def _may_add_noise(scheduler: SchedulerMixin) -> bool:
    settings = _settings(scheduler)
    is_deterministic_solver = settings.get("algorithm_type") in ("dpmsolver", "dpmsolver++")
    return settings.get("stochastic_sampling", True) and not is_deterministic_solver
