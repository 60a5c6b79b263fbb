"""The names that trainers give FLUX.1's layers: diffusers', the original model's, and XLabs'."""

import re
from collections.abc import Mapping

from torch import nn

from ...lora.names import Location, Names

_IMAGE_QKV = ("attn.to_q", "attn.to_k", "attn.to_v")
_TEXT_QKV = ("attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj")
_DOUBLE_BLOCK = {
    "img_mod.lin": ("norm1.linear",),
    "img_attn.qkv": _IMAGE_QKV,
    "img_attn.proj": ("attn.to_out.0",),
    "img_attn.norm.query_norm": ("attn.norm_q",),
    "img_attn.norm.key_norm": ("attn.norm_k",),
    "img_mlp.0": ("ff.net.0.proj",),
    "img_mlp.2": ("ff.net.2",),
    "txt_mod.lin": ("norm1_context.linear",),
    "txt_attn.qkv": _TEXT_QKV,
    "txt_attn.proj": ("attn.to_add_out",),
    "txt_attn.norm.query_norm": ("attn.norm_added_q",),
    "txt_attn.norm.key_norm": ("attn.norm_added_k",),
    "txt_mlp.0": ("ff_context.net.0.proj",),
    "txt_mlp.2": ("ff_context.net.2",),
    "processor.qkv_lora1": _IMAGE_QKV,
    "processor.proj_lora1": ("attn.to_out.0",),
    "processor.qkv_lora2": _TEXT_QKV,
    "processor.proj_lora2": ("attn.to_add_out",),
}
_SINGLE_BLOCK = {
    "modulation.lin": ("norm.linear",),
    "linear1": (*_IMAGE_QKV, "proj_mlp"),
    "linear2": ("proj_out",),
    "norm.query_norm": ("attn.norm_q",),
    "norm.key_norm": ("attn.norm_k",),
    "processor.qkv_lora": _IMAGE_QKV,
    "processor.proj_lora": ("proj_out",),
}
_BLOCKS = {
    "transformer_blocks": ("double_blocks", _DOUBLE_BLOCK),
    "single_transformer_blocks": ("single_blocks", _SINGLE_BLOCK),
}
_OUTSIDE_BLOCKS = {
    "img_in": "x_embedder",
    "txt_in": "context_embedder",
    "time_in.in_layer": "time_text_embed.timestep_embedder.linear_1",
    "time_in.out_layer": "time_text_embed.timestep_embedder.linear_2",
    "vector_in.in_layer": "time_text_embed.text_embedder.linear_1",
    "vector_in.out_layer": "time_text_embed.text_embedder.linear_2",
    "guidance_in.in_layer": "time_text_embed.guidance_embedder.linear_1",
    "guidance_in.out_layer": "time_text_embed.guidance_embedder.linear_2",
    "final_layer.linear": "proj_out",
}
_ENCODER_PREFIXES = {  # kohya's T5 is te3, and OneTrainer's te2
    "text_encoder": re.compile(
        r"(?:lora_te1?_|text_encoder\.|(?:text_encoders\.)?clip_l\.(?:transformer\.)?)(?:text_model[._])?"
    ),
    "text_encoder_2": re.compile(r"lora_te[23]_|text_encoder_2\.|t5\.|(?:text_encoders\.)?t5xxl\.(?:transformer\.)?"),
}
_EARLIER_CLIP_NAME = re.compile(r"(?<=self_attn\.)to_(q|k|v|out)$")


class FluxNames(Names):
    """The text encoders' modules are under their component's name, and the transformer's under none."""

    components = tuple(_ENCODER_PREFIXES)

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        super().__init__(modules)
        for original, name in _OUTSIDE_BLOCKS.items():
            if name in modules:
                self.add(original, Location((name,)))
        # The original gives the shift first, and diffusers the scale.
        self.add("final_layer.adaLN_modulation.1", Location(("norm_out.linear",), swaps_halves=True))
        for name in modules:
            kind, _, rest = name.partition(".")
            index, _, layer = rest.partition(".")
            if kind in _BLOCKS and layer == "attn.to_q":
                self._add_block(kind, index)
        if "text_encoder_2.shared" in modules:
            self.add("text_encoder_2.encoder.embed_tokens", Location(("text_encoder_2.shared",)))

    def _add_block(self, kind: str, index: str) -> None:
        original_kind, layers = _BLOCKS[kind]
        for layer, parts in layers.items():
            original = f"{original_kind}.{index}.{layer}"
            names = tuple(f"{kind}.{index}.{part}" for part in parts)
            self.add(original, Location(names))
            for number, name in enumerate(names) if len(names) > 1 else ():  # OneTrainer numbers the parts
                self.add(f"{original}.{number}", Location((name,)))

    def locate(self, name: str) -> Location | None:
        for component, prefix in _ENCODER_PREFIXES.items():
            match = prefix.match(name)
            if match:
                inside = _EARLIER_CLIP_NAME.sub(r"\1_proj", name[match.end() :].removesuffix(".base_layer"))
                return self.locate_flattened(f"{component}.{inside}")
        return super().locate(name.removesuffix(".scale"))  # ComfyUI puts `.diff` after a norm's parameter


def is_clip_projection(key: str) -> bool:
    """Whether the key is for CLIP's `text_projection`, a layer that FLUX.1 does not have or use."""
    match = _ENCODER_PREFIXES["text_encoder"].match(key)
    return match is not None and key[match.end() :].startswith("text_projection.")
