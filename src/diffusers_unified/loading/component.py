"""Build a model without weights, and load it from a verified checkpoint."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.initialization import no_init_weights

from ..checkpoints.folder import Tensors, list_tensors
from ..checkpoints.hub import Repository
from ..checkpoints.matching import check_match
from ..checkpoints.settings import Settings
from ..memory.budget import Budget, parse_device
from ..memory.forecast import Workload, reserved_bytes
from ..memory.placement import AUTOMATIC, place, plan_placement
from ..memory.plan import plan_from_budget
from ..memory.units import Unit, list_units
from ..quantization.config import as_config
from ..quantization.layers import stored_names
from ..quantization.packing import WeightQuantizer
from ..quantization.stored import adopt_formats, check_quantization, under_parameter_names
from ..registration import LIBRARY
from .sharing import share_of

INDEX_FILE = "model_index.json"
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
# Arguments of the libraries' loaders that ask for what we always do, or that only matter for what we never do.
_MOOT_OPTIONS = (
    "disable_mmap",
    "low_cpu_mem_usage",
    "offload_folder",
    "offload_state_dict",
    "trust_remote_code",
    "use_safetensors",
)
_OPTIONS_IF_UNSET = ("use_flashpack", "variant")


class CheckedLoading:
    """A `from_pretrained` that checks every file first, and never leaves random weights."""

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: str | os.PathLike[str],
        *,
        dtype: torch.dtype | str | None = None,
        device_map: Any = None,
        max_memory: Any = None,
        **options: Any,
    ) -> Any:
        """Load one component of a saved pipeline."""
        source = Repository.take_from(pretrained_model_name_or_path, options)
        dtype = resolve_dtype(dtype, options.pop("torch_dtype", None))
        quantizer = take_quantizer(options)
        refuse_unknown_options(options)
        if quantizer and quantizer.calibrates:
            raise ValueError("Calibration needs the whole pipeline. Use UnifiedPipeline.from_pretrained.")
        folder = source.open()
        model = empty_from_saved(cls, folder)
        source.fetch_weights(folder, [folder])
        units = _checked_units(model, folder, dtype, quantizer)
        if max_memory is not None and not isinstance(device_map, Mapping) and (others := _siblings(folder, dtype)):
            device = None if device_map in (None, *AUTOMATIC) else parse_device(device_map)
            budget = share_of(folder.name, {**others, folder.name: units}, Budget.given(max_memory, device))
            plan = plan_from_budget(units, budget)
        else:
            activations = reserved_bytes(model.config, model.dtype.itemsize, Workload(4096, branches=2))
            plan = plan_placement(units, device_map, max_memory, activations)
        place({"": model}, units, plan, quantizer.fill if quantizer else None)
        return model


def take_quantizer(options: dict[str, Any]) -> WeightQuantizer | None:
    """Removes `quantization_config` from a loader's `options`."""
    config = as_config(options.pop("quantization_config", None))
    return None if config is None else WeightQuantizer(config, options.get("offload_folder"))


def checked_tensors(model: nn.Module, stored: Tensors, origin: Path, prefix: str = "") -> Tensors:
    """The tensors under the names of the model's parameters. Its layers take the formats that they are stored in."""
    own = {name.removeprefix(prefix): tensor for name, tensor in stored.items()}
    adopt_formats(model, own)
    names = stored_names(model)
    check_match({prefix + names.get(name, name): p for name, p in model.named_parameters()}, stored, origin)
    return under_parameter_names(model, own)


def _checked_units(
    model: Any, folder: Path, dtype: torch.dtype | None, quantizer: WeightQuantizer | None = None
) -> list[Unit]:
    set_dtype(model, dtype)
    tensors = checked_tensors(model, list_tensors(folder), folder)
    return list_units(model, quantizer.prepare(model, tensors) if quantizer else tensors)


def _siblings(folder: Path, dtype: torch.dtype | None) -> dict[str, list[Unit]]:
    """The other models of the saved pipeline that `folder` is part of."""
    index = Settings.read(folder.parent / INDEX_FILE, optional=True).values
    siblings = {}
    for name, entry in index.items() if folder.name in index else ():
        if name.isidentifier() and name != folder.name and isinstance(entry, list) and entry[:1] == [LIBRARY]:
            model = empty_from_saved(getattr(sys.modules[LIBRARY], entry[1]), folder.parent / name)
            siblings[name] = _checked_units(model, folder.parent / name, dtype)
    return siblings


def resolve_dtype(dtype: Any, torch_dtype: Any = None) -> torch.dtype | None:
    """None stands for the checkpoint's own."""
    dtype = torch_dtype if dtype is None else dtype
    resolved: Any = _DTYPES.get(dtype, dtype) if isinstance(dtype, str) else dtype
    if resolved not in (None, "auto", *_DTYPES.values()):
        raise ValueError(f"`dtype` is {dtype!r}. Use one of {', '.join(_DTYPES)}, or None for the checkpoint's own.")
    return None if resolved == "auto" else resolved


def refuse_unknown_options(options: dict[str, Any]) -> None:
    for name, value in options.items():
        if name not in _MOOT_OPTIONS and (value or name not in _OPTIONS_IF_UNSET):
            raise TypeError(
                f"from_pretrained() does not support the argument {name!r}. Check its spelling, or remove it."
            )


def empty_model(model_class: Any, config: Any) -> Any:
    """The model on the meta device, in evaluation mode."""
    with torch.device("meta"), no_init_weights():
        return (
            model_class(config) if issubclass(model_class, PreTrainedModel) else model_class.from_config(config)
        ).eval()


def empty_from_saved(model_class: Any, folder: Path) -> Any:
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


def set_dtype(model: nn.Module, dtype: torch.dtype | None) -> None:
    """Give an empty model the dtype asked for, or else its config's, except in modules that it keeps in float32."""
    own: Any = model.config
    dtype = dtype or resolve_dtype(getattr(own, "dtype", None)) or torch.float32
    kept = set(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    if dtype == torch.float16:
        kept.update(getattr(model, "_keep_in_fp32_modules", None) or ())
    for name, parameter in model.named_parameters():
        parameter.data = parameter.data.to(torch.float32 if kept.intersection(name.split(".")) else dtype)
    if isinstance(model, PreTrainedModel):
        own.dtype = dtype
