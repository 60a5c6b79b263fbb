"""A model of transformers: a causal language model, or else the class that its config names."""

import copy
import os
import re
import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch
import transformers
from accelerate import init_empty_weights
from torch import Tensor
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.initialization import no_init_weights

from ..checkpoints.hub import Repository
from ..checkpoints.settings import Settings
from ..layers.model_plan import declare_plan, plan_of
from ..memory.borrowing import lend_streamed_weights
from ..memory.forecast import Workload, reserved_bytes
from ..memory.stacked_experts import experts_per_token, stacked_layers
from ..quantization.calibration import calibrate_language_model
from ..quantization.config import QuantizationConfig
from ..quantization.fast_layers import use_fast_layers
from ..quantization.published import METHODS, published_quantization
from ..quantization.stored import check_quantization
from ..registration import LIBRARY
from .expert_adapters import accept_expert_adapters, keep_adapters_resident
from .loader import load
from .options import LoadOptions, parse_dtype, refuse_unknown_options
from .transformers_source import TransformersSource

_TOWER_CONFIGS = ("vision_config", "audio_config")


def load_causal_lm(
    repository: Repository, folder: Path, options: LoadOptions, overrides: Mapping[str, object] | None = None
) -> PreTrainedModel:
    """`folder` is the result of `repository.open()`, and `overrides` are the other options of `load_streamed`."""
    model = empty_causal_lm(folder, options.dtype_of(""), overrides)
    _warn_if_experts_stream_whole(model)
    activation_bytes = reserved_bytes(model.config.get_text_config(), model.dtype.itemsize, Workload())
    plan = load(
        {"": model},
        TransformersSource(repository, folder),
        options,
        activation_bytes=activation_bytes,
        calibrate=partial(calibrate, folder, overrides=overrides),
    )
    use_fast_layers(model)
    lend_streamed_weights(model)
    accept_expert_adapters(model, plan.device)
    keep_adapters_resident(model)
    if published_quantization(model.config):
        model.save_pretrained = _refuse_to_save
    if model.can_generate() and (folder / "generation_config.json").exists():
        model.generation_config = GenerationConfig.from_pretrained(folder)
    model.name_or_path = os.fspath(repository.name)
    model.config.name_or_path = model.name_or_path
    return model


def calibrate(
    folder: Path, config: QuantizationConfig, options: LoadOptions, overrides: Mapping[str, object] | None = None
) -> dict[str, Tensor]:
    """On the original weights, which are let go afterwards."""
    if not any(folder.glob("tokenizer*")):
        raise FileNotFoundError(f"Calibration needs a tokenizer, but {folder} has none. Add its files.")
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    return calibrate_language_model(load_causal_lm(Repository(folder), folder, options, overrides), tokenizer, config)


def empty_causal_lm(
    folder: Path, dtype: torch.dtype | None, overrides: Mapping[str, object] | None = None
) -> PreTrainedModel:
    """With parameters on the meta device, and real buffers: the rotary tables are not in the checkpoint."""
    settings = Settings.read(folder / "config.json")
    quantization = settings.values.get("quantization_config")
    if not isinstance(quantization, dict) or quantization.get("quant_method") not in METHODS:
        check_quantization(settings)
    entries: dict[str, Any] = dict(overrides or {})
    attention = entries.pop("attn_implementation", None)
    model_class = entries.pop("model_class", None)
    config = _given_config(entries.pop("config", None)) or _stored_config(folder, settings)
    _override(config, entries)
    dtype = dtype or parse_dtype(config.dtype or config.get_text_config().dtype) or torch.float32
    model_class = model_class or _model_class(config, settings)
    build = getattr(model_class, "from_config", None) or model_class._from_config
    with torch.device("cpu"), init_empty_weights(include_buffers=False), no_init_weights():
        model = build(config, dtype=dtype, attn_implementation=attention)
    model.config.dtype = dtype
    _keep_in_float32(model, dtype)
    # Some models outside the experts interface take their device from the embedding's weight.
    stream_embeddings = bool(stacked_layers(model))
    declare_plan(model, replace(plan_of(model), stream_embeddings=stream_embeddings, auxiliary_modules=_towers(model)))
    return model.eval()


def _given_config(config: object) -> PreTrainedConfig | None:
    if config is not None and not isinstance(config, PreTrainedConfig):
        raise TypeError(f"`config` is a {type(config).__name__}. Give the result of AutoConfig.from_pretrained.")
    return copy.deepcopy(config)


def _stored_config(folder: Path, settings: Settings) -> PreTrainedConfig:
    try:
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except ValueError as error:
        raise _not_built_in(settings, str(error).splitlines()[0]) from None


def _override(config: PreTrainedConfig, entries: Mapping[str, object]) -> None:
    """As transformers does, and an entry that only the nested text config has goes there."""
    text_config = config.get_text_config()
    for name, value in entries.items():
        holders = [holder for holder in (config, text_config) if hasattr(holder, name)]
        if not holders or callable(getattr(holders[0], name)):
            refuse_unknown_options({name: value})
        for holder in holders:
            current = getattr(holder, name)
            if isinstance(current, PreTrainedConfig) and isinstance(value, Mapping):
                _override(current, value)
            else:
                setattr(holder, name, copy.deepcopy(value))


def _model_class(config: PreTrainedConfig, settings: Settings) -> Any:
    """An auto class, or a model's own."""
    if type(config).__module__.startswith(f"{LIBRARY}."):
        raise _not_built_in(settings, f"{config.model_type} is a unified model.")
    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING and not config.is_encoder_decoder:
        return AutoModelForCausalLM
    for name in config.architectures or ():
        named = getattr(transformers, name, None)
        if isinstance(named, type) and issubclass(named, PreTrainedModel):
            return named
    if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return AutoModelForImageTextToText
    raise _not_built_in(settings, f"It has no class for {config.model_type}.")


def _not_built_in(settings: Settings, reason: str) -> ValueError:
    return ValueError(
        f"{settings.origin} does not describe a language model that transformers has built in: {reason} "
        "For SenseNova-U1 and HunyuanImage-3.0, use UnifiedPipeline."
    )


def _keep_in_float32(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """The tensors that transformers' own loader keeps so."""
    patterns = list(model._keep_in_fp32_modules_strict or ())
    if dtype == torch.float16:
        patterns += model._keep_in_fp32_modules or ()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point() and any(re.search(pattern.replace("*", ".*"), name) for pattern in patterns):
            tensor.data = tensor.data.float()


def _towers(model: PreTrainedModel) -> tuple[str, ...]:
    """The encoders of images and sound, which run at most once for a prompt."""
    tower_classes = tuple(type(getattr(model.config, name)) for name in _TOWER_CONFIGS if hasattr(model.config, name))
    towers = []
    for name, module in model.named_modules():
        if isinstance(module, PreTrainedModel) and isinstance(module.config, tower_classes):
            towers.append(name)
    return tuple(towers)


def _refuse_to_save(*_: object, **__: object) -> NoReturn:
    raise ValueError(
        "A model with FP8 or MXFP4 weights cannot be saved again. Copy its checkpoint, or save an adapter."
    )


def _warn_if_experts_stream_whole(model: PreTrainedModel) -> None:
    config = model.config.get_text_config()
    has_experts = any("expert" in name or "moe" in name for name, _ in model.named_parameters())
    counts_experts = any(getattr(config, name, None) for name in ("num_local_experts", "num_experts"))
    if has_experts and (experts_per_token(config) > 1 or counts_experts) and not stacked_layers(model):
        warnings.warn(
            f"{config.model_type} lacks transformers' experts interface, so layers stream whole.", stacklevel=1
        )
