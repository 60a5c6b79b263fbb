"""The model families. This module imports none of them, so that the command line's --help stays instant."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple

from ..registration import LIBRARY

if TYPE_CHECKING:
    from diffusers import DiffusionPipeline

    from .family import Family


class TextClasses(NamedTuple):
    """The names of the exports that transformers' Auto classes return."""

    config: str
    model: str
    processor: str


@dataclass(frozen=True)
class FamilyEntry:
    """
    Attributes:
        family: The `Family` subclass, or where to import it from, as "module:Class".
        pipeline_name: The `_class_name` in the model_index.json of a saved pipeline.
        model_type: The `model_type` in the publisher's config.json, if the publisher has a layout of its own.
        exports: The module of each class that the package offers at its top level.
        text_classes: For a family that is also a model of transformers.
    """

    family: "str | type[Family]"
    pipeline_name: str
    model_type: str | None = None
    exports: Mapping[str, str] = field(default_factory=dict)
    text_classes: TextClasses | None = None

    def family_class(self) -> "type[Family]":
        if not isinstance(self.family, str):
            return self.family
        module, _, name = self.family.partition(":")
        return getattr(import_module(module, LIBRARY), name)


FAMILIES = [
    FamilyEntry(
        ".pipelines.hunyuan_image_3.family:HunyuanImage3Family",
        pipeline_name="HunyuanImage3Pipeline",
        model_type="hunyuan_image_3_moe",
        exports={
            "AutoencoderKLHunyuanImage3": ".models.hunyuan_image_3.vae",
            "HunyuanImage3Config": ".models.hunyuan_image_3.config",
            "HunyuanImage3Model": ".models.hunyuan_image_3.model",
            "HunyuanImage3Pipeline": ".pipelines.hunyuan_image_3.pipeline",
            "HunyuanImage3VisionModel": ".models.hunyuan_image_3.vision",
            "HunyuanImage3ForConditionalGeneration": ".pipelines.hunyuan_image_3.text_side",
            "HunyuanImage3Processor": ".pipelines.hunyuan_image_3.text_side",
        },
        text_classes=TextClasses(
            "HunyuanImage3Config", "HunyuanImage3ForConditionalGeneration", "HunyuanImage3Processor"
        ),
    ),
    FamilyEntry(
        ".pipelines.sensenova_u1.family:SenseNovaU1Family",
        pipeline_name="SenseNovaU1Pipeline",
        model_type="neo_chat",
        exports={
            "SenseNovaU1Config": ".models.sensenova_u1.config",
            "SenseNovaU1Model": ".models.sensenova_u1.model",
            "SenseNovaU1Pipeline": ".pipelines.sensenova_u1.pipeline",
            "SenseNovaU1ForConditionalGeneration": ".pipelines.sensenova_u1.text_side",
            "SenseNovaU1Processor": ".pipelines.sensenova_u1.text_side",
        },
        text_classes=TextClasses("SenseNovaU1Config", "SenseNovaU1ForConditionalGeneration", "SenseNovaU1Processor"),
    ),
    # It exports nothing: an exported pipeline is also installed on `diffusers`, where ours would replace its own base.
    FamilyEntry(".pipelines.flux.family:FluxFamily", pipeline_name="FluxPipeline"),
]


def register_family(family: "type[Family]", model_type: str | None = None) -> FamilyEntry:
    """Add a family that is defined outside the package. This is not public yet, and may change."""
    entry = FamilyEntry(family, family.pipeline_class.__name__, model_type)
    for known in FAMILIES:
        if known.pipeline_name == entry.pipeline_name or (model_type and known.model_type == model_type):
            raise ValueError(f"The family of {known.pipeline_name} has that pipeline name or model_type already.")
    FAMILIES.append(entry)
    return entry


def family_of(pipeline: "DiffusionPipeline") -> "Family":
    """The family of a pipeline, bound to it."""
    class_names = {base.__name__ for base in type(pipeline).__mro__}
    for entry in reversed(FAMILIES):  # a later family may build on an earlier one's pipeline
        if entry.pipeline_name in class_names and isinstance(pipeline, entry.family_class().pipeline_class):
            return entry.family_class()(pipeline)
    raise ValueError(f"A {type(pipeline).__name__} is not one of our pipelines. Use UnifiedPipeline.from_pretrained.")
