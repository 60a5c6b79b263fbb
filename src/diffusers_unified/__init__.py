"""Unified image-and-text models for the Hugging Face stack."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from . import registration
from .pipelines.registry import FAMILIES

if TYPE_CHECKING:
    from .engine.output import UnifiedOutput as UnifiedOutput
    from .loading.streamed import load_streamed as load_streamed
    from .long_context.inf_llm import InfLLMCache as InfLLMCache
    from .long_context.loss import chunked_lm_loss as chunked_lm_loss
    from .long_context.search import search_attention_patterns as search_attention_patterns
    from .long_context.snap_kv import SnapKVCache as SnapKVCache
    from .long_context.streaming_llm import StreamingLLMCache as StreamingLLMCache
    from .long_context.switch import disable_sparse_attention as disable_sparse_attention
    from .long_context.switch import enable_sparse_attention as enable_sparse_attention
    from .memory.stats import StreamingStats as StreamingStats
    from .memory.streaming import streaming_stats as streaming_stats
    from .models.hunyuan_image_3.config import HunyuanImage3Config as HunyuanImage3Config
    from .models.hunyuan_image_3.model import HunyuanImage3Model as HunyuanImage3Model
    from .models.hunyuan_image_3.vae import AutoencoderKLHunyuanImage3 as AutoencoderKLHunyuanImage3
    from .models.hunyuan_image_3.vision import HunyuanImage3VisionModel as HunyuanImage3VisionModel
    from .models.sensenova_u1.config import SenseNovaU1Config as SenseNovaU1Config
    from .models.sensenova_u1.model import SenseNovaU1Model as SenseNovaU1Model
    from .parallel.config import ParallelConfig as ParallelConfig
    from .pipelines.hunyuan_image_3.pipeline import HunyuanImage3Pipeline as HunyuanImage3Pipeline
    from .pipelines.hunyuan_image_3.text_side import (
        HunyuanImage3ForConditionalGeneration as HunyuanImage3ForConditionalGeneration,
    )
    from .pipelines.hunyuan_image_3.text_side import HunyuanImage3Processor as HunyuanImage3Processor
    from .pipelines.sensenova_u1.pipeline import SenseNovaU1Pipeline as SenseNovaU1Pipeline
    from .pipelines.sensenova_u1.text_side import (
        SenseNovaU1ForConditionalGeneration as SenseNovaU1ForConditionalGeneration,
    )
    from .pipelines.sensenova_u1.text_side import SenseNovaU1Processor as SenseNovaU1Processor
    from .pipelines.unified import UnifiedPipeline as UnifiedPipeline
    from .quantization.config import QuantizationConfig as QuantizationConfig
    from .training.loss import training_loss as training_loss

__version__ = "0.1.0"

# The module of each public name. It is imported on first use: torch and diffusers take seconds to import, and the
# command line's --help needs neither.
_MODULES = {
    "InfLLMCache": ".long_context.inf_llm",
    "ParallelConfig": ".parallel.config",
    "QuantizationConfig": ".quantization.config",
    "SnapKVCache": ".long_context.snap_kv",
    "StreamingLLMCache": ".long_context.streaming_llm",
    "StreamingStats": ".memory.stats",
    "UnifiedOutput": ".engine.output",
    "UnifiedPipeline": ".pipelines.unified",
    "chunked_lm_loss": ".long_context.loss",
    "disable_sparse_attention": ".long_context.switch",
    "enable_sparse_attention": ".long_context.switch",
    "load_streamed": ".loading.streamed",
    "search_attention_patterns": ".long_context.search",
    "streaming_stats": ".memory.streaming",
    "training_loss": ".training.loss",
    **{name: module for family in FAMILIES for name, module in family.exports.items()},
}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name], __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


registration.register(__all__)
