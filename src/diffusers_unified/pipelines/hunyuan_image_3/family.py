"""The HunyuanImage-3.0 family."""

from dataclasses import replace
from pathlib import Path

from diffusers import FlowMatchEulerDiscreteScheduler
from PIL import Image
from torch import Tensor
from transformers import PreTrainedTokenizerFast, Siglip2ImageProcessorPil, Siglip2VisionConfig

from ...checkpoints.settings import Settings
from ...engine.arguments import real_number, warn
from ...engine.guidance import Guidance
from ...engine.noise import LatentFormat
from ...engine.params import GenerationParams, Task, Think
from ...engine.request import InputRules, Request
from ...engine.runner import ModelRunner
from ...engine.sampling import read_sampling_defaults
from ...engine.sizes import Size
from ...engine.text_codec import TextCodec
from ...loading.empty import empty_model
from ...loading.source import ModelSource, PublishedSource
from ...memory.forecast import Workload
from ...models.hunyuan_image_3.config import HunyuanImage3Config, check_processor, check_tower, check_vae
from ...models.hunyuan_image_3.model import HunyuanImage3Model
from ...models.hunyuan_image_3.vae import AutoencoderKLHunyuanImage3
from ...models.hunyuan_image_3.vision import HunyuanImage3VisionModel
from ...quantization.repack_record import has_text_head
from ..components import load_tokenizer
from ..family import Arguments, CardInfo
from ..objective import Memoize, recompute
from ..state import state_of
from ..system_prompts import OfficialPrompt
from ..unified_family import UnifiedFamily
from . import single_file, system_prompt
from .buckets import list_buckets, nearest_bucket
from .diffusion_head import HunyuanImage3Head
from .images import ImageEncoder, encode_latents
from .objective import HunyuanImage3Objective
from .pipeline import HunyuanImage3Pipeline
from .template import HunyuanImage3Template, SizeTokens

_THINK_BY_TASK = {"think_recaption": True, "think": True, "recaption": "recaption"}
TOWER_SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_hidden_layers",
    "num_patches",
    "patch_size",
)
PROCESSOR_KEYS = ("image_mean", "image_std", "max_num_patches", "patch_size", "resample", "rescale_factor")


class HunyuanImage3Family(UnifiedFamily):
    name = "HunyuanImage-3.0"
    pipeline_class = HunyuanImage3Pipeline
    objective_class = HunyuanImage3Objective
    inputs = InputRules(think_modes=(False, True, "recaption"), max_images=3, composites_transparency=False)
    thinking_tokens = 2048
    single_file = single_file.LAYOUT
    published_prefixes = single_file.prefixes
    unused_prefixes = single_file.unused_prefixes
    config_checks = {
        "AutoencoderKLHunyuanImage3": check_vae,
        "HunyuanImage3VisionModel": check_tower,
        "Siglip2ImageProcessorPil": check_processor,
        "Siglip2ImageProcessor": check_processor,
    }
    card = CardInfo(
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

    @classmethod
    def published_models(cls, config: Settings) -> Arguments:
        tower = config.section("vit")
        tower_config = Siglip2VisionConfig(
            **{key: tower.size(key) for key in TOWER_SIZES},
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
    def published_settings(cls, folder: Path, config: Settings) -> Arguments:
        generation = Settings.read(folder / "generation_config.json")  # nothing else tells base from Instruct
        generation.require("sequence_template", "instruct", "pretrain")
        generation.require("drop_think", False)
        generation.require("bot_task", *_THINK_BY_TASK, "image", "auto", "img_ratio")
        processor = config.section("vit_processor")
        processor_options = {key: processor.values[key] for key in PROCESSOR_KEYS if key in processor}
        return {
            "feature_extractor": Siglip2ImageProcessorPil(**processor_options),
            "tokenizer": load_tokenizer(PreTrainedTokenizerFast, folder),
            "scheduler": FlowMatchEulerDiscreteScheduler(shift=generation.get("flow_shift", float, 3.0)),
            "num_inference_steps": generation.size("diff_infer_steps", 50),
            "guidance_scale": generation.get("diff_guidance_scale", float, 5.0),
            "image_size": config.size("image_base_size", 1024),
            "sequence_template": generation.get("sequence_template", str, "pretrain"),
            "think": _THINK_BY_TASK.get(generation.get("bot_task", str, "image"), False),
            "system_prompt": system_prompt.read_official(folder, generation),
            "text_sampling": read_sampling_defaults(generation),
        }

    @classmethod
    def check_saved_arguments(cls, arguments: Arguments, origin: str) -> None:
        processor = arguments.get("feature_extractor")
        tower = arguments.get("image_encoder")
        has_both = processor is not None and tower is not None
        if has_both and getattr(processor, "patch_size", 0) != arguments["image_encoder"].config.patch_size:
            raise ValueError(
                f"{origin}: the feature_extractor and the image_encoder differ in patch_size. Save it again."
            )
        if isinstance(arguments.get("system_prompt"), dict):
            prompts = Settings(arguments, origin).section("system_prompt")
            for mode in system_prompt.MODES.values():
                prompts.get(mode, str)

    @classmethod
    def downloadable_prompts(cls, source: ModelSource) -> list[OfficialPrompt]:
        if not isinstance(source, PublishedSource):
            return []
        generation = Settings.read(source.folder / "generation_config.json")
        return [system_prompt.UNIFIED] if system_prompt.wants_unified(generation) else []

    @property
    def cell_size(self) -> int:
        return self.pipeline.vae.config.ffactor_spatial

    @property
    def latent_format(self) -> LatentFormat:
        return LatentFormat(self.pipeline.vae.config.latent_channels, downscale=self.cell_size)

    @property
    def _is_base_model(self) -> bool:
        return self.pipeline.config.sequence_template == "pretrain"

    def supports(self, task: Task) -> bool:
        return task is Task.IMAGE if self._is_base_model else super().supports(task)

    def workload(self, size: Size) -> Workload:
        pipeline = self.pipeline
        config = pipeline.transformer.config
        step_tokens = 1 + config.cfg_distilled + config.use_meanflow
        return Workload(
            image_tokens=size.height * size.width // self.cell_size**2 + step_tokens,
            branches=1 if config.cfg_distilled or pipeline.config.guidance_scale <= 1 else 2,
            steps=pipeline.config.num_inference_steps,
            prefix_tokens=2048,  # the system prompt and a thought
            decoding_bytes=pipeline.vae.decoding_bytes(*size, tiled=True),
        )

    @property
    def can_edit(self) -> bool:
        return not self._is_base_model

    def size_for(self, request: Request) -> Size | None:
        """The model chooses with its text head, unless it starts from an image, whose shape is then kept."""
        if not request.starts:
            return None if has_text_head(self.pipeline.transformer) else super().size_for(request)
        image = request.starts[0].image
        buckets = list_buckets(self.pipeline.config.image_size, with_later=False)
        return buckets[nearest_bucket(buckets, Size(image.height, image.width))]

    def encode_image(self, runner: ModelRunner, image: Image.Image) -> Tensor:
        return encode_latents(runner, self.pipeline.vae, image, recompute)

    def default_system_prompt(self, task: Task, think: Think) -> str:
        finder = state_of(self.pipeline).prompt_finder
        return system_prompt.choose_system_prompt(self.pipeline.config.system_prompt, finder, think)

    def system_prompt_origin(self, text: str) -> str:
        return system_prompt.UNIFIED.origin_of(text)

    def input_image_tokens(self, request: Request) -> list[int]:
        from_tower = getattr(self.pipeline.feature_extractor, "max_num_patches", 0)
        return [from_vae + from_tower for from_vae in super().input_image_tokens(request)]

    def check_request(self, request: Request) -> None:
        if request.negative_text:
            raise ValueError("HunyuanImage-3.0 has no negative prompt. Say what you want in the prompt instead.")
        is_text_to_image = request.task is Task.IMAGE and not request.images and not request.think
        if self._is_base_model and not is_text_to_image:
            warn("The base model was trained for text to image. To edit, think or chat, use an Instruct checkpoint.")

    def guidance(self, params: GenerationParams, request: Request) -> Guidance:
        is_distilled = self.pipeline.transformer.config.cfg_distilled
        if is_distilled and (params.guidance_norm not in (None, "none") or params.guidance_interval is not None):
            raise ValueError(
                "A distilled checkpoint runs one branch, so it takes no guidance_norm or guidance_interval."
            )
        return replace(super().guidance(params, request), is_distilled=is_distilled)

    def diffusion_head(self, runner: ModelRunner, params: GenerationParams) -> HunyuanImage3Head:
        guidance_scale = real_number(self.resolve_guidance_scale(params), "guidance_scale")
        return HunyuanImage3Head(runner.model, self.pipeline.vae, guidance_scale)

    def template(self, runner: ModelRunner, request: Request, memoize: Memoize = recompute) -> HunyuanImage3Template:
        pipeline = self.pipeline
        codec = TextCodec(pipeline.tokenizer)
        sizes = SizeTokens(codec, pipeline.config.image_size)
        encoder = ImageEncoder(runner, pipeline.vae, pipeline.image_encoder, pipeline.feature_extractor, sizes, memoize)
        images = encoder.encode(request.images)
        instruct = pipeline.config.sequence_template == "instruct"
        return HunyuanImage3Template(codec, images, request.system, request.think, sizes=sizes, instruct=instruct)
