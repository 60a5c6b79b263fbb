"""`load_streamed`: any transformers language model, on the memory that there is."""

import os
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig, PreTrainedModel
from transformers.initialization import no_init_weights

from ..checkpoints.hub import Repository
from ..checkpoints.settings import Settings
from ..layers.model_plan import declare_plan, plan_of
from ..memory.forecast import Workload, reserved_bytes
from ..memory.stacked_experts import stacked_layers
from ..quantization.calibration import calibrate_language_model
from ..quantization.config import QuantizationConfig
from ..quantization.stored import check_quantization
from .empty import set_dtype
from .loader import load
from .options import DeviceMapArgument, DTypeArgument, LoadOptions, MaxMemoryArgument, refuse_unknown_options
from .transformers_source import TransformersSource


def load_streamed(
    pretrained_model_name_or_path: str | os.PathLike[str],
    *,
    max_memory: MaxMemoryArgument = None,
    dtype: DTypeArgument = None,
    device_map: DeviceMapArgument = "auto",
    **options: Any,
) -> PreTrainedModel:
    """Load a language model of transformers, and read whatever does not fit from the checkpoint as it is needed.

    Of a mixture of experts, only the experts that a token is routed to are read.

    Args:
        pretrained_model_name_or_path: A folder or a Hub id, with safetensors weights.
        max_memory: The bytes of weights that each device may hold, such as `{"cpu": "900MB"}` or
            `{0: "20GiB", "cpu": "48GiB"}`. By default, what is free, less the room for activations.
        dtype: float32, bfloat16 or float16. By default, the checkpoint's.
        device_map: "auto", one device, or a dict from module names to devices and "disk".
        **options: The Hub's arguments (`revision`, `token`, `cache_dir`, `local_files_only`, `force_download`,
            `subfolder`), `quantization_config`, `torch_dtype` and `attn_implementation`.

    Returns:
        The ordinary transformers model, in evaluation mode.

    Example:
        >>> model = load_streamed("ibm-granite/granite-3.1-1b-a400m-instruct", max_memory={"cpu": "900MB"})
        >>> model.generate(input_ids, max_new_tokens=32)
    """
    repository = Repository.take_from(pretrained_model_name_or_path, options)
    load_options = LoadOptions.take_from(dtype, device_map, max_memory, options)
    attention = options.pop("attn_implementation", None)
    refuse_unknown_options(options)
    return load_causal_lm(repository, load_options, attention)


def load_causal_lm(repository: Repository, options: LoadOptions, attention: str | None = None) -> PreTrainedModel:
    for component in options.dtypes:
        if component not in ("", "default"):
            raise ValueError(f"`dtype` names {component!r}, but a language model has no components. Give one dtype.")
    source = TransformersSource(repository, repository.open())
    model = empty_causal_lm(source.folder, options.dtype_of(""), attention)
    _warn_if_experts_stream_whole(model)
    activation_bytes = reserved_bytes(model.config.get_text_config(), model.dtype.itemsize, Workload())
    load({"": model}, source, options, activation_bytes=activation_bytes, calibrate=partial(calibrate, source.folder))
    if (source.folder / "generation_config.json").exists():
        model.generation_config = GenerationConfig.from_pretrained(source.folder)
    model.name_or_path = os.fspath(repository.name)
    model.config.name_or_path = model.name_or_path
    return model


def calibrate(folder: Path, config: QuantizationConfig, options: LoadOptions) -> dict[str, Tensor]:
    """On the original weights, which are let go afterwards."""
    if not any(folder.glob("tokenizer*")):
        raise FileNotFoundError(f"Calibration needs a tokenizer, but {folder} has none. Add its files.")
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    return calibrate_language_model(load_causal_lm(Repository(folder), options), tokenizer, config)


def empty_causal_lm(folder: Path, dtype: torch.dtype | None, attention: str | None = None) -> PreTrainedModel:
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
    # Some models outside the experts interface take their device from the embedding's weight.
    declare_plan(model, replace(plan_of(model), stream_embeddings=bool(stacked_layers(model))))
    return model.eval()


def _warn_if_experts_stream_whole(model: PreTrainedModel) -> None:
    config = model.config.get_text_config()
    routes_to_several = (getattr(config, "num_experts_per_tok", None) or 1) > 1
    counts_experts = any(getattr(config, name, None) for name in ("num_local_experts", "num_experts"))
    if (routes_to_several or counts_experts) and not stacked_layers(model):
        warnings.warn(
            f"{config.model_type} lacks transformers' experts interface, so layers stream whole.", stacklevel=1
        )
