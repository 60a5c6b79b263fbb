"""diffusers' FLUX pipeline, with the tools that the unified families have."""

import inspect
import json
import os
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import diffusers
from diffusers.models.transformers.transformer_flux import FluxAttnProcessor, FluxIPAdapterAttnProcessor
from torch import Tensor

from ...engine.arguments import warn, whole_number
from ...engine.denoising import end_step_together
from ...engine.limits import check_characters, check_pixels
from ...engine.output import not_finite
from ...engine.step_cache import StepCaching
from ...engine.template import Size
from ...layers.sharding_plan import ShardingPlan
from ...memory.forecast import Workload
from ...memory.streaming import exclusive
from ...models.flux import fusion, sharding
from ...models.flux.nunchaku_layers import NunchakuLinear
from ...parallel.config import ParallelConfig
from ...parallel.ranks import ranks_of
from .. import saving
from ..family import Listing
from ..offloading import OffloadingChecks
from . import adapters
from .step_cache import cached_steps

COMPONENTS = (
    "text_encoder_2",
    "text_encoder",
    "transformer",
    "vae",
    "image_encoder",
    "tokenizer",
    "tokenizer_2",
    "scheduler",
    "feature_extractor",
)
_CALL = inspect.signature(diffusers.FluxPipeline.__call__)
_SAME_ON_EVERY_RANK = (
    "prompt",
    "prompt_2",
    "negative_prompt",
    "negative_prompt_2",
    "true_cfg_scale",
    "guidance_scale",
    "num_inference_steps",
    "sigmas",
    "num_images_per_prompt",
    "max_sequence_length",
    "height",
    "width",
)


class FluxPipeline(StepCaching, OffloadingChecks, diffusers.FluxPipeline):
    """FLUX.1 dev and schnell. It has diffusers' name, so that the folders it saves are diffusers' own."""

    _traits = Listing(
        name="FLUX.1",
        tasks=(),
        loader=("from diffusers_unified import UnifiedPipeline", "UnifiedPipeline"),
        licence_metadata={"license": "other"},
        licence_notice=(
            "FLUX.1 [dev] is under the FLUX.1 [dev] Non-Commercial License, and FLUX.1 [schnell] under Apache-2.0. "
            "Check the base model's card for its terms."
        ),
    )

    def __init__(
        self,
        scheduler: Any,
        vae: Any,
        text_encoder: Any,
        tokenizer: Any,
        text_encoder_2: Any,
        tokenizer_2: Any,
        transformer: Any,
        image_encoder: Any = None,
        feature_extractor: Any = None,
        image_size: int | None = None,
        base_model: str | None = None,
    ) -> None:
        encoders = text_encoder, tokenizer, text_encoder_2, tokenizer_2
        super().__init__(scheduler, vae, *encoders, transformer, image_encoder, feature_extractor)
        image_size = image_size or self.default_sample_size * self.vae_scale_factor
        self.register_to_config(image_size=image_size, base_model=base_model)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        """Takes the arguments of diffusers' FluxPipeline. None means the checkpoint's default."""
        given, ranks = self._read_call(*arguments, **options), ranks_of(self.transformer)
        if self.transformer.is_cache_enabled and (self._step_cache or ranks.world.size > 1):
            raise ValueError(
                "diffusers' own cache works neither with the step cache nor on several ranks. "
                "Call transformer.disable_cache(), and use enable_step_cache()."
            )
        outline = [repr(given.get(name)) for name in _SAME_ON_EVERY_RANK], self._step_cache
        ranks.check_same(outline, "another prompt, size, schedule or step cache")
        given["callback_on_step_end"] = partial(_end_step, given.get("callback_on_step_end"))
        given["callback_on_step_end_tensor_inputs"] = ["latents", *given.get("callback_on_step_end_tensor_inputs", ())]
        with exclusive(self), cached_steps(self, self._step_cache):
            return super().__call__(**given)

    def _read_call(self, *arguments: Any, **options: Any) -> dict[str, Any]:
        for name in [name for name in options if name not in _CALL.parameters]:
            if not _is_unset(options.pop(name)):
                raise ValueError(
                    f"FLUX.1 takes no `{name}`: it only draws from text, with the arguments of diffusers' FluxPipeline."
                )
        bound = _CALL.bind(self, *arguments, **options).arguments
        given = self._defaults | {name: value for name, value in bound.items() if value is not None and name != "self"}
        for name in ("height", "width", "num_inference_steps", "num_images_per_prompt"):
            whole_number(given.get(name, 1), name)
        check_pixels(*(given.get(name, self.config.image_size) for name in ("width", "height")))
        for name in ("prompt", "prompt_2", "negative_prompt", "negative_prompt_2"):
            for text in [texts] if isinstance(texts := given.get(name, []), str) else texts:
                check_characters(len(text), f"`{name}`")
        if "negative_prompt" in given and given.get("true_cfg_scale", 1) <= 1:
            warn("In FLUX.1, negative_prompt has no effect unless true_cfg_scale is above 1.")
        if bound.get("guidance_scale") and not self.transformer.config.guidance_embeds:
            warn("This FLUX.1 takes no guidance, so guidance_scale has no effect.")
        return given

    @property
    def _defaults(self) -> dict[str, Any]:
        if self.transformer.config.guidance_embeds:  # dev
            return {"num_inference_steps": 28, "guidance_scale": 3.5, "max_sequence_length": 512}
        return {"num_inference_steps": 4, "guidance_scale": 0.0, "max_sequence_length": 256}

    def prepare_latents(self, *arguments: Any, **options: Any) -> tuple[Tensor, Tensor]:
        latents, positions = super().prepare_latents(*arguments, **options)
        return ranks_of(self.transformer).world.first_tensor(latents), positions

    def generate_text(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError("FLUX.1 writes no text. Use SenseNova-U1 or HunyuanImage-3.0.")

    generate_interleaved = generate_text

    def fuse_qkv_projections(self) -> None:
        """Compute queries, keys and values in one product. It takes no more memory."""
        fusion.fuse_projections(self.transformer)

    def unfuse_qkv_projections(self) -> None:
        fusion.unfuse_projections(self.transformer)

    def load_lora_weights(
        self, pretrained_model_name_or_path_or_dict: Any, adapter_name: str | None = None, **options: Any
    ) -> None:
        """As in diffusers, from safetensors only. It undoes `fuse_qkv_projections`, which would bypass the adapter."""
        source, options = pretrained_model_name_or_path_or_dict, options | {"use_safetensors": True}
        source = os.fspath(source) if isinstance(source, os.PathLike) else source
        self.unfuse_qkv_projections()
        if adapters.suits_diffusers(self):
            super().load_lora_weights(source, adapter_name, **options)
        elif options.pop("hotswap", False):
            raise ValueError(
                "A streamed, quantised or divided model cannot hotswap. Delete the adapter, and load anew."
            )
        else:
            adapters.add_updates(self, adapters.read_updates(self, source, options), adapter_name)

    def _check_adapter(self, path: str) -> None:
        adapters.read_updates(self, path, {"use_safetensors": True})

    def fuse_lora(self, *arguments: Any, **options: Any) -> None:
        if not adapters.can_merge(self):
            raise ValueError("An adapter cannot be fused into streamed or quantised weights. It works as it is.")
        super().fuse_lora(*arguments, **options)

    def load_ip_adapter(
        self, pretrained_model_name_or_path_or_dict: Any, weight_name: Any, *more: Any, **options: Any
    ) -> None:
        """As in diffusers, from safetensors only."""
        sources, names = (
            own if isinstance(own, list) else [own] for own in (pretrained_model_name_or_path_or_dict, weight_name)
        )
        reads_files = not all(isinstance(own, dict) for own in sources)
        if reads_files and not all(name.endswith(".safetensors") for name in names):
            raise ValueError(f"{weight_name} would be unpickled, which can run code. Use a safetensors file.")
        self._with_plain_processors(partial(super().load_ip_adapter, sources, names, *more, **options))

    def unload_ip_adapter(self) -> None:
        self._with_plain_processors(super().unload_ip_adapter)

    def _with_plain_processors(self, change: Callable[[], None]) -> None:
        """diffusers makes new attention processors of the classes that it finds, and knows nothing of ours."""
        model, before = self.transformer, self.transformer.attn_processors
        if not hasattr(model, "token_split"):
            return change()
        model.set_attn_processor(FluxAttnProcessor())
        try:
            change()
        except BaseException:
            model.set_attn_processor(before)
            raise
        sharding.shard_attention(model)

    def save_pretrained(
        self,
        save_directory: str | os.PathLike[str],
        safe_serialization: bool = True,
        *,
        max_shard_size: int | str | None = None,
        push_to_hub: bool = False,
        **hub_options: Any,
    ) -> None:
        """Write a folder that diffusers' FluxPipeline opens, unless it is quantised."""
        kinds = {type(module) for module in self.transformer.modules()}
        if not safe_serialization or NunchakuLinear in kinds:
            raise ValueError("Weights are only saved as safetensors, and a Nunchaku file not at all. Keep that file.")
        is_fused = any(hasattr(module, "to_qkv") for module in self.transformer.modules())
        if is_fused or FluxIPAdapterAttnProcessor in kinds:
            raise ValueError("Before saving, call unload_ip_adapter() and unfuse_qkv_projections().")
        self._refuse_if_divided("be saved")
        saving.save_pipeline(self, save_directory, max_shard_size, push_to_hub, hub_options)

    def to_json_string(self) -> str:
        stock = {k: v for k, v in json.loads(super().to_json_string()).items() if k not in ("image_size", "base_model")}
        return json.dumps(stock, indent=2) + "\n"

    def _sharding_plan(self, config: ParallelConfig) -> ShardingPlan:
        if config.guidance > 1 or config.expert > 1:
            raise ValueError(
                f"FLUX.1 has one guidance branch and no experts, so {config} cannot be. Use tensor or sequence."
            )
        return sharding.sharding_plan(self.transformer)

    _divide = staticmethod(sharding.shard_flux)

    @property
    def _calibration_options(self) -> dict[str, Any]:
        side = self.config.image_size // 2
        return {"height": side, "width": side, "output_type": "latent"}

    def _workload(self, size: Size) -> Workload:
        """The planner does not know this config's names, so the larger of the two models' activations is given."""
        tokens = size.height * size.width // (2 * self.vae_scale_factor) ** 2 + self._defaults["max_sequence_length"]
        in_blocks = 24 * tokens * self.transformer.inner_dim
        in_decoder = 12 * size.height * size.width * self.vae.config.block_out_channels[0]
        activations = max(in_blocks, in_decoder) * self.transformer.dtype.itemsize
        return Workload(tokens, 1, self._defaults["num_inference_steps"], 0, activations)


def _is_unset(value: Any) -> bool:
    return value is None or value is False or (type(value) is list and not value)


def _end_step(
    callback: Any, pipeline: Any, step: int, timestep: Tensor, tensors: dict[str, Tensor]
) -> dict[str, Tensor]:
    if not tensors["latents"].isfinite().all():
        raise not_finite(f"prediction at step {step}")
    changed = (callback and callback(pipeline, step, timestep, tensors)) or {}
    latents = changed.get("latents", tensors["latents"])
    return changed | {"latents": end_step_together(pipeline, ranks_of(pipeline.transformer), latents)}
