"""Keys, values and embedded images that outlive their call, in host memory and within a bound.

Sequences form a radix tree, so a beginning that many share, such as the system prompt, is kept once.
"""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..forking import ForkSafeLock, notify_after_fork
from ..memory.budget import parse_bytes
from .prefix import ImageTokens, Item, common_length

DEFAULT_BYTES = "2GiB"
Token = int | bytes  # an id, or the digest of the image that the token is part of
_TOKEN_AXIS = -2


@dataclass(eq=False)
class _Span:
    """Tokens that follow those of the parent span. Its children are found by (stamp, their first token)."""

    tokens: Sequence[Token]
    tensors: list[Tensor]
    devices: list[torch.device]  # where each tensor is used
    children: dict[Hashable, "_Span"] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)


@dataclass(eq=False)
class _Image:
    items: list[Item]

    @property
    def nbytes(self) -> int:
        images = [item for item in self.items if isinstance(item, ImageTokens)]
        return sum(image.embeddings.nbytes + image.offsets.nbytes for image in images)


@dataclass(frozen=True)
class Match:
    """The longest beginning of a sequence that was kept. It stays good whatever is evicted afterwards."""

    length: int
    spans: list[list[Tensor]]
    devices: list[torch.device]

    def tensors(self, length: int) -> list[Tensor]:
        """Copies for the first `length` tokens, each on its device."""
        joined = []
        for parts, device in zip(zip(*self.spans, strict=True), self.devices, strict=True):
            joined.append(torch.cat(parts, _TOKEN_AXIS).narrow(_TOKEN_AXIS, 0, length).to(device))
        return joined


class PrefixCache:
    """What was used longest ago goes first. A `stamp` names the weights and adapters that computed an entry.

    Attributes:
        nbytes: What it holds now.
        reused_tokens: How many tokens calls have taken from it.
    """

    def __init__(self, max_bytes: int | str = DEFAULT_BYTES) -> None:
        self.max_bytes = parse_bytes(max_bytes)
        self.reused_tokens = 0
        self._lock = ForkSafeLock()
        self.clear()
        notify_after_fork(self)

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return PrefixCache, (self.max_bytes,)  # a copy of a pipeline has other weights

    def clear(self) -> None:
        with self._lock:
            self.nbytes = 0
            self._roots: dict[Hashable, _Span] = {}
            self._images: dict[Hashable, _Image] = {}
            # Where each entry is listed. A span is always newer than its children, so the oldest has none.
            self._by_age: OrderedDict[_Span | _Image, tuple[dict[Hashable, Any], Hashable]] = OrderedDict()

    after_fork = clear  # another thread may have been halfway through a change

    def match(self, stamp: bytes, tokens: Sequence[Token]) -> Match:
        with self._lock:
            path, length = self._follow(stamp, tokens)
            self._touch(path)
            return Match(length, [span.tensors for span in path], path[0].devices if path else [])

    def store(self, stamp: bytes, tokens: Sequence[Token], tensors: Sequence[Tensor]) -> None:
        """Copy what is new, and as much as fits. The tensors' last axis but one starts with the `tokens`."""
        token_bytes = sum(tensor.nbytes // tensor.shape[_TOKEN_AXIS] for tensor in tensors)
        tokens = tokens[: self.max_bytes // max(token_bytes, 1)]
        with self._lock:
            path, known = self._follow(stamp, tokens)
            if known < len(tokens):
                surplus = sum(len(span.tokens) for span in path) - known
                if surplus:
                    self._split(stamp, path[-1], len(path[-1].tokens) - surplus)
                self._touch(path)
                self._make_room(token_bytes * (len(tokens) - known))
                span = _Span(tokens[known:], _copies(tensors, known, len(tokens)), [part.device for part in tensors])
                self._add(span, path[-1].children if path else self._roots, (stamp, tokens[known]))
            self._touch(path)

    def find_image(self, digest: bytes) -> list[Item] | None:
        with self._lock:
            image = self._images.get(digest)
            if image is None:
                return None
            self._by_age.move_to_end(image)
            return image.items

    def store_image(self, digest: bytes, items: Sequence[Item]) -> None:
        image = _Image([_on_host(item) for item in items])
        with self._lock:
            if digest not in self._images and image.nbytes <= self.max_bytes:
                self._make_room(image.nbytes)
                self._add(image, self._images, digest)

    def _follow(self, stamp: bytes, tokens: Sequence[Token]) -> tuple[list[_Span], int]:
        """The spans that the tokens pass through, and how many tokens they cover. The last may match only in part."""
        path: list[_Span] = []
        length = 0
        children = self._roots
        while length < len(tokens) and (span := children.get((stamp, tokens[length]))):
            shared = common_length(span.tokens, tokens[length : length + len(span.tokens)])
            path.append(span)
            length += shared
            if shared < len(span.tokens):
                break
            children = span.children
        return path, length

    def _split(self, stamp: bytes, span: _Span, length: int) -> None:
        """The span keeps its first tokens. Both halves are copied, so that either can be freed alone."""
        rest = _Span(span.tokens[length:], _copies(span.tensors, length, len(span.tokens)), span.devices, span.children)
        span.tokens = span.tokens[:length]
        span.tensors = _copies(span.tensors, 0, length)
        key = (stamp, rest.tokens[0])
        span.children = {key: rest}
        self._by_age[rest] = span.children, key

    def _touch(self, path: Sequence[_Span]) -> None:
        for span in reversed(path):
            self._by_age.move_to_end(span)

    def _make_room(self, nbytes: int) -> None:
        while self.nbytes + nbytes > self.max_bytes:
            oldest, (listing, key) = self._by_age.popitem(last=False)
            del listing[key]
            self.nbytes -= oldest.nbytes

    def _add(self, entry: _Span | _Image, listing: dict[Hashable, Any], key: Hashable) -> None:
        listing[key] = entry
        self._by_age[entry] = listing, key
        self.nbytes += entry.nbytes


def _copies(tensors: Sequence[Tensor], start: int, end: int) -> list[Tensor]:
    return [tensor.narrow(_TOKEN_AXIS, start, end - start).to("cpu", copy=True) for tensor in tensors]


def _on_host(item: Item) -> Item:
    if isinstance(item, int):
        return item
    return ImageTokens(item.embeddings.to("cpu", copy=True), item.offsets)
