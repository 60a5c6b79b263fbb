"""A checkpoint of transformers, whose tensors may be named and split differently from the model's parameters."""

import re
from collections import defaultdict
from pathlib import Path

from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from ..checkpoints.folder import Tensors
from ..checkpoints.header import StoredTensor
from ..checkpoints.matching import check_match
from ..memory import stacked_experts
from ..memory.stacked_experts import ParameterSources
from ..quantization.stock_loading import with_converted_names
from ..quantization.stored import adopt_formats, under_parameter_names
from .source import ModelSource

# The conversions that only stack a tensor an expert, which streaming can do without.
_STACKINGS = (["MergeModulelist(dim=0)"], ["MergeModulelist(dim=0)", "Concatenate(dim=1)"])

PartsByParameter = dict[str, dict[tuple[int, int], StoredTensor]]


class TransformersSource(ModelSource):
    def component_folder(self, component: str) -> Path:
        return self.folder

    def match(self, component: str, model: PreTrainedModel) -> ParameterSources:
        stored = self.tensors(component)
        adopt_formats(model, with_converted_names(model, stored))
        whole, in_parts = _under_model_names(model, stored)
        for target, source in model.get_expanded_tied_weights_keys(all_submodels=True).items():
            shared = whole.get(source) or whole.get(target)
            if shared:
                whole[source] = whole[target] = shared

        stacked = stacked_experts.stacked_parameters(model)
        joined = {}
        for name, parts in in_parts.items():
            if name not in stacked:
                raise ValueError(
                    f"{self.folder} stores {name} in parts, outside an experts layer: that cannot be streamed."
                )
            first = next(iter(parts.values()))
            joined[name] = StoredTensor(first.file, 0, first.dtype, stacked_experts.stacked_shape(parts) or ())
        check_match(model.state_dict(), whole | joined, self.folder)
        return {**under_parameter_names(model, whole), **in_parts}


def _under_model_names(model: PreTrainedModel, stored: Tensors) -> tuple[Tensors, PartsByParameter]:
    """By transformers' own table of conversions: the tensors that are stored whole, and those stored in parts."""
    conversions = get_model_conversion_mapping(model)
    renamings = [entry for entry in conversions if isinstance(entry, WeightRenaming)]
    converters = [entry for entry in conversions if isinstance(entry, WeightConverter)]
    wanted = model.state_dict()
    ignored = [*(model._keys_to_ignore_on_load_unexpected or ()), r"rotary_emb\.inv_freq$"]

    whole: Tensors = {}
    in_parts: PartsByParameter = defaultdict(dict)
    for key, tensor in stored.items():
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, wanted)
        if key in wanted:
            name, pattern = key, None
        elif name not in wanted and pattern is not None:  # such as the scales of a repack's experts
            name, pattern = rename_source_key(key, renamings, [], model.base_model_prefix, wanted)
        if name not in wanted and any(re.search(unused, name) for unused in ignored):
            continue
        if pattern is None:
            whole[name] = tensor
            continue
        converter = next(entry for entry in converters if pattern in entry.source_patterns)
        if [repr(operation) for operation in converter.operations] not in _STACKINGS:
            raise ValueError(
                f"{key} must be converted as it is loaded, so it cannot be read in place. Use transformers' own loader."
            )
        in_parts[name][converter.source_patterns.index(pattern), stacked_experts.expert_number(key)] = tensor
    return whole, in_parts
