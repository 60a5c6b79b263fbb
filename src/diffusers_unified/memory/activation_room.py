"""While text is decoded, lend a GPU's cache the room that an automatic budget keeps for an image's activations."""

from ..layers.forward_batch import ForwardBatch, Stage
from .available import free_bytes
from .plan import FEW_TOKENS, LENT_SHARE
from .store import WeightStore

_PATIENCE = 4  # decoding passes in a row. A server may alternate them with denoising steps, and would gain nothing.


class ActivationRoom:
    def __init__(self, store: WeightStore) -> None:
        self.store = store
        self._decoding_passes = 0

    def before_pass(self, batch: ForwardBatch) -> None:
        """The loan follows the free memory, which falls as KV caches grow."""
        plan = self.store.plan
        if not plan.activation_room:
            return
        decodes = batch.stage == Stage.TEXT and batch.hidden.shape[0] <= FEW_TOKENS
        self._decoding_passes = self._decoding_passes + 1 if decodes else 0
        if self._decoding_passes < _PATIENCE:
            self.store.set_loan(0)
            return
        kept_free = int((1 - LENT_SHARE) * plan.activation_room)
        affordable = self.store.loan_in_use + free_bytes(plan.device) - kept_free
        self.store.set_loan(max(0, min(affordable, plan.activation_room)))
