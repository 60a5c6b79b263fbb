"""The names in ComfyUI's files of HunyuanImage-3.0: the publisher's, but with stacked experts."""

from collections.abc import Collection

from ...engine.arguments import warn
from ...loading.single_file_layout import SingleFileLayout

_BASE = "tencent/HunyuanImage-3.0"


def _default_config(names: Collection[str]) -> str:
    if any(name.startswith("guidance_emb.") for name in names):
        return f"{_BASE}-Instruct-Distil"
    warn(
        f"This file is taken for {_BASE}-Instruct, but the base model has the same tensors. Say which it is with "
        f"`config` or --config: that id, or {_BASE}."
    )
    return f"{_BASE}-Instruct"


LAYOUT = SingleFileLayout(
    markers=("model.layers.0.mlp.gate.wg.weight", "patch_embed.model.0.weight"),
    default_config=_default_config,
    renamings={
        r"(?:model\.)?diffusion_model\.": "",
        # Companion files leave out their component's prefix.
        r"(?=(embeddings|encoder\.layers|post_layernorm|head)\.)": "vision_model.",
        r"(?=(encoder|decoder)\.)": "vae.",
    },
    stacks={
        ".experts_gate_up_proj.weight": ".experts.{}.gate_and_up_proj.weight",
        ".experts_down_proj.weight": ".experts.{}.down_proj.weight",
    },
    text_head=("lm_head", "model.ln_f"),
    prefixes={"transformer": "", "vae": "vae.", "image_encoder": "vision_model."},
    unused_prefixes=("vision_model.head.",),
)
