"""The layers of the VAE. It is a video network: tensors are (n, channels, frames, height, width)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention, silu

from ...layers.matmul import conv2d, linear


def _norm(channels: int) -> nn.GroupNorm:
    return nn.GroupNorm(32, channels, eps=1e-6)


class FrameConvolution(nn.Conv3d):
    """3 x 3 x 3 with zero padding, a frame at a time. An image has 1 to 4 frames, so much of the kernel would meet
    only padding; that part is skipped."""

    output_axis = 1

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 3, padding=1)

    def forward(self, video: Tensor, last_only: bool = False) -> Tensor:
        frames = range(video.shape[2])
        if last_only:
            frames = frames[-1:]
        return torch.stack([self._frame(video, frame) for frame in frames], dim=2)

    def _frame(self, video: Tensor, frame: int) -> Tensor:
        start = max(frame - 1, 0)
        stop = min(frame + 2, video.shape[2])
        kernel = self.weight[:, :, start - frame + 1 : stop - frame + 1]
        return conv2d(video[:, :, start:stop].flatten(1, 2), kernel.flatten(1, 2), self.bias, padding=1)


class PointwiseConvolution(nn.Conv3d):
    """1 x 1 x 1, on (..., channels)."""

    output_axis = -1

    def __init__(self, width: int) -> None:
        super().__init__(width, width, 1)

    def forward(self, tokens: Tensor) -> Tensor:
        return linear(tokens, self.weight.flatten(1), self.bias)


class ResidualBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1 = _norm(width)
        self.conv1 = FrameConvolution(width, width)
        self.norm2 = _norm(width)
        self.conv2 = FrameConvolution(width, width)

    def forward(self, video: Tensor) -> Tensor:
        hidden = self.conv1(silu(self.norm1(video), inplace=True))
        hidden = silu(self.norm2(hidden), inplace=True)
        return self.conv2(hidden).add_(video)


class AttentionBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = _norm(width)
        self.q = PointwiseConvolution(width)
        self.k = PointwiseConvolution(width)
        self.v = PointwiseConvolution(width)
        self.proj_out = PointwiseConvolution(width)

    def forward(self, video: Tensor) -> Tensor:
        tokens = self.norm(video).flatten(2).mT.contiguous()[:, None]
        attended = scaled_dot_product_attention(self.q(tokens), self.k(tokens), self.v(tokens))
        return video + self.proj_out(attended).mT.reshape(video.shape)


class Middle(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.block_1 = ResidualBlock(width)
        self.attn_1 = AttentionBlock(width)
        self.block_2 = ResidualBlock(width)


class Downsample(nn.Module):
    """Moves cells of frames x 2 x 2 into the channels. Unlike in pixel_unshuffle, the channel is the fast index."""

    def __init__(self, inputs: int, outputs: int, frames: int) -> None:
        super().__init__()
        self.frames = frames
        self.outputs = outputs
        self.conv = FrameConvolution(inputs, outputs // (4 * frames))

    def forward(self, video: Tensor) -> Tensor:
        return self._fold(self.conv(video)) + _average_channels(self._fold(video), self.outputs)

    def _fold(self, video: Tensor) -> Tensor:
        cells = video.unflatten(4, (-1, 2)).unflatten(3, (-1, 2)).unflatten(2, (-1, self.frames))
        return cells.permute(0, 3, 5, 7, 1, 2, 4, 6).flatten(1, 4)


class Upsample(nn.Module):
    """The reverse of `Downsample`."""

    def __init__(self, inputs: int, outputs: int, frames: int) -> None:
        super().__init__()
        self.frames = frames
        self.conv = FrameConvolution(inputs, outputs * 4 * frames)

    def forward(self, video: Tensor) -> Tensor:
        cells = _add_repeated(self.conv(video), video).unflatten(1, (self.frames, 2, 2, -1))
        return cells.permute(0, 4, 5, 1, 6, 2, 7, 3).flatten(6).flatten(4, 5).flatten(2, 3)


class Level(nn.Sequential):
    def __init__(self, width: int, blocks: int) -> None:
        super().__init__()
        self.block = nn.Sequential()
        for _ in range(blocks):
            self.block.append(ResidualBlock(width))


def _levels(widths: Sequence[int], blocks: int) -> nn.Sequential:
    levels = [Level(width, blocks) for width in widths]
    return nn.Sequential(*levels)


class Encoder(nn.Module):
    def __init__(self, widths: Sequence[int], blocks: int, outputs: int, frame_steps: Sequence[int]) -> None:
        super().__init__()
        self.conv_in = FrameConvolution(3, widths[0])
        self.down = _levels(widths, blocks)
        for index, frames in enumerate(frame_steps):
            self.down[index].downsample = Downsample(widths[index], widths[index + 1], frames)
        self.mid = Middle(widths[-1])
        self.norm_out = _norm(widths[-1])
        self.conv_out = FrameConvolution(widths[-1], outputs)

    def forward(self, video: Tensor) -> Tensor:
        hidden = self.mid(self.down(self.conv_in(video)))
        output = self.conv_out(silu(self.norm_out(hidden)))
        return output + _average_channels(hidden, output.shape[1])


class Decoder(nn.Module):
    def __init__(self, widths: Sequence[int], blocks: int, inputs: int, frame_steps: Sequence[int]) -> None:
        super().__init__()
        self.conv_in = FrameConvolution(inputs, widths[0])
        self.mid = Middle(widths[0])
        self.up = _levels(widths, blocks)
        for index, frames in enumerate(frame_steps):
            self.up[index].upsample = Upsample(widths[index], widths[index + 1], frames)
        self.norm_out = _norm(widths[-1])
        self.conv_out = FrameConvolution(widths[-1], 3)

    def forward(self, latents: Tensor) -> Tensor:
        """Returns only the last frame, which is the image."""
        hidden = self.up(self.mid(_add_repeated(self.conv_in(latents), latents)))
        return self.conv_out(silu(self.norm_out(hidden), inplace=True), last_only=True)


def _average_channels(video: Tensor, channels: int) -> Tensor:
    return video.unflatten(1, (channels, -1)).mean(dim=2)


def _add_repeated(wide: Tensor, narrow: Tensor) -> Tensor:
    """Each channel of `narrow` is added to as many neighbouring channels of `wide` as it takes."""
    return wide.unflatten(1, (narrow.shape[1], -1)).add_(narrow[:, :, None]).flatten(1, 2)
