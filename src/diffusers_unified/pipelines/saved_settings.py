"""Check a saved folder's settings before they reach constructors, ours or the libraries', that trust them."""

import inspect
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from diffusers import ModelMixin, SchedulerMixin
from transformers import ImageProcessingMixin, PreTrainedModel

from ..checkpoints.settings import Settings, shown
from ..engine.limits import MAX_COUNTS, MAX_PIXELS
from ..engine.sampling import read_sampling_defaults
from ..models.config import MAX_LAYERS, CheckedConfig
from ..models.hunyuan_image_3.config import check_processor, check_tower, check_vae

_OWN_CHECKS = {
    "AutoencoderKLHunyuanImage3": check_vae,
    "HunyuanImage3VisionModel": check_tower,
    "Siglip2ImageProcessorPil": check_processor,
    "Siglip2ImageProcessor": check_processor,
}
_LARGEST = 2**20  # of the whole numbers in a library's config
_MOST = {"num_inference_steps": MAX_COUNTS["num_inference_steps"], "image_size": int(MAX_PIXELS**0.5)}


def check_defaults(family: Any, arguments: Mapping[str, Any], replaced: Container[str], origin: str) -> None:
    """`arguments` are those that model_index.json gives for the pipeline's `__init__`, with the components built."""
    settings = Settings(dict(arguments), origin)
    for name, parameter in inspect.signature(family).parameters.items():
        if parameter.default is parameter.empty:
            if name not in replaced and not isinstance(arguments.get(name), parameter.annotation):
                raise ValueError(f"{origin} names no {parameter.annotation.__name__} for {name!r}. Save it again.")
        else:
            settings.check_type(name, parameter.annotation)
            if parameter.annotation is int and name in settings:
                settings.size(name, most=_MOST.get(name, 2**30))
    processor, tower = arguments.get("feature_extractor"), arguments.get("image_encoder")
    if processor is not None and tower is not None and getattr(processor, "patch_size", 0) != tower.config.patch_size:
        raise ValueError(f"{origin}: the feature_extractor and the image_encoder differ in patch_size. Save it again.")
    if "text_sampling" in settings:
        read_sampling_defaults(settings.section("text_sampling"))
    if isinstance(arguments.get("system_prompt"), dict):
        for mode in ("image", "recaption", "think"):
            settings.section("system_prompt").get(mode, str)


@contextmanager
def building(component: Any, folder: Path) -> Iterator[None]:
    """The libraries take any size from a config, and raise errors of all kinds that do not name the file."""
    if issubclass(component, ImageProcessingMixin):
        file = folder / "preprocessor_config.json"
    else:
        file = folder / getattr(component, "config_name", "config.json")
    if not issubclass(getattr(component, "config_class", object), CheckedConfig):
        settings = Settings.read(file)
        _check_numbers(settings)
        if issubclass(component, ModelMixin | SchedulerMixin):
            for name, parameter in inspect.signature(component.__init__).parameters.items():
                settings.check_type(name, parameter.annotation if name in settings or parameter.default else Any)
        elif issubclass(component, PreTrainedModel):
            settings.dtype()
        _OWN_CHECKS.get(component.__name__, lambda _: None)(settings)
    try:
        yield
    except (OSError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, ValueError) and "config.json" in str(error):
            raise
        raise ValueError(
            f"{file} does not describe a {component.__name__} ({shown(str(error))}). Correct it, or download it again."
        ) from error


def _check_numbers(settings: Settings) -> None:
    for key, value in settings.values.items():
        most = MAX_LAYERS if key.endswith(("layers", "layers_per_block")) else _LARGEST
        numbers = value if isinstance(value, list) else [value]
        if len(numbers) > _LARGEST or any(type(number) is int and abs(number) > most for number in numbers):
            raise settings.refusal(key, f"at most {most:,}")
