"""An experts layer of which this rank has a part."""

import torch
from torch import Tensor

from ..layers.experts import Experts
from ..layers.sharding_plan import share
from .ranks import Ranks
from .sequence import TokenSplit


def local_experts(count: int, ranks: Ranks) -> range:
    """Experts are assigned whole, between tensor ranks too: a whole one is one read, and may be quantised."""
    if ranks.sequence_shards_experts:
        groups = [ranks.expert, ranks.sequence, ranks.tensor]
    else:
        groups = [ranks.expert, ranks.tensor]
    rank = 0
    owners = 1
    for group in groups:
        rank = rank * group.size + group.rank
        owners *= group.size
    if count < owners:
        raise ValueError(f"A layer has {count} experts, too few for {owners} ranks. Lower `expert` or `tensor`.")
    return share(count, rank, owners)


class LocalExperts(Experts):
    """They are numbered from 0 here. The sum over the tensor ranks is left to the module around this one."""

    def __init__(self, whole: Experts, local: range, ranks: Ranks, tokens: TokenSplit) -> None:
        super().__init__(whole[index] for index in local)
        self.first = local.start
        self.ranks = ranks
        self.tokens = tokens

    def forward(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        if not self.ranks.sequence_shards_experts:
            return self.ranks.expert.sum(self._run_local(hidden, chosen, weights))
        group = self.ranks.sequence
        lengths = self.tokens.lengths
        if lengths is None:
            return group.sum(self._run_local(hidden, chosen, weights))
        # A token has 8 experts, so nearly every rank needs it: a gather sends less than routing it would.
        routing = group.gather(torch.stack([chosen.to(weights.dtype), weights], dim=1), 0, lengths)
        all_hidden = group.gather(hidden, 0, lengths)
        terms = self._run_local(all_hidden, chosen=routing[:, 0].long(), weights=routing[:, 1])
        received = group.exchange(terms, lengths, [len(hidden)] * group.size)
        return received.unflatten(0, (group.size, -1)).sum(dim=0)

    def _run_local(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        # The other ranks' experts get numbers after ours, and so never have their turn.
        local_chosen = torch.where(chosen < self.first, len(self), chosen - self.first)
        mixed = self.run_natively(hidden, local_chosen, weights)
        return self.run_in_turn(hidden, local_chosen, weights) if mixed is None else mixed
