"""The fields that all generating routes take: OpenAI's, vLLM-Omni's, SGLang's, and the pipelines' own arguments."""

import secrets
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveInt,
    model_validator,
)

from ..engine.params import GenerationParams, Task, Think
from ..engine.sampling import SAMPLING_OPTIONS
from .backend import Backend
from .errors import ApiError, over_limit
from .image_writer import ImageWriter
from .options import Limits

Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]
ONE_OR_MANY = BeforeValidator(lambda given: given if isinstance(given, list) else [given])
Scale = Annotated[float, Field(ge=-1000, le=1000)]  # far beyond any use, and far from overflow
Share = Annotated[float, Field(ge=0, le=1)]

_CONTAINERS = ("extra_body", "extra_args", "extra_params")
_SYNONYMS = {
    "cfg_scale": "guidance_scale",
    "img_cfg_scale": "image_guidance_scale",
    "cfg_norm": "guidance_norm",
    "cfg_interval": "guidance_interval",
    "flow_shift": "timestep_shift",
    "max_completion_tokens": "max_tokens",
    "max_new_tokens": "max_tokens",
    "num_outputs_per_prompt": "n",
    "num_images_per_prompt": "n",
}
# Clients send these whether or not the user has asked for anything.
_IGNORED = {"quality", "style", "background", "moderation", "user", "generator_device", "tools"}
_THINK_BY_BOT_TASK: dict[str, Think] = {
    "image": False,
    "vanilla": False,
    "recaption": "recaption",
    "think": True,
    "think_recaption": True,
}


def _zero_if_tiny(temperature: float) -> float:
    """Some clients send 1e-10 for greedy decoding. Dividing the logits by much less would overflow."""
    return temperature if temperature > 1e-6 else 0.0


class Fields(BaseModel):
    """A field that is null is absent, and one that is unknown is refused."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None}


class Lora(Fields):
    name: str
    scale: Scale | None = None


class ImageSettings(Fields):
    """Those that mean nothing to a text."""

    size: Annotated[str, Field(pattern=r"^(auto|[1-9][0-9]{0,4}x[1-9][0-9]{0,4})$")] = "auto"
    height: PositiveInt | None = None
    width: PositiveInt | None = None
    num_inference_steps: PositiveInt | None = None
    guidance_scale: Scale | None = None
    true_cfg_scale: Scale | None = None
    image_guidance_scale: Scale | None = None
    guidance_norm: str | None = None
    guidance_interval: tuple[float, float] | None = None
    timestep_shift: Scale | None = None
    t_eps: float | None = None
    negative_prompt: str | None = None
    strength: float | None = None
    self_correct: bool = False
    output_format: Literal["png", "jpeg", "webp"] = "png"
    output_compression: Annotated[int, Field(ge=0, le=100)] = 100

    @model_validator(mode="after")
    def _read_size(self) -> Self:
        if self.size != "auto":
            width, height = map(int, self.size.split("x"))
            self.width = agreed("width", self.width, width)
            self.height = agreed("height", self.height, height)
        if (self.height is None) != (self.width is None):
            raise ValueError("Give both `height` and `width`, or neither")
        return self

    @property
    def writer(self) -> ImageWriter:
        return ImageWriter(self.output_format, self.output_compression)


class CallFields(ImageSettings):
    model: str = ""
    lora: Annotated[list[Lora], ONE_OR_MANY] = []
    n: Annotated[int, Field(ge=1, le=10)] = 1
    seed: Annotated[list[Seed], ONE_OR_MANY] = Field(default_factory=lambda: [secrets.randbelow(2**32)])
    stream: bool = False

    system_prompt: str | None = None
    use_system_prompt: Literal["None", "custom", "en_unified"] | None = None
    think: bool | Literal["recaption"] | None = None
    bot_task: Literal["image", "vanilla", "recaption", "think", "think_recaption"] | None = None
    max_tokens: PositiveInt | None = None
    do_sample: bool | None = None
    temperature: Annotated[float, Field(ge=0, le=1000), AfterValidator(_zero_if_tiny)] | None = None
    top_p: Share | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: Share | None = None
    repetition_penalty: Annotated[float, Field(ge=0.001, le=1000)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _flatten(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        flat: dict[str, object] = {}
        entries = list(given.items())
        while entries:
            name, value = entries.pop()
            if name in _CONTAINERS and isinstance(value, dict):
                entries += value.items()
            elif name not in _IGNORED:
                own_name = _SYNONYMS.get(name) or name
                flat[own_name] = agreed(own_name, flat.get(own_name), value)
        return {name: value for name, value in flat.items() if value is not None}

    @model_validator(mode="after")
    def _read_hunyuan_names(self) -> Self:
        if self.bot_task is not None:
            self.think = agreed("think", self.think, _THINK_BY_BOT_TASK[self.bot_task])
        if self.use_system_prompt == "None":
            self.system_prompt = agreed("system_prompt", self.system_prompt, "")
        elif self.use_system_prompt and (self.use_system_prompt == "custom") != (self.system_prompt is not None):
            raise ValueError('`system_prompt` goes with `use_system_prompt` "custom". Give both, or only the first')
        return self

    def as_served(self, backend: Backend) -> dict[str, object]:
        """Any name that is not an adapter's means the model itself: clients ask for dall-e-2 unless told otherwise."""
        model = self.model if self.model in backend.adapters else backend.name
        return {"model": model, "seed": self.seed if len(self.seed) > 1 else self.seed[0]}

    def params(self, backend: Backend, task: Task, **inputs: Any) -> GenerationParams:
        """`inputs` are the route's own arguments: the prompt and the images."""
        self._check_limits(backend.limits)
        if len(self.seed) not in (1, self.n):
            raise ApiError(f"There are {len(self.seed)} seeds, but `n` is {self.n}. Give one, or `n`.", param="seed")
        generators = [torch.Generator().manual_seed(seed) for seed in self.seed]
        sampling = self.model_dump(include={*SAMPLING_OPTIONS, "true_cfg_scale"}, exclude_none=True)
        if self.top_k == -1:  # vLLM's way to turn it off
            sampling["top_k"] = 0
        return GenerationParams(
            task=task,
            system_prompt=self.system_prompt,
            generator=generators if len(generators) > 1 else generators[0],
            height=self.height,
            width=self.width,
            num_inference_steps=self.num_inference_steps,
            guidance_scale=self.guidance_scale,
            image_guidance_scale=self.image_guidance_scale,
            negative_prompt=self.negative_prompt or None,
            guidance_norm=self.guidance_norm,
            guidance_interval=self.guidance_interval,
            timestep_shift=self.timestep_shift,
            t_eps=self.t_eps,
            num_images_per_prompt=self.n if task is Task.IMAGE else None,
            self_correct=self.self_correct,
            strength=self.strength,
            think=self.think,
            max_new_tokens=self.max_tokens,
            sampling=sampling,
            adapters=self._adapters(backend),
            **inputs,
        )

    def _check_limits(self, limits: Limits) -> None:
        pixels = (self.height or 0) * (self.width or 0)
        if pixels > limits.pixels:
            raise over_limit(f"The size has {pixels:,} pixels", limits.pixels, "size", "--max-pixels")
        steps = self.num_inference_steps or 0
        if steps > limits.steps:
            raise over_limit(f"`num_inference_steps` is {steps:,}", limits.steps, "num_inference_steps", "--max-steps")
        tokens = self.max_tokens or 0
        if tokens > limits.new_tokens:
            raise over_limit(f"`max_tokens` is {tokens:,}", limits.new_tokens, "max_tokens", "--max-new-tokens")

    def _adapters(self, backend: Backend) -> dict[str, float] | None:
        wanted = [Lora(name=self.model)] if self.model in backend.adapters else []
        scales = {}
        for lora in [*wanted, *self.lora]:
            if lora.name not in backend.adapters:
                raise ApiError(
                    f"No adapter is named {lora.name!r:.80}. The server was started with {list(backend.adapters)}.",
                    param="lora",
                )
            adapter = backend.adapters[lora.name]
            scales[adapter.loaded_as] = adapter.scale if lora.scale is None else lora.scale
        return scales if backend.adapters else None


def agreed(name: str, first: Any, second: Any) -> Any:
    """The value of a field that can be given in two ways."""
    if first is not None and second is not None and first != second:
        raise ValueError(f"`{name:.80}` is given twice, with different values. Remove one of them")
    return second if first is None else first
