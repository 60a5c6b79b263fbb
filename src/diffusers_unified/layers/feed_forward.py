"""Gated feed-forward networks, used alone or as experts.

Each states its arithmetic as a `formula` over its projections, so that the experts layer can run the same arithmetic
with grouped matmuls.
"""

from collections.abc import Callable

from torch import Tensor, nn
from torch.nn.functional import silu

from .matmul import Linear

Projection = Callable[[Tensor], Tensor]


class SwiGLU(nn.Module):
    gate_is_first = True  # lets the native kernel run it as an expert

    def __init__(self, width: int, inner_width: int) -> None:
        super().__init__()
        self.gate_proj = Linear(width, inner_width, bias=False)
        self.up_proj = Linear(width, inner_width, bias=False)
        self.down_proj = Linear(inner_width, width, bias=False)

    @staticmethod
    def formula(hidden: Tensor, gate_proj: Projection, up_proj: Projection, down_proj: Projection) -> Tensor:
        return down_proj(silu(gate_proj(hidden)).mul_(up_proj(hidden)))

    def forward(self, hidden: Tensor) -> Tensor:
        return self.formula(hidden, self.gate_proj, self.up_proj, self.down_proj)


class FusedSwiGLU(nn.Module):
    """One matrix gives both halves. Despite its name, the gate is the second."""

    gate_is_first = False

    def __init__(self, width: int, inner_width: int) -> None:
        super().__init__()
        self.gate_and_up_proj = Linear(width, 2 * inner_width, bias=False)
        self.down_proj = Linear(inner_width, width, bias=False)

    @staticmethod
    def formula(hidden: Tensor, gate_and_up_proj: Projection, down_proj: Projection) -> Tensor:
        up, gate = gate_and_up_proj(hidden).chunk(2, dim=-1)
        return down_proj(silu(gate).mul_(up))

    def forward(self, hidden: Tensor) -> Tensor:
        return self.formula(hidden, self.gate_and_up_proj, self.down_proj)
