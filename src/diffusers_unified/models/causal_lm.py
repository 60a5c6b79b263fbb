"""`load_streamed`: any transformers language model, on the memory that there is."""

import os
import re
import warnings
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.initialization import no_init_weights

from ..checkpoints.folder import HeaderReader, Tensors, list_tensors
from ..checkpoints.header import StoredTensor, read_header
from ..checkpoints.hub import Source
from ..checkpoints.matching import check_match
from ..checkpoints.settings import Settings
from ..memory import stacked_experts
from ..memory.forecast import Workload, reserved_bytes
from ..memory.placement import place, plan_before_download, plan_placement
from ..memory.plan import Plan
from ..memory.units import Kind, Unit, list_units
from ..quantization.calibration import calibrate_language_model
from ..quantization.config import QuantizationConfig
from ..quantization.packing import Packer
from ..quantization.stock_loading import renamed
from ..quantization.stored import adopt_formats, check_quantization, under_parameter_names
from .loading import refuse_unknown_options, resolve_dtype, set_dtype, take_packer

# The conversions that only stack a tensor an expert, which streaming can do without.
_STACKINGS = (["MergeModulelist(dim=0)"], ["MergeModulelist(dim=0)", "Concatenate(dim=1)"])


def load_streamed(
    pretrained_model_name_or_path: str | os.PathLike[str],
    *,
    max_memory: dict[int | str, int | str] | None = None,
    dtype: torch.dtype | str | None = None,
    device_map: Any = "auto",
    **options: Any,
) -> Any:
    """The ordinary transformers model, with whatever does not fit read from the checkpoint as it is needed.

    `options` are the Hub's, `quantization_config`, `torch_dtype` and `attn_implementation`.
    """
    source = Source.take_from(pretrained_model_name_or_path, options)
    dtype, attention = resolve_dtype(dtype, options.pop("torch_dtype", None)), options.pop("attn_implementation", None)
    packer = take_packer(options)
    refuse_unknown_options(options)
    folder = source.open()
    model = empty_causal_lm(folder, dtype, attention)
    reserve = reserved_bytes(model.config.get_text_config(), model.dtype.itemsize, Workload())
    if source.lacks_weights([folder]):
        trial = partial(read_contents, empty_causal_lm(folder, dtype), folder, source.header_reader(folder))
        plan_before_download(lambda: trial(packer and Packer(packer.config)).units, device_map, max_memory, reserve)
    source.fetch_weights(folder, [folder])
    contents = read_contents(model, folder, packer=packer)
    plan = plan_placement(contents.units, device_map, max_memory, reserve)
    _refuse_split_layers(plan)
    if packer and packer.calibrates:
        packer.activity = calibrate(folder, packer.config, dtype, max_memory)

    for name, buffer in list(model.named_buffers()):
        owner, _, leaf = name.rpartition(".")
        buffer = contents.buffers[name].read().to(buffer.dtype) if name in contents.buffers else buffer
        setattr(model.get_submodule(owner), leaf, buffer.to(plan.device))
    if any(unit.weights[0].index for unit in plan.streamed):
        model.set_experts_implementation(stacked_experts.IMPLEMENTATION)
    place({"": model}, contents.units, plan, packer.fill if packer else None)
    if (folder / "generation_config.json").exists():
        model.generation_config = GenerationConfig.from_pretrained(folder)
    model.config.name_or_path = model.name_or_path = os.fspath(source.name)
    return model


def calibrate(folder: Path, config: QuantizationConfig, dtype: Any, max_memory: Any) -> dict[str, torch.Tensor]:
    """On the original weights, which are let go afterwards."""
    if not any(folder.glob("tokenizer*")):
        raise FileNotFoundError(f"Calibration needs a tokenizer, but {folder} has none. Add its files.")
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    return calibrate_language_model(load_streamed(folder, dtype=dtype, max_memory=max_memory), tokenizer, config)


def empty_causal_lm(folder: Path, dtype: torch.dtype | None, attention: str | None = None) -> Any:
    """With parameters on the meta device, and real buffers: the rotary tables are not in the checkpoint."""
    settings = Settings.read(folder / "config.json")
    check_quantization(settings)
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        with torch.device("cpu"), init_empty_weights(include_buffers=False), no_init_weights():
            model = AutoModelForCausalLM.from_config(config, attn_implementation=attention, trust_remote_code=False)
    except ValueError as error:
        raise ValueError(
            f"{settings.origin} does not describe a language model that transformers has built in: "
            f"{str(error).splitlines()[0]} For SenseNova-U1 and HunyuanImage-3.0, use UnifiedPipeline."
        ) from None
    set_dtype(model, dtype)
    return model.eval()


@dataclass(frozen=True)
class Contents:
    units: list[Unit]
    buffers: Tensors  # those that the checkpoint holds


def read_contents(model: Any, folder: Path, read: HeaderReader = read_header, packer: Packer | None = None) -> Contents:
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
    if packer:
        sources = packer.prepare(model, sources)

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


def _refuse_split_layers(plan: Plan) -> None:
    streamed = {unit.module.rpartition(".")[0] for unit in plan.streamed if unit.weights[0].index}
    for unit in plan.resident:
        if unit.kind is Kind.EXPERT and (layer := unit.module.rpartition(".")[0]) in streamed:
            raise ValueError(f"`device_map` splits the experts of {layer}, which are one tensor. Give them one place.")
