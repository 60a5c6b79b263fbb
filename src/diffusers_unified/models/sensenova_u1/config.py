"""The sizes of a SenseNova-U1 network, and how to read them from the publisher's config.json."""

from typing import Any

from ...checkpoints.settings import Settings
from ..config import MAX_LAYERS, CheckedConfig, check_expert_count


class SenseNovaU1Config(CheckedConfig):
    """Names follow the publisher's. `gen_` values are those of the pathway that denoises; 0 experts means dense."""

    model_type = "sensenova_u1"
    published_model_type = "neo_chat"

    vocab_size: int = 151936
    hidden_size: int = 4096
    intermediate_size: int = 12288
    num_hidden_layers: int = 42
    num_attention_heads: int = 32
    num_key_value_heads: int = 8
    head_dim: int = 128
    rms_norm_eps: float = 1e-6
    rope_theta_text: float = 5e6
    rope_theta_hw: float = 1e4
    max_position_embeddings: int = 262144

    num_experts: int = 0
    num_experts_per_tok: int = 0
    moe_intermediate_size: int = 0
    gen_num_experts: int = 0
    gen_num_experts_per_tok: int = 0
    gen_moe_intermediate_size: int = 0
    norm_topk_prob: bool = True
    dense_layers: tuple[int, ...] | list[int] = ()  # understanding layers that have no experts

    patch_size: int = 16
    merge_size: int = 2
    vision_hidden_size: int = 1024
    rope_theta_vision: float = 1e4
    use_pixel_head: bool = False
    head_hidden_size: int = 4096

    noise_scale: float = 1.0
    noise_scale_mode: str = "resolution"
    noise_scale_base_image_seq_len: int = 64
    noise_scale_max_value: float = 8.0
    add_noise_scale_embedding: bool = True

    @property
    def cell_size(self) -> int:
        """The pixels a side that one token covers."""
        return self.patch_size * self.merge_size

    @classmethod
    def from_published(cls, settings: Settings) -> "SenseNovaU1Config":
        text, vision = settings.section("llm_config"), settings.section("vision_config")
        _refuse_unreleased_forms(settings, text)
        width = text.size("hidden_size")
        heads = text.size("num_attention_heads")
        use_pixel_head = settings.get("use_pixel_head", bool, False)
        return cls.checked(
            settings.origin,
            vocab_size=text.size("vocab_size"),
            hidden_size=width,
            intermediate_size=text.size("intermediate_size"),
            num_hidden_layers=text.size("num_hidden_layers"),
            num_attention_heads=heads,
            num_key_value_heads=text.size("num_key_value_heads", heads),
            head_dim=text.size("head_dim", 128),
            rms_norm_eps=text.get("rms_norm_eps", float, 1e-6),
            rope_theta_text=text.get("rope_theta", float, None) or _rope_parameters(text).get("rope_theta", float),
            rope_theta_hw=text.get("rope_theta_hw", float, 1e4),
            max_position_embeddings=text.size("max_position_embeddings", 262144),
            **_expert_sizes(text),
            patch_size=vision.size("patch_size"),
            merge_size=round(1 / settings.get("downsample_ratio", float, 0.5)),
            vision_hidden_size=vision.size("hidden_size"),
            rope_theta_vision=vision.get("rope_theta_vision", float, 1e4),
            use_pixel_head=use_pixel_head,
            head_hidden_size=1024 if use_pixel_head else 4096,  # constants of the publisher's code
            noise_scale=settings.get("noise_scale", float),
            noise_scale_mode=settings.get("noise_scale_mode", str),
            noise_scale_base_image_seq_len=settings.size("noise_scale_base_image_seq_len"),
            noise_scale_max_value=settings.get("noise_scale_max_value", float),
            add_noise_scale_embedding=settings.get("add_noise_scale_embedding", bool),
            dtype=settings.dtype(),
        )

    @staticmethod
    def _check_together(settings: Settings) -> None:
        settings.multiple("head_dim", 8)  # the rotations take pairs from a half and two quarters of it
        settings.multiple("vision_hidden_size", 4)
        for name in ("patch_size", "merge_size"):
            settings.size(name, most=64)
        counts = {pathway: settings.values[f"{pathway}num_experts"] for pathway in ("", "gen_")}
        check_expert_count(settings, sum(counts.values()) * settings.size("num_hidden_layers"))
        for pathway, experts in counts.items():
            if experts:
                settings.size(f"{pathway}num_experts_per_tok", most=experts)
                settings.size(f"{pathway}moe_intermediate_size")


def _rope_parameters(text: Settings) -> Settings:
    """Where transformers 5 puts `rope_theta` when it saves the config again."""
    return text.section("rope_parameters") if "rope_parameters" in text else text


def _refuse_unreleased_forms(settings: Settings, text: Settings) -> None:
    settings.require("fm_head_layers", 2, 1, 0)
    settings.require("concat_time_token_num", 0)
    settings.require("downsample_ratio", 0.5, 1.0, 0.25)
    text.require("use_sliding_window", False)
    text.require("rope_scaling", None)
    text.require("attention_bias", False)
    text.require("hidden_act", "silu")
    _rope_parameters(text).require("rope_type", "default")


def _expert_sizes(text: Settings) -> dict[str, Any]:
    if not text.get("num_experts", int, 0):
        return {}
    sizes = {name: text.size(name) for name in ("num_experts", "num_experts_per_tok", "moe_intermediate_size")}
    sparse_step = text.size("decoder_sparse_step", 1)
    mlp_only_layers = text.get("mlp_only_layers", list, [])
    layers = text.size("num_hidden_layers", most=MAX_LAYERS)
    generation_sizes = {f"gen_{name}": text.size(f"gen_{name}", size) for name, size in sizes.items()}
    dense_layers = [index for index in range(layers) if index in mlp_only_layers or (index + 1) % sparse_step]
    return {
        **sizes,
        **generation_sizes,
        "norm_topk_prob": text.get("norm_topk_prob", bool, False),
        "dense_layers": dense_layers,
    }
