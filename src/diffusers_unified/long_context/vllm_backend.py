"""vLLM's CPU attention, but for the steps that hold a long prompt. Only vLLM imports this."""

from typing import Any

from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.models.utils import extract_layer_index
from vllm.v1.attention.backend import AttentionType
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend, CPUAttentionBackendImpl

from .vllm_plugin import VARIABLE, attend_paged, read_choice

_PLAIN_LAYOUTS = ("vec", "vec16")  # for other instruction sets, vLLM packs its pages in other ways


class SparseAttention(CPUAttentionBackendImpl):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        has_fp8_cache = self.kv_cache_dtype.startswith("fp8")
        if self.logits_soft_cap or has_fp8_cache or self.sinks is not None or self.alibi_slopes is not None:
            raise ValueError(f"Capped scores, learned sinks, ALiBi and fp8 caches are not supported. Unset {VARIABLE}.")
        model = get_current_vllm_config().model_config
        self.prefill = read_choice(model.hf_text_config)
        self.is_plain = self.attn_type == AttentionType.DECODER and not 0 < self.sliding_window < model.max_model_len

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Any,
        output: Tensor,
        **options: Any,
    ) -> Tensor:
        batch = attn_metadata
        causal = self.is_plain and batch is not None and batch.causal
        if not (causal and self.prefill.applies(batch.max_query_len, batch.max_seq_len)):
            return super().forward(layer, query, key, value, kv_cache, batch, output, **options)
        if layer.isa not in _PLAIN_LAYOUTS:
            raise ValueError(
                f"vLLM's cache layout for {layer.isa} is not supported. Use float32 on x86, or unset {VARIABLE}."
            )
        attend_paged(self.prefill, extract_layer_index(layer.layer_name), self.scale, query, kv_cache, batch, output)
        return output


class SparseBackend(CPUAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type[SparseAttention]:
        return SparseAttention
