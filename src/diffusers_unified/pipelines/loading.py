"""Open a publisher's checkpoint or a saved folder as a pipeline: find its family, build it empty, and fill it.

This is the part that knows of pipelines. Weights are placed and read by `load`, in the package `loading`.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from diffusers import DiffusionPipeline
from torch import Tensor, nn

from ..checkpoints.builtin import BUILTIN_MODEL as BUILTIN_MODEL
from ..checkpoints.builtin import FIRST_VERSION, version_in
from ..checkpoints.folder import refuse_other_format
from ..checkpoints.hub import Repository
from ..checkpoints.settings import Settings, shown
from ..checkpoints.writing import WORKSPACE
from ..loading.empty import set_dtype
from ..loading.link import weights_location
from ..loading.loader import load
from ..loading.options import LoadOptions, refuse_unknown_options
from ..loading.sharding import Sharding
from ..loading.single_file_source import SingleFiles, SingleFileSource
from ..loading.source import INDEX_FILE, FirstBuiltinSource, ModelSource
from ..lora.builtin_version import set_builtin_version
from ..memory.budget import CPU
from ..memory.device_map import DISK, Place, as_device_map
from ..memory.forecast import reserved_bytes
from ..parallel.devices import rank_budget
from ..quantization.config import QuantizationConfig
from ..quantization.repack_record import has_text_head
from .calibration import calibrate_pipeline
from .constructing import construct, named_arguments
from .family import Family
from .inheritance import record_checkpoint
from .registry import FAMILIES, family_of
from .state import PipelineState, set_state, state_of
from .system_prompts import PromptFinder


@dataclass(frozen=True)
class EmptyPipeline:
    """A pipeline whose models are on the meta device. It can check a call, and be planned, converted or filled."""

    pipeline: DiffusionPipeline
    models: dict[str, nn.Module]  # those that need weights, by component
    source: ModelSource
    replacements: Mapping[str, object]  # the caller's components and defaults


def load_pipeline(
    repository: Repository, options: LoadOptions, replacements: Mapping[str, object] | None = None
) -> DiffusionPipeline:
    return fill_pipeline(open_pipeline(repository, options, replacements), options)


def open_pipeline(
    repository: Repository,
    options: LoadOptions,
    replacements: Mapping[str, object] | None = None,
    expected_class: type | None = None,
) -> EmptyPipeline:
    """From the small files alone."""
    folder = repository.open()
    family = find_family(repository, folder, expected_class)
    pipeline_class = family.pipeline_class
    if expected_class is not None and issubclass(expected_class, pipeline_class):
        pipeline_class = expected_class  # the user's subclass
    elif expected_class is not None and not issubclass(pipeline_class, expected_class):
        raise ValueError(f"{repository.name} is a {family.name} checkpoint. Load it with UnifiedPipeline.")

    replacements = replacements or {}
    accepted = {*named_arguments(family.pipeline_class), *named_arguments(pipeline_class)}
    refuse_unknown_options({name: value for name, value in replacements.items() if name not in accepted})
    given = {name: value for name, value in replacements.items() if name in accepted}
    source = family.open_source(repository, folder, given)
    builtin_version = version_in(repository, folder)
    if builtin_version == FIRST_VERSION:
        source = FirstBuiltinSource(repository, folder)
    built = family.build(source, given)
    location = None if isinstance(repository, SingleFiles) else weights_location(folder / "transformer")
    if location is not None:
        built["base_model"] = location.hub_id  # a saved pipeline's own setting names what it was made from
    pipeline = construct(pipeline_class, family, folder, {**built, **given})
    pipeline.register_to_config(_name_or_path=repository.model_name)

    models = {name: part for name, part in built.items() if isinstance(part, nn.Module) and name not in given}
    checkpoint_dtype = family.checkpoint_dtype(source)
    for component, model in models.items():
        set_dtype(model, options.dtype_of(component) or checkpoint_dtype)
        set_builtin_version(model, builtin_version)

    downloads = {}
    if given.get("system_prompt") is None:
        downloads = {prompt.setting: prompt for prompt in family.downloadable_prompts(source)}
    cache = Repository("", cache_dir=repository.cache_dir, local_files_only=repository.local_files_only)
    set_state(pipeline, PipelineState(folder, prompt_finder=PromptFinder(downloads, cache), location=location))
    if isinstance(repository, SingleFiles):
        source = _single_file_source(repository, source, pipeline, given)
    return EmptyPipeline(pipeline, models, source, replacements)


def _single_file_source(
    repository: SingleFiles, config_source: ModelSource, pipeline: DiffusionPipeline, given: Mapping[str, object]
) -> SingleFileSource:
    if "transformer" in given:
        raise ValueError(f"{repository.model_name} is the transformer. Remove `transformer`, or use from_pretrained.")
    source = SingleFileSource(repository, config_source)
    source.describe_in_config(pipeline.transformer)
    if "think" not in given and not has_text_head(pipeline.transformer):
        pipeline.register_to_config(think=False)
    return source


def fill_pipeline(empty: EmptyPipeline, options: LoadOptions) -> DiffusionPipeline:
    """Download, place and read the weights."""
    _bound_kernel_caches()
    pipeline = empty.pipeline
    transformer = pipeline.transformer
    family = family_of(pipeline)
    workload = family.workload(family.default_size)
    activation_bytes = reserved_bytes(transformer.config, transformer.dtype.itemsize, workload)

    sharding = None
    if options.parallel is not None:
        device = options.device or CPU
        family.check_parallel(options.parallel)
        sharding = Sharding(options.parallel, device, transformer, family.shard)
        local_budget = rank_budget(device, options.max_memory, options.automatic, activation_bytes)
        options = options.with_budget(local_budget)
    if options.module_devices is not None:
        options = replace(options, module_devices=with_component_names(options.module_devices, empty.models))

    plan = load(
        empty.models,
        empty.source,
        options,
        activation_bytes=activation_bytes,
        calibrate=partial(calibrate, empty),
        sharding=sharding,
    )

    if options.automatic or options.device is not None or options.max_memory is not None:
        pipeline.hf_device_map = as_device_map(plan)
    if len(plan.devices) > 1:
        set_state(pipeline, replace(state_of(pipeline), main_device=plan.device))
    if sharding is not None and sharding.ranks.world.rank:
        pipeline.set_progress_bar_config(disable=True)
    if "transformer" in empty.models:
        record_checkpoint(pipeline)
    return pipeline


def _bound_kernel_caches() -> None:
    """On a CPU, oneDNN and torch's wrapper of it each keep the kernels of the last 1,024 shapes of convolution.

    A VAE has dozens for each size of image, so memory would grow for hundreds of calls. Both read this at first use.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "128")


def calibrate(empty: EmptyPipeline, config: QuantizationConfig, options: LoadOptions) -> dict[str, Tensor]:
    """On a second pipeline with the original weights, which are let go afterwards."""
    local = replace(empty.source.repository, name=empty.source.folder, revision=None, subfolder=None)
    return calibrate_pipeline(load_pipeline(local, options, empty.replacements), config)


def is_pipeline(folder: Path) -> bool:
    """Whether the folder is ours to open, rather than a language model of transformers'."""
    if (folder / INDEX_FILE).exists() or not (folder / "config.json").exists():
        return True
    model_type = Settings.read(folder / "config.json").get("model_type", str)
    return any(entry.model_type == model_type for entry in FAMILIES)


def find_family(repository: Repository, folder: Path, subclass: type | None = None) -> type[Family]:
    """From the config, never from the name."""
    if (folder / INDEX_FILE).exists():
        settings = Settings.read(folder / INDEX_FILE)
        key = "_class_name"
        entries = {entry.pipeline_name: entry for entry in FAMILIES}
    elif (folder / "config.json").exists():
        settings = Settings.read(folder / "config.json")
        key = "model_type"
        entries = {entry.model_type: entry for entry in FAMILIES if entry.model_type}
    else:
        refuse_other_format(sorted(folder.glob("*")))
        if (folder / WORKSPACE).exists():
            raise FileNotFoundError(f"The conversion or save into {folder} did not finish. Run the same command again.")
        raise FileNotFoundError(
            f"{repository.name} has neither config.json nor {INDEX_FILE}. Give a checkpoint's folder."
        )
    found = settings.get(key, str)
    if subclass is not None and found == subclass.__name__:  # release 0.1.0 saved a subclass under its own name
        found = next((base.__name__ for base in subclass.__mro__ if base.__name__ in entries), found)
    if found not in entries:
        raise ValueError(
            f"{settings.origin} has the {key} {shown(found)}. Supported are {', '.join(map(repr, entries))}. "
            "Give the top folder of such a checkpoint."
        )
    return entries[found].family_class()


def with_component_names(places: Mapping[str, Place], models: Mapping[str, nn.Module]) -> dict[str, Place]:
    """A map may name the transformer's modules alone. Other components then go to the first device in it."""

    def is_complete(name: str) -> bool:
        return not name or name.partition(".")[0] in models

    named: dict[str, Place] = {}
    if not any(map(is_complete, places)):
        first: Place = next((place for place in places.values() if place != DISK), DISK)
        named = {component: first for component in models if component != "transformer"}
    for name, place in places.items():
        named[name if is_complete(name) else f"transformer.{name}"] = place
    return named
