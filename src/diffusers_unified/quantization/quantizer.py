"""Let transformers' own `from_pretrained` quantise a model, and open a quantised one.

This module is imported in the middle of transformers' import, so it leaves the rest of ours until a model loads.
"""

from pathlib import Path
from typing import Any

from torch import Tensor
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer

from ..registration import LIBRARY
from .config import INT8, SVDQUANT, QuantizationConfig

register_quantization_config(LIBRARY)(QuantizationConfig)


@register_quantizer(LIBRARY)
class Quantizer(HfQuantizer):
    is_trainable = True
    packing: Any = None

    def is_serializable(self) -> bool:
        return True

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        if not self.pre_quantized and self.quantization_config.format == SVDQUANT:
            raise ValueError(f"{SVDQUANT} needs calibration. Use load_streamed, or `diffusers-unified convert`.")
        if isinstance(device_map, dict) and "disk" in device_map.values():
            raise ValueError("transformers cannot offload these quantised weights to disk. Use load_streamed.")

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        if not self.param_needs_quantization(model, param_name):
            return param.element_size()
        config = self.quantization_config
        return 1 if config.format == INT8 else 0.5 + 4 / config.group_size

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **_: Any) -> None:
        from ..checkpoints.header import read_header
        from .stock_loading import PackWhileLoading, with_converted_names
        from .stored import adopt_formats

        if self.pre_quantized:
            stored = {key: own for file in checkpoint_files for key, own in read_header(Path(file)).items()}
            adopt_formats(model, with_converted_names(model, stored))
        else:
            self.packing = PackWhileLoading(model, self.quantization_config)

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return self.packing is not None and param_name in self.packing.formats

    def get_quantize_ops(self) -> Any:
        return self.packing
