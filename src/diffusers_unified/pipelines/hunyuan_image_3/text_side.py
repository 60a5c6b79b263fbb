"""HunyuanImage-3.0 as a model and a processor of transformers."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, Self, cast

import torch
from diffusers import DiffusionPipeline
from PIL import Image
from torch import nn
from transformers import PreTrainedTokenizerBase, Siglip2ImageProcessorPil, Siglip2VisionConfig

from ...checkpoints.settings import Settings
from ...engine.arguments import whole_number
from ...engine.params import Think
from ...engine.prefix import Item
from ...engine.sizes import Size
from ...engine.text_codec import TextCodec
from ...models.hunyuan_image_3.config import HunyuanImage3Config, check_processor, check_tower, check_vae
from ...models.hunyuan_image_3.encoders import ImageEncoders
from ...models.hunyuan_image_3.model import HunyuanImage3Model
from ...models.hunyuan_image_3.vae import AutoencoderKLHunyuanImage3
from ...models.hunyuan_image_3.vision import HunyuanImage3VisionModel
from ..processing import PreparedImage, UnifiedProcessor
from ..state import state_of
from ..system_prompts import PromptFinder
from ..text_loading import StandaloneModel
from .family import PROCESSOR_KEYS, TOWER_SIZES, HunyuanImage3Family
from .images import crop_to_bucket
from .system_prompt import UNIFIED, choose_system_prompt
from .template import HunyuanImage3Template, SizeTokens

_TOWER_KEYS = (*TOWER_SIZES, "hidden_act", "layer_norm_eps")
_TURN_MARKERS = re.compile(r"(\n\n(?=User: |Assistant: |\Z)|(?:(?<=\n\n)|(?<=<\|startoftext\|>))(?:User|Assistant): )")
# `HunyuanImage3Template` in Jinja, for tools that render a chat themselves. It has no default system prompt.
_CHAT_TEMPLATE = r"""
{{- "<|startoftext|>" -}}
{%- set opener = "<recaption>" if think == "recaption" else "<think>" if think or enable_thinking else "" -%}
{%- for message in messages if message.role != "system" or message.content -%}
    {%- set is_final_answer = loop.last and message.role == "assistant" -%}
    {{- message.role.title() + ": " if instruct and message.role != "system" -}}
    {{- opener if is_final_answer -}}
    {%- for entry in ([{"text": message.content}] if message.content is string else message.content) -%}
        {%- if entry.type == "image" -%}
            {{- "<image>" -}}
        {%- elif message.role == "assistant" and instruct and "<answer>" not in entry.text -%}
            {{- "<answer>" + entry.text + "</answer>" -}}
        {%- else -%}
            {{- entry.text.strip() if message.role == "system" else entry.text -}}
        {%- endif -%}
    {%- endfor -%}
    {{- "<|endoftext|>" if is_final_answer else "\n\n" if instruct -}}
{%- endfor -%}
{{- ("Assistant: " if instruct else "") + opener if add_generation_prompt -}}
"""


class HunyuanImage3ForConditionalGeneration(StandaloneModel, HunyuanImage3Model):
    """What `AutoModelForImageTextToText` returns: the pipeline's transformer, with `vae` and `vision_model` inside.

    Examples:
        >>> model = HunyuanImage3ForConditionalGeneration.from_pretrained("path/to/checkpoint", device_map="auto")
        >>> model.generate(**inputs, max_new_tokens=100)
    """

    family = HunyuanImage3Family
    config_class = HunyuanImage3Config

    def __init__(self, config: HunyuanImage3Config) -> None:
        super().__init__(config)
        if config.vae_settings is None or config.tower_settings is None:
            return
        vae = Settings(config.vae_settings, "config.json (vae_settings)")
        tower = Settings(config.tower_settings, "config.json (tower_settings)")
        check_vae(vae)
        check_tower(tower)
        tower_config = Siglip2VisionConfig(**{key: tower.values[key] for key in _TOWER_KEYS}, vision_use_head=False)
        self._hold_encoders(
            {
                "vae": AutoencoderKLHunyuanImage3(**AutoencoderKLHunyuanImage3.config_from_published(vae)),
                "image_encoder": HunyuanImage3VisionModel(tower_config),
            }
        )

    def _take_encoders(self) -> dict[str, nn.Module]:
        encoders = self.image_encoders
        if encoders is None:
            return {}
        del self.vae, self.vision_model, self.image_encoders
        return {"vae": encoders.vae, "image_encoder": encoders.tower}

    def _hold_encoders(self, components: Mapping[str, nn.Module]) -> None:
        if "vae" not in components:
            return
        # No gradient reaches them, and distributed training fails on a weight that waits for one.
        self.vae = cast(AutoencoderKLHunyuanImage3, components["vae"].requires_grad_(False))
        self.vision_model = cast(HunyuanImage3VisionModel, components["image_encoder"].requires_grad_(False))
        self.image_encoders = ImageEncoders(self.vae, self.vision_model)
        self.config.vae_settings = {key: value for key, value in self.vae.config.items() if not key.startswith("_")}
        self.config.vae_settings["block_out_channels"] = list(self.vae.config.block_out_channels)
        self.config.tower_settings = {key: getattr(self.vision_model.config, key) for key in _TOWER_KEYS}


class HunyuanImage3Processor(UnifiedProcessor):
    """What `AutoProcessor` returns.

    Args:
        tokenizer: The checkpoint's.
        tower_settings: The arguments of the vision tower's `Siglip2ImageProcessor`.
        image_size: The side of the square that the size buckets are built around.
        cell_size: The pixels a side that one of the VAE's latents covers.
        instruct: False for the base model, whose template has no roles.
        system_prompt: For a chat without a system message, as in the pipeline. None: the official one.

    Examples:
        >>> processor = HunyuanImage3Processor.from_pretrained("tencent/HunyuanImage-3.0-Instruct", system_prompt="")
    """

    family = HunyuanImage3Family
    _image_token = "<img>"

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        *,
        tower_settings: dict | None = None,
        image_size: int = 1024,
        cell_size: int = 16,
        instruct: bool = True,
        system_prompt: str | dict | None = None,
    ) -> None:
        super().__init__(tokenizer, f"{{%- set instruct = {instruct} -%}}{_CHAT_TEMPLATE}")
        given = tower_settings or {}
        check_processor(Settings(given, "`tower_settings`"))
        self.tower_settings = {key: given[key] for key in PROCESSOR_KEYS if key in given}
        self.image_size = whole_number(image_size, "image_size")
        self.cell_size = whole_number(cell_size, "cell_size")
        self.instruct = instruct
        self.system_prompt = system_prompt
        self._prompt_finder = PromptFinder()

    @classmethod
    def _from_pipeline(cls, pipeline: DiffusionPipeline, settings: dict[str, Any]) -> Self:
        defaults = {
            "tokenizer": pipeline.tokenizer,
            "tower_settings": json.loads(pipeline.feature_extractor.to_json_string()),
            "image_size": pipeline.config.image_size,
            "cell_size": pipeline.vae.config.ffactor_spatial,
            "instruct": pipeline.config.sequence_template == "instruct",
            "system_prompt": pipeline.config.system_prompt,
        }
        processor = cls(**{**defaults, **settings})
        processor._prompt_finder = state_of(pipeline).prompt_finder
        return processor

    def save_pretrained(self, save_directory: str | os.PathLike[str], *arguments: Any, **options: Any) -> list[str]:
        """As in transformers. The official system prompt is downloaded now, so that a saved processor never is."""
        if self.system_prompt is None:
            self.system_prompt = self._prompt_finder.find(UNIFIED)
        return super().save_pretrained(save_directory, *arguments, **options)

    def _template(
        self, codec: TextCodec, think: Think, system: str | None, images: Sequence[Sequence[Item]]
    ) -> HunyuanImage3Template:
        if system is None:
            system = choose_system_prompt(self.system_prompt, self._prompt_finder, think)
        sizes = SizeTokens(codec, self.image_size)
        return HunyuanImage3Template(codec, images, system, think, sizes=sizes, instruct=self.instruct)

    def _split_text(self, text: str) -> list[str]:
        return _TURN_MARKERS.split(text)

    def _prepare_image(self, codec: TextCodec, image: Image.Image) -> PreparedImage:
        sizes = SizeTokens(codec, self.image_size)
        cropped = crop_to_bucket(image, sizes)
        with torch.device("cpu"):
            tower = Siglip2ImageProcessorPil(**self.tower_settings)(images=image, return_tensors="pt")
        latents = [self.image_token_id] * (cropped.height * cropped.width // self.cell_size**2)
        features = [self.image_token_id] * tower["pixel_values"].shape[1]
        return PreparedImage(
            opening=sizes.announce(Size(cropped.height, cropped.width)),
            tokens=[self.image_token_id, *latents, codec.control("<joint_img_sep>"), *features],
            closing=[codec.control("<eoi>")],
            resized=cropped,
            inputs={"tower_pixel_values": tower["pixel_values"][0], "tower_shapes": tower["spatial_shapes"]},
        )
