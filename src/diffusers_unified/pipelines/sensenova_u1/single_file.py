"""The names in single files of SenseNova-U1: the publisher's, or ComfyUI's, which split the two pathways."""

from collections.abc import Collection

from ...loading.single_file_layout import SingleFileLayout

_DIFFUSION = r"(?:model\.)?diffusion_model\."


def _default_config(names: Collection[str]) -> str:
    """U1.5 and U1.6 have the same tensors, and no known config key tells them apart."""
    if any(".experts." in name for name in names):
        return "sensenova/SenseNova-U1-A3B-MoT"
    if "fm_modules.fm_head.conv1.weight" in names:
        return "sensenova/SenseNova-U1.6-8B-MoT"
    return "sensenova/SenseNova-U1-8B-MoT"


LAYOUT = SingleFileLayout(
    markers=("fm_modules.vision_model_mot_gen.embeddings.patch_embedding.weight",),
    default_config=_default_config,
    renamings={
        rf"{_DIFFUSION}(?=(language_model|vision_model|fm_modules)\.)": "",
        r"text_encoders\.(?=language_model\.)": "",
        r"text_encoders\.vision_model\.": "vision_model.embeddings.",
        rf"{_DIFFUSION}(layers\.\d+\.(?:self_attn\.)?\w+)\.": r"language_model.model.\1_mot_gen.",
        rf"{_DIFFUSION}norm\.": "language_model.model.norm_mot_gen.",
        rf"{_DIFFUSION}patch_embed\.": "fm_modules.vision_model_mot_gen.embeddings.",
        rf"{_DIFFUSION}head\.": "fm_modules.fm_head.",
        _DIFFUSION: "fm_modules.",
    },
    text_head=("language_model.lm_head",),
    unused_prefixes=("vae.pixel_space_vae",),
)
