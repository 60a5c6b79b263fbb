"""`load_streamed`: any transformers language model, on the memory that there is."""

import os
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.initialization import no_init_weights

from ..checkpoints.hub import Repository
from ..checkpoints.settings import Settings
from ..memory import stacked_experts
from ..memory.forecast import Workload, reserved_bytes
from ..memory.placement import Only, place, plan_before_download, plan_placement
from ..memory.plan import PlacementPlan
from ..memory.units import Kind
from ..quantization.calibration import calibrate_language_model
from ..quantization.config import QuantizationConfig
from ..quantization.packing import WeightQuantizer
from ..quantization.stored import check_quantization
from .component import refuse_unknown_options, resolve_dtype, set_dtype, take_quantizer
from .transformers_source import read_contents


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
    source = Repository.take_from(pretrained_model_name_or_path, options)
    dtype, attention = resolve_dtype(dtype, options.pop("torch_dtype", None)), options.pop("attn_implementation", None)
    quantizer = take_quantizer(options)
    refuse_unknown_options(options)
    folder = source.open()
    model = empty_causal_lm(folder, dtype, attention)
    reserve = reserved_bytes(model.config.get_text_config(), model.dtype.itemsize, Workload())
    if source.lacks_weights([folder]):
        trial = partial(read_contents, empty_causal_lm(folder, dtype), folder, source.header_reader(folder))
        plan_before_download(
            lambda: trial(quantizer and WeightQuantizer(quantizer.config)).units, device_map, max_memory, reserve
        )
    source.fetch_weights(folder, [folder])
    contents = read_contents(model, folder, quantizer=quantizer)
    plan = plan_placement(contents.units, device_map, max_memory, reserve)
    _refuse_split_layers(plan)
    if quantizer and quantizer.calibrates:
        quantizer.activation_scales = calibrate(folder, quantizer.config, dtype, max_memory, Only(plan.device))

    for name, stored in contents.buffers.items():
        model.get_buffer(name).copy_(stored.read())
    if any(unit.weights[0].index for unit in plan.streamed):
        model.set_experts_implementation(stacked_experts.IMPLEMENTATION)
    place({"": model}, contents.units, plan, quantizer.fill if quantizer else None)
    if (folder / "generation_config.json").exists():
        model.generation_config = GenerationConfig.from_pretrained(folder)
    model.config.name_or_path = model.name_or_path = os.fspath(source.name)
    return model


def calibrate(
    folder: Path, config: QuantizationConfig, dtype: Any, max_memory: Any, device_map: Any = "auto"
) -> dict[str, torch.Tensor]:
    """On the original weights, which are let go afterwards."""
    if not any(folder.glob("tokenizer*")):
        raise FileNotFoundError(f"Calibration needs a tokenizer, but {folder} has none. Add its files.")
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    model = load_streamed(folder, dtype=dtype, max_memory=max_memory, device_map=device_map)
    return calibrate_language_model(model, tokenizer, config)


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


def _refuse_split_layers(plan: PlacementPlan) -> None:
    streamed = {unit.module.rpartition(".")[0] for unit in plan.streamed if unit.weights[0].index}
    for unit in plan.resident:
        if unit.kind is Kind.EXPERT and (layer := unit.module.rpartition(".")[0]) in streamed:
            raise ValueError(f"`device_map` splits the experts of {layer}, which are one tensor. Give them one place.")
