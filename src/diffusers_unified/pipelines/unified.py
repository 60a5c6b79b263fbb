"""The public pipeline. Each call gathers its arguments, and runs the job that the family makes of them."""

import inspect
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from diffusers import DiffusionPipeline
from torch import Tensor
from transformers.generation.streamers import BaseStreamer

from ..checkpoints.builtin import builtin_repository
from ..checkpoints.hub import Repository
from ..engine.arguments import Generators
from ..engine.output import UnifiedOutput
from ..engine.params import GenerationParams, ImageInput, Levels, Prompt, StepCallback, Task, Think
from ..loading.options import DeviceMapArgument, DTypeArgument, LoadOptions, MaxMemoryArgument, parse_dtype
from ..lora.mixin import LoraMixin
from ..parallel.ranks import refuse_if_sharded
from ..registration import LIBRARY
from .adapter_card import save_adapter_card
from .callbacks import CallAttributes
from .calling import run_call
from .inheritance import is_component, settings_in
from .loading import fill_pipeline, open_pipeline
from .offloading import OffloadingChecks
from .registry import family_of
from .saving import PushesWithCard, save_pipeline
from .single_file import open_single_files
from .state import PrefixCaching, StepCaching


class UnifiedPipeline(
    OffloadingChecks, PushesWithCard, DiffusionPipeline, LoraMixin, StepCaching, PrefixCaching, CallAttributes
):
    """Generates and edits images, thinks and chats, all with one transformer.

    Open one with `from_pretrained`, which returns the subclass of the checkpoint's family. Then call it for images,
    use `generate_text` for answers, and `load_lora_weights` for adapters.

    Examples:
        >>> pipe = UnifiedPipeline.from_pretrained()  # the built-in toy; or give a folder or a Hub id
        >>> image = pipe("a red circle").images[0]
        >>> edited = pipe("make it blue", image=image).images[0]
        >>> answer = pipe.generate_text("what colour is it", image=edited).texts[0]
    """

    _callback_tensor_inputs = ["latents"]

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: str | os.PathLike[str] | None = None,
        *,
        dtype: DTypeArgument = None,
        device_map: DeviceMapArgument = None,
        max_memory: MaxMemoryArgument = None,
        **options: Any,
    ) -> "UnifiedPipeline":
        """Load a publisher's checkpoint as it is, or a folder from `save_pretrained`. No code from it is run.

        Args:
            pretrained_model_name_or_path: A folder or a Hub id. Without one, the built-in toy model is loaded.
            dtype: float32, bfloat16 or float16, or a dict by component. By default, the checkpoint's.
            device_map: "auto" uses the GPUs and the memory that are free, and streams the rest from disk. It may also
                be one device, or a dict from module names to devices and "disk". By default, all is on the CPU.
            max_memory: The bytes of weights that each device may hold, such as `{0: "20GiB", "cpu": "48GiB"}`. What
                does not fit is streamed. Activations need room besides.
            **options: The Hub's arguments (`revision`, `token`, `cache_dir`, `local_files_only`, `force_download`,
                `subfolder`), `torch_dtype`, `quantization_config`, `parallel_config`, `cpu_experts`, and replacements
                for the pipeline's components and defaults, such as `scheduler` and `system_prompt`.

        Returns:
            The pipeline of the checkpoint's family. For FLUX.1 that is a subclass of diffusers' `FluxPipeline`.

        Examples:
            >>> pipe = UnifiedPipeline.from_pretrained("tencent/HunyuanImage-3.0-Instruct", device_map="auto")
        """
        repository = Repository.take_from(pretrained_model_name_or_path or "", options)
        if pretrained_model_name_or_path is None:
            repository = replace(builtin_repository(repository.revision), subfolder=repository.subfolder)
        parallel_config = options.pop("parallel_config", None)
        load_options = LoadOptions.take_from(dtype, device_map, max_memory, options, parallel_config)
        expected_class = None if cls is UnifiedPipeline else cls
        return fill_pipeline(open_pipeline(repository, load_options, options, expected_class), load_options)

    @classmethod
    def from_single_file(
        cls,
        pretrained_model_link_or_path: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
        *,
        config: str | os.PathLike[str] | None = None,
        dtype: DTypeArgument = None,
        device_map: DeviceMapArgument = None,
        max_memory: MaxMemoryArgument = None,
        **options: Any,
    ) -> "UnifiedPipeline":
        """Load a file of ComfyUI's, of SenseNova's or in GGUF. It is read in place, and its weights stay packed.

        Args:
            pretrained_model_link_or_path: A path, a file's address on the Hub, or "owner/repository/file". A list also
                has companion files, such as the VAE. The family and the format come from the header.
            config: A folder or a Hub id, for what the files lack: the config, the tokenizer, the VAE, the vision tower
                and the text head. By default, the publisher's repository, of which only those parts are downloaded.
            dtype: For the computing and the weights that are not packed, as in `from_pretrained`.
            device_map: As in `from_pretrained`.
            max_memory: As in `from_pretrained`.
            **options: As in `from_pretrained`. `revision` and `subfolder` are those of `config`.

        Returns:
            The pipeline of the file's family. Without a text head, it generates images but cannot think or answer.

        Examples:
            >>> pipe = UnifiedPipeline.from_single_file("sensenova_u1.6_int8.safetensors", device_map="auto")
        """
        hub = Repository.take_from("", options)
        parallel_config = options.pop("parallel_config", None)
        load_options = LoadOptions.take_from(dtype, device_map, max_memory, options, parallel_config)
        repository = open_single_files(pretrained_model_link_or_path, config, hub)
        expected_class = None if cls is UnifiedPipeline else cls
        return fill_pipeline(open_pipeline(repository, load_options, options, expected_class), load_options)

    @classmethod
    def from_pipe(cls, pipeline: DiffusionPipeline, **options: Any) -> Self:
        """Make a pipeline that shares the weights of another. Unlike in diffusers, they keep their dtype.

        Args:
            pipeline: Its components and its present defaults are used.
            **options: Replacements for those, the arguments of a subclass, and a `dtype` to cast the shared weights to.

        Returns:
            A pipeline of this class, or of the other's class if this is `UnifiedPipeline`.

        Examples:
            >>> quick = SenseNovaU1Pipeline.from_pipe(pipe, num_inference_steps=4)
        """
        pipeline_class = type(pipeline) if cls is UnifiedPipeline else cls
        family = family_of(pipeline)
        if not issubclass(pipeline_class, family.pipeline_class):
            raise ValueError(f"A {cls.__name__} cannot run {family.name}. Use {family.pipeline_class.__name__}.")
        dtype = parse_dtype(options.pop("dtype", options.pop("torch_dtype", None)))
        accepted = inspect.signature(pipeline_class).parameters
        settings = {name: value for name, value in settings_in(pipeline.config).items() if name not in options}
        known = {**pipeline.components, **settings}
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values())
        arguments = {name: value for name, value in known.items() if takes_any or name in accepted}
        shared = pipeline_class(**{**arguments, **options})
        settings = {name: value for name, value in settings.items() if name in shared.config}
        shared.register_to_config(**settings, _name_or_path=pipeline.name_or_path)
        return shared if dtype is None else shared.to(dtype=dtype)

    @property
    def components(self) -> dict[str, Any]:
        """As in diffusers, also for a subclass whose `__init__` does not list the defaults."""
        names = [name for name, entry in self.config.items() if is_component(entry) and name in vars(self)]
        return {name: getattr(self, name) for name in names}

    def save_pretrained(
        self,
        save_directory: str | os.PathLike[str],
        safe_serialization: bool = True,
        *,
        max_shard_size: int | str | None = None,
        push_to_hub: bool = False,
        **hub_options: Any,
    ) -> None:
        """Write an ordinary diffusers folder with a model card. Streamed and quantised pipelines can be saved too.

        Args:
            save_directory: A new folder, or an earlier save.
            safe_serialization: Must be True, as weights are only saved as safetensors.
            max_shard_size: The largest file of weights. By default, "5GB".
            push_to_hub: Also upload the folder.
            **hub_options: `repo_id`, `private`, `token`, `commit_message` and `create_pr`, for the upload.

        Examples:
            >>> pipe.save_pretrained("my-pipeline")
        """
        if not safe_serialization:
            raise ValueError("Weights are only saved as safetensors. Remove safe_serialization=False.")
        refuse_if_sharded(self.transformer, "be saved")
        save_pipeline(self, save_directory, max_shard_size, push_to_hub, hub_options)

    def register_to_config(self, **values: Any) -> None:
        """Change the pipeline's defaults, as in `pipe.register_to_config(num_inference_steps=30)`."""
        # diffusers records a component under its full module path, which would freeze our layout into saved folders.
        for name, value in values.items():
            if isinstance(value, tuple) and str(value[0]).startswith(f"{LIBRARY}."):
                values[name] = (LIBRARY, value[1])
        super().register_to_config(**values)

    def __call__(
        self,
        prompt: Prompt,
        image: ImageInput = None,
        *,
        strength: float | None = None,
        mask_image: ImageInput = None,
        edit: bool | None = None,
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
        num_images_per_prompt: int | None = None,
        think: Think | None = None,
        self_correct: bool = False,
        max_new_tokens: int | None = None,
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
        """Generate an image, or edit `image`. An argument that is None takes the checkpoint's default.

        Args:
            prompt: A text or a list of chat messages, or a list of either for a batch.
            image: One or several images to edit, each a path, a URL, a PIL image, an array or a tensor. Every prompt
                of a batch gets them all, unless there is a list for each prompt. `<image>` in a prompt places one.
            strength: Image to image: start from the first image with noise on it, and run this share of the steps.
            mask_image: Inpainting: white is repainted, black stays the first image's, and grey mixes the two. The
                result has that image's size by default. Give one mask, or one for each prompt.
            edit: With `strength` or `mask_image`, whether the model is also shown the image, so that the prompt can be
                an instruction. By default it is, if the checkpoint can edit. With False, describe the whole result.
            height: In pixels, rounded to the model's grid. With one side given, the other keeps the input's shape.
            width: The same.
            num_inference_steps: The number of denoising steps.
            sigmas: The noise level of each step before the shift, falling from at most 1. It sets the number of steps.
            timesteps: The same, on the scheduler's scale of 1000.
            guidance_scale: How strongly the image follows the prompt. At 1 there is no guidance, and a step does half
                the work.
            image_guidance_scale: How strongly an edit follows its input images (SenseNova-U1).
            negative_prompt: What guidance steers away from, for all prompts or for each (SenseNova-U1).
            guidance_norm: "none", "global", "channel" or "cfg_zero_star": how the guided prediction is rescaled.
            guidance_interval: The (low, high) times at which steps are guided, from 0 for noise to 1 for the image.
            timestep_shift: Above 1, more of the steps are at high noise.
            t_eps: The least noise level by which the predicted image is divided to get a velocity (SenseNova-U1: 0.02).
            num_images_per_prompt: How many images each prompt gets.
            think: Reason in words before the image. HunyuanImage-3.0 also takes "recaption".
            self_correct: Let SenseNova-U1.6 criticise its image and try again. The last attempt is the result.
            max_new_tokens: The longest thought.
            system_prompt: Replaces the model's own. "" means none.
            latents: The starting noise, as (images, channels, height, width), in place of the generator's. It sets the
                size if none is given.
            generator: A `torch.Generator`, or one for each image. Do not edit an image with the seed that made it.
            output_type: "pil", "np", "pt" or "latent". SenseNova-U1's latents are its pixels, from about -1 to 1.
            callback_on_step_end: Called with (pipe, step, timestep, {"latents": ...}) after each step. It may return
                other latents, set `pipe.guidance_scale`, or set `pipe._interrupt = True` to end its call early.
            callback_on_step_end_tensor_inputs: The tensors that the callback gets. Only "latents" is offered.
            streamer: A transformers streamer, which gets the thought a token at a time.
            attention_kwargs: `{"scale": 0.5}` halves the strength of the active adapters, for this call alone.
            return_dict: With False, the result is the tuple (images, texts, token_ids).
            **sampling: For the thought: `do_sample`, `temperature`, `top_k`, `top_p`, `min_p`, `repetition_penalty`.

        Returns:
            A `UnifiedOutput` with the `images`, and with the thoughts as `texts` and `token_ids`.

        Examples:
            >>> image = pipe("a red circle", generator=torch.Generator().manual_seed(0)).images[0]
            >>> pipe("make it blue", image=image, think=True).images[0].save("blue.png")
        """
        params = GenerationParams(
            task=Task.IMAGE,
            prompt=prompt,
            image=image,
            strength=strength,
            mask_image=mask_image,
            edit=edit,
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
            num_images_per_prompt=num_images_per_prompt,
            think=think,
            self_correct=self_correct,
            max_new_tokens=max_new_tokens,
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

    def generate_text(
        self,
        prompt: Prompt,
        image: ImageInput = None,
        *,
        think: Think | None = None,
        system_prompt: str | None = None,
        max_new_tokens: int | None = None,
        generator: Generators = None,
        streamer: BaseStreamer | None = None,
        attention_kwargs: Mapping[str, float] | None = None,
        return_dict: bool = True,
        **sampling: float | None,
    ) -> UnifiedOutput | tuple:
        """Answer a question, about images if there are any.

        Args:
            prompt: A text or a list of chat messages, or a list of either for a batch.
            image: One or several images, each a path, a URL, a PIL image, an array or a tensor.
            think: Reason before answering. The thought is then part of the text.
            system_prompt: Replaces the model's own. "" means none.
            max_new_tokens: The longest answer.
            generator: A `torch.Generator` for sampling, or one for each prompt.
            streamer: A transformers streamer, which gets the answer a token at a time.
            attention_kwargs: `{"scale": 0.5}` halves the strength of the active adapters, for this call alone.
            return_dict: With False, the result is the tuple (images, texts, token_ids), in which images is empty.
            **sampling: `do_sample`, `temperature`, `top_k`, `top_p`, `min_p` and `repetition_penalty`, as in
                transformers. By default, the checkpoint's.

        Returns:
            A `UnifiedOutput` with an entry in `texts` and `token_ids` for each prompt.

        Examples:
            >>> pipe.generate_text("what is this", image="photo.png").texts[0]
        """
        params = GenerationParams(
            task=Task.TEXT,
            prompt=prompt,
            image=image,
            think=think or False,
            system_prompt=system_prompt,
            max_new_tokens=max_new_tokens,
            generator=generator,
            attention_kwargs=attention_kwargs,
            sampling=sampling,
        )
        return run_call(self, params, streamer, return_dict)

    def generate_interleaved(self, prompt: Prompt, *arguments: Any, **options: Any) -> UnifiedOutput | tuple:
        """Answer with text and images, in a family that was trained to. See `SenseNovaU1Pipeline`."""
        raise NotImplementedError(
            f"{family_of(self).name} cannot mix text and images in one answer. Make a call for each."
        )

    def _adapter_defaults_for(self, file_name: str) -> dict[str, float]:
        return family_of(self).adapter_defaults(file_name)

    def _save_adapter_card(self, staging: Path, folder: Path, weight_name: str | None) -> None:
        save_adapter_card(self, staging, folder, weight_name)
