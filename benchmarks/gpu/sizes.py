"""What is measured: a few layers at each family's real width, or tiny stand-ins."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Model:
    name: str
    template: str  # the tests' checkpoint whose config and tokenizer it starts from
    config: dict  # the changes to that config
    side: int  # of the image, in pixels
    prefix_tokens: int  # at full size, as many as the planner assumes
    budget: str  # for weights on the device, when the planner streams


@dataclass(frozen=True)
class Sizes:
    models: tuple[Model, ...]
    matrices: tuple[tuple[int, int], ...]  # outputs and inputs of the quantised layers
    rows: tuple[int, ...]
    expert_formats: tuple[str, ...]
    attention: tuple[int, int, int]  # heads, KV heads and head size
    lengths: tuple[int, ...]
    pattern_options: dict[str, dict[str, int]]
    sample_bytes: int  # copied or read to measure a link
    repeats: int


@dataclass(frozen=True)
class Setup:
    device: str
    folder: Path
    sizes: Sizes

    def checkpoint(self, model: Model) -> Path:
        return self.folder / model.template

    def repeats(self, tier: str) -> int:
        """A step from a slow disk takes many seconds."""
        return 1 if tier == "disk" else self.sizes.repeats


def _sensenova(width: int, **sizes: int) -> dict:
    text = {"hidden_size": width, "num_attention_heads": 32, "head_dim": 128, "vocab_size": 4096, **sizes}
    vision = {"hidden_size": 1024, "llm_hidden_size": width, "patch_size": 16}
    return {"patch_size": 16, "llm_config": text, "vision_config": vision}


_DENSE = _sensenova(4096, num_hidden_layers=4, num_key_value_heads=8, intermediate_size=12288)
_MIXTURE = _sensenova(
    2048,
    num_hidden_layers=2,
    num_key_value_heads=4,
    intermediate_size=6144,
    num_experts=128,
    num_experts_per_tok=8,
    moe_intermediate_size=768,
    gen_num_experts=32,
    gen_num_experts_per_tok=8,
    gen_moe_intermediate_size=768,
)
_HUNYUAN = {
    "hidden_size": 4096,
    "num_hidden_layers": 2,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "attention_head_dim": 128,
    "head_dim": 128,
    "vocab_size": 4096,
    "num_experts": 64,
    "intermediate_size": 3072,
    "moe_intermediate_size": [3072] * 2,
    "moe_topk": [8] * 2,
    "num_shared_expert": [1] * 2,
    "patch_embed_hidden_dim": 1024,
    "image_base_size": 1024,
    "vae": {"latent_channels": 32},
    "vit_aligner": {"n_embed": 4096},
}
FULL = Sizes(
    models=(
        Model("SenseNova-U1.5-8B", "sensenova-u1-conv", _DENSE, 2048, 512, "600MB"),
        Model("SenseNova-U1-A3B", "sensenova-u1-moe", _MIXTURE, 2048, 512, "400MB"),
        Model("HunyuanImage-3.0", "hunyuan-image-3-instruct", _HUNYUAN, 1024, 2048, "3GB"),
    ),
    matrices=((12288, 4096), (6144, 4096), (768, 2048)),
    rows=(1, 16, 512, 8192),
    expert_formats=("bfloat16", "int4"),
    attention=(32, 8, 128),
    lengths=(2**14, 2**16, 2**17),
    pattern_options={"a-shape": {}, "vertical-slash": {}, "block-sparse": {}},
    sample_bytes=2**30,
    repeats=5,
)
SMALL = Sizes(
    models=(
        Model("Small SenseNova-U1", "sensenova-u1-moe", {}, 32, 8, "150KB"),
        Model("Small HunyuanImage-3.0", "hunyuan-image-3-instruct", {}, 32, 8, "300KB"),
    ),
    matrices=((128, 128),),
    rows=(1, 32),
    expert_formats=("bfloat16",),
    attention=(4, 2, 32),
    lengths=(2048,),
    pattern_options={
        "a-shape": {"sink": 16, "window": 128},
        "vertical-slash": {"columns": 64, "diagonals": 100},
        "block-sparse": {"blocks": 4},
    },
    sample_bytes=2**20,
    repeats=1,
)
