"""The memory that a training step needs besides the base model's weights."""

import re
from collections.abc import Iterator
from dataclasses import replace

import torch
from diffusers import DiffusionPipeline
from transformers import PreTrainedModel

from ..engine.sizes import Size
from ..layers.forward_batch import Stage
from ..memory.available import free_bytes, shares_host_memory, swap_bytes
from ..memory.budget import format_bytes
from ..pipelines.registry import family_of
from .optimizers import STATE_VALUES
from .settings import TrainingSettings
from .targets import choose_targets

_PROMPT_TOKENS = 2048  # HunyuanImage-3.0's system prompt is the longest
_LEAST_RESOLUTION = 64
_LAYER_NUMBER = re.compile(r"\.layers\.(\d+)\.")


def step_bytes(
    pipeline: DiffusionPipeline,
    settings: TrainingSettings,
    stages: set[Stage],
    images: int = 1,
    size: Size | None = None,
) -> tuple[int, int]:
    """The memory of a step with this many images in an example, and the number of values in the adapter."""
    targets = choose_targets(pipeline.transformer, settings.modules, stages).values()
    values = settings.rank * sum(layer.in_features + layer.out_features for layer in targets)
    side = settings.resolution or pipeline.config.image_size
    workload = family_of(pipeline).workload(size or Size(side, side))
    tokens = settings.batch_size * images * workload.image_tokens
    activations = _activation_bytes(pipeline.transformer, tokens, settings.gradient_checkpointing)
    adapter = 4 * values * (2 + STATE_VALUES[settings.optimizer])  # in float32, with its gradient
    return activations + adapter + workload.decoding_bytes, values


def admit_step(
    pipeline: DiffusionPipeline, settings: TrainingSettings, stages: set[Stage], images: int, device: torch.device
) -> None:
    """Refuse a step that cannot fit even with no weight in memory. A host that runs out kills the process."""
    if stages != {Stage.DENOISING}:  # the images of questions keep their own sizes, which may be tiny
        return
    least = least_step_bytes(pipeline, settings)
    room = free_bytes(device)
    if least <= room + (swap_bytes() if shares_host_memory(device) else 0):
        return
    advice = "Free some memory."
    for smaller in _smaller_steps(settings, settings.resolution or pipeline.config.image_size):
        needed, _ = step_bytes(pipeline, smaller, stages, images)
        if 2 * needed <= room:  # the other half is for weights
            advice = f"--batch-size {smaller.batch_size} --resolution {smaller.resolution} would fit."
            break
    raise ValueError(
        f"A step needs at least {format_bytes(least)} beside the weights, but {device} has {format_bytes(room)} free. "
        f"{advice}"
    )


def least_step_bytes(pipeline: DiffusionPipeline, settings: TrainingSettings) -> int:
    """Only what the backward pass is sure to keep of the target images' tokens."""
    model = pipeline.transformer
    config = model.config
    numbers = []
    for name in choose_targets(model, settings.modules, {Stage.DENOISING}):
        if match := _LAYER_NUMBER.search(name):
            numbers.append(int(match[1]))
    later_layers = max(0, config.num_hidden_layers - 1 - min(numbers)) if numbers else 0
    _, inner = _feed_forward(model)
    layer = 2 * config.hidden_size + 2 * config.num_attention_heads * config.head_dim + 2 * inner
    values = layer + later_layers * (config.hidden_size if settings.gradient_checkpointing else layer)
    side = settings.resolution or pipeline.config.image_size
    tokens = settings.batch_size * family_of(pipeline).workload(Size(side, side)).image_tokens
    return tokens * values * model.dtype.itemsize


def _smaller_steps(settings: TrainingSettings, resolution: int) -> Iterator[TrainingSettings]:
    """Halves the batch, and then the resolution."""
    batch_size = settings.batch_size
    while batch_size > 1:
        batch_size //= 2
        yield replace(settings, batch_size=batch_size, resolution=resolution)
    while resolution >= 2 * _LEAST_RESOLUTION:
        resolution //= 2
        yield replace(settings, batch_size=1, resolution=resolution)


def _activation_bytes(model: PreTrainedModel, image_tokens: int, checkpointing: bool) -> int:
    """`image_tokens` counts every image of a batch. With checkpointing, only one layer's tensors are kept."""
    config = model.config
    itemsize = model.dtype.itemsize
    width = config.hidden_size
    layers = config.num_hidden_layers
    heads = (config.num_attention_heads + config.num_key_value_heads) * config.head_dim
    passes, inner = _feed_forward(model)
    # Norms, rotation and adapters keep float32 copies.
    attention = (3 * width + 3 * heads) * itemsize + 4 * (4 * width + 3 * heads)
    layer = attention + (4 * inner + 2 * passes * width) * itemsize
    kept = layers * (width + 2 * config.num_key_value_heads * config.head_dim) * itemsize + 2 * layer
    token_bytes = kept if checkpointing else layers * layer
    return (image_tokens + _PROMPT_TOKENS) * token_bytes


def _feed_forward(model: PreTrainedModel) -> tuple[int, int]:
    """The feed-forward networks that a token passes through in a layer, and their inner widths together."""
    widest = (1, 0)
    for name, module in model.named_modules():
        if name.rpartition(".")[2].startswith("mlp") and ".layers." in name:
            inner = {path: part.in_features for path, part in module.named_modules() if path.endswith("down_proj")}
            top_k = getattr(module, "top_k", 0)
            shared = [width for path, width in inner.items() if not path.startswith("experts.")]
            routed = top_k * inner.get("experts.0.down_proj", 0)
            total_width = routed + sum(shared)
            if total_width > widest[1]:
                widest = (top_k + len(shared), total_width)
    return widest
