"""Each quantised layer beside the same matrix in bfloat16."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product

import torch
from torch import Tensor
from torch.nn.functional import linear

from diffusers_unified.quantization.formats import Format, Int4, Int8
from diffusers_unified.quantization.integer_matmul import integer_matmul, round_inputs
from diffusers_unified.quantization.layers import QuantizedLinear
from diffusers_unified.quantization.svdquant import SvdQuant

from ..timing import in_turns, seconds
from .report import milliseconds
from .runner import Row
from .sizes import Setup

Layer = Callable[[Tensor], Tensor]
_COPIES = 16  # called in turn, so that a large matrix comes from the device's memory and not from its cache
_GROUP_SIZE, _RANK = 64, 32


@torch.no_grad()
def compare_with_bfloat16(setup: Setup, shape: tuple[int, int]) -> Iterator[Row]:
    formats = {
        "int8": Int8(*shape),
        "int4": Int4(*shape, _GROUP_SIZE),
        "svdquant-int4": SvdQuant(*shape, _GROUP_SIZE, _RANK, False),
        "svdquant-int4, 4-bit activations": SvdQuant(*shape, _GROUP_SIZE, _RANK, True),
    }
    weight = torch.randn(shape, device=setup.device) / shape[1] ** 0.5
    plain = [partial(linear, weight=weight.bfloat16()) for _ in range(_COPIES)]
    for name, format in formats.items():
        parts = format.pack(weight)
        layers = [_layer(format, parts) for _ in range(_COPIES)]
        for rows in setup.sizes.rows:
            inputs = torch.randn(rows, shape[1], device=setup.device, dtype=torch.bfloat16)
            expected = inputs.float() @ format.matrix(parts).T
            error = (layers[0](inputs) - expected).norm() / expected.norm()
            timers = [partial(_call_seconds, contender, inputs) for contender in (plain, layers)]
            bfloat16, quantized = in_turns(timers, setup.sizes.repeats)
            yield {
                "Matrix": "{} x {}".format(*shape),
                "Format": name,
                "Rows": str(rows),
                "bfloat16": milliseconds(bfloat16),
                "Quantised": milliseconds(quantized),
                "Speed-up": f"{bfloat16 / quantized:.2f}x",
                "Error": f"{error:.2g}",
            }


@torch.no_grad()
def compare_integers(setup: Setup, shape: tuple[int, int]) -> Iterator[Row]:
    """ConvRot has the matmul of int8, SVDQuant that of int4, and Nunchaku that of int8 codes in groups."""
    weight = torch.randn(shape, device=setup.device) / shape[1] ** 0.5
    samples = {}
    for name, format in (("int8", Int8(*shape)), ("int4", Int4(*shape, _GROUP_SIZE))):
        parts = format.pack(weight)
        samples[name] = *parts.values(), format.matrix(parts)
    codes, row_scales, matrix = samples["int8"]
    samples["int8 in groups"] = codes, row_scales[:, None].repeat(1, shape[1] // _GROUP_SIZE), matrix
    for (name, (codes, scales, matrix)), rows in product(samples.items(), setup.sizes.rows[-2:]):
        inputs = torch.randn(rows, shape[1], device=setup.device, dtype=torch.bfloat16)
        plain = partial(linear, weight=matrix.bfloat16())
        integers = partial(integer_matmul, codes=codes, scales=scales)
        if setup.device == "cpu":
            integers = partial(_reference, matrix)
        expected = inputs.float() @ matrix.T
        timers = [partial(_call_seconds, [contender] * _COPIES, inputs) for contender in (plain, integers)]
        bfloat16, rounded = in_turns(timers, setup.sizes.repeats)
        yield {
            "Matrix": "{} x {}".format(*shape),
            "Weights": name,
            "Rows": str(rows),
            "bfloat16": milliseconds(bfloat16),
            "In integers": milliseconds(rounded),
            "Speed-up": f"{bfloat16 / rounded:.2f}x",
            "Error": f"{(integers(inputs) - expected).norm() / expected.norm():.2g}",
        }


def _reference(matrix: Tensor, inputs: Tensor) -> Tensor:
    return linear(round_inputs(inputs), matrix)


def _layer(format: Format, parts: dict[str, Tensor]) -> QuantizedLinear:
    layer = QuantizedLinear(format)
    layer.set_parts({name: part.clone() for name, part in parts.items()})
    return layer


def _call_seconds(layers: Sequence[Layer], inputs: Tensor) -> float:
    def call_all() -> None:
        for layer in layers:
            layer(inputs)

    return seconds(call_all) / len(layers)
