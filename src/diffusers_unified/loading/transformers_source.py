"""Match a checkpoint's tensors with a transformers language model, and cut them into units."""

import re
import warnings
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from ..checkpoints.folder import HeaderReader, Tensors, list_tensors
from ..checkpoints.header import StoredTensor, read_header
from ..checkpoints.matching import check_match
from ..memory import stacked_experts
from ..memory.units import Kind, Unit, list_units
from ..quantization.packing import WeightQuantizer
from ..quantization.stock_loading import renamed
from ..quantization.stored import adopt_formats, under_parameter_names

# The conversions that only stack a tensor an expert, which streaming can do without.
_STACKINGS = (["MergeModulelist(dim=0)"], ["MergeModulelist(dim=0)", "Concatenate(dim=1)"])


@dataclass(frozen=True)
class Contents:
    units: list[Unit]
    buffers: Tensors  # those that the checkpoint holds


def read_contents(
    model: Any, folder: Path, read: HeaderReader = read_header, quantizer: WeightQuantizer | None = None
) -> Contents:
    stored = list_tensors(folder, read)
    adopt_formats(model, renamed(model, stored))
    whole, parts = _under_model_names(model, stored)
    for target, source in model.get_expanded_tied_weights_keys(all_submodels=True).items():
        if shared := whole.get(source) or whole.get(target):
            whole[source] = whole[target] = shared
    layers = stacked_experts.stacked_layers(model)
    stacked = {f"{name}.{leaf}" for name, layer in layers.items() for leaf in stacked_experts.matrices(layer)}
    if strays := [name for name in parts if name not in stacked]:
        raise ValueError(f"{folder} stores {strays[0]} in parts, outside an experts layer: that cannot be streamed.")

    joined = {}
    for name, own in parts.items():
        first = next(iter(own.values()))
        joined[name] = StoredTensor(first.file, 0, first.dtype, stacked_experts.stacked_shape(own) or ())
    check_match(model.state_dict(), whole | joined, folder)
    sources: dict[str, Any] = {**under_parameter_names(model, whole), **parts}
    if quantizer:
        sources = quantizer.prepare(model, sources)

    config = model.config.get_text_config()
    top_k = getattr(config, "num_experts_per_tok", None) or 1
    units = list_units(model, {name: tensor for name, tensor in sources.items() if name not in stacked})
    if not layers and not any(unit.kind is Kind.EXPERT for unit in units):
        units = [_kept_resident(unit) if unit.kind is Kind.TABLE else unit for unit in units]
        if top_k > 1 or any(getattr(config, name, None) for name in ("num_local_experts", "num_experts")):
            warnings.warn(
                f"{config.model_type} lacks transformers' experts interface, so layers stream whole.", stacklevel=1
            )
    for name, layer in stacked_experts.stacked_layers(model).items():
        units += stacked_experts.expert_units(name, layer, sources, top_k)
    return Contents(units, {name: whole[name] for name, _ in model.named_buffers() if name in whole})


def _kept_resident(table: Unit) -> Unit:
    """Some models outside the experts interface take their device from the embedding's weight."""
    return replace(table, module=table.weights[0].name, kind=Kind.SMALL)


def _under_model_names(model: Any, stored: Tensors) -> tuple[Tensors, dict[str, stacked_experts.Parts]]:
    """By transformers' own table of conversions: the tensors that are stored whole, and those stored in parts."""
    conversions, wanted = get_model_conversion_mapping(model), model.state_dict()
    renamings = [entry for entry in conversions if isinstance(entry, WeightRenaming)]
    converters = [entry for entry in conversions if isinstance(entry, WeightConverter)]
    ignored = [*(model._keys_to_ignore_on_load_unexpected or ()), r"rotary_emb\.inv_freq$"]
    whole: Tensors = {}
    parts: dict[str, Any] = defaultdict(dict)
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
        if list(map(repr, converter.operations)) not in _STACKINGS:
            raise ValueError(
                f"{key} must be converted as it is loaded, so it cannot be read in place. Use transformers' own loader."
            )
        parts[name][converter.source_patterns.index(pattern), stacked_experts.expert_number(key)] = tensor
    return whole, parts
