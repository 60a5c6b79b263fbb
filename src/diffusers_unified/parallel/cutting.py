"""One rank's part of a linear layer, plain or quantised."""

from dataclasses import replace
from typing import Any, NamedTuple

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


def cut_layer(name: str, layer: Any, cut: Cut, group: Group) -> tuple[nn.Module, Spans, dict[str, Spans]]:
    """The part, on the meta device; its channels; and where each of its parameters lies in the whole one."""
    shape = [layer.out_features, layer.in_features]
    size, spans = shape[cut.axis], cut.spans(shape[cut.axis], group.rank, group.size)
    shape[cut.axis] = sum(map(len, spans))
    bias = None
    if layer.bias is not None and (cut.axis == 0 or group.rank == 0):  # only one term of a sum has it
        bias = nn.Parameter(layer.bias.new_empty(shape[0]))
    if type(layer) in (nn.Linear, Linear):
        part = type(layer)(shape[1], shape[0], False, "meta", layer.weight.dtype)
        part.bias = bias
    else:
        _check_packing(name, layer, cut, group.size)
        part = QuantizedLinear(replace(layer.format, outputs=shape[0], inputs=shape[1]), bias)
    parameters = {}
    for leaf, own in part.named_parameters():
        for axis, (length, whole) in enumerate(zip(own.shape, layer.get_parameter(leaf).shape, strict=True)):
            if length != whole:
                step = size // whole  # channels for each entry
                parameters[leaf] = Spans(axis, [range(span.start // step, span.stop // step) for span in spans])
    return part.eval(), Spans(cut.axis, spans), parameters


def _check_packing(name: str, layer: Any, cut: Cut, ranks: int) -> None:
    """Every rank's part is checked, so that all refuse together."""
    format: Any = getattr(layer, "format", None)
    size = (layer.out_features, layer.in_features)[cut.axis]
    step = (TILE, format.group)[cut.axis] if type(format) in (Int4, SvdQuant) else 1
    ends = [span.stop for rank in range(ranks) for span in cut.spans(size, rank, ranks)]
    if type(format) not in (Int8, Int4, SvdQuant) or any(end % step for end in ends):
        raise ValueError(
            f"{name} is stored quantised, in blocks that {ranks} tensor ranks cannot divide. Use sequence parallel "
            "instead, or load the original checkpoint with a `quantization_config`."
        )
