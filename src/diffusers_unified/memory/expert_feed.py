"""Bring one layer's routed experts to where they are computed."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from ..layers.expert_store import RunExperts
from .plan import FEW_TOKENS
from .store import LOOKAHEAD, WeightStore
from .units import Kind, Unit

_NEARLY_ALL = 0.75  # of a layer's experts
_GUESSED_SHARE = 0.75  # of a token's experts. The guesses after those are often wrong, and each costs a read.
_LEAST_ACCURACY = 0.75  # of a layer's recent guesses, below which they waste more of the disk's time than they save
_RECENT_GUESSES = 8


class ExpertFeed:
    """Reads a layer's later experts, and the next layer's first, while the earlier ones compute."""

    def __init__(
        self,
        store: WeightStore,
        units: Sequence[Unit | None],
        router: Tensor | None,
        next_layer: "ExpertFeed | None",
    ) -> None:
        """A unit is None if that expert is resident. `router` is the layer's (experts, width) matrix, if it has one."""
        self.store = store
        self.units = units
        self.router = router
        self.next_layer = next_layer
        self.first_units = [unit for unit in units if unit is not None][:LOOKAHEAD]
        self.had_to_read = True  # in its last pass
        self._guesses: Sequence[Unit] = ()  # of the next layer's reads
        self._likely: set[int] = set()  # the guess of this layer's next routing
        self._accuracy = 1.0

    def dispatch(
        self, run: RunExperts, hidden: Tensor, chosen: Tensor, weights: Tensor, runs_on_host: Callable[[int], bool]
    ) -> Tensor:
        """Give the layer's output. `runs_on_host` says whether the CPU may compute an expert beside a GPU."""
        if not 0 < hidden.shape[0] <= FEW_TOKENS or torch.is_grad_enabled():
            return run(hidden, chosen, weights)
        if self._likely:
            right = self._likely.intersection(chosen.flatten().tolist())
            self._accuracy += (len(right) / len(self._likely) - self._accuracy) / _RECENT_GUESSES
            self._likely = set()
        guesses = self.next_layer.guess(hidden, chosen.shape[1]) if self.next_layer else ()
        try:
            if self.store.plan.cpu_experts and not torch.is_autocast_enabled(hidden.device.type):
                experts = chosen.flatten().tolist()
                if on_host := self._choose_for_host(experts, runs_on_host):
                    outputs = self._run_split(run, hidden, experts, on_host, guesses)
                    return (outputs.unflatten(0, chosen.shape) * weights[..., None]).sum(dim=1).to(hidden.dtype)
            self._guesses = guesses
            return run(hidden, chosen, weights)
        finally:
            self._guesses = ()

    def guess(self, earlier_hidden: Tensor, top_k: int) -> Sequence[Unit]:
        """The reads that this layer will likely need, from the input of the layer before, which is much like its own.

        A guess only starts reads. The routing stays exact.
        """
        router = self.router
        if router is None or not self.had_to_read:
            return ()
        if router.device != earlier_hidden.device or router.shape[1] != earlier_hidden.shape[1]:
            return ()
        logits = torch.nn.functional.linear(earlier_hidden.to(router.dtype), router)
        likely = logits.topk(max(1, int(_GUESSED_SHARE * top_k))).indices.flatten().tolist()
        self._likely = set(likely)
        if self._accuracy < _LEAST_ACCURACY:
            return ()
        units = dict.fromkeys(self.units[index] for index in likely)
        return [unit for unit in units if unit is not None and not self.store.keeps(unit)]

    def _choose_for_host(self, experts: Sequence[int], runs_on_host: Callable[[int], bool]) -> set[int]:
        """Those that the device lacks, but for one that its cache wants: that copy takes place while the CPU works."""
        absent = {}
        for index in sorted(set(experts)):
            unit = self.units[index]
            if unit is not None and not self.store.keeps_on_device(unit) and runs_on_host(index):
                absent[unit] = index
        copied = self.store.best_for_device(list(absent))
        return {index for unit, index in absent.items() if unit is not copied}

    def _run_split(
        self, run: RunExperts, hidden: Tensor, experts: Sequence[int], on_host: set[int], guesses: Sequence[Unit]
    ) -> Tensor:
        """The output of each (token, expert) pair. The device's pairs are queued first, so that both work at once."""
        top_k = len(experts) // len(hidden)
        host_hidden = hidden.cpu()  # later, this would wait for the device's experts

        def run_pairs(pairs: Sequence[int], rows: Tensor) -> Tensor:
            routing = [(pair // top_k, experts[pair]) for pair in pairs]
            tokens, chosen = torch.tensor(routing, device=rows.device).unbind(1)
            return run(rows[tokens], chosen[:, None], rows.new_ones(len(pairs), 1, dtype=torch.float32))

        device_pairs = [pair for pair, index in enumerate(experts) if index not in on_host]
        host_pairs = [pair for pair, index in enumerate(experts) if index in on_host]
        order = torch.tensor([*device_pairs, *host_pairs], device="cpu").argsort().to(hidden.device)
        outputs = [run_pairs(device_pairs, hidden)] if device_pairs else []
        self._guesses = guesses
        with self.store.computing_on_host():
            outputs.append(run_pairs(host_pairs, host_hidden).to(hidden.device))
        return torch.cat(outputs)[order]

    def kept_first(self, indexes: Sequence[int]) -> list[int]:
        """The order in which computing hides the most reading, for a caller whose result does not depend on it."""
        return sorted(indexes, key=self._needs_read)

    def _needs_read(self, index: int) -> bool:
        unit = self.units[index]
        return unit is not None and not self.store.keeps(unit)

    def weights(
        self, indexes: Sequence[int], unbind: Sequence[Callable[[], None]] | None = None
    ) -> Iterator[list[Tensor] | None]:
        """The weights of each of these experts in turn, or None for one that is resident."""
        units = [self.units[index] for index in indexes]
        routed = [unit for unit in units if unit is not None]
        order = [*routed, *self._note_routing(routed, len(indexes))]
        used = 0
        for index, unit in zip(indexes, units, strict=True):
            if unit is None:
                yield None
                continue
            used += 1
            upcoming = order[used : used + LOOKAHEAD]
            yield self.store.use(unit, upcoming, unbind[index] if unbind else _nothing)
        self.store.release(Kind.EXPERT)

    def weights_together(self, indexes: Sequence[int]) -> Iterator[list[tuple[int, Sequence[Tensor]]]]:
        """The groups of `WeightStore.use_together`, by index. Resident experts come first, with no weights."""
        routed = {unit: index for index in indexes if (unit := self.units[index]) is not None}
        if len(routed) < len(indexes):
            yield [(index, ()) for index in indexes if self.units[index] is None]
        if routed:
            units = list(routed)
            for group in self.store.use_together(units, self._note_routing(units, len(indexes))):
                yield [(routed[unit], weights) for unit, weights in group.items()]

    def _note_routing(self, streamed: Sequence[Unit], routed_count: int) -> Sequence[Unit]:
        """Returns what to bring after this layer's experts. If it needs nearly all, so will the next layer."""
        self.had_to_read = not all(map(self.store.keeps, streamed))
        if 2 * routed_count <= len(self.units):
            self.store.ranking.count(streamed)
        if self.next_layer and routed_count >= _NEARLY_ALL * len(self.units):
            return self.next_layer.first_units
        return self._guesses


def _nothing() -> None:
    pass
