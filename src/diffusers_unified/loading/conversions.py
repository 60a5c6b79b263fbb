"""Follow transformers' table of weight conversions on a checkpoint's headers, without reading any weight."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from ..checkpoints.derived import derive, join_rows
from ..checkpoints.folder import Tensors
from ..checkpoints.header import StoredTensor
from ..memory import stacked_experts
from ..memory.stacked_experts import Parts
from ..quantization.published import PackedTensor

# The conversions that only stack a tensor an expert, which streaming can do without.
_STACKINGS = (["MergeModulelist(dim=0)"], ["MergeModulelist(dim=0)", "Concatenate(dim=1)"])
# Operations that leave the first axis alone, unless one of their attributes names it.
_ALONG_AXES = ("Chunk", "Concatenate", "Interleave", "Transpose")


@dataclass
class _Conversion:
    """The stored tensors that one converter turns into one or several parameters."""

    converter: WeightConverter
    name: str  # of the first parameter
    keys: list[str] = field(default_factory=list)
    patterns: list[str] = field(default_factory=list)  # the converter's pattern that each key matches
    sources: list[StoredTensor] = field(default_factory=list)

    @property
    def is_stacking(self) -> bool:
        return [repr(operation) for operation in self.converter.operations] in _STACKINGS

    @property
    def keeps_rows(self) -> bool:
        for operation in self.converter.operations:
            axes = [getattr(operation, name, None) for name in ("dim", "dim0", "dim1")]
            if type(operation).__name__ not in _ALONG_AXES or 0 in axes:
                return False
        return True

    def is_only(self, *names: str, axis: int | None = None) -> bool:
        operation, *others = self.converter.operations
        return not others and type(operation).__name__ in names and getattr(operation, "dim", None) == axis

    def parts(self) -> Parts:
        parts = {}
        for key, pattern, source in zip(self.keys, self.patterns, self.sources, strict=True):
            parts[self.converter.source_patterns.index(pattern), stacked_experts.expert_number(key)] = source
        return parts

    def run(self, model: PreTrainedModel, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
        converter = copy.deepcopy(self.converter)
        for key, pattern, tensor in zip(self.keys, self.patterns, tensors, strict=True):
            converter.add_tensor(self.name, key, pattern, tensor)
        results = converter.convert(self.name, model=model, config=model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}


def under_model_names(
    model: PreTrainedModel, stored: Tensors, is_unused: Callable[[str], bool]
) -> tuple[Tensors, dict[str, Parts]]:
    """The parameters that are read whole, and the stacked experts that are stored as a tensor an expert.

    `is_unused` tells which of the names that the model lacks are no fault.
    """
    table = get_model_conversion_mapping(model)
    renamings = [entry for entry in table if isinstance(entry, WeightRenaming)]
    converters = [entry for entry in table if isinstance(entry, WeightConverter)]
    converter_of = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    wanted = model.state_dict()

    whole: Tensors = {}
    conversions: dict[str, _Conversion] = {}
    for key in sorted(stored, key=dot_natural_key):  # some renamings, and the order of stacking, depend on it
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, wanted)
        if name not in wanted and key in wanted:
            name, pattern = key, None
        elif name not in wanted and pattern is not None:  # such as the scales of a repack's experts
            name, pattern = rename_source_key(key, renamings, [], model.base_model_prefix, wanted)
        if name not in wanted and is_unused(name):
            continue
        if pattern is None:
            whole[name] = stored[key]
            continue
        conversion = conversions.setdefault(name, _Conversion(converter_of[pattern], name))
        conversion.keys.append(key)
        conversion.patterns.append(pattern)
        conversion.sources.append(stored[key])

    stacked = stacked_experts.stacked_parameters(model)
    in_parts = {}
    to_convert = []
    for name, conversion in conversions.items():
        if name not in stacked:
            to_convert.append(conversion)
        elif conversion.is_stacking:
            in_parts[name] = conversion.parts()
        elif conversion.keeps_rows:
            to_convert.append(conversion)
        else:
            raise ValueError(
                f"{model.config.model_type} regroups its experts as it loads them ({conversion.keys[0]}), so they "
                "cannot be read in place. Load it with transformers, and save it with `save_original_format=False`."
            )
    if to_convert:
        outline = copy.deepcopy(model)  # the operations read shapes from it, and must not keep the model alive
        for conversion in to_convert:
            whole |= _convert(outline, conversion)
    return whole, in_parts


def _convert(model: PreTrainedModel, conversion: _Conversion) -> Tensors:
    """As plain ranges of the files where that is possible, and otherwise as tensors that are converted when read."""
    sources = conversion.sources
    first = sources[0]
    only_if_misshapen = conversion.is_only("Transpose") and conversion.converter.operations[0].check_dims
    if only_if_misshapen and first.shape == model.get_parameter(conversion.name).shape:
        return {conversion.name: first}
    try:
        results = conversion.run(model, [torch.empty(source.shape, device="meta") for source in sources])
    except (RuntimeError, ValueError, IndexError, KeyError) as error:
        raise ValueError(
            f"{conversion.keys[0]} in {first.file} cannot be converted to {conversion.name}: "
            f"{str(error).splitlines()[0]}. Check that the config and the weights come from the same release."
        ) from None

    if conversion.is_only("Concatenate", axis=0):
        order = conversion.converter.source_patterns
        pairs = sorted(zip(conversion.patterns, sources, strict=True), key=lambda pair: order.index(pair[0]))
        return {conversion.name: join_rows([source for _, source in pairs])}
    if conversion.is_only("Transpose") and conversion.keeps_rows and isinstance(first, PackedTensor):
        return {conversion.name: first.transpose()}
    tensors: Tensors = {}
    start = 0
    for name, result in results.items():
        if conversion.is_only("Chunk", "Split", axis=0):
            tensors[name] = first.rows(start, start + len(result))
            start += len(result)
        else:
            combine = partial(_convert_to, name, model, conversion)
            tensors[name] = derive(sources, combine, result.shape, conversion.keeps_rows)
    return tensors


def _convert_to(name: str, model: PreTrainedModel, conversion: _Conversion, tensors: Sequence[Tensor]) -> Tensor:
    return conversion.run(model, tensors)[name]
