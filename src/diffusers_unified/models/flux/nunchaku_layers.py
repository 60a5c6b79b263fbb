"""Linear layers that keep their weights as a Nunchaku file has them, and unpack them for each matmul.

The file's order is that of tensor-core tiles. Each function below names the axes of the stored order, and permutes
them into (outputs, inputs). Outputs come in tiles of 128 that lie one after another, so a fused layer can be cut apart.
"""

import torch
from torch import Tensor, nn

from ...layers.matmul import linear
from ...quantization.formats import Int8
from ...quantization.integer_matmul import integer_matmul

TILE = 128
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)  # by fp4 code


def _nibbles(packed: Tensor) -> Tensor:
    """Split bytes into 4-bit values, the low one first. Those of int8 are signed, and those of uint8 are not."""
    return torch.stack([packed << 4 >> 4, packed >> 4], dim=-1).flatten(-2)


def _untile_codes(packed: Tensor) -> Tensor:
    # (128 outputs, 64 inputs, 16 outputs, 1 output, 8 inputs, 8 outputs, 32 inputs, byte): the step of each axis
    tiles = packed.view(len(packed) // TILE, -1, 8, 8, 4, 2, 2, 4)
    return _nibbles(tiles.permute(0, 2, 5, 3, 1, 6, 4, 7).reshape(packed.shape))


def _untile_scales(packed: Tensor) -> Tensor:
    """Also for vectors, such as the bias."""
    # (128 outputs, group, 16 outputs, 2 outputs, 8 outputs, 1 output)
    return packed.view(len(packed) // TILE, -1, 8, 4, 2, 2).permute(0, 2, 4, 3, 5, 1).reshape(packed.shape)


def _untile_fp8_scales(packed: Tensor) -> Tensor:
    # (128 outputs, 4 groups, 1 output, 8 outputs, 32 outputs, 1 group)
    tiles = packed.view(len(packed) // TILE, -1, 8, 4, 4, 4)
    return tiles.permute(0, 4, 3, 2, 1, 5).reshape(packed.shape).view(torch.float8_e4m3fn).float()


def _untile_low_rank(packed: Tensor, down: bool) -> Tensor:
    """(channels, rank) -> the weight of a linear layer."""
    # (16 channels, 16 of the rank, 1 row, 2 columns, 8 rows, 8 columns, 1 column)
    tiles = packed.view(len(packed) // 16, -1, 8, 4, 2, 2, 2)
    row_axis, column_axis = (1, 0) if down else (0, 1)
    return tiles.permute(row_axis, 4, 2, column_axis, 5, 3, 6).reshape(packed.shape[row_axis], -1)


class _Packed(nn.Linear):
    """A subclass, so that peft puts adapters on it. Its loader gives it its parameters."""

    def __init__(self, in_features: int, out_features: int) -> None:
        nn.Module.__init__(self)
        self.in_features = in_features
        self.out_features = out_features

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}"


class NunchakuLinear(_Packed):
    """SVDQuant: y = ((x + shift) / smooth) R^T + x down^T up^T + bias. `down` already undoes the smoothing.

    With several `parts` it is the sum of such layers, each on its slice of the inputs. A part is the suffix of its
    parameters' names, its width and its shift.
    """

    def __init__(self, parts: list[tuple[str, int, float]], out_features: int) -> None:
        super().__init__(sum(width for _, width, _ in parts), out_features)
        self.parts = parts

    def unpack(self, part: str = "") -> dict[str, Tensor]:
        """The terms of the formula, in plain order."""
        terms = self._unpack_small(part)
        dtype = terms["smooth"].dtype
        values, scales = self._unpack_residual(part)
        residual = values.to(dtype).view(*scales.shape, -1).mul_(scales.to(dtype)[..., None]).flatten(1)
        return {"residual": residual, **terms}

    def _unpack_small(self, part: str) -> dict[str, Tensor]:
        return {
            "smooth": _untile_scales(getattr(self, "smooth" + part)),
            "down": _untile_low_rank(getattr(self, "down" + part), down=True),
            "up": _untile_low_rank(getattr(self, "up" + part), down=False),
            "bias": _untile_scales(getattr(self, "bias" + part)),
        }

    def _is_fp4(self, part: str) -> bool:
        return getattr(self, "scales" + part).dtype == torch.uint8

    def _unpack_residual(self, part: str) -> tuple[Tensor, Tensor]:
        """Its values, in int8 if they are integers, and their (outputs, groups) scales."""
        packed = getattr(self, "weight" + part)
        scales = getattr(self, "scales" + part)
        if self._is_fp4(part):
            table = getattr(self, "smooth" + part).new_tensor(_E2M1)
            values = table[_untile_codes(packed.view(torch.uint8)).int()]
            scales = _untile_fp8_scales(scales)
        else:
            values = _untile_codes(packed)
            scales = _untile_scales(scales)
        channel_scales = getattr(self, "channel_scales" + part, None)
        if channel_scales is not None:
            scales = scales * _untile_scales(channel_scales)[:, None]
        tensor_scale = getattr(self, "tensor_scale" + part, None)
        if tensor_scale is not None:
            scales = scales * tensor_scale
        return values, scales

    def forward(self, inputs: Tensor) -> Tensor:
        terms = []
        slices = inputs.split([width for _, width, _ in self.parts], dim=-1)
        for (part, _, shift), part_inputs in zip(self.parts, slices, strict=True):
            shifted = part_inputs + shift if shift else part_inputs
            may_round = not self._is_fp4(part) and not shifted.requires_grad  # the kernel has no backward pass
            if may_round and Int8.multiplies_in_integers(shifted.flatten(0, -2)):
                layer = self._unpack_small(part)
                rows = (shifted / layer["smooth"]).flatten(0, -2)
                output = integer_matmul(rows, *self._unpack_residual(part)).unflatten(0, shifted.shape[:-1])
            else:
                layer = self.unpack(part)
                output = linear(shifted / layer["smooth"], layer["residual"])
            low_rank = linear(part_inputs, layer["down"])
            output.add_(linear(low_rank, layer["up"], layer["bias"]))
            terms.append(output)
        return sum(terms[1:], terms[0])


class NunchakuModulation(_Packed):
    """AWQ. The file interleaves the outputs' chunks and has added 1 to the scales, and diffusers expects neither."""

    scales: Tensor
    zeros: Tensor

    def unpack(self) -> dict[str, Tensor]:
        outputs = self.out_features
        chunks = outputs // self.in_features
        # (4 outputs, 64 inputs, 1 output, 32 inputs, 1 input, 8 inputs)
        codes = _nibbles(self.weight).view(outputs // 4, -1, 4, 2, 8, 4).permute(0, 2, 1, 3, 5, 4)
        weight = torch.addcmul(self.zeros.T[..., None], codes.reshape(outputs, -1, 64), self.scales.T[..., None])
        bias = self.bias.view(-1, chunks).T.clone(memory_format=torch.contiguous_format)
        bias[1::3] -= 1  # each three are a shift, a scale and a gate
        weight = weight.unflatten(0, (-1, chunks)).transpose(0, 1).reshape(outputs, -1)
        return {"weight": weight, "bias": bias.flatten()}

    def forward(self, inputs: Tensor) -> Tensor:
        return linear(inputs, **self.unpack())
