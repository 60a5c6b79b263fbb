"""SenseNova-U1 as a model and a processor of transformers."""

from collections.abc import Sequence
from typing import Any, Self

from diffusers import DiffusionPipeline
from PIL import Image
from transformers import PreTrainedTokenizerBase

from ...engine.arguments import whole_number
from ...engine.params import Think
from ...engine.prefix import Item
from ...engine.text_codec import TextCodec
from ...models.sensenova_u1.model import SenseNovaU1Model
from ..processing import PreparedImage, UnifiedProcessor
from ..text_loading import StandaloneModel
from .family import SenseNovaU1Family
from .images import fit_image
from .template import SenseNovaU1Template

# `SenseNovaU1Template` in Jinja, for tools that render a chat themselves.
_CHAT_TEMPLATE = r"""
{%- set no_thinking = "" if think or enable_thinking else "<think>\n\n</think>\n\n" -%}
{%- for message in messages if message.role != "system" or message.content -%}
    {{- "<|im_start|>" + message.role + "\n" -}}
    {{- no_thinking if loop.last and message.role == "assistant" -}}
    {%- if message.content is string -%}
        {{- message.content -}}
    {%- else -%}
        {%- for entry in message.content -%}
            {{- "<image>\n" if entry.type == "image" else entry.text -}}
        {%- endfor -%}
    {%- endif -%}
    {{- "<|im_end|>\n" -}}
{%- endfor -%}
{{- "<|im_start|>assistant\n" + no_thinking if add_generation_prompt -}}
"""


class SenseNovaU1ForConditionalGeneration(StandaloneModel, SenseNovaU1Model):
    """What `AutoModelForImageTextToText` returns: the pipeline's transformer, from any kind of checkpoint.

    Examples:
        >>> model = SenseNovaU1ForConditionalGeneration.from_pretrained("path/to/checkpoint", device_map="auto")
        >>> model.generate(**inputs, max_new_tokens=100)
    """

    family = SenseNovaU1Family
    config_class = SenseNovaU1Model.config_class


class SenseNovaU1Processor(UnifiedProcessor):
    """What `AutoProcessor` returns.

    Args:
        tokenizer: The checkpoint's.
        cell_size: The pixels a side that one token covers.
        min_pixels: The least area of an image. A smaller one is enlarged.
        max_pixels: The largest area of an image. A larger one is scaled down.

    Examples:
        >>> processor = SenseNovaU1Processor.from_pretrained("path/to/checkpoint", max_pixels=1024**2)
    """

    family = SenseNovaU1Family
    _turn_end = "\n"
    _image_token = "<IMG_CONTEXT>"

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        *,
        cell_size: int = 32,
        min_pixels: int = 256**2,
        max_pixels: int = 2048**2,
    ) -> None:
        super().__init__(tokenizer, _CHAT_TEMPLATE)
        self.cell_size = whole_number(cell_size, "cell_size")
        self.min_pixels = whole_number(min_pixels, "min_pixels")
        self.max_pixels = whole_number(max_pixels, "max_pixels")

    @classmethod
    def _from_pipeline(cls, pipeline: DiffusionPipeline, settings: dict[str, Any]) -> Self:
        defaults = {
            "tokenizer": pipeline.tokenizer,
            "cell_size": pipeline.transformer.config.cell_size,
            "min_pixels": pipeline.config.min_question_pixels,
            "max_pixels": pipeline.config.max_input_pixels,
        }
        return cls(**{**defaults, **settings})

    def _template(
        self, codec: TextCodec, think: Think, system: str | None, images: Sequence[Sequence[Item]]
    ) -> SenseNovaU1Template:
        return SenseNovaU1Template(codec, images, system or "", think)

    def _prepare_image(self, codec: TextCodec, image: Image.Image) -> PreparedImage:
        resized = fit_image(image, self.cell_size, min(self.min_pixels, self.max_pixels), self.max_pixels)
        tokens = [self.image_token_id] * (resized.height * resized.width // self.cell_size**2)
        return PreparedImage([codec.control("<img>")], tokens, [codec.control("</img>")], resized, {})
