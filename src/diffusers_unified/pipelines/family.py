"""What a family's pipeline supplies to the shared recipes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from ..checkpoints.settings import Settings
from ..engine.diffusion_head import DiffusionHead
from ..engine.guidance import Guidance
from ..engine.prefix import ModelRunner
from ..engine.request import Request, Task
from ..engine.template import PromptTemplate, Size, Think
from ..memory.forecast import Workload
from .system_prompts import OfficialPrompt


@dataclass(frozen=True, kw_only=True)
class Listing:
    """What a model card says of a family."""

    name: str
    licence_metadata: Mapping[str, str]
    licence_notice: str
    tasks: tuple[str, ...] = ("image-to-image", "image-text-to-text")  # besides text to image
    loader: tuple[str, str] = (  # the imports, and the class whose `from_pretrained` opens a saved folder
        "import diffusers_unified  # tells diffusers about the pipeline class\nfrom diffusers import DiffusionPipeline",
        "DiffusionPipeline",
    )


@dataclass(frozen=True, kw_only=True)
class Traits(Listing):
    """The constants of a family."""

    published_model_type: str
    published_prefixes: Mapping[str, str]  # where each component's tensors are in the publisher's checkpoint
    unused_prefixes: tuple[str, ...]
    think_modes: tuple[Think, ...]
    thinking_tokens: int
    answer_tokens: int
    thinks_greedily: bool
    max_images: int
    composites_transparency: bool


@dataclass(frozen=True)
class GuidanceArguments:
    """As the caller gave them."""

    scale: float | None
    image_scale: float | None
    norm: str | None
    interval: Sequence[float] | None

    def resolve(self, default_scale: float, image_scale: float | None, cell: int) -> Guidance:
        scale = default_scale if self.scale is None else self.scale
        norm = "none" if self.norm is None else self.norm
        return Guidance(scale, image_scale, norm, (0.0, 1.0) if self.interval is None else self.interval, cell)


class Family:
    """Each method is overridden by the family's pipeline.

    Its config must also have `num_inference_steps`, `guidance_scale`, `image_size`, `think`, `text_sampling`,
    `base_model` and `format_version`.
    """

    _traits: ClassVar[Traits]

    @classmethod
    def _published_models(cls, config: Settings) -> dict[str, Any]:
        """The models that a publisher's config.json describes, on the meta device."""
        raise NotImplementedError

    @classmethod
    def _published_settings(cls, folder: Path, config: Settings) -> dict[str, Any]:
        """The other arguments of `__init__` for a publisher's checkpoint."""
        raise NotImplementedError

    @classmethod
    def _downloadable_prompts(cls, folder: Path) -> list[OfficialPrompt]:
        """The official system prompts that belong to a publisher's checkpoint."""
        raise NotImplementedError

    @property
    def _cell_size(self) -> int:
        """The pixels a side that one token covers."""
        raise NotImplementedError

    @property
    def _latent_format(self) -> tuple[int, int]:
        """The channels of the latents, and the pixels a side that one of their positions covers."""
        raise NotImplementedError

    def _workload(self, size: Size) -> Workload:
        """A typical call that draws one picture, for the planner."""
        raise NotImplementedError

    def _default_size(self, request: Request) -> Size | None:
        """None leaves the choice to the model."""
        raise NotImplementedError

    def _default_system_prompt(self, task: Task, think: Think) -> str:
        raise NotImplementedError

    def _system_prompt_origin(self, text: str) -> str:
        """Whether a default prompt for images is "official", our "stand-in", the "checkpoint"'s own, or "none"."""
        raise NotImplementedError

    def _check_request(self, request: Request) -> None:
        """Refuse, or warn of, what this checkpoint cannot do."""
        raise NotImplementedError

    def _guidance(self, request: Request, arguments: GuidanceArguments) -> Guidance:
        raise NotImplementedError

    def _layout(self, runner: ModelRunner, request: Request) -> PromptTemplate:
        """Embeds each input picture, once."""
        raise NotImplementedError

    def _canvas(self, runner: ModelRunner, size: Size, arguments: GuidanceArguments) -> DiffusionHead:
        raise NotImplementedError
