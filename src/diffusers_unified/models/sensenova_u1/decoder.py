"""The transformer layers. Each holds two sets of weights: one for text and input images, one for denoising."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ...layers.compiling import LayerAttention, dispatch
from ...layers.experts import Experts, route
from ...layers.feed_forward import SwiGLU
from ...layers.matmul import Linear
from ...layers.norm import RMSNorm
from ...layers.rotary import Rotary
from .config import SenseNovaU1Config

# A pathway is the suffix of its modules' names.
UNDERSTANDING, GENERATION = "", "_mot_gen"


class TwoPathwayModule(nn.Module):
    """A module whose children each exist once for each pathway."""

    def add_per_pathway(self, name: str, build: Callable[[], nn.Module]) -> None:
        for pathway in (UNDERSTANDING, GENERATION):
            self.add_module(name + pathway, build())

    def run(self, name: str, pathway: str, hidden: Tensor) -> Tensor:
        return getattr(self, name + pathway)(hidden)


class SelfAttention(TwoPathwayModule):
    def __init__(self, config: SenseNovaU1Config) -> None:
        super().__init__()
        self.head_dim = config.head_dim
        width = config.hidden_size
        query_width = config.num_attention_heads * config.head_dim
        kv_width = config.num_key_value_heads * config.head_dim
        self.add_per_pathway("q_proj", lambda: Linear(width, query_width, bias=False))
        for name in ("k_proj", "v_proj"):
            self.add_per_pathway(name, lambda: Linear(width, kv_width, bias=False))
        self.add_per_pathway("o_proj", lambda: Linear(query_width, width, bias=False))
        for name in ("q_norm", "q_norm_hw", "k_norm", "k_norm_hw"):
            self.add_per_pathway(name, lambda: RMSNorm(config.head_dim // 2, config.rms_norm_eps))

    def forward(self, hidden: Tensor, rotary: Rotary, attention: LayerAttention, pathway: str) -> Tensor:
        by_head = (-1, self.head_dim)
        queries = self.run("q_proj", pathway, hidden).unflatten(-1, by_head)
        keys = self.run("k_proj", pathway, hidden).unflatten(-1, by_head)
        values = self.run("v_proj", pathway, hidden).unflatten(-1, by_head)
        queries = rotary(self._norm_halves("q_norm", pathway, queries))
        keys = rotary(self._norm_halves("k_norm", pathway, keys))
        return self.run("o_proj", pathway, attention(queries, keys, values).flatten(1))

    def _norm_halves(self, name: str, pathway: str, heads: Tensor) -> Tensor:
        time, space = heads.chunk(2, dim=-1)
        return torch.cat([self.run(name, pathway, time), self.run(f"{name}_hw", pathway, space)], dim=-1)


class SparseMLP(nn.Module):
    def __init__(self, config: SenseNovaU1Config, experts: int, top_k: int, inner_width: int) -> None:
        super().__init__()
        self.top_k = top_k
        self.normalize = config.norm_topk_prob
        self.gate = Linear(config.hidden_size, experts, bias=False)
        self.experts = Experts(SwiGLU(config.hidden_size, inner_width) for _ in range(experts))

    def forward(self, hidden: Tensor) -> Tensor:
        return dispatch(self.experts, hidden, *route(self.gate(hidden), self.top_k, self.normalize))


class SenseNovaU1Layer(TwoPathwayModule):
    def __init__(self, config: SenseNovaU1Config, layer_index: int) -> None:
        super().__init__()
        self.add_per_pathway("input_layernorm", lambda: RMSNorm(config.hidden_size, config.rms_norm_eps))
        self.self_attn = SelfAttention(config)
        self.add_per_pathway("post_attention_layernorm", lambda: RMSNorm(config.hidden_size, config.rms_norm_eps))
        self.mlp = (
            SparseMLP(config, config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size)
            if config.num_experts and layer_index not in config.dense_layers
            else SwiGLU(config.hidden_size, config.intermediate_size)
        )
        self.mlp_mot_gen = (
            SparseMLP(config, config.gen_num_experts, config.gen_num_experts_per_tok, config.gen_moe_intermediate_size)
            if config.gen_num_experts
            else SwiGLU(config.hidden_size, config.intermediate_size)
        )

    def forward(
        self, hidden: Tensor, rotary: Rotary, attention: LayerAttention, pathway: str, rows: Tensor | None = None
    ) -> Tensor:
        hidden = hidden + self.self_attn(self.run("input_layernorm", pathway, hidden), rotary, attention, pathway)
        if rows is not None:
            hidden = hidden[rows.to(hidden.device)]
        return hidden + self.run("mlp", pathway, self.run("post_attention_layernorm", pathway, hidden))
