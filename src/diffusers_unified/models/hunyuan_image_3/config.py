"""The sizes of a HunyuanImage-3.0 transformer, and how to read them from the publisher's config.json."""

import math

from transformers.activations import ACT2FN

from ...checkpoints.settings import Settings, is_number
from ..config import MAX_HEADS, MAX_LAYERS, MAX_WIDTH, CheckedConfig, check_expert_count

PerLayer = int | list[int]
_PER_LAYER = ("num_experts", "moe_topk", "moe_intermediate_size", "num_shared_expert")
_NORM_GROUPS = 32


class HunyuanImage3Config(CheckedConfig):
    """Names follow the publisher's. A size of the experts is one number, or a list with one for each layer."""

    model_type = "hunyuan_image_3"
    published_model_type = "hunyuan_image_3_moe"

    vocab_size: int = 133120
    hidden_size: int = 4096
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int = 8
    head_dim: int = 128
    rms_norm_eps: float = 1e-5
    rope_theta_2d: float = 1e4
    max_position_embeddings: int = 22800

    num_experts: PerLayer = 64
    moe_topk: PerLayer = 8
    moe_intermediate_size: PerLayer = 3072
    num_shared_expert: PerLayer = 1

    latent_channels: int = 32
    patch_embed_hidden_dim: int = 1024
    vision_hidden_size: int = 1152
    cfg_distilled: bool = False
    use_meanflow: bool = False

    # The configs of the VAE and the vision tower, in a model that holds them itself.
    vae_settings: dict | None = None
    tower_settings: dict | None = None

    def of_layer(self, name: str, layer: int) -> int:
        value = getattr(self, name)
        return value if isinstance(value, int) else value[layer]

    @classmethod
    def from_published(cls, settings: Settings) -> "HunyuanImage3Config":
        _refuse_unreleased_forms(settings)
        layers = settings.size("num_hidden_layers")
        heads = settings.size("num_attention_heads")
        check_vae(settings.section("vae"))
        tower = settings.section("vit")
        check_tower(tower)
        processor = settings.section("vit_processor")
        check_processor(processor)
        processor.require("patch_size", tower.size("patch_size"))
        settings.size("image_base_size", 1024, least=16, most=8192)
        return cls.checked(
            settings.origin,
            vocab_size=settings.size("vocab_size"),
            hidden_size=settings.size("hidden_size"),
            num_hidden_layers=layers,
            num_attention_heads=heads,
            num_key_value_heads=settings.size("num_key_value_heads", heads),
            head_dim=settings.size("attention_head_dim" if "attention_head_dim" in settings else "head_dim"),
            rms_norm_eps=settings.get("rms_norm_eps", float, 1e-5),
            rope_theta_2d=settings.get("rope_theta", float, 1e4),
            max_position_embeddings=settings.size("max_position_embeddings", 22800),
            **{name: _per_layer(settings, name, layers) for name in _PER_LAYER},
            latent_channels=settings.section("vae").size("latent_channels"),
            patch_embed_hidden_dim=settings.size("patch_embed_hidden_dim", 1024),
            vision_hidden_size=tower.size("hidden_size"),
            cfg_distilled=settings.get("cfg_distilled", bool, False),
            use_meanflow=settings.get("use_meanflow", bool, False),
            dtype=settings.dtype(),
        )

    @staticmethod
    def _check_together(settings: Settings) -> None:
        settings.multiple("head_dim", 4)  # the rotation takes pairs from each half of it
        for name in ("hidden_size", "patch_embed_hidden_dim"):
            settings.multiple(name, _NORM_GROUPS)
        layers = settings.size("num_hidden_layers")
        sizes = {}
        for name in _PER_LAYER:
            size = _per_layer(settings, name, layers)
            sizes[name] = [size] * layers if isinstance(size, int) else size[:layers]
        check_expert_count(settings, sum(sizes["num_experts"]))
        if any(top_k > count for top_k, count in zip(sizes["moe_topk"], sizes["num_experts"], strict=True)):
            raise settings.refusal("moe_topk", "no more than 'num_experts'")


def check_vae(settings: Settings) -> None:
    channels = settings.get("block_out_channels", list)
    usual = all(type(size) is int and 0 < size <= 2**14 and size % _NORM_GROUPS == 0 for size in channels)
    if not usual or not 1 <= len(channels) <= 8:
        raise settings.refusal("block_out_channels", f"up to 8 multiples of {_NORM_GROUPS}")
    settings.size("layers_per_block", least=0, most=32)
    settings.size("latent_channels", most=2**10)
    factors = [2**halvings for halvings in range(len(channels))]
    for key in ("ffactor_spatial", "ffactor_temporal"):
        settings.require(key, *factors)
    settings.size("ffactor_temporal", most=settings.size("ffactor_spatial"))
    settings.size("sample_size", least=settings.size("ffactor_spatial"))
    settings.positive("scaling_factor", 1.0)


def check_tower(settings: Settings) -> None:
    for key in ("hidden_size", "intermediate_size", "num_patches"):
        settings.size(key, most=MAX_WIDTH)
    settings.size("patch_size", most=64)
    settings.size("num_hidden_layers", most=MAX_LAYERS)
    settings.multiple("hidden_size", settings.size("num_attention_heads", most=MAX_HEADS))
    settings.positive("layer_norm_eps")
    patches = settings.size("num_patches")
    if math.isqrt(patches) ** 2 != patches:
        raise settings.refusal("num_patches", "a square number")
    if settings.get("hidden_act", str) not in ACT2FN:
        raise settings.refusal("hidden_act", "the name of an activation in transformers")


def check_processor(settings: Settings) -> None:
    settings.size("max_num_patches", 256, most=2**14)
    settings.size("patch_size", 16, most=64)
    settings.size("resample", 2, least=0, most=5)
    settings.positive("rescale_factor", 1 / 255)
    for key in ("image_mean", "image_std"):
        values = settings.get(key, list, [0.5] * 3)
        if len(values) != 3 or not all(map(is_number, values)):
            raise settings.refusal(key, "three numbers")


def _per_layer(settings: Settings, name: str, layers: int) -> PerLayer:
    value = settings.values.get(name)
    if not isinstance(value, list):
        return settings.size(name, most=MAX_WIDTH)
    if len(value) < layers or not all(type(size) is int and 0 < size <= MAX_WIDTH for size in value):
        raise settings.refusal(name, f"a number from 1 to {MAX_WIDTH:,} for each of {layers} layers")
    return value[0] if len(set(value)) == 1 else value


def _refuse_unreleased_forms(settings: Settings) -> None:
    released = {
        "hidden_act": "silu",
        "norm_type": "rms",
        "use_qk_norm": True,
        "use_mixed_mlp_moe": True,
        "attention_bias": False,
        "mlp_bias": False,
        "moe_layer_num_skipped": 0,
        "patch_size": 1,
        "rope_type": "2d",
        "cond_image_type": "vae_vit",
        "cond_token_attn_type": "joint_full",
    }
    for key, value in released.items():
        settings.require(key, value)
    settings.section("vit_aligner").require("projector_type", "mlp_gelu")
    settings.section("vit_aligner").require("depth", 2)
