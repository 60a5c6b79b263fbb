"""One rank's part of a linear layer, plain or quantised."""

from dataclasses import replace
from typing import NamedTuple, cast

from torch import nn

from ..layers.matmul import Linear
from ..layers.sharding_plan import Cut
from ..quantization.formats import TILE, Int4, Int8
from ..quantization.layers import QuantizedLinear
from ..quantization.svdquant import SvdQuant
from .group import Group


class Spans(NamedTuple):
    axis: int
    spans: list[range]


def cut_layer(name: str, layer: nn.Linear, cut: Cut, group: Group) -> tuple[nn.Module, Spans, dict[str, Spans]]:
    """The part, on the meta device; its channels; and where each of its parameters lies in the whole one."""
    shape = [layer.out_features, layer.in_features]
    size = shape[cut.axis]
    spans = cut.spans(size, group.rank, group.size)
    shape[cut.axis] = sum(map(len, spans))
    outputs, inputs = shape
    bias = None
    if layer.bias is not None and (cut.axis == 0 or group.rank == 0):  # only one term of a sum has it
        bias = nn.Parameter(layer.bias.new_empty(outputs))
    if type(layer) in (nn.Linear, Linear):
        part = type(layer)(inputs, outputs, bias=False, device="meta", dtype=layer.weight.dtype)
        part.register_parameter("bias", bias)
    else:
        _check_packing(name, layer, cut, group.size)
        whole_format = cast(QuantizedLinear, layer).format
        part = QuantizedLinear(replace(whole_format, outputs=outputs, inputs=inputs), bias)
    parameters = {}
    for leaf, local in part.named_parameters():
        whole_shape = layer.get_parameter(leaf).shape
        for axis, (length, whole) in enumerate(zip(local.shape, whole_shape, strict=True)):
            if length != whole:
                step = size // whole  # channels for each entry
                parameters[leaf] = Spans(axis, [range(span.start // step, span.stop // step) for span in spans])
    return part.eval(), Spans(cut.axis, spans), parameters


def _check_packing(name: str, layer: nn.Linear, cut: Cut, ranks: int) -> None:
    """Every rank's part is checked, so that all refuse together."""
    format = getattr(layer, "format", None)
    size = layer.out_features if cut.axis == 0 else layer.in_features
    step = 1
    if type(format) in (Int4, SvdQuant):
        step = TILE if cut.axis == 0 else cast(Int4, format).group
    ends: list[int] = []
    for rank in range(ranks):
        ends += [span.stop for span in cut.spans(size, rank, ranks)]
    if type(format) not in (Int8, Int4, SvdQuant) or any(end % step for end in ends):
        raise ValueError(
            f"{name} is stored quantised, in blocks that {ranks} tensor ranks cannot divide. Use sequence parallel "
            "instead, or load the original checkpoint with a `quantization_config`."
        )
