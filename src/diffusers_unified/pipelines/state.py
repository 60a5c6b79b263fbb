"""What a pipeline keeps besides its components and its config. Nothing here belongs to a call: that is in its job."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from diffusers import DiffusionPipeline

from ..checkpoints.location import HubLocation
from ..engine.prefix_cache import DEFAULT_BYTES, PrefixCache
from ..engine.step_cache import TAYLOR, StepCacheSettings
from .system_prompts import PromptFinder

_ATTRIBUTE = "_unified_state"


@dataclass(frozen=True)
class PipelineState:
    folder: Path | None = None  # that it was loaded from
    main_device: torch.device | None = None  # of several GPUs, where diffusers would name the first component's
    prompt_finder: PromptFinder = field(default_factory=PromptFinder)
    step_cache: StepCacheSettings | None = None
    prefix_cache: PrefixCache | None = None
    location: HubLocation | None = None  # of its weights, if they came from the Hub


def state_of(pipeline: DiffusionPipeline) -> PipelineState:
    return vars(pipeline).setdefault(_ATTRIBUTE, PipelineState())


def set_state(pipeline: DiffusionPipeline, state: PipelineState) -> None:
    vars(pipeline)[_ATTRIBUTE] = state


def execution_device(pipeline: DiffusionPipeline) -> torch.device:
    return state_of(pipeline).main_device or pipeline._execution_device


class PrefixCaching:
    """The prefix cache's switch."""

    def enable_prefix_cache(self, max_bytes: int | str = DEFAULT_BYTES) -> None:
        """Compute a system prompt, an input image and a conversation's earlier turns once, for all later calls.

        Results stay the same, to rounding. The cache notices changes of adapters, training and casting. After changing
        a weight through `.data`, or adding a hook that alters the model's output, call this again to empty it.

        Args:
            max_bytes: The most host memory that it takes, in bytes or as a text such as "500MB".

        Examples:
            >>> pipe.enable_prefix_cache("4GiB")
        """
        set_state(self, replace(state_of(self), prefix_cache=PrefixCache(max_bytes)))

    def disable_prefix_cache(self) -> None:
        """Free the cache, and compute every prompt whole again."""
        set_state(self, replace(state_of(self), prefix_cache=None))


class StepCaching:
    """The step cache's switch."""

    def enable_step_cache(
        self, method: str = TAYLOR, *, threshold: float | None = None, max_skipped_steps: int = 6
    ) -> None:
        """Trade a little fidelity for speed, by forecasting the denoising steps at which little changes.

        Args:
            method: "taylor" forecasts the whole prediction, and touches no weight at a skipped step. "first-block"
                runs one block, and forecasts the others if its output has changed little.
            threshold: The relative error, or change, from which a step is computed. At 0 all are.
            max_skipped_steps: The most in a row.

        Examples:
            >>> pipe.enable_step_cache(threshold=0.1)
            >>> image = pipe("a red circle", num_inference_steps=50).images[0]
        """
        settings = StepCacheSettings.checked(method, threshold, max_skipped_steps)
        set_state(self, replace(state_of(self), step_cache=settings if settings.threshold else None))

    def disable_step_cache(self) -> None:
        """Compute every step again."""
        set_state(self, replace(state_of(self), step_cache=None))
