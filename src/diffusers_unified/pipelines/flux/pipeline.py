"""diffusers' FLUX pipeline, with the tools that the unified families have."""

import json
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import diffusers
import torch
from diffusers import AutoencoderKL, FluxTransformer2DModel, SchedulerMixin
from diffusers.loaders.lora_base import LORA_WEIGHT_NAME, LORA_WEIGHT_NAME_SAFE
from diffusers.models.transformers.transformer_flux import FluxAttnProcessor, FluxIPAdapterAttnProcessor
from diffusers.pipelines.flux.pipeline_output import FluxPipelineOutput
from torch import Tensor
from transformers import (
    CLIPTextModel,
    CLIPVisionModelWithProjection,
    ImageProcessingMixin,
    PreTrainedTokenizerBase,
    T5EncoderModel,
)

from ...checkpoints.writing import staged_file
from ...lora.access import Use, between_calls, holding, selecting
from ...models.flux.fusion import fuse_projections, unfuse_projections
from ...models.flux.nunchaku_layers import NunchakuLinear
from ...models.flux.sharding import shard_attention
from ...parallel.ranks import ranks_of, refuse_if_sharded
from ..calling import run_alone
from ..inheritance import inherits_defaults
from ..offloading import OffloadingChecks
from ..saving import PushesWithCard, save_pipeline
from ..state import StepCaching
from . import adapters
from .adapters import AdapterSource
from .job import FluxJob


class FluxPipeline(StepCaching, OffloadingChecks, PushesWithCard, diffusers.FluxPipeline):
    """FLUX.1 dev and schnell. It has diffusers' name, so that the folders it saves are diffusers' own."""

    _lora_loadable_modules = list(adapters.COMPONENTS)

    @inherits_defaults
    def __init__(
        self,
        scheduler: SchedulerMixin,
        vae: AutoencoderKL,
        text_encoder: CLIPTextModel,
        tokenizer: PreTrainedTokenizerBase,
        text_encoder_2: T5EncoderModel,
        tokenizer_2: PreTrainedTokenizerBase,
        transformer: FluxTransformer2DModel,
        image_encoder: CLIPVisionModelWithProjection = None,
        feature_extractor: ImageProcessingMixin = None,
        image_size: int | None = None,
        base_model: str | None = None,
    ) -> None:
        super().__init__(
            scheduler=scheduler,
            vae=vae,
            text_encoder=text_encoder,
            tokenizer=tokenizer,
            text_encoder_2=text_encoder_2,
            tokenizer_2=tokenizer_2,
            transformer=transformer,
            image_encoder=image_encoder,
            feature_extractor=feature_extractor,
        )
        image_size = image_size or self.default_sample_size * self.vae_scale_factor
        self.register_to_config(image_size=image_size, base_model=base_model)

    def __call__(self, *arguments: Any, **options: Any) -> FluxPipelineOutput:
        """Generate an image from text.

        Args:
            *arguments, **options: Those of diffusers' `FluxPipeline.__call__`. None means the checkpoint's default:
                28 steps at guidance 3.5 for dev, and 4 steps for schnell.

        Returns:
            diffusers' output, with the `images`.

        Examples:
            >>> pipe("a lighthouse at dusk", height=768, width=1024).images[0]
        """
        job = FluxJob(self, *arguments, **options)
        with holding(self, job.use):
            return run_alone(self, job)

    def encode_prompt(self, *arguments: Any, **options: Any) -> tuple[Tensor, Tensor, Tensor]:
        """As in diffusers."""
        with holding(self, Use.SOLE_CALL):
            return super().encode_prompt(*arguments, **options)

    def prepare_latents(self, *arguments: Any, **options: Any) -> tuple[Tensor, Tensor]:
        """As in diffusers. On several ranks, all start from the first one's noise."""
        latents, positions = super().prepare_latents(*arguments, **options)
        return ranks_of(self.transformer).world.broadcast(latents), positions

    def generate_text(self, *_: object, **__: object) -> NoReturn:
        """Not for FLUX.1."""
        raise NotImplementedError("FLUX.1 writes no text. Use SenseNova-U1 or HunyuanImage-3.0.")

    generate_interleaved = generate_text

    @between_calls
    def fuse_qkv_projections(self) -> None:
        """Compute queries, keys and values in one matmul. It takes no more memory."""
        fuse_projections(self.transformer)

    @between_calls
    def unfuse_qkv_projections(self) -> None:
        """Undo `fuse_qkv_projections`."""
        unfuse_projections(self.transformer)

    @between_calls
    def load_lora_weights(
        self, pretrained_model_name_or_path_or_dict: AdapterSource, adapter_name: str | None = None, **options: Any
    ) -> None:
        """Load a LoRA, DoRA, LoKr or LoHa from any common trainer. As in diffusers, it becomes the only active one.

        Every tensor is applied to the module that it names, in the transformer, CLIP or T5, or else the adapter is
        refused. Loading undoes `fuse_qkv_projections`, which would bypass the adapter.

        Args:
            pretrained_model_name_or_path_or_dict: A safetensors file, a folder, a Hub id, or a dict of tensors.
            adapter_name: The name by which the other methods know it. By default, "default_0" and so on.
            **options: `weight_name`, `hotswap` and the Hub's arguments, as in diffusers.

        Examples:
            >>> pipe.load_lora_weights("my-style.safetensors", adapter_name="style")
        """
        adapters.load_adapter(self, pretrained_model_name_or_path_or_dict, adapter_name, options)

    def set_adapters(self, *arguments: Any, **options: Any) -> None:
        """As in diffusers."""
        with selecting(self):
            super().set_adapters(*arguments, **options)

    def disable_lora(self) -> None:
        """As in diffusers."""
        with selecting(self):
            super().disable_lora()

    def enable_lora(self) -> None:
        """As in diffusers."""
        with selecting(self):
            super().enable_lora()

    @between_calls
    def fuse_lora(self, *arguments: Any, **options: Any) -> None:
        """As in diffusers, for weights that are neither streamed nor quantised."""
        if not adapters.can_merge(self):
            raise ValueError("An adapter cannot be fused into streamed or quantised weights. It works as it is.")
        super().fuse_lora(*arguments, **options)

    @between_calls
    def unfuse_lora(self, components: Sequence[str] = adapters.COMPONENTS, **options: Any) -> None:
        """As in diffusers, and by default in T5 too."""
        super().unfuse_lora(list(components), **options)

    @between_calls
    def delete_adapters(self, adapter_names: list[str] | str) -> None:
        """As in diffusers. A layer that is left with no adapter gets its plain form back."""
        super().delete_adapters(adapter_names)
        adapters.unwrap_unused(self)

    @between_calls
    def unload_lora_weights(self, reset_to_overwritten_params: bool = False) -> None:
        """As in diffusers."""
        adapters.remove_patches(self)
        super().unload_lora_weights(reset_to_overwritten_params)

    @between_calls
    def set_lora_device(self, adapter_names: list[str], device: torch.device | str | int) -> None:
        """As in diffusers."""
        adapters.move_adapters(self, adapter_names, device)

    @staticmethod
    def write_lora_layers(
        state_dict: dict[str, Tensor],
        save_directory: str | os.PathLike[str],
        is_main_process: bool,
        weight_name: str | None,
        save_function: Callable[..., None] | None,
        safe_serialization: bool,
        lora_adapter_metadata: dict[str, Any] | None = None,
    ) -> None:
        """As in diffusers, whose `save_lora_weights` calls it. An interruption leaves the old file or the new one."""
        name = weight_name or (LORA_WEIGHT_NAME_SAFE if safe_serialization else LORA_WEIGHT_NAME)
        options = (save_function, safe_serialization, lora_adapter_metadata)
        with staged_file(Path(save_directory, name)) as staging:
            diffusers.FluxPipeline.write_lora_layers(
                state_dict, staging.parent, is_main_process, staging.name, *options
            )

    @between_calls
    def load_ip_adapter(
        self,
        pretrained_model_name_or_path_or_dict: AdapterSource | list[AdapterSource],
        weight_name: str | list[str],
        *more: Any,
        **options: Any,
    ) -> None:
        """As in diffusers, from safetensors only."""
        given = pretrained_model_name_or_path_or_dict
        sources = given if isinstance(given, list) else [given]
        names = weight_name if isinstance(weight_name, list) else [weight_name]
        reads_files = not all(isinstance(source, dict) for source in sources)
        if reads_files and not all(name.endswith(".safetensors") for name in names):
            raise ValueError(f"{weight_name} would be unpickled, which can run code. Use a safetensors file.")
        self._with_plain_processors(partial(super().load_ip_adapter, sources, names, *more, **options))

    def set_ip_adapter_scale(self, scale: float | list[float] | list[list[float]]) -> None:
        """As in diffusers."""
        with selecting(self):
            super().set_ip_adapter_scale(scale)

    @between_calls
    def unload_ip_adapter(self) -> None:
        """As in diffusers."""
        self._with_plain_processors(super().unload_ip_adapter)

    def _with_plain_processors(self, change: Callable[[], None]) -> None:
        """diffusers makes new attention processors of the classes that it finds, and knows nothing of ours."""
        model = self.transformer
        if not hasattr(model, "token_split"):
            return change()
        sharded_processors = model.attn_processors
        model.set_attn_processor(FluxAttnProcessor())
        try:
            change()
        except BaseException:
            model.set_attn_processor(sharded_processors)
            raise
        shard_attention(model)

    def save_pretrained(
        self,
        save_directory: str | os.PathLike[str],
        safe_serialization: bool = True,
        *,
        max_shard_size: int | str | None = None,
        push_to_hub: bool = False,
        **hub_options: Any,
    ) -> None:
        """As `UnifiedPipeline.save_pretrained`. diffusers' FluxPipeline opens the folder, unless it is quantised."""
        kinds = {type(module) for module in self.transformer.modules()}
        if not safe_serialization or NunchakuLinear in kinds:
            raise ValueError("Weights are only saved as safetensors, and a Nunchaku file not at all. Keep that file.")
        is_fused = any(hasattr(module, "to_qkv") for module in self.transformer.modules())
        if is_fused or FluxIPAdapterAttnProcessor in kinds:
            raise ValueError("Before saving, call unload_ip_adapter() and unfuse_qkv_projections().")
        refuse_if_sharded(self.transformer, "be saved")
        save_pipeline(self, save_directory, max_shard_size, push_to_hub, hub_options)

    def to_json_string(self) -> str:
        """The model_index.json, without our settings, which diffusers' own pipeline would warn of."""
        index = json.loads(super().to_json_string())
        for name in ("image_size", "base_model"):
            index.pop(name, None)
        return json.dumps(index, indent=2) + "\n"
