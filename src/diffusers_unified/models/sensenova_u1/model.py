"""SenseNova-U1: a Qwen3 language model with a second set of weights that denoises pixels."""

import math
from collections.abc import Mapping, Sequence

import torch
from diffusers.utils.accelerate_utils import apply_forward_hook
from torch import Tensor, nn

from ...layers.forward_batch import ForwardBatch, ImageTokens, Stage
from ...layers.group import group
from ...layers.model_plan import ModelPlan
from ...layers.norm import RMSNorm
from ...layers.rotary import Rotary, rotary_angles
from ...layers.sharding_plan import Colwise, Cut, Heads, Rowwise, ShardingPlan
from ...layers.text_head import TextHead, logits_of
from ...layers.timestep import TimestepEmbedder
from ..unified import UnifiedModel
from .config import SenseNovaU1Config
from .decoder import GENERATION, UNDERSTANDING, SenseNovaU1Layer
from .pixels import ConvolutionalHead, MLPHead, PixelEmbedder


class SenseNovaU1Model(UnifiedModel):
    """Modules have the publisher's names, so its checkpoints and adapters load as they are.

    A position is (t, row, column). A text token takes the next t; all tokens of an image share one.
    """

    config_class = SenseNovaU1Config
    _no_split_modules = ["SenseNovaU1Layer", "PixelEmbedder", "MLPHead", "ConvolutionalHead"]

    def __init__(self, config: SenseNovaU1Config) -> None:
        super().__init__(config)
        width = config.hidden_size
        decoder = group(
            embed_tokens=nn.Embedding(config.vocab_size, width),
            layers=nn.ModuleList(SenseNovaU1Layer(config, index) for index in range(config.num_hidden_layers)),
            norm=RMSNorm(width, config.rms_norm_eps),
            norm_mot_gen=RMSNorm(width, config.rms_norm_eps),
        )
        self.vision_model = group(embeddings=PixelEmbedder(config))
        self.language_model = group(model=decoder, lm_head=TextHead(width, config.vocab_size))
        self.fm_modules = group(
            vision_model_mot_gen=group(embeddings=PixelEmbedder(config)),
            timestep_embedder=TimestepEmbedder(width, nn.SiLU()),
            fm_head=ConvolutionalHead(config) if config.use_pixel_head else MLPHead(config),
        )
        if config.add_noise_scale_embedding:
            self.fm_modules.noise_scale_embedder = TimestepEmbedder(width, nn.SiLU())
        self.post_init()

    def get_input_embeddings(self) -> nn.Module:
        return self.language_model.model.embed_tokens

    def set_input_embeddings(self, embeddings: nn.Module) -> None:
        self.language_model.model.embed_tokens = embeddings

    def get_output_embeddings(self) -> nn.Module:
        return self.language_model.lm_head

    def set_output_embeddings(self, head: nn.Module) -> None:
        self.language_model.lm_head = head

    @property
    def model_plan(self) -> ModelPlan:
        return ModelPlan(
            blocks=("language_model.model.layers",),
            stages={f"*{GENERATION}*": Stage.DENOISING, "fm_modules*": Stage.DENOISING, "*": Stage.TEXT},
            stream_leaves=True,
            sharding=self._sharding_plan(),
        )

    def _sharding_plan(self) -> ShardingPlan:
        heads = self.config.num_attention_heads
        kv_heads = self.config.num_key_value_heads
        layer = "language_model.model.layers.*"
        head = "fm_modules.fm_head"
        cuts: dict[str, Cut] = {
            f"{layer}.self_attn.q_proj*": Heads(heads),
            f"{layer}.self_attn.k_proj*": Heads(kv_heads),
            f"{layer}.self_attn.v_proj*": Heads(kv_heads),
            f"{layer}.self_attn.o_proj*": Rowwise(),
            f"{layer}.mlp*.gate_proj": Colwise(),
            f"{layer}.mlp*.up_proj": Colwise(),
            f"{layer}.mlp*.down_proj": Rowwise(),
            "fm_modules.*_embedder.mlp.0": Colwise(),
            "fm_modules.*_embedder.mlp.2": Rowwise(),
        }
        summed = [f"{layer}.self_attn", f"{layer}.mlp*", "fm_modules.*_embedder"]
        if self.config.use_pixel_head:  # its convolutions need the whole grid
            return ShardingPlan(heads, kv_heads, cuts, summed)
        cuts |= {f"{head}.0": Colwise(), f"{head}.2": Rowwise()}
        return ShardingPlan(heads, kv_heads, cuts, [*summed, head], tokenwise={head: (1, 2)})

    def position(self, index: int, offset: int) -> tuple[int, ...]:
        return index, 0, 0

    def grid_offsets(self, rows: int, columns: int) -> Tensor:
        axes = [torch.arange(size, device="cpu") for size in (1, rows, columns)]
        return torch.cartesian_prod(*axes)

    def noise_scale(self, tokens: int) -> float:
        """The deviation of the starting noise. It grows with the image, to hide the same coarse detail."""
        config = self.config
        scale: float = config.noise_scale
        if config.noise_scale_mode in ("resolution", "dynamic", "dynamic_sqrt"):
            scale *= math.sqrt(tokens / config.noise_scale_base_image_seq_len)
        if config.noise_scale_mode == "dynamic_sqrt":
            scale = math.sqrt(scale)
        return min(scale, config.noise_scale_max_value)

    @apply_forward_hook
    def embed_image(self, pixels: Tensor) -> Tensor:
        """Input images (n, 3, height, width) in [0, 1] -> (n, rows, columns, hidden size)"""
        imagenet_mean = pixels.new_tensor([0.485, 0.456, 0.406])[:, None, None]
        imagenet_deviation = pixels.new_tensor([0.229, 0.224, 0.225])[:, None, None]
        return self.vision_model.embeddings((pixels - imagenet_mean) / imagenet_deviation)

    def image_tokens(self, pixels: Tensor) -> ImageTokens:
        """`pixels` is one input image, (3, height, width), nominally in [0, 1]."""
        grid = self.embed_image(pixels[None])[0]
        return ImageTokens(grid.flatten(0, 1), self.grid_offsets(*grid.shape[:2]))

    def embed_input_images(
        self, images: Sequence[Tensor], token_ids: Sequence[Tensor], inputs: Mapping[str, Tensor]
    ) -> list[list[ImageTokens]]:
        return [[self.image_tokens(pixels)] for pixels in images]

    @apply_forward_hook
    def embed_noisy_image(self, pixels: Tensor, time: Tensor) -> Tensor:
        """`time` is (1,) or (n,), from 0 for noise to 1 for the image. Returns (n, rows, columns, hidden size)."""
        grid = self.fm_modules.vision_model_mot_gen.embeddings(pixels)
        condition = self.fm_modules.timestep_embedder(time).to(grid.device)
        if self.config.add_noise_scale_embedding:
            level = self.noise_scale(grid.shape[1] * grid.shape[2]) / self.config.noise_scale_max_value
            condition = condition + self.fm_modules.noise_scale_embedder(time.new_full((1,), level)).to(grid.device)
        return grid + condition[:, None, None]

    def forward_batch(self, batch: ForwardBatch) -> Tensor:
        config = self.config
        time = rotary_angles(batch.positions[:, 0], config.head_dim // 2, config.rope_theta_text)
        space = rotary_angles(batch.positions[:, 1:], config.head_dim // 4, config.rope_theta_hw)
        rotary = Rotary.from_angles([time, space[:, 0], space[:, 1]])
        pathway = GENERATION if batch.stage is Stage.DENOISING else UNDERSTANDING
        return self.run_layers(self.language_model.model.layers, batch, rotary, pathway)

    @apply_forward_hook
    def norm_text(self, hidden: Tensor) -> Tensor:
        return self.language_model.model.norm(hidden)

    @apply_forward_hook
    def predict_text(self, hidden: Tensor, tokens: list[int] | None = None) -> Tensor:
        return logits_of(self.language_model.lm_head, self.language_model.model.norm(hidden), tokens)

    @apply_forward_hook
    def predict_image(self, grid: Tensor) -> Tensor:
        """(n, rows, columns, hidden size) -> the clean image (n, 3, height, width), nominally in [-1, 1]"""
        return self.fm_modules.fm_head(self.language_model.model.norm_mot_gen(grid))
