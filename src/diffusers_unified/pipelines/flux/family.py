"""The FLUX.1 family: diffusers' own classes, built empty and declared to our features."""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from diffusers import FluxTransformer2DModel
from torch import nn
from transformers import PreTrainedModel
from transformers.initialization import no_init_weights

from ...checkpoints.hub import Repository
from ...checkpoints.settings import Settings
from ...engine.adapter_choice import read_adapter_choice
from ...engine.params import GenerationParams, Task
from ...engine.sizes import Size
from ...layers.compiling import compile_blocks
from ...layers.model_plan import ModelPlan, declare_plan, plan_of, repeated_blocks
from ...layers.sharding_plan import ShardingPlan
from ...loading.options import parse_dtype
from ...loading.source import INDEX_FILE, ModelSource
from ...memory.forecast import Workload
from ...models.flux.sharding import shard_flux, sharding_plan
from ...parallel.config import ParallelConfig
from ...parallel.ranks import Ranks
from ...parallel.sharding import Shard
from ...quantization.config import INT4, SVDQUANT
from ...quantization.stored import check_quantization
from ..components import Component, building, saved_component
from ..family import Arguments, CardInfo, Family
from .adapters import read_updates
from .config_checks import CONFIG_CHECKS, check_tokenizers
from .job import LIVE_IN_BLOCKS, LIVE_IN_DECODER, FluxJob, call_defaults
from .pipeline import FluxPipeline
from .source import FluxSource, NunchakuSource

_COMPONENTS = (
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
_ENCODERS = ("CLIPTextModel", "T5EncoderModel", "CLIPVisionModelWithProjection")
# Streaming reads ahead in the order of definition. diffusers defines these before layers that run earlier.
_RUN_LAST = {"FluxSingleTransformerBlock": ("proj_out",), "FluxAttention": ("to_out", "to_add_out")}


class FluxFamily(Family[FluxPipeline]):
    name = "FLUX.1"
    tasks = frozenset({Task.IMAGE})
    pipeline_class = FluxPipeline
    config_checks = CONFIG_CHECKS
    card = CardInfo(
        tags=(),
        imports="from diffusers_unified import UnifiedPipeline",
        loader="UnifiedPipeline",
        licence_metadata={"license": "other"},
        licence_notice=(
            "FLUX.1 [dev] is under the FLUX.1 [dev] Non-Commercial License, and FLUX.1 [schnell] under Apache-2.0. "
            "Check the base model's card for its terms."
        ),
    )

    @classmethod
    def open_source(cls, repository: Repository, folder: Path, replacements: Arguments) -> ModelSource:
        """A `transformer` that is a path or a name is a Nunchaku file."""
        if isinstance(replacements.get("transformer"), str | os.PathLike):
            return NunchakuSource(repository, folder, replacements.pop("transformer"))
        return FluxSource(repository, folder)

    @classmethod
    def build(cls, source: ModelSource, replacements: Mapping[str, object]) -> Arguments:
        index = Settings.read(source.folder / INDEX_FILE)
        built: Arguments = {}
        for name in _COMPONENTS:
            if name not in replacements:
                built[name] = _component(source.component_folder(name), index.values.get(name))
        components = {**built, **replacements}
        if not isinstance(components["transformer"], nn.Module) or components["vae"] is None:
            raise ValueError(f"{index.origin} lacks a transformer or a vae. Give the whole folder of a FLUX.1 release.")
        check_tokenizers(source.folder, built)
        return {**built, "base_model": source.repository.hub_id}

    @classmethod
    def checkpoint_dtype(cls, source: ModelSource) -> torch.dtype | None:
        """diffusers' configs record no dtype, so it is that of the text encoders."""
        for name in _COMPONENTS:
            config = Settings.read(source.component_folder(name) / "config.json", optional=True)
            if "dtype" in config or "torch_dtype" in config:
                return parse_dtype(config.dtype())
        return None

    def check_parallel(self, config: ParallelConfig) -> None:
        if config.guidance > 1 or config.expert > 1:
            raise ValueError(
                f"FLUX.1 has one guidance branch and no experts, so {config} cannot be. Use tensor or sequence."
            )

    def shard(self, model: nn.Module, plan: ShardingPlan, ranks: Ranks) -> Shard:
        return shard_flux(model, plan, ranks)

    def create_job(self, params: GenerationParams) -> FluxJob:
        if params.task is not Task.IMAGE:
            raise ValueError("FLUX.1 writes no text. Chat with SenseNova-U1 or HunyuanImage-3.0.")
        job = FluxJob(self.pipeline, **params.as_keywords())
        job.adapters = read_adapter_choice(params.adapters, None, job.adapted_models)
        return job

    @property
    def defaults(self) -> Mapping[str, Any]:
        return call_defaults(self.pipeline.transformer)

    def workload(self, size: Size) -> Workload:
        """The planner does not know this config's names, so the larger of the two models' activations is given."""
        pipeline = self.pipeline
        pixels = size.height * size.width
        tokens = pixels // (2 * pipeline.vae_scale_factor) ** 2 + self.defaults["max_sequence_length"]
        in_blocks = LIVE_IN_BLOCKS * tokens * pipeline.transformer.inner_dim
        in_decoder = LIVE_IN_DECODER * pixels * pipeline.vae.config.block_out_channels[0]
        return Workload(
            image_tokens=tokens,
            steps=self.defaults["num_inference_steps"],
            prefix_tokens=0,
            decoding_bytes=max(in_blocks, in_decoder) * pipeline.transformer.dtype.itemsize,
        )

    def calibration_arguments(self) -> dict[str, object]:
        side = self.pipeline.config.image_size // 2
        return {"height": side, "width": side, "output_type": "latent"}

    def check_adapter(self, path: str | os.PathLike[str]) -> None:
        read_updates(self.pipeline, path, {})


def _component(folder: Path, entry: object) -> Component | None:
    if not isinstance(entry, list) or None in entry:
        return None
    if len(entry) == 2 and entry[0] == "transformers" and entry[1] in _ENCODERS:
        component = _empty_encoder(getattr(transformers, entry[1]), folder)
    else:
        component = saved_component(FluxFamily, folder, entry)
    if isinstance(component, FluxTransformer2DModel):
        _prepare_transformer(component)
    elif isinstance(component, nn.Module):
        declare_plan(component, replace(plan_of(component), auxiliary=True))
    return component


def _prepare_transformer(model: FluxTransformer2DModel) -> None:
    plan = ModelPlan(
        blocks=("transformer_blocks", "single_transformer_blocks"),
        stream_leaves=True,
        default_format=_default_format,
        sharding=sharding_plan(model),
    )
    declare_plan(model, plan)
    # diffusers' own would also take streamed blocks, and fail deep inside the compiler.
    model.compile_repeated_blocks = partial(compile_blocks, repeated_blocks(model))
    for module in list(model.modules()):
        for name in _RUN_LAST.get(type(module).__name__, ()):
            child = getattr(module, name, None)
            if child is not None:
                delattr(module, name)
                module.add_module(name, child)


def _default_format(module: str, format: str) -> str:
    """A modulation layer takes one token, which scales all the others: its input is never smoothed or rounded."""
    return INT4 if format == SVDQUANT and ".norm" in module else format


def _empty_encoder(model_class: type[PreTrainedModel], folder: Path) -> PreTrainedModel:
    """With real buffers, which are not in the checkpoint."""
    settings = Settings.read(folder / "config.json")
    check_quantization(settings)
    with (
        building(FluxFamily, model_class, folder),
        torch.device("cpu"),
        init_empty_weights(include_buffers=False),
        no_init_weights(),
    ):
        model = model_class(model_class.config_class.from_dict(settings.values)).eval()
    if hasattr(model, "shared"):
        model.set_input_embeddings(model.shared)  # one module, so that T5's table is read once
    return model
