"""Open a checkpoint as the one model that transformers' `AutoModelForImageTextToText` returns."""

import os
from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path, PurePosixPath
from typing import Any, ClassVar, Self, cast

from safetensors.torch import load_file
from torch import nn
from transformers import GenerationConfig, PreTrainedConfig
from transformers.utils import cached_file

from ..checkpoints.hub import Repository
from ..checkpoints.settings import Settings
from ..loading.empty import empty_from_saved, empty_model, set_dtype
from ..loading.loader import load
from ..loading.options import DeviceMapArgument, DTypeArgument, LoadOptions, MaxMemoryArgument, refuse_unknown_options
from ..loading.source import INDEX_FILE, PublishedSource
from ..memory.forecast import Workload, reserved_bytes
from ..models.unified import UnifiedModel
from ..quantization.config import SVDQUANT
from .loading import fill_pipeline, open_pipeline, with_component_names
from .unified_family import UnifiedFamily

# What transformers' Auto classes and `pipeline` add to the caller's arguments.
_BOOKKEEPING = ("_commit_hash", "_from_auto", "_from_pipeline", "code_revision", "name_or_path")
_OUTPUT_SETTINGS = ("output_hidden_states", "return_dict", "use_cache")
_TYPICAL_CALL = Workload(image_tokens=4096, branches=1)


def take_repository(name: str | os.PathLike[str], options: dict[str, Any]) -> Repository:
    """Removes the Hub's arguments from `options`. The subfolder of a pipeline's transformer leads to the pipeline."""
    for key in _BOOKKEEPING:
        options.pop(key, None)
    repository = Repository.take_from(name, options)
    subfolder = PurePosixPath(repository.subfolder or "")
    if subfolder.name == "transformer":
        parent = replace(repository, subfolder="/".join(subfolder.parts[:-1]) or None)
    elif repository.is_local and not repository.subfolder and Path(name).name == "transformer":
        parent = replace(repository, name=Path(name).parent)
    else:
        return repository
    return parent if (parent.open() / INDEX_FILE).exists() else repository


class StandaloneModel(UnifiedModel):
    """A family's transformer, which holds the other models that it reads images with."""

    family: ClassVar[type[UnifiedFamily]]

    def _take_encoders(self) -> dict[str, nn.Module]:
        """Remove those other models, and return them by their component's name."""
        return {}

    def _hold_encoders(self, components: Mapping[str, nn.Module]) -> None:
        """Make them submodules, under the publisher's names, so that they are moved and saved with the model."""

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: str | os.PathLike[str],
        *,
        dtype: DTypeArgument = None,
        device_map: DeviceMapArgument = None,
        max_memory: MaxMemoryArgument = None,
        **options: Any,
    ) -> Self:
        """Load a publisher's checkpoint, a saved pipeline, or what this model's `save_pretrained` wrote.

        Args:
            pretrained_model_name_or_path: A folder or a Hub id.
            dtype: float32, bfloat16 or float16. By default, the checkpoint's.
            device_map: A device, "auto" to stream what does not fit, or a dict from module names to devices.
            max_memory: The bytes of weights that each device may hold. What does not fit is streamed.
            **options: The Hub's arguments, `config`, `torch_dtype`, `quantization_config`, `parallel_config` and
                `output_loading_info`.

        Returns:
            The model, in evaluation mode.

        Examples:
            >>> model = AutoModelForImageTextToText.from_pretrained("path/to/checkpoint", device_map="auto")
        """
        repository = take_repository(pretrained_model_name_or_path, options)
        config = options.pop("config", None)
        wants_info = options.pop("output_loading_info", False)
        adapter_options = dict(options.pop("adapter_kwargs", None) or {})
        attention = options.pop("attn_implementation", None) or getattr(config, "_attn_implementation", None)
        if attention not in (None, "sdpa", "eager"):
            raise ValueError(f"attn_implementation={attention!r} is not supported: torch's SDPA chooses the kernel.")
        load_options = LoadOptions.take_from(
            dtype, device_map, max_memory, options, options.pop("parallel_config", None)
        )
        refuse_unknown_options(options)

        folder = repository.open()
        model_type = Settings.read(folder / "config.json", optional=True).values.get("model_type")
        if model_type == cls.config_class.model_type and not (folder / INDEX_FILE).exists():
            model = cls._load_saved_model(repository, folder, config, load_options)
        else:
            model = cls._load_from_pipeline(repository, config, load_options)
        model.name_or_path = model.config.name_or_path = os.fspath(pretrained_model_name_or_path)
        if load_options.device is None and load_options.max_memory is None and not load_options.automatic:
            del model.hf_device_map  # or `pipeline` and `Trainer` would not move the model to their device

        if "_adapter_model_path" in adapter_options:
            model._load_saved_adapter(adapter_options)
        if wants_info:  # a checkpoint with any such key has been refused
            info: dict[str, object] = {
                "missing_keys": set(),
                "unexpected_keys": set(),
                "mismatched_keys": set(),
                "error_msgs": [],
            }
            return cast(Self, (model, info))
        return model

    def _load_saved_adapter(self, options: dict[str, Any]) -> None:
        """For an Auto class that was given the folder of a peft adapter."""
        name = os.fspath(options.pop("_adapter_model_path"))
        stored = load_file(cached_file(name, "adapter_model.safetensors", **options))
        # With an older peft, transformers removes this prefix only from modules under `model`, and drops the others.
        tensors = {key.removeprefix("base_model.model."): tensor for key, tensor in stored.items()}
        self.load_adapter(name, adapter_state_dict=tensors, adapter_kwargs=options)

    @classmethod
    def _empty_like(cls, stored: UnifiedModel, given: PreTrainedConfig | None) -> Self:
        """`given` has the changes that the caller asked of `AutoConfig`."""
        config = stored.config
        if given is not None:
            if not isinstance(given, cls.config_class):
                raise TypeError(f"`config` must be a {cls.config_class.__name__}, not {type(given).__name__}.")
            inherited = {field.name for field in fields(PreTrainedConfig)}
            declared = [field.name for field in fields(given) if field.name not in inherited]
            config.update(
                {name: getattr(given, name) for name in (*declared, *_OUTPUT_SETTINGS) if hasattr(given, name)}
            )
        return cast(Self, empty_model(cls, config))

    @classmethod
    def _load_from_pipeline(cls, repository: Repository, config: PreTrainedConfig | None, options: LoadOptions) -> Self:
        empty = open_pipeline(repository, options, expected_class=cls.family.pipeline_class)
        stored = empty.pipeline.transformer
        model = cls._empty_like(stored, config)
        if not isinstance(stored, StandaloneModel):
            model._take_encoders()  # their weights are in the pipeline's other components
        set_dtype(model, stored.config.dtype)
        model.generation_config = stored.generation_config
        empty.pipeline.register_modules(transformer=model)
        fill_pipeline(replace(empty, models={**empty.models, "transformer": model}), options)
        model._hold_encoders(empty.models)
        return model

    @classmethod
    def _load_saved_model(
        cls, repository: Repository, folder: Path, config: PreTrainedConfig | None, options: LoadOptions
    ) -> Self:
        if options.parallel is not None or (options.quantization and options.quantization.format == SVDQUANT):
            raise ValueError("`parallel_config` and SVDQuant need a publisher's checkpoint or a saved pipeline.")
        model = cls._empty_like(empty_from_saved(cls, folder), config)
        generation = Settings.read(folder / "generation_config.json", optional=True)
        model.generation_config = GenerationConfig.from_dict(dict(generation.values))
        models: dict[str, nn.Module] = {"transformer": model, **model._take_encoders()}
        dtype = options.dtype_of("transformer") or model.config.dtype
        for component, part in models.items():
            set_dtype(part, options.dtype_of(component) or dtype)
        if options.module_devices is not None:
            options = replace(options, module_devices=with_component_names(options.module_devices, models))

        source = PublishedSource(repository, folder, {name: cls.family.published_prefixes[name] for name in models})
        activation_bytes = reserved_bytes(model.config, model.dtype.itemsize, _TYPICAL_CALL)
        load(models, source, options, activation_bytes=activation_bytes)
        model._hold_encoders(models)
        return model
