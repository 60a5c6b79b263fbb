"""One job's use of the prefix cache."""

import hashlib
from collections.abc import Callable, Sequence

import torch
from PIL import Image
from torch import nn

from ..parallel.group import Group
from ..parallel.ranks import ranks_of
from .prefix import ImageTokens, Item, Prefix, count_tokens
from .prefix_cache import Match, PrefixCache, Token
from .stamp import stamp_of

EmbedImages = Callable[[Sequence[int]], Sequence[Sequence[Item]]]  # the items of the images with these indexes


class PrefixReuse:
    """Ranks keep their own parts and may evict at different times, so they agree on what they all still have."""

    def __init__(self, cache: PrefixCache, models: Sequence[nn.Module], device: torch.device) -> None:
        self.cache = cache
        self.models = models
        self.device = device
        self.ranks = ranks_of(models[0])
        self._digests: dict[ImageTokens, bytes] = {}
        self._stamp: bytes | None = None
        self._is_stale = False

    def refresh(self) -> None:
        """A job that sees the model change, as its own callback may make it, stops using the cache."""
        stamp = stamp_of(self.models, self.device)
        self._is_stale |= stamp is None or self._stamp not in (None, stamp)
        self._stamp = None if self._is_stale else stamp

    def embed_images(
        self, images: Sequence[Image.Image], settings: Sequence[object], embed: EmbedImages
    ) -> list[Sequence[Item]]:
        """`settings` is, for each image, whatever else decides its tokens."""
        self.refresh()
        digests = [_digest(image, (self._stamp, setting)) for image, setting in zip(images, settings, strict=True)]
        found = [self.cache.find_image(digest) if self._stamp else None for digest in digests]
        everywhere = _least(self.ranks.control, [items is not None for items in found])
        missing = [index for index, is_kept in enumerate(everywhere) if not is_kept]
        computed = dict(zip(missing, embed(missing), strict=True))

        embedded = []
        for index, digest in enumerate(digests):
            items = computed.get(index) or found[index] or []
            if index in computed and self._stamp:
                self.cache.store_image(digest, items)
            for place, item in enumerate(items):
                if isinstance(item, ImageTokens):
                    self._digests[item] = digest + bytes([place])
            embedded.append(items)
        return embedded

    def find(self, sequences: Sequence[Sequence[Item]]) -> list["KeptBeginning"]:
        """For each sequence. Its last item is left out, as that has to run for its hidden state."""
        self.refresh()
        matches = []
        for sequence in sequences:
            matches.append(self.cache.match(self._stamp or b"", self._tokens(sequence[:-1])))
        lengths = _least(self.ranks.branch_control, [match.length for match in matches])
        beginnings = []
        for sequence, match, length in zip(sequences, matches, lengths, strict=True):
            beginnings.append(KeptBeginning(self.cache, _whole_items(sequence, length), match))
        return beginnings

    def keep(self, prefixes: Sequence[Prefix]) -> None:
        if self._stamp is None:
            return
        for prefix in prefixes:
            self.cache.store(self._stamp, self._tokens(prefix.items), list(prefix.cache.layers.values()))

    def _tokens(self, items: Sequence[Item]) -> list[Token]:
        """Up to the first image that has no digest, such as one that the job has generated."""
        tokens: list[Token] = []
        for item in items:
            if isinstance(item, int):
                tokens.append(item)
            elif item in self._digests:
                tokens += [self._digests[item]] * len(item.embeddings)
            else:
                break
        return tokens


class KeptBeginning:
    """The items of a sequence that need not be computed."""

    def __init__(self, cache: PrefixCache, items: Sequence[Item], match: Match) -> None:
        self.items = items
        self._cache = cache
        self._match = match

    def restore(self) -> Prefix:
        length = count_tokens(self.items)
        prefix = Prefix(list(self.items), length, reused_tokens=length)
        prefix.cache.layers = dict(enumerate(self._match.tensors(length)))
        self._cache.reused_tokens += length
        return prefix


def _whole_items(sequence: Sequence[Item], tokens: int) -> Sequence[Item]:
    """Those within the first `tokens`. An image's tokens all see each other, so it is never reused in part."""
    for index, item in enumerate(sequence):
        tokens -= 1 if isinstance(item, int) else len(item.embeddings)
        if tokens < 0:
            return sequence[:index]
    return sequence


def _least(group: Group, local: Sequence[int]) -> list[int]:
    """Of each value, over the ranks."""
    return [min(values) for values in zip(*group.gather_objects(local), strict=True)]


def _digest(image: Image.Image, setting: object) -> bytes:
    digest = hashlib.sha256(repr((image.mode, image.size, setting)).encode())
    digest.update(image.tobytes())
    return digest.digest()
