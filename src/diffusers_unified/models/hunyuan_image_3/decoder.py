"""The transformer layers. Text and image tokens use the same weights."""

import torch
from torch import Tensor, nn

from ...layers.compiling import LayerAttention, dispatch
from ...layers.experts import Experts, route
from ...layers.feed_forward import FusedSwiGLU
from ...layers.group import group
from ...layers.matmul import Linear
from ...layers.norm import RMSNorm
from ...layers.rotary import Rotary
from .config import HunyuanImage3Config


class SelfAttention(nn.Module):
    def __init__(self, config: HunyuanImage3Config) -> None:
        super().__init__()
        self.kv_heads = config.num_key_value_heads
        self.head_dim = config.head_dim
        heads = config.num_attention_heads
        self.qkv_proj = Linear(config.hidden_size, (heads + 2 * self.kv_heads) * self.head_dim, bias=False)
        self.o_proj = Linear(heads * self.head_dim, config.hidden_size, bias=False)
        self.query_layernorm = RMSNorm(self.head_dim, config.rms_norm_eps)
        self.key_layernorm = RMSNorm(self.head_dim, config.rms_norm_eps)

    def forward(self, hidden: Tensor, rotary: Rotary, attention: LayerAttention) -> Tensor:
        # Not [Q; K; V]: each group holds its queries, then its key, then its value.
        groups = self.qkv_proj(hidden).unflatten(-1, (self.kv_heads, -1, self.head_dim))
        queries = self.query_layernorm(rotary(groups[:, :, :-2].flatten(1, 2)))  # the norm follows the rotation
        keys = self.key_layernorm(rotary(groups[:, :, -2]))
        return self.o_proj(attention(queries, keys, groups[:, :, -1]).flatten(1))


class SparseMLP(nn.Module):
    def __init__(self, config: HunyuanImage3Config, layer: int) -> None:
        super().__init__()
        width = config.hidden_size
        inner_width = config.of_layer("moe_intermediate_size", layer)
        experts = config.of_layer("num_experts", layer)
        self.top_k = config.of_layer("moe_topk", layer)
        self.gate = group(wg=Linear(width, experts, bias=False, dtype=torch.float32))
        self.shared_mlp = FusedSwiGLU(width, inner_width * config.of_layer("num_shared_expert", layer))
        self.experts = Experts(FusedSwiGLU(width, inner_width) for _ in range(experts))

    def forward(self, hidden: Tensor) -> Tensor:
        logits = self.gate.wg(hidden.to(self.gate.wg.weight.dtype))
        return self.shared_mlp(hidden) + dispatch(self.experts, hidden, *route(logits, self.top_k))


class HunyuanImage3Layer(nn.Module):
    def __init__(self, config: HunyuanImage3Config, layer_index: int) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = SelfAttention(config)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = SparseMLP(config, layer_index)

    def forward(self, hidden: Tensor, rotary: Rotary, attention: LayerAttention, rows: Tensor | None = None) -> Tensor:
        hidden = hidden + self.self_attn(self.input_layernorm(hidden), rotary, attention)
        if rows is not None:
            hidden = hidden[rows.to(hidden.device)]
        return hidden + self.mlp(self.post_attention_layernorm(hidden))
