"""The HunyuanImage-3.0 pipeline."""

from diffusers import SchedulerMixin
from transformers import ImageProcessingMixin, PreTrainedTokenizerBase

from ...models.hunyuan_image_3.encoders import ImageEncoders
from ...models.hunyuan_image_3.model import HunyuanImage3Model
from ...models.hunyuan_image_3.vae import AutoencoderKLHunyuanImage3
from ...models.hunyuan_image_3.vision import HunyuanImage3VisionModel
from ..inheritance import inherits_defaults
from ..saved_settings import FORMAT_VERSION, check_format_version
from ..text_defaults import set_generation_defaults
from ..unified import UnifiedPipeline

_IMAGE_READERS = ("transformer", "vae", "image_encoder")


class HunyuanImage3Pipeline(UnifiedPipeline):
    """HunyuanImage-3.0 base, Instruct and Distil. The arguments after the components are defaults, and are saved.

    Args:
        image_size: The side of the square that the size buckets are built around.
        sequence_template: "pretrain" for the base model, "instruct" for the others.
        system_prompt: A text, or one for each of "image", "recaption" and "think". None: the official one.

    Examples:
        >>> pipe = HunyuanImage3Pipeline.from_pretrained("tencent/HunyuanImage-3.0-Instruct", device_map="auto")
        >>> image = pipe("a lighthouse at dusk").images[0]
    """

    model_cpu_offload_seq = "image_encoder->transformer->vae"

    @inherits_defaults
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
        set_generation_defaults(transformer, tokenizer, "<|endoftext|>", text_sampling)

    def __setattr__(self, name: str, value: object) -> None:
        """The transformer borrows the encoders, so that its own `generate` and `forward` can read images."""
        super().__setattr__(name, value)
        if name in _IMAGE_READERS:
            transformer, vae, tower = map(vars(self).get, _IMAGE_READERS)
            if transformer is not None:
                transformer.image_encoders = None if vae is None or tower is None else ImageEncoders(vae, tower)
