"""Low-rank updates of stacked experts, applied to the tokens of each routed expert rather than to the stack."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, nn


@dataclass(frozen=True)
class ExpertUpdate:
    """One adapter's low-rank update of one stacked parameter."""

    parameter: str
    down: Tensor  # (experts, rank, inputs)
    up: Tensor  # (experts, outputs, rank)
    scale: float


def add_updates(
    updates: Sequence[ExpertUpdate], parameter: str, expert: int, inputs: Tensor, outputs: Tensor
) -> Tensor:
    """`outputs` are those of the expert's own matrix in `parameter`."""
    for update in updates:
        if update.parameter == parameter:
            down = update.down[expert].to(inputs.device)
            up = update.up[expert].to(inputs.device)
            inner = nn.functional.linear(inputs.to(down.dtype), down)
            outputs = (outputs + update.scale * nn.functional.linear(inner, up)).to(outputs.dtype)
    return outputs
