"""Values that diffusers and transformers take from a config without a look, and stumble over in the first call.

What decides the shape of a weight needs no check here, as the weights are matched with the model.
"""

from collections.abc import Mapping
from pathlib import Path

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ...checkpoints.settings import Settings

_LARGEST_SHIFT = 10  # its exponential shifts the noise levels; the releases have 0.5 and 1.15


def check_transformer(config: Settings) -> None:
    head_size = config.size("attention_head_dim", 128)
    axes = config.get("axes_dims_rope", list, [16, 56, 56])
    if len(axes) != 3 or sum(axes) != head_size or any(size < 0 or size % 2 for size in axes):
        raise config.refusal("axes_dims_rope", f"three even numbers that add up to attention_head_dim, {head_size}")


def check_vae(config: Settings) -> None:
    config.positive("scaling_factor", 1.0)
    config.get("shift_factor", float)
    config.size("norm_num_groups", 32)


def check_scheduler(config: Settings) -> None:
    _refuse_null(config, "base_shift", "max_shift", "base_image_seq_len", "max_image_seq_len")
    for key in ("base_shift", "max_shift"):
        if abs(config.get(key, float, 0.0)) > _LARGEST_SHIFT:
            raise config.refusal(key, f"a number from -{_LARGEST_SHIFT} to {_LARGEST_SHIFT}")
    config.positive("shift", 1.0)
    config.size("num_train_timesteps", 1000)
    config.size("max_image_seq_len", 4096, least=config.size("base_image_seq_len", 256, least=0) + 1)


def check_clip(config: Settings) -> None:
    _refuse_null(config, "eos_token_id", "layer_norm_eps")
    config.size("eos_token_id", 2, least=0)
    config.size("num_attention_heads", 8)
    config.positive("layer_norm_eps", 1e-5)
    if config.values.get("return_dict", True) is not True:
        raise config.refusal("return_dict", "true")


def check_t5(config: Settings) -> None:
    buckets = config.size("relative_attention_num_buckets", 32, least=4)
    config.size("relative_attention_max_distance", 128, least=buckets // 4 + 1)
    config.positive("layer_norm_epsilon", 1e-6)
    if not 0 <= config.get("dropout_rate", float, 0.0) <= 1:
        raise config.refusal("dropout_rate", "a number from 0 to 1")


CONFIG_CHECKS = {
    "FluxTransformer2DModel": check_transformer,
    "AutoencoderKL": check_vae,
    "FlowMatchEulerDiscreteScheduler": check_scheduler,
    "CLIPTextModel": check_clip,
    "T5EncoderModel": check_t5,
}


def check_tokenizers(folder: Path, components: Mapping[str, object]) -> None:
    """Each pads every prompt to a fixed length, which its encoder must be able to read."""
    for suffix in ("", "_2"):
        tokenizer = components.get(f"tokenizer{suffix}")
        encoder = components.get(f"text_encoder{suffix}")
        if not isinstance(tokenizer, PreTrainedTokenizerBase) or not isinstance(encoder, PreTrainedModel):
            continue
        values = {"pad_token": tokenizer.pad_token, "model_max_length": tokenizer.model_max_length}
        config = Settings(values, str(folder / f"tokenizer{suffix}" / "tokenizer_config.json"))
        if tokenizer.pad_token_id is None or tokenizer.pad_token_id >= encoder.config.vocab_size:
            raise config.refusal("pad_token", f"a token that text_encoder{suffix} knows")
        if suffix:  # a call gives T5's length
            config.get("model_max_length", int)
        else:
            config.size("model_max_length", most=encoder.config.max_position_embeddings)


def _refuse_null(config: Settings, *keys: str) -> None:
    """The libraries have a default for a key that is absent, and none for a null."""
    for key in keys:
        if key in config.values and key not in config:
            raise config.refusal(key, "a number")
