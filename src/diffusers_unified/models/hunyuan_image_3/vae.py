"""HunyuanImage-3.0's VAE: a video autoencoder, used on single images."""

from collections.abc import Callable, Sequence
from functools import wraps
from itertools import product
from typing import Any

import torch
from diffusers import ConfigMixin, ModelMixin
from diffusers.configuration_utils import register_to_config
from diffusers.models.autoencoders.vae import DecoderOutput, DiagonalGaussianDistribution
from diffusers.models.modeling_outputs import AutoencoderKLOutput
from diffusers.utils.accelerate_utils import apply_forward_hook
from torch import Tensor

from ...checkpoints.settings import Settings
from ...layers.model_plan import ModelPlan
from ...loading.component import CheckedLoading
from .vae_layers import Decoder, Encoder

_TILE_OVERLAP = 1 / 8
_LIVE_ACTIVATIONS = 6  # of the largest size, at the decoder's peak


def _with_forward_hook(method: Callable) -> Callable:
    """The decorator of diffusers 0.40 loses the method's signature and docstring."""
    return wraps(method)(apply_forward_hook(method))


class AutoencoderKLHunyuanImage3(CheckedLoading, ModelMixin, ConfigMixin):
    """Images are (n, 3, height, width) in [-1, 1]. As in diffusers, the caller applies `scaling_factor`."""

    _no_split_modules = ["ResidualBlock", "AttentionBlock"]
    model_plan = ModelPlan(stream_leaves=True, auxiliary=True)

    @register_to_config
    def __init__(
        self,
        block_out_channels: Sequence[int] = (128, 256, 512, 1024, 1024),
        layers_per_block: int = 2,
        latent_channels: int = 32,
        ffactor_spatial: int = 16,
        ffactor_temporal: int = 4,
        sample_size: int = 384,
        scaling_factor: float = 0.562679178327931,
        shift_factor: float = 0.0,
    ) -> None:
        super().__init__()
        halvings = ffactor_spatial.bit_length() - 1
        time_halvings = ffactor_temporal.bit_length() - 1
        if not time_halvings <= halvings < len(block_out_channels):
            raise ValueError(f"{len(block_out_channels)} levels cannot shrink an image by {ffactor_spatial}.")
        frame_steps = [1] * (halvings - time_halvings) + [2] * time_halvings
        self.encoder = Encoder(block_out_channels, layers_per_block, 2 * latent_channels, frame_steps)
        self.decoder = Decoder(block_out_channels[::-1], layers_per_block + 1, latent_channels, frame_steps[::-1])
        self.use_tiling = False

    @staticmethod
    def config_from_published(settings: Settings) -> dict[str, Any]:
        for key in ("downsample_match_channel", "upsample_match_channel"):
            settings.require(key, True)
        sizes = ("latent_channels", "ffactor_spatial", "ffactor_temporal", "sample_size")
        return {
            **{key: settings.size(key) for key in sizes},
            "block_out_channels": settings.get("block_out_channels", list),
            "layers_per_block": settings.get("layers_per_block", int),
            "scaling_factor": settings.get("scaling_factor", float, 1.0),
            "shift_factor": settings.get("shift_factor", float, 0.0),
        }

    def enable_tiling(self) -> None:
        """Decode in tiles of `sample_size` pixels. The norms then see a tile at a time, so the image changes.

        Examples:
            >>> pipe.vae.enable_tiling()
        """
        self.use_tiling = True

    def disable_tiling(self) -> None:
        """Decode each image whole, which is the default.

        Examples:
            >>> pipe.vae.disable_tiling()
        """
        self.use_tiling = False

    def decoding_bytes(self, height: int, width: int, tiled: bool = False) -> int:
        """The activations that decoding one image needs."""
        if tiled:
            height = min(height, self.config.sample_size)
            width = min(width, self.config.sample_size)
        values = self.config.block_out_channels[0] * self.config.ffactor_temporal * height * width
        return _LIVE_ACTIVATIONS * values * self.dtype.itemsize

    @_with_forward_hook
    def encode(
        self, pictures: Tensor, return_dict: bool = True
    ) -> AutoencoderKLOutput | tuple[DiagonalGaussianDistribution]:
        """Encode images to a distribution over latents.

        Args:
            pictures: Images of shape (n, 3, height, width), in [-1, 1].
            return_dict: If false, return a tuple.

        Returns:
            An output whose `latent_dist` is the distribution, or a tuple that holds it.

        Examples:
            >>> latents = vae.encode(images).latent_dist.sample()
        """
        video = pictures.to(self.dtype)[:, :, None].expand(-1, -1, self.config.ffactor_temporal, -1, -1)
        posterior = DiagonalGaussianDistribution(self.encoder(video)[:, :, 0])
        return AutoencoderKLOutput(latent_dist=posterior) if return_dict else (posterior,)

    @_with_forward_hook
    def decode(
        self, latents: Tensor, return_dict: bool = True, *, tiled: bool | None = None
    ) -> DecoderOutput | tuple[Tensor]:
        """Decode latents to images, one at a time.

        Args:
            latents: (n, latent channels, rows, columns), without `scaling_factor`.
            return_dict: If false, return a tuple.
            tiled: Whether to decode in tiles. By default, `enable_tiling` decides.

        Returns:
            An output whose `sample` is the images, (n, 3, height, width), or a tuple that holds them.

        Examples:
            >>> images = vae.decode(latents).sample
        """
        if tiled is None:
            tiled = self.use_tiling
        decode = self._decode_tiles if tiled else self._decode_whole
        images = torch.cat([decode(latent) for latent in latents.to(self.dtype).split(1)])
        return DecoderOutput(sample=images) if return_dict else (images,)

    def forward(self, pictures: Tensor, return_dict: bool = True) -> DecoderOutput | tuple[Tensor]:
        return self.decode(self.encode(pictures).latent_dist.mode(), return_dict)

    def _decode_whole(self, latents: Tensor) -> Tensor:
        return self.decoder(latents[:, :, None])[:, :, 0]

    def _decode_tiles(self, latents: Tensor) -> Tensor:
        factor = self.config.ffactor_spatial
        tile = max(2, self.config.sample_size // factor)
        overlap = max(1, int(tile * _TILE_OVERLAP))
        height, width = latents.shape[2:]
        total = latents.new_zeros(1, 3, height * factor, width * factor, dtype=torch.float32)
        weights = latents.new_zeros(height * factor, width * factor, dtype=torch.float32)
        for top, left in product(_tile_starts(height, tile, overlap), _tile_starts(width, tile, overlap)):
            pixels = self._decode_whole(latents[:, :, top : top + tile, left : left + tile]).to(latents.device)
            row_fade = _fade(pixels.shape[2], overlap * factor, latents.device)
            column_fade = _fade(pixels.shape[3], overlap * factor, latents.device)
            fade = torch.outer(row_fade, column_fade)
            rows = slice(top * factor, (top + tile) * factor)
            columns = slice(left * factor, (left + tile) * factor)
            total[:, :, rows, columns] += pixels * fade
            weights[rows, columns] += fade
        return (total / weights).to(latents.dtype)


def _tile_starts(length: int, tile: int, overlap: int) -> list[int]:
    """The last tile ends at the edge, so it may overlap by more."""
    return [*range(0, length - tile, tile - overlap), max(0, length - tile)]


def _fade(length: int, margin: int, device: torch.device) -> Tensor:
    """Weights that fall in a line towards both ends."""
    distance = torch.arange(length, device=device) + 0.5
    return (torch.minimum(distance, length - distance) / margin).clamp(max=1)
