"""A checkpoint of transformers, whose tensors may be named and split differently from the model's parameters."""

import re
from collections.abc import Callable
from pathlib import Path

from transformers import PreTrainedModel

from ..checkpoints.header import StoredTensor
from ..checkpoints.matching import check_match
from ..layers.model_plan import plan_of
from ..memory import stacked_experts
from ..memory.stacked_experts import ParameterSources
from ..quantization.published import keep_packed, pair_with_scales, published_quantization
from ..quantization.stock_loading import with_converted_names
from ..quantization.stored import adopt_formats, under_parameter_names
from .conversions import under_model_names
from .source import ModelSource

_OLD_BUFFERS = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$")


class TransformersSource(ModelSource):
    def component_folder(self, component: str) -> Path:
        return self.folder

    def match(self, component: str, model: PreTrainedModel) -> ParameterSources:
        stored = self.tensors(component)
        published = published_quantization(model.config)
        if published:
            stored = pair_with_scales(stored, published)
        adopt_formats(model, with_converted_names(model, stored))
        whole, in_parts = under_model_names(model, stored, self._unused_by(model))
        for target, source in model.get_expanded_tied_weights_keys(all_submodels=True).items():
            shared = whole.get(source) or whole.get(target)
            if shared:
                whole[source] = whole[target] = shared

        joined = {}
        for name, parts in in_parts.items():
            first = next(iter(parts.values()))
            unscaled = next((part for part in parts.values() if part.dtype.itemsize == 1), first)
            joined[name] = StoredTensor(first.file, 0, unscaled.dtype, stacked_experts.stacked_shape(parts) or ())
        check_match(model.state_dict(), whole | joined, self.folder)
        sources: ParameterSources = {**under_parameter_names(model, whole), **in_parts}
        return keep_packed(model, sources) if published else sources

    def _unused_by(self, model: PreTrainedModel) -> Callable[[str], bool]:
        """Tells the tensors that the checkpoint's own config describes, and that this model leaves out on purpose."""
        ignored = [*(model._keys_to_ignore_on_load_unexpected or ()), *_OLD_BUFFERS]
        settings = self.config().values
        text_settings = settings.get("text_config")
        has_towers = isinstance(text_settings, dict)
        text_config = model.config.get_text_config()
        leaves_towers_out = has_towers and model.config is text_config
        blocks = tuple(f"{name}." for name in plan_of(model).blocks)
        stored_depth = (text_settings if isinstance(text_settings, dict) else settings).get("num_hidden_layers")
        if isinstance(stored_depth, int):
            depth = getattr(text_config, "num_hidden_layers", stored_depth)
        else:
            depth = stored_depth = 0

        def is_unused(name: str) -> bool:
            if any(re.search(pattern, name) for pattern in ignored):
                return True
            block = next((block for block in blocks if name.startswith(block)), None)
            if block is None:
                return leaves_towers_out
            number = name.removeprefix(block).partition(".")[0]
            return number.isdecimal() and depth <= int(number) < stored_depth

        return is_unused
