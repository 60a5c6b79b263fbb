"""The sizes of a HunyuanImage-3.0 transformer, and how to read them from the publisher's config.json."""

from transformers import PreTrainedConfig

from ...checkpoints.settings import Settings

PerLayer = int | list[int]


class HunyuanImage3Config(PreTrainedConfig):
    """Names follow the publisher's. A size of the experts is one number, or a list with one for each layer."""

    model_type = "hunyuan_image_3"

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

    def of_layer(self, name: str, layer: int) -> int:
        value = getattr(self, name)
        return value if isinstance(value, int) else value[layer]

    @classmethod
    def from_published(cls, settings: Settings) -> "HunyuanImage3Config":
        _refuse_unreleased_forms(settings)
        layers, heads = settings.size("num_hidden_layers"), settings.size("num_attention_heads")
        per_layer = ("num_experts", "moe_topk", "moe_intermediate_size", "num_shared_expert")
        return cls(
            vocab_size=settings.size("vocab_size"),
            hidden_size=settings.size("hidden_size"),
            num_hidden_layers=layers,
            num_attention_heads=heads,
            num_key_value_heads=settings.size("num_key_value_heads", heads),
            head_dim=settings.size("attention_head_dim" if "attention_head_dim" in settings else "head_dim"),
            rms_norm_eps=settings.get("rms_norm_eps", float, 1e-5),
            rope_theta_2d=settings.get("rope_theta", float, 1e4),
            max_position_embeddings=settings.size("max_position_embeddings", 22800),
            **{name: _per_layer(settings, name, layers) for name in per_layer},
            latent_channels=settings.section("vae").size("latent_channels"),
            patch_embed_hidden_dim=settings.size("patch_embed_hidden_dim", 1024),
            vision_hidden_size=settings.section("vit").size("hidden_size"),
            cfg_distilled=settings.get("cfg_distilled", bool, False),
            use_meanflow=settings.get("use_meanflow", bool, False),
            dtype=settings.dtype(),
        )


def _per_layer(settings: Settings, name: str, layers: int) -> PerLayer:
    value = settings.values.get(name)
    if not isinstance(value, list):
        return settings.size(name)
    if len(value) < layers or not all(type(size) is int and size > 0 for size in value):
        raise ValueError(
            f"{settings.origin}: {name!r} is {value}; expected a positive number for each of {layers} layers."
        )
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
