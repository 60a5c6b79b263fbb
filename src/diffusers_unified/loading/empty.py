"""Build models on the meta device, where they take no memory."""

from collections.abc import Mapping
from pathlib import Path
from typing import TypeAlias

import torch
from diffusers import ModelMixin
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.initialization import no_init_weights

from ..checkpoints.settings import Settings
from ..quantization.stored import check_quantization
from .options import parse_dtype

Model: TypeAlias = PreTrainedModel | ModelMixin


def empty_model(model_class: type[Model], config: PreTrainedConfig | Mapping[str, object]) -> Model:
    """In evaluation mode."""
    with torch.device("meta"), no_init_weights():
        if issubclass(model_class, PreTrainedModel):
            return model_class(config).eval()
        return model_class.from_config(config).eval()


def empty_from_saved(model_class: type[Model], folder: Path) -> Model:
    settings = Settings.read(folder / "config.json")
    check_quantization(settings)
    if not issubclass(model_class, PreTrainedModel):
        model = empty_model(model_class, settings.values)
        if "quantization_config" in settings:
            model.register_to_config(quantization_config=settings.values["quantization_config"])
        return model
    if settings.values.get("model_type") != model_class.config_class.model_type:
        raise ValueError(
            f"{settings.origin} is not the config of a saved {model_class.__name__}. "
            "Open a publisher's checkpoint with UnifiedPipeline.from_pretrained."
        )
    return empty_model(model_class, model_class.config_class.from_dict(settings.values))


def set_dtype(model: Model, dtype: torch.dtype | None) -> None:
    """Give an empty model the dtype asked for, or else its config's, except in modules that it keeps in float32."""
    dtype = dtype or parse_dtype(getattr(model.config, "dtype", None)) or torch.float32
    kept_in_float32 = set(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    if dtype == torch.float16:
        kept_in_float32.update(getattr(model, "_keep_in_fp32_modules", None) or ())
    for name, parameter in model.named_parameters():
        is_kept = not kept_in_float32.isdisjoint(name.split("."))
        parameter.data = parameter.data.to(torch.float32 if is_kept else dtype)
    if isinstance(model, PreTrainedModel):
        model.config.dtype = dtype
