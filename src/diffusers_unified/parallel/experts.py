"""An experts layer of which this rank has a part."""

import torch
from torch import Tensor

from ..layers.experts import Experts
from ..layers.sharding_plan import share
from .ranks import Ranks
from .sequence import TokenSplit


def local_experts(count: int, ranks: Ranks) -> range:
    """Experts are dealt out whole, between tensor ranks too: a whole one is one read, and may be quantised."""
    rank, owners = 0, 1
    for group in (ranks.expert, *([ranks.sequence] if ranks.sequence_shards_experts else []), ranks.tensor):
        rank, owners = rank * group.size + group.rank, owners * group.size
    if count < owners:
        raise ValueError(f"A layer has {count} experts, too few for {owners} ranks. Lower `expert` or `tensor`.")
    return share(count, rank, owners)


class LocalExperts(Experts):
    """They are numbered from 0 here. The sum over the tensor ranks is left to the module around this one."""

    def __init__(self, whole: Experts, own: range, ranks: Ranks, tokens: TokenSplit) -> None:
        super().__init__(whole[index] for index in own)
        self.first, self.ranks, self.tokens = own.start, ranks, tokens

    def forward(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        if not self.ranks.sequence_shards_experts:
            return self.ranks.expert.sum(self._run_own(hidden, chosen, weights))
        group, lengths = self.ranks.sequence, self.tokens.lengths
        if lengths is None:
            return group.sum(self._run_own(hidden, chosen, weights))
        # A token has 8 experts, so nearly every rank needs it: a gather sends less than routing it would.
        routing = group.gather(torch.stack([chosen.to(weights.dtype), weights], dim=1), 0, lengths)
        terms = self._run_own(group.gather(hidden, 0, lengths), routing[:, 0].long(), routing[:, 1])
        return group.exchange(terms, lengths, [len(hidden)] * group.size).unflatten(0, (group.size, -1)).sum(dim=0)

    def _run_own(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        # The other ranks' experts get numbers after ours, and so never have their turn.
        return self.run_in_turn(hidden, torch.where(chosen < self.first, len(self), chosen - self.first), weights)
