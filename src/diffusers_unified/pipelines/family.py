"""What a model family tells the loader, the tools and the command line. Shared code never asks which family it has."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import torch
from diffusers import DiffusionPipeline
from torch import nn

from ..checkpoints.hub import Repository
from ..checkpoints.settings import Settings
from ..engine.job import Job
from ..engine.params import GenerationParams, Task, Think
from ..engine.sizes import Size
from ..layers.sharding_plan import ShardingPlan
from ..loading.single_file_layout import SingleFileLayout
from ..loading.source import ModelSource
from ..memory.forecast import Workload
from ..parallel.config import ParallelConfig
from ..parallel.ranks import Ranks
from ..parallel.sharding import Shard
from .system_prompts import OfficialPrompt, UsedSystemPrompt

Pipeline = TypeVar("Pipeline", bound=DiffusionPipeline)
Arguments = dict[str, Any]  # of a pipeline's `__init__`: its components and its defaults

_LARGEST_CALIBRATION_SIDE = 512


@dataclass(frozen=True, kw_only=True)
class CardInfo:
    """What a model card says of a family."""

    licence_metadata: Mapping[str, Any]  # arguments of `ModelCardData`
    licence_notice: str
    tags: tuple[str, ...] = ("image-to-image", "image-text-to-text")  # the Hub's tasks besides text to image
    imports: str = (
        "import diffusers_unified  # tells diffusers about the pipeline class\nfrom diffusers import DiffusionPipeline"
    )
    loader: str = "DiffusionPipeline"  # the class whose `from_pretrained` opens a saved folder


class Family(ABC, Generic[Pipeline]):
    """The class methods open a checkpoint. An instance, from `family_of`, answers for one pipeline.

    The hooks are here and not on the pipeline, where every method would be public for good.

    Attributes:
        name: For messages and cards.
        tasks: What its pipelines can be asked for.
        pipeline_class: Its config has `image_size` and `base_model`, and its main model is `transformer`.
        component_classes: Those that a saved folder may name, besides ours, diffusers' and transformers'.
        config_checks: For a component's class name, a check of its config before anything is built from that.
        single_file: How its single files, such as ComfyUI's, name their tensors, if it has any.
    """

    name: ClassVar[str]
    tasks: ClassVar[frozenset[Task]]
    pipeline_class: ClassVar[type[DiffusionPipeline]]
    card: ClassVar[CardInfo]
    component_classes: ClassVar[tuple[type, ...]] = ()
    config_checks: ClassVar[Mapping[str, Callable[[Settings], None]]] = {}
    single_file: ClassVar[SingleFileLayout | None] = None

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline

    # Opening a checkpoint

    @classmethod
    @abstractmethod
    def open_source(cls, repository: Repository, folder: Path, replacements: Arguments) -> ModelSource:
        """The layout that the folder has. It removes the `replacements` that name a file of weights."""

    @classmethod
    @abstractmethod
    def build(cls, source: ModelSource, replacements: Mapping[str, object]) -> Arguments:
        """The pipeline's arguments, with its models on the meta device. The caller's `replacements` may be left out."""

    @classmethod
    def checkpoint_dtype(cls, source: ModelSource) -> torch.dtype | None:
        """For components whose own config records no dtype."""
        return None

    @classmethod
    def downloadable_prompts(cls, source: ModelSource) -> list[OfficialPrompt]:
        """The official system prompts that belong to the checkpoint."""
        return []

    def check_parallel(self, config: ParallelConfig) -> None:
        """Refuse the kinds of parallelism that mean nothing for this family."""

    @abstractmethod
    def shard(self, model: nn.Module, plan: ShardingPlan, ranks: Ranks) -> Shard:
        """Cut an empty transformer down to this rank's part."""

    # Running

    @abstractmethod
    def create_job(self, params: GenerationParams) -> Job:
        """Check the arguments and fill in the defaults. It needs no weights, so a call can be checked before a load."""

    @property
    def defaults(self) -> Mapping[str, Any]:
        """Has `num_inference_steps` and `guidance_scale`, and `think` if the family can."""
        return self.pipeline.config

    @property
    def default_size(self) -> Size:
        return Size(self.pipeline.config.image_size, self.pipeline.config.image_size)

    @abstractmethod
    def workload(self, size: Size) -> Workload:
        """A typical call that generates one image, for the planner."""

    def calibration_arguments(self) -> dict[str, object]:
        """Those of a cheap call that shows how large the transformer's activations are."""
        side = min(self.pipeline.config.image_size, _LARGEST_CALIBRATION_SIDE)
        return {"height": side, "width": side, "think": False}

    def supports(self, task: Task) -> bool:
        """Whether this checkpoint was trained for it."""
        return task in self.tasks

    # Adapters and saving

    @property
    def is_trainable(self) -> bool:
        return False

    @abstractmethod
    def check_adapter(self, path: str | os.PathLike[str]) -> None:
        """Raise what loading the adapter would raise. It needs no weights."""

    def adapter_defaults(self, file_name: str) -> dict[str, float]:
        """The defaults that an adapter changes while it is on, in a family that has distilled ones."""
        return {}

    def settings_to_save(self) -> dict[str, str | None]:
        """What a saved model_index.json has beyond the pipeline's config."""
        return {}

    def used_system_prompt(self, think: Think, given: str | None = None) -> UsedSystemPrompt | None:
        """The one that an image is made with, in a family that has system prompts."""
        return None
