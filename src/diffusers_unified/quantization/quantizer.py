"""Let transformers' own `from_pretrained` quantise a model, and open a quantised one.

This module is imported in the middle of transformers' import, so it leaves the rest of ours until a model loads.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from torch import Tensor
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer

from ..registration import LIBRARY
from .config import INT8, SVDQUANT, QuantizationConfig

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from .stock_loading import PackWhileLoading

register_quantization_config(LIBRARY)(QuantizationConfig)


@register_quantizer(LIBRARY)
class Quantizer(HfQuantizer):
    is_trainable = True
    packing: "PackWhileLoading | None" = None

    def is_serializable(self) -> bool:
        return True

    def validate_environment(self, *_: object, device_map: object = None, **__: object) -> None:
        if not self.pre_quantized and self.quantization_config.format == SVDQUANT:
            raise ValueError(f"{SVDQUANT} needs calibration. Use load_streamed, or `diffusers-unified convert`.")
        if isinstance(device_map, dict) and "disk" in device_map.values():
            raise ValueError("transformers cannot offload these quantised weights to disk. Use load_streamed.")

    def param_element_size(self, model: "PreTrainedModel", param_name: str, param: Tensor) -> float:
        if not self.param_needs_quantization(model, param_name):
            return param.element_size()
        config = self.quantization_config
        if config.format == INT8:
            return 1
        return 0.5 + 4 / config.group_size  # half a byte, and a share of the group's scale and centre

    def _process_model_before_weight_loading(
        self, model: "PreTrainedModel", checkpoint_files: Sequence[str] = (), **_: object
    ) -> None:
        from ..checkpoints.header import read_header
        from .stock_loading import PackWhileLoading, with_converted_names
        from .stored import adopt_formats

        if self.pre_quantized:
            stored = {}
            for file in checkpoint_files:
                stored.update(read_header(Path(file)))
            adopt_formats(model, with_converted_names(model, stored))
        else:
            self.packing = PackWhileLoading(model, self.quantization_config)

    def _process_model_after_weight_loading(self, model: "PreTrainedModel", **_: object) -> "PreTrainedModel":
        from .fast_layers import use_fast_layers

        use_fast_layers(model)
        return model

    def param_needs_quantization(self, model: "PreTrainedModel", param_name: str, **_: object) -> bool:
        return self.packing is not None and param_name in self.packing.formats

    def get_quantize_ops(self) -> "PackWhileLoading | None":
        return self.packing
