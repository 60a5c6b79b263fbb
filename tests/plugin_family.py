"""A small family that the package knows nothing of: a one-axis transformer that denoises 8 x 8 cells of pixels."""

from dataclasses import dataclass

import torch
from diffusers import FlowMatchEulerDiscreteScheduler, SchedulerMixin
from torch import nn
from torch.nn.functional import pixel_shuffle, pixel_unshuffle
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

from diffusers_unified import UnifiedPipeline
from diffusers_unified.engine.diffusion_head import DiffusionHead, NoisyTokens
from diffusers_unified.engine.guidance import Branch
from diffusers_unified.engine.noise import LatentFormat
from diffusers_unified.engine.template import PromptTemplate, StopConditions, TextPrompt
from diffusers_unified.engine.text_codec import TextCodec
from diffusers_unified.layers.attention import Run
from diffusers_unified.layers.feed_forward import SwiGLU
from diffusers_unified.layers.model_plan import ModelPlan
from diffusers_unified.layers.rotary import Rotary, rotary_angles
from diffusers_unified.layers.timestep import TimestepEmbedder
from diffusers_unified.models.unified import UnifiedModel
from diffusers_unified.pipelines.family import CardInfo
from diffusers_unified.pipelines.loading import BUILTIN_MODEL
from diffusers_unified.pipelines.unified_family import UnifiedFamily

CELL = 8


class MosaicConfig(PreTrainedConfig):
    model_type = "mosaic"

    vocab_size: int = 1024
    hidden_size: int = 64
    num_hidden_layers: int = 3
    num_attention_heads: int = 4
    max_position_embeddings: int = 512


class MosaicLayer(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.heads = config.num_attention_heads
        self.norm = nn.RMSNorm(config.hidden_size)
        self.qkv = nn.Linear(config.hidden_size, 3 * config.hidden_size)
        self.out = nn.Linear(config.hidden_size, config.hidden_size)
        self.mlp = SwiGLU(config.hidden_size, 4 * config.hidden_size)

    def forward(self, hidden, rotary, attention, output_rows):
        queries, keys, values = self.qkv(self.norm(hidden)).unflatten(-1, (3, self.heads, -1)).unbind(1)
        hidden = hidden + self.out(attention(rotary(queries), rotary(keys), values).flatten(1))
        if output_rows is not None:
            hidden = hidden[output_rows]
        return hidden + self.mlp(self.norm(hidden))


class MosaicModel(UnifiedModel):
    config_class = MosaicConfig
    model_plan = ModelPlan(blocks=("layers",), stream_leaves=True)

    def __init__(self, config):
        super().__init__(config)
        width = config.hidden_size
        self.embed_tokens = nn.Embedding(config.vocab_size, width)
        self.embed_cells = nn.Linear(3 * CELL**2, width)
        self.embed_time = TimestepEmbedder(width, nn.SiLU())
        self.layers = nn.ModuleList(MosaicLayer(config) for _ in range(config.num_hidden_layers))
        self.to_cells = nn.Linear(width, 3 * CELL**2)
        self.lm_head = nn.Linear(width, config.vocab_size)
        self.post_init()

    def position(self, index, offset):
        return (offset,)

    def forward_batch(self, batch):
        angles = rotary_angles(batch.positions[:, 0], self.config.hidden_size // self.config.num_attention_heads, 1e4)
        return self.run_layers(self.layers, batch, Rotary.from_angles([angles]))

    def predict_text(self, hidden, tokens=None):
        return self.lm_head(hidden)


class MosaicTemplate(PromptTemplate):
    def answer_prompt(self, conversation):
        end = self.codec.control("<|im_end|>")
        return TextPrompt([*self.codec.encode([conversation.user_text]), end], StopConditions(frozenset({end})))

    thought_prompt = answer_prompt

    def image_prompt(self, conversation, thought, size, branch):
        text = conversation.user_text if branch is Branch.CONDITIONAL else self.negative_prompt
        return [*self.codec.encode([text]), self.codec.control("<img>")]

    def answer_text(self, tokens):
        return self.codec.decode(tokens, keep_special=False)


@dataclass
class MosaicHead(DiffusionHead):
    model: MosaicModel

    def embed(self, latents, sigma, next_sigma):
        cells = pixel_unshuffle(latents, CELL).flatten(2).mT
        hidden = self.model.embed_cells(cells) + self.model.embed_time(latents.new_tensor([sigma]))
        count = cells.shape[1]
        return NoisyTokens(hidden, torch.arange(count)[:, None], (Run(count, causal=False),))

    def predict(self, hidden, latents, sigma):
        cells = self.model.to_cells(hidden).mT.unflatten(2, (latents.shape[2] // CELL, -1))
        return pixel_shuffle(cells, CELL).unflatten(0, (-1, len(latents)))


class MosaicPipeline(UnifiedPipeline):
    def __init__(
        self,
        transformer: MosaicModel,
        tokenizer: PreTrainedTokenizerBase,
        scheduler: SchedulerMixin,
        *,
        num_inference_steps: int = 6,
        guidance_scale: float = 2.0,
        image_size: int = 32,
        think: bool = False,
        text_sampling: dict | None = None,
        base_model: str | None = None,
        format_version: int = 1,
    ):
        super().__init__()
        self.register_modules(transformer=transformer, tokenizer=tokenizer, scheduler=scheduler)
        self.register_to_config(
            num_inference_steps=num_inference_steps,
            guidance_scale=guidance_scale,
            image_size=image_size,
            think=think,
            text_sampling=text_sampling,
            base_model=base_model,
            format_version=format_version,
        )


class MosaicFamily(UnifiedFamily):
    name = "Mosaic"
    pipeline_class = MosaicPipeline
    component_classes = (MosaicModel,)
    card = CardInfo(licence_metadata={"license": "apache-2.0"}, licence_notice="Apache-2.0.")
    cell_size = CELL
    latent_format = LatentFormat(channels=3, downscale=1)

    def template(self, runner, request, memoize=None):
        return MosaicTemplate(TextCodec(self.pipeline.tokenizer), [], "", request.think, request.negative_prompt)

    def diffusion_head(self, runner, params):
        return MosaicHead(runner.model)


def build():
    """With random weights."""
    tokenizer = AutoTokenizer.from_pretrained(BUILTIN_MODEL / "tokenizer")
    model = MosaicModel(MosaicConfig(vocab_size=len(tokenizer))).eval()
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        if weight.ndim == 2:
            weight.data.normal_(0, 0.5 * weight.shape[1] ** -0.5, generator=generator)
        else:
            weight.data.normal_(0.5, 0.1, generator=generator)
    return MosaicPipeline(model, tokenizer, FlowMatchEulerDiscreteScheduler())
