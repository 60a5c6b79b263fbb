"""The HunyuanImage-3.0 pipeline."""

from pathlib import Path
from typing import Any

from diffusers import FlowMatchEulerDiscreteScheduler, SchedulerMixin
from transformers import (
    ImageProcessingMixin,
    PreTrainedTokenizerBase,
    PreTrainedTokenizerFast,
    Siglip2ImageProcessorPil,
    Siglip2VisionConfig,
)

from ...checkpoints.settings import Settings
from ...engine.arguments import real_number, warn
from ...engine.guidance import Guidance
from ...engine.prefix import ModelRunner
from ...engine.request import Request, Task
from ...engine.sampling import read_sampling_defaults
from ...engine.template import Size, Think
from ...engine.text_codec import TextCodec
from ...loading.component import empty_model
from ...memory.forecast import Workload
from ...models.hunyuan_image_3.config import HunyuanImage3Config
from ...models.hunyuan_image_3.model import HunyuanImage3Model
from ...models.hunyuan_image_3.vae import AutoencoderKLHunyuanImage3
from ...models.hunyuan_image_3.vision import HunyuanImage3VisionModel
from ..family import GuidanceArguments, Traits
from ..loading import FORMAT_VERSION, check_format_version, load_tokenizer
from ..objective import Memoize, recompute
from ..system_prompts import OfficialPrompt
from ..unified import UnifiedPipeline
from . import system_prompt as system_prompts
from .diffusion_head import HunyuanImage3Head
from .images import ImageEncoder
from .objective import HunyuanImage3Objective
from .template import HunyuanImage3Template, SizeTokens

_THINK_BY_TASK = {"think_recaption": True, "think": True, "recaption": "recaption"}
_TOWER_SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_hidden_layers",
    "num_patches",
    "patch_size",
)
_PROCESSOR_KEYS = ("image_mean", "image_std", "max_num_patches", "patch_size", "resample", "rescale_factor")


class HunyuanImage3Pipeline(UnifiedPipeline):
    """HunyuanImage-3.0 base, Instruct and Distil. The arguments after the components are defaults, and are saved.

    Args:
        image_size: The side of the square that the size buckets are built around.
        sequence_template: "pretrain" for the base model, "instruct" for the others.
        system_prompt: A text, or one for each of "image", "recaption" and "think". None: the official one.
    """

    model_cpu_offload_seq = "image_encoder->transformer->vae"
    _objective = HunyuanImage3Objective
    _traits = Traits(
        name="HunyuanImage-3.0",
        published_model_type="hunyuan_image_3_moe",
        published_prefixes={"transformer": "", "vae": "vae.", "image_encoder": "vision_model."},
        unused_prefixes=("vision_model.head.",),
        think_modes=(False, True, "recaption"),
        thinking_tokens=2048,
        answer_tokens=2048,
        thinks_greedily=False,
        max_images=3,
        composites_transparency=False,
        licence_metadata={
            "license": "other",
            "license_name": "tencent-hunyuan-community",
            "license_link": "https://huggingface.co/tencent/HunyuanImage-3.0/blob/main/LICENSE",
        },
        licence_notice=(
            "The weights are under the Tencent Hunyuan Community License. It does not allow their use in the European "
            "Union, the United Kingdom or South Korea. A service with over 100 million monthly users needs a separate "
            "licence, and outputs may not be used to improve other models. Pass the licence on with the weights."
        ),
    )

    def __init__(
        self,
        transformer: HunyuanImage3Model,
        vae: AutoencoderKLHunyuanImage3,
        image_encoder: HunyuanImage3VisionModel,
        feature_extractor: ImageProcessingMixin,
        tokenizer: PreTrainedTokenizerBase,
        scheduler: SchedulerMixin,
        *,
        num_inference_steps: int = 50,
        guidance_scale: float = 2.5,
        image_size: int = 1024,
        sequence_template: str = "instruct",
        think: bool | str = False,
        system_prompt: str | dict | None = None,
        text_sampling: dict | None = None,
        base_model: str | None = None,
        format_version: int = FORMAT_VERSION,
    ) -> None:
        super().__init__()
        check_format_version(format_version)
        self.register_modules(
            transformer=transformer,
            vae=vae,
            image_encoder=image_encoder,
            feature_extractor=feature_extractor,
            tokenizer=tokenizer,
            scheduler=scheduler,
        )
        self.register_to_config(
            num_inference_steps=num_inference_steps,
            guidance_scale=guidance_scale,
            image_size=image_size,
            sequence_template=sequence_template,
            think=think,
            system_prompt=system_prompt,
            text_sampling=text_sampling,
            base_model=base_model,
            format_version=FORMAT_VERSION,
        )

    @classmethod
    def _published_models(cls, config: Settings) -> dict[str, Any]:
        tower = config.section("vit")
        tower_config = Siglip2VisionConfig(
            **{key: tower.size(key) for key in _TOWER_SIZES},
            hidden_act=tower.get("hidden_act", str),
            layer_norm_eps=tower.get("layer_norm_eps", float),
            vision_use_head=False,
            dtype=config.dtype(),
        )
        vae_config = AutoencoderKLHunyuanImage3.config_from_published(config.section("vae"))
        return {
            "transformer": empty_model(HunyuanImage3Model, HunyuanImage3Config.from_published(config)),
            "vae": empty_model(AutoencoderKLHunyuanImage3, vae_config),
            "image_encoder": empty_model(HunyuanImage3VisionModel, tower_config),
        }

    @classmethod
    def _published_settings(cls, folder: Path, config: Settings) -> dict[str, Any]:
        generation = Settings.read(folder / "generation_config.json")  # nothing else tells base from Instruct
        generation.require("sequence_template", "instruct", "pretrain")
        generation.require("drop_think", False)
        generation.require("bot_task", *_THINK_BY_TASK, "image", "auto", "img_ratio")
        processor = config.section("vit_processor")
        processor_options = {key: processor.values[key] for key in _PROCESSOR_KEYS if key in processor}
        return {
            "feature_extractor": Siglip2ImageProcessorPil(**processor_options),
            "tokenizer": load_tokenizer(PreTrainedTokenizerFast, folder),
            "scheduler": FlowMatchEulerDiscreteScheduler(shift=generation.get("flow_shift", float, 3.0)),
            "num_inference_steps": generation.size("diff_infer_steps", 50),
            "guidance_scale": generation.get("diff_guidance_scale", float, 5.0),
            "image_size": config.size("image_base_size", 1024),
            "sequence_template": generation.get("sequence_template", str, "pretrain"),
            "think": _THINK_BY_TASK.get(generation.get("bot_task", str, "image"), False),
            "system_prompt": system_prompts.read_official(folder, generation),
            "text_sampling": read_sampling_defaults(generation),
        }

    @classmethod
    def _downloadable_prompts(cls, folder: Path) -> list[OfficialPrompt]:
        generation = Settings.read(folder / "generation_config.json")
        return [system_prompts.UNIFIED] if system_prompts.wants_unified(generation) else []

    @property
    def _cell_size(self) -> int:
        return self.vae.config.ffactor_spatial

    @property
    def _latent_format(self) -> tuple[int, int]:
        return self.vae.config.latent_channels, self._cell_size

    def _workload(self, size: Size) -> Workload:
        config = self.transformer.config
        return Workload(
            image_tokens=size.height * size.width // self._cell_size**2
            + 1
            + config.cfg_distilled
            + config.use_meanflow,
            branches=1 if config.cfg_distilled or self.config.guidance_scale <= 1 else 2,
            steps=self.config.num_inference_steps,
            prefix_tokens=2048,  # the system prompt and a thought
            decoding_bytes=self.vae.decoding_bytes(*size, tiled=True),
        )

    def _default_size(self, request: Request) -> None:
        return None

    def _default_system_prompt(self, task: Task, think: Think) -> str:
        prompt = self.config.system_prompt
        if prompt is None:
            return self._prompt_finder.text_or_fallback(system_prompts.UNIFIED)
        mode = think if isinstance(think, str) else "think" if think else "image"
        return prompt if isinstance(prompt, str) else prompt[mode]

    def _system_prompt_origin(self, text: str) -> str:
        return system_prompts.UNIFIED.origin_of(text)

    def _check_request(self, request: Request) -> None:
        if request.negative_prompt:
            raise ValueError("HunyuanImage-3.0 has no negative prompt. Say what you want in the prompt instead.")
        draws_from_text = request.task is Task.IMAGE and not request.images and not request.think
        if self.config.sequence_template == "pretrain" and not draws_from_text:
            warn("The base model was trained for text to image. To edit, think or chat, use an Instruct checkpoint.")

    def _guidance(self, request: Request, arguments: GuidanceArguments) -> Guidance:
        if arguments.image_scale not in (None, 1):
            raise ValueError("HunyuanImage-3.0 has no image guidance. Remove image_guidance_scale.")
        if not self.transformer.config.cfg_distilled:
            return arguments.resolve(self.config.guidance_scale, image_scale=None, cell=1)
        if arguments.norm not in (None, "none") or arguments.interval is not None:
            raise ValueError(
                "A distilled checkpoint runs one branch, so it takes no guidance_norm or guidance_interval."
            )
        self._guidance_token(arguments)
        return Guidance(scale=1)

    def _guidance_token(self, arguments: GuidanceArguments) -> float:
        return real_number(self.config.guidance_scale if arguments.scale is None else arguments.scale, "guidance_scale")

    def _layout(self, runner: ModelRunner, request: Request, memoize: Memoize = recompute) -> HunyuanImage3Template:
        codec = TextCodec(self.tokenizer)
        sizes = SizeTokens(codec, self.config.image_size)
        encoder = ImageEncoder(runner, self.vae, self.image_encoder, self.feature_extractor, sizes, memoize)
        instruct = self.config.sequence_template == "instruct"
        pictures = encoder.encode(request.images)
        return HunyuanImage3Template(codec, pictures, request.system, request.think, sizes=sizes, instruct=instruct)

    def _canvas(self, runner: ModelRunner, size: Size, arguments: GuidanceArguments) -> HunyuanImage3Head:
        return HunyuanImage3Head(runner, size, self.vae, self._guidance_token(arguments))
