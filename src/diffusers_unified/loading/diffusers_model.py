"""A model of diffusers, such as the transformer of any of its pipelines."""

import inspect
import os
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import diffusers
import torch
from accelerate import init_empty_weights
from diffusers import ModelMixin
from transformers.modeling_utils import local_torch_dtype

from ..checkpoints.hub import Repository
from ..checkpoints.matching import check_match
from ..checkpoints.settings import Settings, shown
from ..layers.model_plan import declare_plan, plan_of
from ..memory.borrowing import lend_streamed_weights
from ..memory.forecast import Workload, reserved_bytes
from ..memory.stacked_experts import ParameterSources
from ..quantization.config import SVDQUANT
from ..quantization.stored import adopt_formats, check_quantization, under_parameter_names
from .loader import load
from .options import LoadOptions, refuse_unknown_options
from .source import ModelSource

_TYPICAL_CALL = Workload(image_tokens=8192, branches=2)
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class DiffusersModelSource(ModelSource):
    def component_folder(self, component: str) -> Path:
        return self.folder

    def match(self, component: str, model: ModelMixin) -> ParameterSources:
        adopt_formats(model, self.tensors(component))
        wanted = model.state_dict()
        ignored = model._keys_to_ignore_on_load_unexpected or ()
        stored = {}
        for name, tensor in self.tensors(component).items():
            if name in wanted or not any(re.search(pattern, name) for pattern in ignored):
                stored[name] = tensor
        check_match(wanted, stored, self.folder)
        return under_parameter_names(model, stored)

    def main_dtype(self) -> torch.dtype:
        """The one that most of the weights have. A config of diffusers names none."""
        sizes: Counter[torch.dtype] = Counter()
        for tensor in self.tensors("").values():
            sizes[tensor.dtype] += tensor.nbytes
        return max(_DTYPES, key=lambda dtype: sizes[dtype])


def load_diffusers_model(
    repository: Repository, folder: Path, options: LoadOptions, overrides: Mapping[str, object]
) -> ModelMixin:
    if options.quantization and options.quantization.format == SVDQUANT:
        raise ValueError("Calibration needs a whole pipeline of ours. Quantise this model to int8 or int4.")
    source = DiffusersModelSource(repository, folder)
    settings = source.config()
    check_quantization(settings)
    model_class = _model_class(settings)
    known = inspect.signature(model_class.__init__).parameters
    refuse_unknown_options({name: value for name, value in overrides.items() if name not in known})
    config = {**settings.values, **{name: value for name, value in overrides.items() if name in known}}
    model = _empty_model(model_class, config, options.dtype_of("") or source.main_dtype())
    load({"": model}, source, options, activation_bytes=_activation_bytes(model))
    lend_streamed_weights(model)
    model.register_to_config(_name_or_path=os.fspath(repository.name))
    return model


def _model_class(settings: Settings) -> type[ModelMixin]:
    name = settings.get("_class_name", str)
    model_class = getattr(diffusers, name, None)
    if not isinstance(model_class, type) or not issubclass(model_class, ModelMixin):
        raise ValueError(
            f"{settings.origin} describes a {shown(name)}, which is no model of diffusers {diffusers.__version__}. "
            "A newer diffusers may have it."
        )
    return model_class


def _empty_model(model_class: type[ModelMixin], config: Mapping[str, object], dtype: torch.dtype) -> ModelMixin:
    """With parameters on the meta device, real buffers, and the dtypes that diffusers' own loader gives them."""
    with torch.device("cpu"), init_empty_weights(include_buffers=False), local_torch_dtype(dtype):
        model = model_class.from_config(dict(config))
    kept_in_float32 = set(model._keep_in_fp32_modules or ())
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point():
            tensor.data = tensor.data.to(dtype if kept_in_float32.isdisjoint(name.split(".")) else torch.float32)
    if "quantization_config" in config:
        model.register_to_config(quantization_config=config["quantization_config"])
    declare_plan(model, replace(plan_of(model), stream_embeddings=False, meta_state_dict=True))
    return model.eval()


def _activation_bytes(model: ModelMixin) -> int:
    """Configs of diffusers name their sizes in many ways, so the width is the one that most linear layers take."""
    widths = Counter(module.in_features for module in model.modules() if isinstance(module, torch.nn.Linear))
    width = max(widths, key=lambda size: widths[size], default=0)
    sizes = SimpleNamespace(hidden_size=width, intermediate_size=4 * width)
    return reserved_bytes(sizes, model.dtype.itemsize, _TYPICAL_CALL)
