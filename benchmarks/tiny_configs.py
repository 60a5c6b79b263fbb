"""A tiny config for any architecture of transformers: its defaults, with every size that we know of made small."""

import dataclasses
import re

from transformers import CONFIG_MAPPING, PreTrainedConfig

_LAYERS = 4
# The first pattern that matches the whole name of a whole-number entry gives its value.
_SIZES = {
    r".*vocab_size.*": 128,
    r"num_hidden_layers|num_layers|n_layers|(num_)?(en|de)coder_layers": _LAYERS,
    r"depth": 2,
    r"hidden_size|d_model|embed_dim|(out|text|output|projection|projector)_(hidden_size|dim)|vision_output_dim": 64,
    r"projector_(in|out)put_dim": 64,
    r".*(intermediate|ffn|mlp).*(size|dim).*|d_ff": 48,
    r"(\w+_)?(num|n)_(\w+_)?(key_value|kv)_heads|num_attention_groups": 2,
    r"(\w+_)?(num|n)_(\w+_)?heads|(en|de)coder_attention_heads": 4,
    r"qk_rope_head_dim|qk_nope_head_dim|rotary_dim": 8,
    r".*head_dim|d_kv|kv_channels|mamba_d_head": 16,
    r".*lora_rank|.*state_size|mamba_d_state|hidden_size_per_layer_input": 16,
    r"num_experts_per_tok(en)?|top_k_experts|moe_top_?k|moe_k|top_k": 2,
    r"(moe_)?(num|n)_(local_|routed_)?experts|zero_expert_num": 8,
    r"n_groups?|topk_group|num_expert_group|mamba_n_groups|first_k_dense_replace|num_dense_layers": 1,
    r"sliding_window(_size)?|attention_chunk_size|(mamba_)?chunk_size|index_topk": 8,
    r"max_position_embeddings|position_embedding_size|num_position_embeddings|max_seq_len": 256,
    r"(pad|decoder_start)_token_id": 0,
    r"bos_token_id": 1,
    r"eos_token_id": 2,
}


def _mrope(*sections: int) -> dict[str, object]:
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections)}}


_SMALL_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "position_embedding_size": 16}
# What an architecture needs besides, by the `model_type` of the config or of a nested one.
_SPECIAL: dict[str, dict[str, object]] = {
    "bailing_hybrid": {"layer_group_size": 2, "n_group": 2, "topk_group": 1, "num_experts": 8},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 64, "moe_num_experts": 8, "moe_top_k": 2},
    },
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"] * 2},
    "diffusion_gemma": {"canvas_length": 8, "vision_config": {"model_type": "gemma4_vision", **_SMALL_TOWER}},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_audio_encoder": {"adapter_input_size": 64, "adapter_out_dim": 64, "downsample_hidden_size": 8},
    "dots3_note_text": {"use_sliding_window": False, "head_dim": 16},
    "dots3_note_vision_encoder": {"pyramid_num_routed": [0, 0, 4, 4], "adapter_in_dim": 64, "adapter_out_dim": 64},
    "ernie4_5_vl_moe_text": {"moe_intermediate_size": [48, 32], **_mrope(3, 3, 2)},
    "gemma4_text": {"enable_moe_block": True, "global_head_dim": 32},
    "glm4v_moe_text": _mrope(2, 1, 1),
    "glm5_next_text": {"index_kpool": 4, "qk_rope_head_dim": 0, "head_dim": 0},
    "granitemoehybrid": {"mamba_n_heads": 8, "layer_types": ["mamba", "attention"] * 2},
    "hy_v4_vl_text": _mrope(2, 1, 1),
    "inkling_vision": {"patch_size": 4, "num_hidden_layers": 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "kimi_linear": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "kolibri1_1": {"index_num_heads": 2, "index_topk": 2048},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "muse_spark_audio": {"hidden_sizes": [8] * 4},
    "muse_spark_text": {"moe_hidden_size": 32},
    "qwen3_omni_moe": {"enable_audio_output": False},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 127},
    "qwen4_exp_text": {
        **{"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_budget": 8, "indexer_compress_ratio": 2},
        **{
            "indexer_head_dim": 16,
            "ple_layer_ids": [1],
            "ple_embed_dim": 64,
            "split_ngram_parts": 2,
            "eos_token_id": 2,
        },
    },
    "step3p5": {"sliding_window": 8, "share_expert_dim": 48},
    "switch_transformers": {"decoder_start_token_id": 0},
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_config(model_type: str) -> PreTrainedConfig:
    return _shrunk(CONFIG_MAPPING[model_type]())


def _shrunk(default: PreTrainedConfig) -> PreTrainedConfig:
    """Entries that the constructor derives from others are left for it to derive again."""
    entries: dict[str, object] = {}
    special = _SPECIAL.get(default.model_type, {})
    for number, field in enumerate(dataclasses.fields(default)):
        name = field.name
        value = vars(default).get(name)
        size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)), None)
        if name in special:
            continue
        if isinstance(value, PreTrainedConfig):
            entries[name] = _shrunk(value).to_dict()
        elif size is not None and (type(value) is int or (value is None and _is_needed(name))):
            entries[name] = size
        elif re.search(r"token_(id|index)$", name) and value is not None:
            entries[name] = 64 + number % 64
    if "kv_lora_rank" in entries:  # latent attention has as many key heads as query heads
        entries["num_key_value_heads"] = 4
        if "head_dim" in entries:
            entries["head_dim"] = entries.get("qk_rope_head_dim", 8)
    return type(default)(**entries | special)


def _is_needed(name: str) -> bool:
    """Whether an entry that has no default needs a value."""
    return bool(re.search("experts|moe_intermediate_size|^head_dim", name))
