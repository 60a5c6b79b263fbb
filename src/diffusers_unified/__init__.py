"""Unified image-and-text models for the Hugging Face stack."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from . import registration

if TYPE_CHECKING:
    from .engine.output import UnifiedOutput
    from .loading.causal_lm import load_streamed
    from .long_context.inf_llm import InfLLMCache
    from .long_context.loss import chunked_lm_loss
    from .long_context.search import search_attention_patterns
    from .long_context.snap_kv import SnapKVCache
    from .long_context.streaming_llm import StreamingLLMCache
    from .long_context.switch import disable_sparse_attention, enable_sparse_attention
    from .memory.stats import StreamingStats
    from .memory.streaming import streaming_stats
    from .models.hunyuan_image_3.config import HunyuanImage3Config
    from .models.hunyuan_image_3.model import HunyuanImage3Model
    from .models.hunyuan_image_3.vae import AutoencoderKLHunyuanImage3
    from .models.hunyuan_image_3.vision import HunyuanImage3VisionModel
    from .models.sensenova_u1.config import SenseNovaU1Config
    from .models.sensenova_u1.model import SenseNovaU1Model
    from .parallel.config import ParallelConfig
    from .pipelines.hunyuan_image_3.pipeline import HunyuanImage3Pipeline
    from .pipelines.sensenova_u1.pipeline import SenseNovaU1Pipeline
    from .pipelines.unified import UnifiedPipeline
    from .quantization.config import QuantizationConfig
    from .training.loss import training_loss

__version__ = "0.1.0"
__all__ = [
    "AutoencoderKLHunyuanImage3",
    "HunyuanImage3Config",
    "HunyuanImage3Model",
    "HunyuanImage3Pipeline",
    "HunyuanImage3VisionModel",
    "InfLLMCache",
    "ParallelConfig",
    "QuantizationConfig",
    "SenseNovaU1Config",
    "SenseNovaU1Model",
    "SenseNovaU1Pipeline",
    "SnapKVCache",
    "StreamingLLMCache",
    "StreamingStats",
    "UnifiedOutput",
    "UnifiedPipeline",
    "chunked_lm_loss",
    "disable_sparse_attention",
    "enable_sparse_attention",
    "load_streamed",
    "search_attention_patterns",
    "streaming_stats",
    "training_loss",
]

# Imported on first use: torch and diffusers take seconds, and the command line's --help needs neither.
_MODULES = {
    "HunyuanImage3VisionModel": ".models.hunyuan_image_3.vision",
    "ParallelConfig": ".parallel.config",
    "StreamingStats": ".memory.stats",
    "load_streamed": ".loading.causal_lm",
    "streaming_stats": ".memory.streaming",
    "AutoencoderKLHunyuanImage3": ".models.hunyuan_image_3.vae",
    "HunyuanImage3Config": ".models.hunyuan_image_3.config",
    "HunyuanImage3Model": ".models.hunyuan_image_3.model",
    "HunyuanImage3Pipeline": ".pipelines.hunyuan_image_3.pipeline",
    "SenseNovaU1Config": ".models.sensenova_u1.config",
    "SenseNovaU1Model": ".models.sensenova_u1.model",
    "SenseNovaU1Pipeline": ".pipelines.sensenova_u1.pipeline",
    "UnifiedOutput": ".engine.output",
    "UnifiedPipeline": ".pipelines.unified",
    "QuantizationConfig": ".quantization.config",
    "training_loss": ".training.loss",
    "InfLLMCache": ".long_context.inf_llm",
    "SnapKVCache": ".long_context.snap_kv",
    "StreamingLLMCache": ".long_context.streaming_llm",
    "chunked_lm_loss": ".long_context.loss",
    "disable_sparse_attention": ".long_context.switch",
    "enable_sparse_attention": ".long_context.switch",
    "search_attention_patterns": ".long_context.search",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name], __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


registration.register([name for name in __all__ if name.endswith("Pipeline")])
