"""Open a publisher's checkpoint or a saved folder as a pipeline."""

import inspect
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import transformers
from torch import Tensor, nn

from ..checkpoints.folder import HeaderReader, Tensors, list_tensors, refuse_other_format
from ..checkpoints.header import read_header
from ..checkpoints.hub import Repository
from ..checkpoints.settings import Settings, shown
from ..engine.template import Size
from ..loading.component import (
    INDEX_FILE,
    checked_tensors,
    empty_from_saved,
    refuse_unknown_options,
    resolve_dtype,
    set_dtype,
    take_quantizer,
)
from ..memory.device_map import DISK, as_device_map
from ..memory.forecast import reserved_bytes
from ..memory.placement import Only, place, plan_before_download, plan_placement
from ..memory.units import Unit, list_units
from ..quantization.config import QuantizationConfig
from ..quantization.packing import WeightQuantizer
from ..quantization.stored import check_quantization
from ..registration import LIBRARY
from .calibration import calibrate_pipeline
from .saved_settings import building, check_defaults
from .division import Sharding
from .system_prompts import PromptFinder

FORMAT_VERSION = 1
BUILTIN_MODEL = Path(__file__).parents[1] / "builtin_model"


@dataclass(frozen=True)
class Blueprint:
    """A pipeline whose models are on the meta device, from the small files of a folder."""

    pipeline: Any
    folder: Path
    models: dict[str, nn.Module]  # those that still need weights
    published: bool

    def __post_init__(self) -> None:
        self.pipeline._folder = self.folder

    @property
    def weight_folders(self) -> list[Path]:
        return [self.folder] if self.published else [self.folder / name for name in self.models]

    def set_dtype(self, dtype: Any) -> None:
        """As in diffusers, a dict has a dtype for each component, and a "default"."""
        for component, model in self.models.items():
            own = dtype.get(component, dtype.get("default")) if isinstance(dtype, dict) else dtype
            set_dtype(model, resolve_dtype(own))

    def list_units(
        self,
        read: HeaderReader = read_header,
        quantizer: WeightQuantizer | None = None,
        sharding: Sharding | None = None,
    ) -> list[Unit]:
        """It fits the models to the tensors' formats, so call it once, after `set_dtype`."""
        tensors = self.list_tensors(read)
        if sharding:
            tensors["transformer"] = sharding.divide(self.models["transformer"], tensors["transformer"])
        if quantizer:
            if "transformer" not in self.models:
                raise ValueError("A `transformer` that is passed in cannot be quantised. Leave one of the two out.")
            tensors["transformer"] = quantizer.prepare(
                self.models["transformer"], tensors["transformer"], "transformer"
            )
        return [unit for name, model in self.models.items() for unit in list_units(model, tensors[name], name)]

    def list_tensors(self, read: HeaderReader = read_header) -> dict[str, Tensors]:
        """Each model's tensors under its own names, after a check of every file, name and shape."""
        if not self.published:
            folders = {name: self.folder / name for name in self.models}
            return {n: checked_tensors(self.models[n], list_tensors(own, read), own) for n, own in folders.items()}
        traits = self.pipeline._traits
        prefixes = traits.published_prefixes
        stored: dict[str, Tensors] = {component: {} for component in prefixes}
        for name, tensor in list_tensors(self.folder, read).items():
            if not name.startswith(traits.unused_prefixes):
                stored[_owner(name, prefixes)][name] = tensor
        return {c: checked_tensors(model, stored[c], self.folder, prefixes[c]) for c, model in self.models.items()}


def _owner(tensor_name: str, prefixes: dict[str, str]) -> str:
    return max((c for c, prefix in prefixes.items() if tensor_name.startswith(prefix)), key=lambda c: len(prefixes[c]))


def load_pipeline(
    base: type,
    name: str | os.PathLike[str] | None,
    dtype: Any,
    device_map: Any,
    max_memory: Any,
    options: dict[str, Any],
    check: Callable[[Any], None] | None = None,
) -> Any:
    """`check` gets the pipeline before its weights are downloaded or read."""
    source = Repository.take_from(BUILTIN_MODEL if name is None else name, options)
    torch_dtype = options.pop("torch_dtype", None)
    dtype, quantizer = torch_dtype if dtype is None else dtype, take_quantizer(options)
    parallel_config = options.pop("parallel_config", None)

    def read_empty() -> Blueprint:
        empty = read_blueprint(source, options, base)
        empty.set_dtype(dtype)
        return empty

    blueprint = read_empty()
    pipeline, transformer = blueprint.pipeline, blueprint.pipeline.transformer
    if check:
        check(pipeline)
    workload = pipeline._workload(Size(pipeline.config.image_size, pipeline.config.image_size))
    reserve = reserved_bytes(transformer.config, transformer.dtype.itemsize, workload)
    sharding = None if parallel_config is None else Sharding(parallel_config, pipeline, device_map, max_memory)
    if sharding:
        device_map, max_memory = sharding.placement(reserve)
    named_map = _with_component_names(device_map, blueprint.models)
    if source.lacks_weights(blueprint.weight_folders):
        trial = partial(read_empty().list_units, source.header_reader(blueprint.folder))
        plan_before_download(
            lambda: trial(quantizer and WeightQuantizer(quantizer.config), sharding), named_map, max_memory, reserve
        )
    source.fetch_weights(blueprint.folder, blueprint.weight_folders)
    units = blueprint.list_units(quantizer=quantizer, sharding=sharding)
    plan = plan_placement(units, named_map, max_memory, reserve)
    if quantizer and quantizer.calibrates:
        reload = options | {"cache_dir": source.cache_dir, "local_files_only": source.local_files_only}
        quantizer.activation_scales = calibrate(
            blueprint.folder, quantizer.config, dtype, max_memory, Only(plan.device), reload
        )
        quantizer.activation_scales = (
            sharding.local_scales(quantizer.activation_scales) if sharding else quantizer.activation_scales
        )
    place(blueprint.models, units, plan, quantizer.fill if quantizer else None)
    if device_map is not None or max_memory is not None:
        pipeline.hf_device_map = as_device_map(plan)
    if len({plan.device, *plan.resident.values()}) > 1:
        pipeline._main_device = plan.device
    if sharding:
        sharding.finish()
    return pipeline


def calibrate(
    folder: Path,
    config: QuantizationConfig,
    dtype: Any,
    max_memory: Any,
    device_map: Any = "auto",
    replacements: Any = (),
) -> dict[str, Tensor]:
    """On the original weights, which are let go afterwards."""
    return calibrate_pipeline(load_pipeline(object, folder, dtype, device_map, max_memory, dict(replacements)), config)


def _with_component_names(device_map: Any, models: dict[str, nn.Module]) -> Any:
    """A map may name the transformer's modules alone. Other components then go to the first device in it."""
    if not isinstance(device_map, Mapping):
        return device_map
    if any(name.partition(".")[0] in models for name in device_map) or "" in device_map:
        named = {}
    else:
        first = next((device for device in device_map.values() if device != DISK), DISK)
        named = {component: first for component in models if component != "transformer"}
    for name, device in device_map.items():
        named[name if not name or name.partition(".")[0] in models else f"transformer.{name}"] = device
    return named


def is_pipeline(folder: Path) -> bool:
    """Whether the folder is ours to open, rather than a language model of transformers'."""
    if (folder / INDEX_FILE).exists() or not (folder / "config.json").exists():
        return True
    model_type = Settings.read(folder / "config.json").get("model_type", str)
    return any(family._traits.published_model_type == model_type for family in _families())


def _families() -> list[Any]:
    package = sys.modules[LIBRARY]
    pipelines = [getattr(package, name) for name in package.__all__ if name.endswith("Pipeline")]
    return [pipeline for pipeline in pipelines if hasattr(pipeline, "_traits")]


def read_blueprint(source: Repository, replacements: dict[str, Any] | None = None, base: type = object) -> Blueprint:
    """The family comes from the config, never from the name."""
    folder, replacements = source.open(), replacements or {}
    published = not (folder / INDEX_FILE).exists()
    if published and not (folder / "config.json").exists():
        refuse_other_format(sorted(folder.glob("*")))
        if (folder / ".partial").exists():
            raise FileNotFoundError(f"The conversion into {folder} did not finish. Run the same command again.")
        raise FileNotFoundError(f"{source.name} has neither config.json nor {INDEX_FILE}. Give a checkpoint's folder.")
    settings = Settings.read(folder / ("config.json" if published else INDEX_FILE))
    if settings.values.get("_class_name") == "FluxPipeline":
        if hasattr(base, "_traits"):
            raise ValueError(f"{source.name} is a FLUX.1 checkpoint. Load it with UnifiedPipeline.")
        from .flux.loading import read_flux_blueprint  # it builds on this module

        return read_flux_blueprint(source, folder, settings, replacements)
    if isinstance(replacements.get("transformer"), str | os.PathLike):
        raise ValueError(f"A Nunchaku file replaces the transformer of FLUX.1, which {source.name} is not.")
    family = _find_family(settings, published)
    if not issubclass(family, base):
        raise ValueError(f"{source.name} is a {family._traits.name} checkpoint. Load it with UnifiedPipeline.")

    accepted = set(inspect.signature(family).parameters)
    refuse_unknown_options({name: value for name, value in replacements.items() if name not in accepted})
    if published:
        check_quantization(settings)
        arguments = family._published_models(settings) | family._published_settings(folder, settings)
        arguments["base_model"] = None if source.is_local else os.fspath(source.name)
    else:
        check_format_version(settings.size("format_version"))
        arguments = {
            name: saved_component(folder / name, value) if isinstance(value, list) else value
            for name, value in settings.values.items()
            if name in accepted and name not in replacements
        }
        check_defaults(family, arguments, replacements, settings.origin)
    models = {
        name: part for name, part in arguments.items() if isinstance(part, nn.Module) and name not in replacements
    }
    pipeline = family(**{**arguments, **{name: value for name, value in replacements.items() if name in accepted}})
    pipeline.register_to_config(_name_or_path=os.fspath(source.name))
    if published and replacements.get("system_prompt") is None:
        downloads = {prompt.setting: prompt for prompt in family._downloadable_prompts(folder)}
        pipeline._prompt_finder = PromptFinder(downloads, source)
    return Blueprint(pipeline, folder, models, published)


def check_format_version(version: int) -> None:
    if version > FORMAT_VERSION:
        raise ValueError(
            f"This pipeline was saved in format {version}, but this diffusers-unified reads up to {FORMAT_VERSION}. "
            "Upgrade diffusers-unified."
        )


def load_tokenizer(tokenizer_class: Any, folder: Path) -> Any:
    """transformers would make an empty tokenizer from a folder that lacks the files."""
    has_pair = all((folder / name).exists() for name in ("vocab.json", "merges.txt"))
    if not (folder / "tokenizer.json").exists() and not has_pair:
        raise FileNotFoundError(f"{folder} has neither tokenizer.json nor vocab.json and merges.txt. Download them.")
    try:
        return tokenizer_class.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises plain Exception
        raise ValueError(f"The tokenizer files in {folder} cannot be read ({error}). Download them again.") from error


def _find_family(settings: Settings, published: bool) -> Any:
    by_name = {family._traits.published_model_type if published else family.__name__: family for family in _families()}
    key = "model_type" if published else "_class_name"
    found = settings.get(key, str)
    if found not in by_name:
        raise ValueError(
            f"{settings.origin} has the {key} {shown(found)}. Supported are {', '.join(map(repr, by_name))}. "
            "Give the top folder of such a checkpoint."
        )
    return by_name[found]


def saved_component(folder: Path, entry: list[Any]) -> Any:
    # Only these libraries: a folder must not choose what gets imported.
    libraries = {LIBRARY: sys.modules[LIBRARY], "diffusers": diffusers, "transformers": transformers}
    library, class_name = map(str, entry) if len(entry) == 2 else ("", "")
    component: Any = getattr(libraries[library], class_name, None) if library in libraries else None
    is_class = isinstance(component, type)
    if is_class and issubclass(component, diffusers.ModelMixin | transformers.PreTrainedModel):
        with building(component, folder):
            return empty_from_saved(component, folder)
    if is_class and issubclass(component, transformers.PreTrainedTokenizerBase):
        return load_tokenizer(component, folder)
    if is_class and issubclass(component, transformers.ImageProcessingMixin):
        with building(component, folder):
            return component.from_pretrained(folder)
    if is_class and issubclass(component, diffusers.SchedulerMixin):
        with building(component, folder):
            return component.from_config(Settings.read(folder / component.config_name).values)
    raise ValueError(
        f"{folder.parent / INDEX_FILE} names {shown(entry)} for {folder.name}, which is not a known component."
    )
