"""Text to token ids, with users' words kept apart from control tokens."""

import re
from collections.abc import Iterable, Sequence
from itertools import groupby

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerBase

from .prefix import Item

_REPLY_TAGS = re.compile(r"(</?(?:think|recaption|answer)>)")


class TextCodec:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        self.controls: dict[str, int] = tokenizer.get_added_vocab()
        longest_first = sorted(self.controls, key=len, reverse=True)
        self._control_pattern = re.compile("(" + "|".join(map(re.escape, longest_first)) + ")")
        # The same tokenizer without its added tokens. `split_special_tokens` would miss those not flagged special.
        backend = tokenizer.backend_tokenizer
        self._plain = Tokenizer(backend.model)
        self._plain.normalizer = backend.normalizer
        self._plain.pre_tokenizer = backend.pre_tokenizer

    def control(self, name: str) -> int:
        if name not in self.controls:
            raise ValueError(f"The tokenizer has no {name} token. Use the tokenizer files that came with the weights.")
        return self.controls[name]

    def markup(self, text: str) -> list[str | Item]:
        """Trusted text, cut into pieces for `encode`. The name of a control token stands for that token."""
        return [self.controls.get(piece, piece) for piece in self._control_pattern.split(text) if piece]

    def reply(self, text: str) -> list[str | Item]:
        """An earlier answer of the model's. Only the tags that it generates itself stand for control tokens."""
        pieces: list[str | Item] = []
        for piece in _REPLY_TAGS.split(text):
            is_tag = _REPLY_TAGS.fullmatch(piece)
            pieces.append(self.controls.get(piece, piece) if is_tag else piece)
        return pieces

    def encode(self, pieces: Iterable[str | Item]) -> list[Item]:
        """Strings are plain text, whatever they hold. Neighbouring strings are tokenised as one."""
        items: list[Item] = []
        for _, group in groupby(pieces, key=lambda piece: isinstance(piece, str)):
            run = list(group)
            items += self._plain.encode("".join(piece for piece in run if isinstance(piece, str))).ids
            items += [piece for piece in run if not isinstance(piece, str)]
        return items

    def decode(self, ids: Sequence[int], keep_special: bool) -> str:
        return self.tokenizer.decode(
            list(ids), skip_special_tokens=not keep_special, clean_up_tokenization_spaces=False
        )
