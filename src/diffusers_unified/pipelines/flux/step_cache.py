"""The step cache, as a diffusers hook on the FLUX transformer.

diffusers' own caches decide once for the whole batch, and separately on each rank, which would hang a divided model.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

from diffusers.hooks import HookRegistry, ModelHook
from diffusers.hooks.hooks import BaseState, StateManager
from diffusers.utils.torch_utils import unwrap_module
from torch import Tensor, nn

from ...engine.step_cache import TAYLOR, FirstBlockCache, Moment, StepCacheSettings, TaylorCache, take
from ...parallel.ranks import ranks_of

_NAME = "unified_step_cache"
_BATCHED = ("hidden_states", "encoder_hidden_states", "pooled_projections", "timestep", "guidance", "temb")
_IMAGE_PROMPTS = ("ip_adapter_image_embeds", "ip_hidden_states")


@contextmanager
def cached_steps(pipeline: Any, settings: StepCacheSettings | None) -> Iterator[None]:
    """For one call of the pipeline."""
    if settings is None:
        yield
        return
    registry = HookRegistry.check_if_exists_or_initialize(unwrap_module(pipeline.transformer))
    registry.register_hook(_StepCacheHook(pipeline, settings), _NAME)
    try:
        yield
    finally:
        registry.remove_hook(_NAME, recurse=False)


class _Branch(BaseState):
    """diffusers makes one for each `cache_context`, the guidance branches, in the order in which they first run."""

    def __init__(self, numbers: Iterator[int]) -> None:
        self.name = f"branch {next(numbers)}"


class _StepCacheHook(ModelHook):
    _is_stateful = True  # so that the pipeline's `cache_context` tells `branches` which one is running

    def __init__(self, pipeline: Any, settings: StepCacheSettings) -> None:
        super().__init__()
        ranks = ranks_of(pipeline.transformer)
        self.pipeline, self.branches = pipeline, StateManager(_Branch, init_args=(count(),))
        cache_class = TaylorCache if settings.method == TAYLOR else FirstBlockCache
        self.cache = cache_class(settings, ranks.control, ranks.sequence)

    def reset_state(self, module: nn.Module) -> nn.Module:
        return module

    def new_forward(self, model: Any, **inputs: Any) -> tuple[Tensor]:
        now, last = (float(time) for time in (self.pipeline.current_timestep, self.pipeline.scheduler.timesteps[-1]))
        moment, branch = Moment(now, is_last=now == last), self.branches.get_state().name
        if isinstance(self.cache, TaylorCache):
            images = len(inputs["hidden_states"])
            stale = self.cache.stale_images([branch], images, moment)
            computed = self.fn_ref.original_forward(**_of_items(inputs, stale))[0][None] if stale else None
            return (self.cache.complete([branch], images, moment, stale, computed)[0],)
        stacks = model.transformer_blocks, model.single_transformer_blocks
        shortcut = _FirstBlockShortcut([*stacks[0], *stacks[1]], self.cache, branch, moment)
        try:
            model.transformer_blocks, model.single_transformer_blocks = nn.ModuleList([shortcut]), nn.ModuleList()
            return self.fn_ref.original_forward(**inputs)
        finally:
            model.transformer_blocks, model.single_transformer_blocks = stacks


class _FirstBlockShortcut(nn.Module):
    """Stands for all the blocks during one pass. Nothing reads the text after them, so it is not forecast."""

    def __init__(self, blocks: list[nn.Module], cache: FirstBlockCache, branch: str, moment: Moment) -> None:
        super().__init__()
        self.blocks, self.cache, self.branch, self.moment = nn.ModuleList(blocks), cache, branch, moment

    def forward(self, **inputs: Any) -> tuple[Tensor, Tensor]:
        first, *others = self.blocks
        text, image = first(**inputs)
        rows = [(self.branch, index) for index in range(len(image))]
        stale = self.cache.stale_rows(rows, self.moment, inputs["hidden_states"], image)
        computed = None
        if stale:
            inputs = _of_items(inputs | {"encoder_hidden_states": text, "hidden_states": image}, stale)
            for block in others:
                inputs["encoder_hidden_states"], inputs["hidden_states"] = block(**inputs)
            computed = inputs["hidden_states"]
        return text, self.cache.complete(rows, self.moment, image, stale, computed)


def _of_items(inputs: dict[str, Any], items: list[int]) -> dict[str, Any]:
    attention = dict(inputs.get("joint_attention_kwargs") or {})
    attention |= {name: [take(own, items) for own in attention[name]] for name in _IMAGE_PROMPTS if name in attention}
    batched = {name: take(inputs[name], items) for name in _BATCHED if inputs.get(name) is not None}
    return inputs | batched | {"joint_attention_kwargs": attention}
