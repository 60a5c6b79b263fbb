"""vLLM's CPU attention, but for the steps that hold a long prompt. Only vLLM imports this."""

from typing import Any, Protocol

from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.models.utils import extract_layer_index
from vllm.v1.attention.backend import AttentionType
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend, CPUAttentionBackendImpl

from .vllm_plugin import VARIABLE, PagedBatch, attend_paged, read_choice

_PLAIN_LAYOUTS = ("vec", "vec16")  # for other instruction sets, vLLM packs its pages in other ways


class AttentionLayer(Protocol):
    """What is read of vLLM's attention layer."""

    layer_name: str
    isa: str  # the CPU's instruction set


class SparseAttention(CPUAttentionBackendImpl):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        has_fp8_cache = self.kv_cache_dtype.startswith("fp8")
        if self.logits_soft_cap or has_fp8_cache or self.sinks is not None or self.alibi_slopes is not None:
            raise ValueError(f"Capped scores, learned sinks, ALiBi and fp8 caches are not supported. Unset {VARIABLE}.")
        model = get_current_vllm_config().model_config
        self.prefill = read_choice(model.hf_text_config)
        has_sliding_window = 0 < self.sliding_window < model.max_model_len
        self.is_full_attention = self.attn_type == AttentionType.DECODER and not has_sliding_window

    def forward(
        self,
        layer: AttentionLayer,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: PagedBatch | None,
        output: Tensor,
        **options: Any,
    ) -> Tensor:
        batch = attn_metadata
        if batch is None or not self._is_sparse_step(batch):
            return super().forward(layer, query, key, value, kv_cache, batch, output, **options)
        if layer.isa not in _PLAIN_LAYOUTS:
            raise ValueError(
                f"vLLM's cache layout for {layer.isa} is not supported. Use float32 on x86, or unset {VARIABLE}."
            )
        attend_paged(self.prefill, extract_layer_index(layer.layer_name), self.scale, query, kv_cache, batch, output)
        return output

    def _is_sparse_step(self, batch: PagedBatch) -> bool:
        return self.is_full_attention and batch.causal and self.prefill.applies(batch.max_query_len, batch.max_seq_len)


class SparseBackend(CPUAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type[SparseAttention]:
        return SparseAttention
