"""The SenseNova-U1 pipeline."""

from collections.abc import Mapping, Sequence

from diffusers import SchedulerMixin
from torch import Tensor
from transformers import PreTrainedTokenizerBase
from transformers.generation.streamers import BaseStreamer

from ...engine.arguments import Generators
from ...engine.output import UnifiedOutput
from ...engine.params import GenerationParams, ImageInput, Levels, Prompt, StepCallback, Task, Think
from ...models.sensenova_u1.model import SenseNovaU1Model
from ..calling import run_call
from ..inheritance import inherits_defaults
from ..saved_settings import FORMAT_VERSION, check_format_version
from ..text_defaults import set_generation_defaults
from ..unified import UnifiedPipeline


class SenseNovaU1Pipeline(UnifiedPipeline):
    """SenseNova-U1, U1.5 and U1.6. The arguments after the components are defaults, and are saved.

    Args:
        image_size: The side of the square that the model was trained near, and generates by default.
        system_prompt: For generating and editing images. None: the official one.
        interleaved_system_prompt: For `generate_interleaved`. None: the official one.
        min_question_pixels: The least area of an image in a question. A smaller one is enlarged.
        min_edit_pixels: The same for an image that is edited.
        max_input_pixels: The largest area of an input image. A larger one is scaled down.
        max_total_input_pixels: Shared between the images of an edit.
        vocabulary: All the words that a toy model knows, separated by spaces. Others get a warning.

    Examples:
        >>> pipe = SenseNovaU1Pipeline.from_pretrained("path/to/checkpoint", device_map="auto")
        >>> image = pipe("a lighthouse at dusk").images[0]
    """

    model_cpu_offload_seq = "transformer"

    @inherits_defaults
    def __init__(
        self,
        transformer: SenseNovaU1Model,
        tokenizer: PreTrainedTokenizerBase,
        scheduler: SchedulerMixin,
        *,
        num_inference_steps: int = 50,
        guidance_scale: float = 4.0,
        image_guidance_scale: float = 1.0,
        image_size: int = 2048,
        interleaved_height: int = 1152,
        interleaved_width: int = 2048,
        think: bool = False,
        system_prompt: str | None = None,
        interleaved_system_prompt: str | None = None,
        text_sampling: dict | None = None,
        min_question_pixels: int = 256**2,
        min_edit_pixels: int = 512**2,
        max_input_pixels: int = 2048**2,
        max_total_input_pixels: int = 4096**2,
        vocabulary: str | None = None,
        base_model: str | None = None,
        format_version: int = FORMAT_VERSION,
    ) -> None:
        super().__init__()
        check_format_version(format_version)
        self.register_modules(transformer=transformer, tokenizer=tokenizer, scheduler=scheduler)
        self.register_to_config(
            num_inference_steps=num_inference_steps,
            guidance_scale=guidance_scale,
            image_guidance_scale=image_guidance_scale,
            image_size=image_size,
            interleaved_height=interleaved_height,
            interleaved_width=interleaved_width,
            think=think,
            system_prompt=system_prompt,
            interleaved_system_prompt=interleaved_system_prompt,
            text_sampling=text_sampling,
            min_question_pixels=min_question_pixels,
            min_edit_pixels=min_edit_pixels,
            max_input_pixels=max_input_pixels,
            max_total_input_pixels=max_total_input_pixels,
            vocabulary=vocabulary,
            base_model=base_model,
            format_version=FORMAT_VERSION,
        )
        set_generation_defaults(transformer, tokenizer, "<|im_end|>", text_sampling)

    def generate_interleaved(
        self,
        prompt: Prompt,
        image: ImageInput = None,
        *,
        height: int | None = None,
        width: int | None = None,
        num_inference_steps: int | None = None,
        sigmas: Levels | None = None,
        timesteps: Levels | None = None,
        guidance_scale: float | None = None,
        image_guidance_scale: float | None = None,
        negative_prompt: str | Sequence[str] | None = None,
        guidance_norm: str | None = None,
        guidance_interval: Sequence[float] | None = None,
        timestep_shift: float | None = None,
        t_eps: float | None = None,
        think: Think | None = None,
        max_new_tokens: int | None = None,
        max_images: int | None = None,
        system_prompt: str | None = None,
        latents: Tensor | None = None,
        generator: Generators = None,
        output_type: str = "pil",
        callback_on_step_end: StepCallback | None = None,
        callback_on_step_end_tensor_inputs: Sequence[str] = ("latents",),
        streamer: BaseStreamer | None = None,
        attention_kwargs: Mapping[str, float] | None = None,
        return_dict: bool = True,
        **sampling: float | None,
    ) -> UnifiedOutput | tuple:
        """Answer with text and images. The model decides where an image goes, and sees it before it goes on.

        Args:
            prompt: A text or a list of chat messages, or a list of either.
            image: One or several input images.
            max_new_tokens: The longest text of one answer.
            max_images: The most images in one answer.
            latents: The starting noise, with a row for each image in turn.
            streamer: A transformers streamer, which gets the text a token at a time.

        The other arguments are those of calling the pipeline, and apply to every image.

        Returns:
            A `UnifiedOutput` with the `images` of all answers in order. `<image>` marks the place of each in `texts`.

        Examples:
            >>> answer = pipe.generate_interleaved("Show how to fold a paper boat, step by step.")
            >>> print(answer.texts[0], len(answer.images))
        """
        params = GenerationParams(
            task=Task.INTERLEAVED,
            prompt=prompt,
            image=image,
            height=height,
            width=width,
            num_inference_steps=num_inference_steps,
            sigmas=sigmas,
            timesteps=timesteps,
            guidance_scale=guidance_scale,
            image_guidance_scale=image_guidance_scale,
            negative_prompt=negative_prompt,
            guidance_norm=guidance_norm,
            guidance_interval=guidance_interval,
            timestep_shift=timestep_shift,
            t_eps=t_eps,
            think=think or False,
            max_new_tokens=max_new_tokens,
            max_images=max_images,
            system_prompt=system_prompt,
            latents=latents,
            generator=generator,
            output_type=output_type,
            callback_on_step_end=callback_on_step_end,
            callback_on_step_end_tensor_inputs=callback_on_step_end_tensor_inputs,
            attention_kwargs=attention_kwargs,
            sampling=sampling,
        )
        return run_call(self, params, streamer, return_dict)
