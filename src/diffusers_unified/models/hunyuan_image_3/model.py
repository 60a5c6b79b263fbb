"""HunyuanImage-3.0: one mixture-of-experts transformer that decodes text and predicts the flow of VAE latents."""

from collections.abc import Mapping, Sequence

import torch
from diffusers.utils.accelerate_utils import apply_forward_hook
from torch import Tensor, nn

from ...layers.forward_batch import ForwardBatch, ImageTokens, Stage
from ...layers.group import group
from ...layers.matmul import Linear
from ...layers.model_plan import ModelPlan
from ...layers.norm import RMSNorm
from ...layers.rotary import Rotary, rotary_angles
from ...layers.sharding_plan import Colwise, Cut, HeadGroups, Rowwise, ShardingPlan
from ...layers.text_head import TextHead, logits_of
from ...layers.timestep import TimestepEmbedder
from ..unified import UnifiedModel
from .config import HunyuanImage3Config
from .decoder import HunyuanImage3Layer
from .encoders import ImageEncoders
from .latents import LatentEmbedder, VelocityHead

_TIME_SCALE = 1000


def diagonal(tokens: int) -> Tensor:
    """The offsets of tokens that are not in a grid."""
    return torch.arange(tokens, device="cpu")[:, None].repeat(1, 2)


class HunyuanImage3Model(UnifiedModel):
    """Modules have the publisher's names, so its checkpoints and adapters load as they are.

    A position is (y, x). The token at index i has (i, i), unless it is in a grid. `sigma` is (1,) or (n,), from 1 for
    noise to 0 for the image.
    """

    config_class = HunyuanImage3Config
    _no_split_modules = ["HunyuanImage3Layer", "LatentEmbedder", "VelocityHead"]
    _keep_in_fp32_modules_strict = ["wg"]
    image_input_names = ("pixel_values", "image_sizes", "tower_pixel_values", "tower_shapes")
    image_encoders: ImageEncoders | None = None  # lent by the pipeline, whose components they are

    def __init__(self, config: HunyuanImage3Config) -> None:
        super().__init__(config)
        width = config.hidden_size
        self.model = group(
            wte=nn.Embedding(config.vocab_size, width),
            layers=nn.ModuleList(HunyuanImage3Layer(config, index) for index in range(config.num_hidden_layers)),
            ln_f=RMSNorm(width, config.rms_norm_eps),
        )
        self.lm_head = TextHead(width, config.vocab_size)
        self.patch_embed = LatentEmbedder(config)
        self.final_layer = VelocityHead(config)
        aligner = nn.Sequential(Linear(config.vision_hidden_size, width), nn.GELU(), Linear(width, width))
        self.vision_aligner = group(layers=aligner)
        embedders = ["timestep_emb", "time_embed", "time_embed_2"]
        if config.cfg_distilled:
            embedders.append("guidance_emb")
        if config.use_meanflow:
            embedders.append("timestep_r_emb")
        for name in embedders:
            self.add_module(name, TimestepEmbedder(width, nn.GELU()))
        self.post_init()

    def get_input_embeddings(self) -> nn.Module:
        return self.model.wte

    def set_input_embeddings(self, embeddings: nn.Module) -> None:
        self.model.wte = embeddings

    @property
    def model_plan(self) -> ModelPlan:
        return ModelPlan(
            blocks=("model.layers",),
            stages={"model.*": None, "lm_head*": Stage.TEXT, "vision_aligner*": Stage.TEXT, "*": Stage.DENOISING},
            stream_leaves=True,
            sharding=self._sharding_plan(),
        )

    def _sharding_plan(self) -> ShardingPlan:
        heads = self.config.num_attention_heads
        kv_heads = self.config.num_key_value_heads
        attention = "model.layers.*.self_attn"
        mlp = "model.layers.*.mlp"
        cuts: dict[str, Cut] = {
            f"{attention}.qkv_proj": HeadGroups(heads, kv_heads),
            f"{attention}.o_proj": Rowwise(),
            f"{mlp}.shared_mlp.gate_and_up_proj": Colwise((1, 1)),
            f"{mlp}.shared_mlp.down_proj": Rowwise(),
            "*_emb*.mlp.0": Colwise(),
            "*_emb*.mlp.2": Rowwise(),
        }
        return ShardingPlan(heads, kv_heads, cuts, [attention, mlp, "*_emb*.mlp"], head_counts={attention: "kv_heads"})

    def position(self, index: int, offset: int) -> tuple[int, ...]:
        return offset, offset

    def grid_offsets(self, rows: int, columns: int) -> Tensor:
        """The grid is centred on the stretch of the diagonal that its tokens would take as text."""
        tokens = rows * columns
        y = torch.arange(rows, device="cpu") + (tokens - rows) // 2
        x = torch.arange(columns, device="cpu") + (tokens - columns) // 2
        return torch.cartesian_prod(y, x)

    @apply_forward_hook
    def embed_latents(self, latents: Tensor, sigma: Tensor) -> Tensor:
        """(n, channels, rows, columns) -> (n, rows * columns, hidden size)"""
        return self.patch_embed(latents, self.time_embed(sigma * _TIME_SCALE)).flatten(2).transpose(1, 2)

    @apply_forward_hook
    def embed_time(self, sigma: Tensor) -> Tensor:
        """The token before an image's latents."""
        return self.timestep_emb(sigma * _TIME_SCALE)

    @apply_forward_hook
    def embed_step(self, sigma: Tensor, next_sigma: Tensor, guidance_scale: float) -> Tensor:
        """(n, 1 to 3, hidden size): the tokens before the latents being denoised."""
        tokens = [self.embed_time(sigma)]
        if self.config.cfg_distilled:
            # The publisher rounds to bfloat16, and 2496 is embedded very differently from 2500.
            guidance = torch.full_like(sigma, guidance_scale * _TIME_SCALE, dtype=torch.bfloat16)
            tokens.append(self.guidance_emb(guidance))
        if self.config.use_meanflow:
            tokens.append(self.timestep_r_emb(next_sigma * _TIME_SCALE))
        return torch.stack([token.to(sigma.device) for token in tokens], dim=1)

    @apply_forward_hook
    def embed_vision(self, features: Tensor) -> Tensor:
        """The vision tower's output -> tokens."""
        return self.vision_aligner.layers(features.to(next(self.vision_aligner.parameters()).dtype))

    def image_tokens(
        self, latents: Tensor, separator: Tensor, features: Tensor, feature_grid: Sequence[int]
    ) -> list[ImageTokens]:
        """An input image: its noise level, and then its latents, the separator's token and the tower's features."""
        device = latents.device
        clean = torch.zeros(1, device=device)
        parts = [self.embed_latents(latents, clean)[0], self.embed_text(separator), self.embed_vision(features)]
        offsets = diagonal(sum(map(len, parts)))
        features_start = len(parts[0]) + 1
        for start, (rows, columns) in ((0, latents.shape[2:]), (features_start, feature_grid)):
            offsets[start : start + rows * columns] = start + self.grid_offsets(rows, columns)
        joint = torch.cat([part.to(device) for part in parts])
        return [ImageTokens(self.embed_time(clean), diagonal(1)), ImageTokens(joint, offsets)]

    def embed_input_images(
        self, images: Sequence[Tensor], token_ids: Sequence[Tensor], inputs: Mapping[str, Tensor]
    ) -> list[list[ImageTokens]]:
        encoders = self.image_encoders
        if encoders is None:
            raise ValueError(
                "This transformer has no VAE and no vision tower, so it reads no images. "
                "Load a whole checkpoint, with AutoModelForImageTextToText or UnifiedPipeline."
            )
        # A model at a time, so that one that is offloaded is fetched once.
        grids = inputs["tower_shapes"]
        all_features = list(map(encoders.features, inputs["tower_pixel_values"].chunk(len(grids)), grids))
        all_latents = [encoders.latents(pixels, self) for pixels in images]
        embedded = []
        for ids, latents, features, grid in zip(token_ids, all_latents, all_features, grids.tolist(), strict=True):
            separator_index = min(1 + latents[0, 0].numel(), len(ids) - 1)  # the caller refuses too few ids
            embedded.append(self.image_tokens(latents, ids[separator_index][None], features, grid))
        return embedded

    def forward_batch(self, batch: ForwardBatch) -> Tensor:
        by_y, by_x = rotary_angles(batch.positions, self.config.head_dim, self.config.rope_theta_2d).unbind(1)
        angles = torch.stack([by_y[:, 0::2], by_x[:, 1::2]], dim=-1).flatten(1)  # frequencies alternate between axes
        rotary = Rotary.from_angles([angles])
        return self.run_layers(self.model.layers, batch, rotary)

    @apply_forward_hook
    def norm_text(self, hidden: Tensor) -> Tensor:
        return self.model.ln_f(hidden)

    @apply_forward_hook
    def predict_text(self, hidden: Tensor, tokens: list[int] | None = None) -> Tensor:
        return logits_of(self.lm_head, self.model.ln_f(hidden), tokens)

    @apply_forward_hook
    def predict_velocity(self, grid: Tensor, sigma: Tensor) -> Tensor:
        """The last layer's output (n, rows, columns, hidden size), not normed -> (n, channels, rows, columns)"""
        return self.final_layer(grid.permute(0, 3, 1, 2), self.time_embed_2(sigma * _TIME_SCALE))
