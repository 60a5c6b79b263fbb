"""Tiny language models with random weights, large enough that attention matters."""

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SIZES = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 8192,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_ROUTED = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 16}
_LINEAR = {
    "layer_types": ["linear_attention", "full_attention"],
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 8),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
    "head_dim": 16,
}
_OWN = {
    "gemma3_text": _SLIDING,
    "gemma4_text": {"global_head_dim": 16, "hidden_size_per_layer_input": 0, **_SLIDING},
    "olmo3": _SLIDING,
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], **_ROUTED},
    "qwen3_next": {"shared_expert_intermediate_size": 16, **_ROUTED, **_LINEAR},
    "qwen3_5_text": _LINEAR,
    "qwen3_5_moe_text": {"shared_expert_intermediate_size": 16, **_ROUTED, **_LINEAR},
    "granite": {"attention_multiplier": 0.2, "logits_scaling": 3.0},
    "granitemoe": {"attention_multiplier": 0.2, "logits_scaling": 3.0, **_EXPERTS},
    "granitemoeshared": {"shared_intermediate_size": 16, **_EXPERTS},
    "mistral": {"sliding_window": 8192},
    "mixtral": _EXPERTS,
    "qwen2_moe": {"shared_expert_intermediate_size": 16, **_ROUTED},
    "qwen3_moe": _ROUTED,
    "glm4_moe": {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "phi3": {"partial_rotary_factor": 0.5},
}
FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "phi3", "glm", "glm4", "granite", "granitemoe")


def build(family="llama", attention="sdpa", **settings):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **SIZES | _OWN.get(family, {}) | settings)
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval().requires_grad_(False)


def save_with_tokenizer(model, folder):
    model.save_pretrained(folder)
    tokenizer = Tokenizer(models.WordLevel({"?": 1, "red": 2, "dog": 3}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


def tokens(length, seed=0, batch=1):
    return torch.randint(1, 96, (batch, length), generator=torch.Generator().manual_seed(seed))


def left_padded(rows):
    width = max(row.shape[1] for row in rows)
    return torch.cat([torch.nn.functional.pad(row, (width - row.shape[1], 0)) for row in rows])


def generate(model, ids, count=4, **options):
    """(batch, new tokens, vocabulary) logits of greedy decoding. Token 0 is padding, and is never written."""
    output = model.generate(
        ids,
        attention_mask=(ids != 0).long(),
        max_new_tokens=count,
        suppress_tokens=[0],
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    return torch.stack(output.logits, dim=1)


def snapshot(model):
    """All that a feature might leave behind."""
    return [
        (
            set(vars(module)),
            len(module._forward_pre_hooks),
            len(module._forward_hooks),
            id(getattr(module, "config", 0)),
        )
        for module in model.modules()
    ], dict(vars(model.config))
