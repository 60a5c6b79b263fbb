"""The request of /v1/chat/completions."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from ..engine.params import GenerationParams, Task
from .backend import Backend
from .errors import ApiError
from .fields import ONE_OR_MANY, CallFields, Fields, ImageSettings, Seed, agreed
from .image_reader import ImageReader
from .options import ChatImages

# The sizes that SenseNova-U1's own server gives, as (long side, short side).
_PUBLISHED_SIZES = {
    (1, 1): {"1K": (1024, 1024), "1.5K": (1536, 1536), "2K": (2048, 2048)},
    (16, 9): {"1.5K": (2048, 1152), "2K": (2720, 1536)},
    (3, 2): {"1.5K": (1888, 1248), "2K": (2496, 1664)},
    (4, 3): {"1.5K": (1760, 1312), "2K": (2368, 1760)},
    (2, 1): {"1.5K": (2144, 1088), "2K": (2880, 1440)},
    (3, 1): {"1.5K": (2592, 864), "2K": (3456, 1152)},
}
_LOW_DETAIL_SIDE = 512
_INSIDE_PLACEHOLDER = re.compile("(?<=<)(?=image>)")


class ImageUrl(Fields):
    url: str
    detail: Literal["auto", "high", "original", "low"] = "auto"


class ImagePart(Fields):
    type: Literal["image_url"]
    image_url: ImageUrl

    def read(self, images: ImageReader) -> list[dict[str, object]]:
        image = images.read(self.image_url.url, "image_url")
        if self.image_url.detail == "low":
            image.thumbnail((_LOW_DETAIL_SIDE, _LOW_DETAIL_SIDE))
        return [{"type": "image", "image": image}]


class TextPart(Fields):
    type: Literal["text"]
    text: str

    def read(self, images: ImageReader) -> list[dict[str, object]]:
        """Here images have parts of their own, so "<image>" is text. It is cut in two, or it would place one."""
        return [{"type": "text", "text": piece} for piece in _INSIDE_PLACEHOLDER.split(self.text)]


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant"]
    content: list[Annotated[TextPart | ImagePart, Field(discriminator="type")]] = []
    # Clients send an earlier answer back whole. The models were trained to read it without its thought.
    images: list[ImagePart] = []
    reasoning_content: str = ""
    tool_calls: tuple[()] = ()
    annotations: tuple[()] = ()

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: object) -> object:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    def read(self, images: ImageReader) -> list[dict[str, object]]:
        entries = []
        for part in [*self.content, *(image for image in self.images if image not in self.content)]:
            entries += part.read(images)
        return entries


class ImageConfig(Fields):
    """As SenseNova-U1's own client sends it."""

    aspect_ratio: Annotated[str, Field(pattern=r"^[0-9]{1,2}:[0-9]{1,2}$")] | None = None
    image_size: str | None = None
    image_type: Literal["png", "jpeg", "webp"] | None = None
    seed: Seed | None = None
    dynamic_resolution: bool = False  # an edit keeps its input's shape
    height: Annotated[int, Field(ge=-1)] = -1
    width: Annotated[int, Field(ge=-1)] = -1

    def as_fields(self, has_input: bool) -> dict[str, object]:
        seed = None if self.seed is None else [self.seed]
        return {"size": self._size(has_input), "output_format": self.image_type, "seed": seed}

    def _size(self, has_input: bool) -> str | None:
        if (self.width, self.height) != (-1, -1):
            return f"{self.width}x{self.height}"
        if (has_input and self.dynamic_resolution) or not (self.aspect_ratio or self.image_size):
            return None
        across, down = map(int, (self.aspect_ratio or "1:1").split(":"))
        sides = _PUBLISHED_SIZES.get((max(across, down), min(across, down)), {}).get(self.image_size or "2K")
        if sides is None:
            raise ValueError("`image_config` has no size for this `aspect_ratio` and `image_size`. Give `size` instead")
        long, short = sides
        return f"{long}x{short}" if across >= down else f"{short}x{long}"


class TemplateSwitches(Fields):
    enable_thinking: bool | None = None


class StreamOptions(Fields):
    include_usage: bool = False


class TextFormat(Fields):
    type: Literal["text"]


class ChatRequest(CallFields):
    messages: Annotated[list[Message], Field(min_length=1)]
    modalities: Annotated[set[Literal["text", "image"]], Field(min_length=1)] | None = None
    stream_options: StreamOptions = StreamOptions()
    stop: Annotated[list[Annotated[str, Field(min_length=1, max_length=256)]], Field(max_length=16), ONE_OR_MANY] = []
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh"] | None = None
    chat_template_kwargs: TemplateSwitches = TemplateSwitches()
    image_config: ImageConfig | None = None
    max_images: Annotated[int, Field(ge=1, le=10)] | None = None

    # These are taken only at the values that ask for nothing.
    frequency_penalty: Annotated[float, Field(ge=0, le=0)] = 0
    presence_penalty: Annotated[float, Field(ge=0, le=0)] = 0
    logprobs: Literal[False] = False
    store: Literal[False] = False
    response_format: TextFormat | None = None
    tool_choice: Literal["auto", "none"] = "none"
    parallel_tool_calls: bool = False

    @model_validator(mode="after")
    def _read_thinking_switches(self) -> Self:
        self.think = agreed("think", self.think, self.chat_template_kwargs.enable_thinking)
        if self.reasoning_effort is not None:
            self.think = agreed("think", self.think, self.reasoning_effort != "none")
        return self

    @classmethod
    def from_json(cls, body: bytes) -> Self:
        """`image_config` is another way to give fields, so they are validated again with it."""
        request = cls.model_validate_json(body)
        if request.image_config is None:
            return request
        has_input = any(isinstance(part, ImagePart) for message in request.messages for part in message.content)
        given = {name: getattr(request, name) for name in request.model_fields_set}
        return cls.model_validate({**given, "extra_params": request.image_config.as_fields(has_input)})

    def task(self, chat_images: ChatImages) -> Task:
        if self.modalities is None:
            generates = chat_images == "always" or (chat_images == "streamed" and self.stream)
            return Task.IMAGE if generates else Task.TEXT
        if len(self.modalities) == 2:
            return Task.INTERLEAVED
        return Task.IMAGE if "image" in self.modalities else Task.TEXT

    def read(self, backend: Backend, images: ImageReader) -> GenerationParams:
        task = self.task(images.options.chat_images)
        self._refuse_unused(task)
        choices = self.n if task is Task.TEXT else 1
        return self.params(backend, task, prompt=[self._read_messages(images)] * choices, max_images=self.max_images)

    def _refuse_unused(self, task: Task) -> None:
        unused = set() if task is Task.INTERLEAVED else {"max_images"}
        if task is Task.TEXT:
            unused |= {*ImageSettings.model_fields, "image_config"}
        elif task is Task.IMAGE:
            unused.add("stop")
        else:
            unused |= {"strength", "self_correct", "n"} if self.n > 1 else {"strength", "self_correct"}
        for name in sorted(unused & self.model_fields_set):
            raise ApiError(
                f"`{name}` has no effect on an answer of this kind ({task.value}). Remove it, or set `modalities`.",
                param=name,
            )

    def _read_messages(self, images: ImageReader) -> list[dict[str, Any]]:
        """Several system messages in a row become one."""
        messages: list[dict[str, Any]] = []
        for message in self.messages:
            role = "system" if message.role == "developer" else message.role
            if role == "system" and messages and messages[-1]["role"] == "system":
                messages[-1]["content"] += [{"type": "text", "text": "\n\n"}, *message.read(images)]
            else:
                messages.append({"role": role, "content": message.read(images)})
        return messages
