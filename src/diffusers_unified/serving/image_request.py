"""The requests of /v1/images/generations and /v1/images/edits."""

import json
import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from PIL import Image, ImageOps
from pydantic import Field, StrictBytes, StrictStr, model_validator

from ..engine.params import GenerationParams, Task
from .backend import Backend
from .errors import ApiError
from .fields import CallFields
from .image_reader import ImageReader

_Source = StrictBytes | StrictStr  # a file's content, or a URL
_INDEXED_NAME = re.compile(r"(\w+)\[(\w*)\]")
_LISTS = ("image", "url")
_STRUCTURED = ("lora", "seed", "cfg_interval", "guidance_interval", "extra_body", "extra_args", "extra_params")


class GenerationRequest(CallFields):
    prompt: str
    response_format: Literal["b64_json", "url"] = "b64_json"  # a URL would be state that other copies lack
    partial_images: Annotated[int, Field(ge=0, le=3)] = 0

    @model_validator(mode="after")
    def _check_partial_images(self) -> Self:
        if self.partial_images and (not self.stream or self.n > 1):
            raise ValueError("`partial_images` are those of one streamed image. Set `stream`, and remove `n`")
        return self

    def read(self, backend: Backend, images: ImageReader) -> GenerationParams:
        return self.params(backend, Task.IMAGE, prompt=self.prompt)


class EditRequest(GenerationRequest):
    image: list[_Source] = []
    url: list[str] = []
    mask: _Source | None = None  # OpenAI's: what is transparent may change
    mask_image: _Source | None = None  # the pipeline's: what is white may change
    edit: bool | None = None

    @classmethod
    def from_form(cls, entries: Iterable[tuple[str, str | bytes]]) -> Self:
        """A list repeats `name[]`. An object is written `name[key]`, as OpenAI's client does, or as JSON."""
        given: dict[str, Any] = {}
        for written, value in entries:
            indexed = _INDEXED_NAME.fullmatch(written)
            name, key = indexed.groups() if indexed else (written, None)
            if key and isinstance(given.setdefault(name, {}), dict):
                given[name][key] = value
            elif (key == "" or name in _LISTS) and isinstance(given.setdefault(name, []), list):
                given[name].append(value)
            elif name in given:
                raise ValueError(f"`{name:.80}` is given twice. Remove one of them.")
            else:
                given[name] = _from_json(name, value) if name in _STRUCTURED else value
        return cls.model_validate(given)

    def read(self, backend: Backend, images: ImageReader) -> GenerationParams:
        inputs = [images.read(source, "image") for source in self.image]
        inputs += [images.read(url, "url") for url in self.url]
        if not inputs:
            raise ApiError("An edit needs an image. Send a file as `image`.", param="image")
        mask = self._read_mask(images, inputs[0])
        return self.params(backend, Task.IMAGE, prompt=self.prompt, image=inputs, mask_image=mask, edit=self.edit)

    def _read_mask(self, images: ImageReader, first: Image.Image) -> Image.Image | None:
        if self.mask is None:
            return None if self.mask_image is None else images.read(self.mask_image, "mask_image")
        if self.mask_image is not None:
            raise ApiError("There is both a `mask` and a `mask_image`. Remove one of them.", param="mask")
        mask = images.read(self.mask, "mask")
        if not mask.has_transparency_data:
            raise ApiError(
                "`mask` has no transparency to mark what may change. Send one in black and white as `mask_image`.",
                param="mask",
            )
        if mask.size != first.size:
            raise ApiError(
                f"`mask` is {mask.width}x{mask.height}. Give it the first image's size, {first.width}x{first.height}.",
                param="mask",
            )
        return ImageOps.invert(mask.convert("RGBA").getchannel("A"))


def _from_json(name: str, text: str | bytes) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise ApiError(f"`{name}` is not valid JSON.", param=name) from None
