"""The memory that a training step needs besides the base model's weights."""

from diffusers import DiffusionPipeline
from transformers import PreTrainedModel

from ..engine.sizes import Size
from ..layers.forward_batch import Stage
from ..pipelines.registry import family_of
from .optimizers import STATE_VALUES
from .settings import TrainingSettings
from .targets import choose_targets

_PROMPT_TOKENS = 2048  # HunyuanImage-3.0's system prompt is the longest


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
