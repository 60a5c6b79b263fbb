"""The step cache, as a diffusers hook on the FLUX transformer.

diffusers' own caches decide once for the whole batch, and separately on each rank, which would hang a sharded model.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

from diffusers import FluxPipeline, FluxTransformer2DModel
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
def cached_steps(pipeline: FluxPipeline, settings: StepCacheSettings | None) -> Iterator[None]:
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

    def __init__(self, pipeline: FluxPipeline, settings: StepCacheSettings) -> None:
        super().__init__()
        ranks = ranks_of(pipeline.transformer)
        self.pipeline = pipeline
        self.branches = StateManager(_Branch, init_args=(count(),))
        cache_class = TaylorCache if settings.method == TAYLOR else FirstBlockCache
        self.cache = cache_class(settings, ranks.control, ranks.sequence)

    def reset_state(self, module: nn.Module) -> nn.Module:
        return module

    def new_forward(self, model: FluxTransformer2DModel, **inputs: Any) -> tuple[Tensor]:
        timestep = float(self.pipeline.current_timestep)
        last_timestep = float(self.pipeline.scheduler.timesteps[-1])
        moment = Moment(timestep, is_last=timestep == last_timestep)
        branch = self.branches.get_state().name
        if isinstance(self.cache, TaylorCache):
            images = len(inputs["hidden_states"])
            stale = self.cache.stale_images([branch], images, moment)
            computed = None
            if stale:
                prediction = self.fn_ref.original_forward(**_select_images(inputs, stale))[0]
                computed = prediction[None]  # for one branch
            by_branch = self.cache.complete([branch], images, moment, stale, computed)
            return (by_branch[0],)

        double_blocks = model.transformer_blocks
        single_blocks = model.single_transformer_blocks
        shortcut = _FirstBlockShortcut([*double_blocks, *single_blocks], self.cache, branch, moment)
        try:
            model.transformer_blocks = nn.ModuleList([shortcut])
            model.single_transformer_blocks = nn.ModuleList()
            return self.fn_ref.original_forward(**inputs)
        finally:
            model.transformer_blocks = double_blocks
            model.single_transformer_blocks = single_blocks


class _FirstBlockShortcut(nn.Module):
    """Stands for all the blocks during one pass. Nothing reads the text after them, so it is not forecast."""

    def __init__(self, blocks: list[nn.Module], cache: FirstBlockCache, branch: str, moment: Moment) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)
        self.cache = cache
        self.branch = branch
        self.moment = moment

    def forward(self, **inputs: Any) -> tuple[Tensor, Tensor]:
        first, *others = self.blocks
        text, image = first(**inputs)
        rows = [(self.branch, index) for index in range(len(image))]
        stale = self.cache.stale_rows(rows, self.moment, inputs["hidden_states"], image)
        computed = None
        if stale:
            inputs = _select_images(inputs | {"encoder_hidden_states": text, "hidden_states": image}, stale)
            for block in others:
                inputs["encoder_hidden_states"], inputs["hidden_states"] = block(**inputs)
            computed = inputs["hidden_states"]
        return text, self.cache.complete(rows, self.moment, image, stale, computed)


def _select_images(inputs: dict[str, Any], indexes: list[int]) -> dict[str, Any]:
    """The keyword arguments of the transformer or of a block, for just these images of the batch."""
    selected = dict(inputs)
    for name in _BATCHED:
        if inputs.get(name) is not None:
            selected[name] = take(inputs[name], indexes)
    attention = dict(inputs.get("joint_attention_kwargs") or {})
    for name in _IMAGE_PROMPTS:
        if name in attention:
            attention[name] = [take(embeddings, indexes) for embeddings in attention[name]]
    selected["joint_attention_kwargs"] = attention
    return selected
