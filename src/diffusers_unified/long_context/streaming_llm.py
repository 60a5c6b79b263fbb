"""StreamingLLM: the first tokens and a window, at bounded positions."""

from transformers import PreTrainedModel

from .bounded import BoundedCache, SinkAndWindow
from .cache import Memory
from .patterns import check_count


class StreamingLLMCache(BoundedCache):
    """Keeps the first `sink` tokens and the last `window`, so that `model` reads on past its trained length.

    No query is further than `sink + window - 1` positions from a key. Memory is flat, and what has left the window is
    forgotten.

    Args:
        model: The causal language model that the cache will be used with.
        sink: How many of the first tokens are always kept.
        window: How many of the latest tokens a query sees, itself included.

    Examples:
        >>> model.generate(input_ids, past_key_values=StreamingLLMCache(model, window=1024))
    """

    def __init__(self, model: PreTrainedModel, *, sink: int = 128, window: int = 3968) -> None:
        check_count("sink", sink, least=0)
        check_count("window", window)
        super().__init__(model, span=sink + window)
        self._sink = sink
        self._window = window

    def _new_memory(self) -> Memory:
        return SinkAndWindow(self._sink, self._window)
