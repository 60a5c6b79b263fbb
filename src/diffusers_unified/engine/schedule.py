"""A diffusers scheduler, set up for one call."""

import copy
import inspect
from collections.abc import Sequence

import torch
from diffusers import SchedulerMixin
from torch import Tensor

from .arguments import real_number, whole_number


class Schedule:
    """The noise levels of one call. The pipeline's own scheduler is never stepped, so calls leave nothing behind."""

    def __init__(self, scheduler: SchedulerMixin, steps: int, shift: float | None) -> None:
        steps = whole_number(steps, "num_inference_steps")
        shift_key = _shift_key(scheduler)
        if shift is None and shift_key == "flow_shift" and shift_key in scheduler.config.get("_use_default_values", ()):
            shift = scheduler.config.get("shift")  # left there by `from_config`, which knows no other name for it
        with torch.device("cpu"):
            if shift is None:
                scheduler = copy.deepcopy(scheduler)
            else:
                shift = real_number(shift, "timestep_shift", 1e-6)
                scheduler = scheduler.from_config({**scheduler.config, "_use_default_values": [], shift_key: shift})
            if "sigmas" in inspect.signature(scheduler.set_timesteps).parameters:
                # The families start from even steps. The scheduler's own spacing would shift them twice.
                even_sigmas = 1 - torch.linspace(0, 1, steps + 1)
                scheduler.set_timesteps(sigmas=even_sigmas[:-1].numpy())
            else:
                scheduler.set_timesteps(steps)
        self._scheduler = scheduler
        self.timesteps: Tensor = scheduler.timesteps
        self.sigmas: list[float] = scheduler.sigmas.tolist()  # one more than the timesteps
        self.times: list[float] = (1 - scheduler.sigmas[: len(self.timesteps)]).tolist()

    def start(self, generators: Sequence[torch.Generator | None]) -> "Stepper":
        return Stepper(copy.deepcopy(self._scheduler), generators)


class Stepper:
    """One run from noise to image."""

    def __init__(self, scheduler: SchedulerMixin, generators: Sequence[torch.Generator | None]) -> None:
        self.scheduler = scheduler
        scheduler.set_begin_index(0)
        takes_generator = "generator" in inspect.signature(scheduler.step).parameters and None not in generators
        self._options = {"generator": list(generators)} if takes_generator else {}

    def step(self, velocity: Tensor, timestep: Tensor, latents: Tensor) -> Tensor:
        with torch.device("cpu"):
            return self.scheduler.step(velocity, timestep, latents, return_dict=False, **self._options)[0]


def _shift_key(scheduler: SchedulerMixin) -> str:
    """The name of the shift in the scheduler's config. A scheduler that cannot be used is refused."""
    config = scheduler.config
    name = type(scheduler).__name__
    settings = inspect.signature(scheduler.__init__).parameters
    if any(key in settings and config[key] for key in ("use_dynamic_shifting", "invert_sigmas")):
        raise ValueError(f"This {name} uses dynamic shifting or inverted sigmas. Turn those off, and give it a shift.")
    if "use_flow_sigmas" in settings and config.use_flow_sigmas and config.prediction_type == "flow_prediction":
        return "flow_shift"
    if "shift" in settings and "prediction_type" not in settings:
        return "shift"
    raise ValueError(
        f"This {name} is not set up for flow matching. Use a FlowMatch scheduler, or one that is made with "
        "use_flow_sigmas=True and prediction_type='flow_prediction'."
    )
