"""Print a text while the model decodes it."""

from typing import TextIO

from transformers import PreTrainedTokenizerBase, TextStreamer

from .terminal import printable


class Printer(TextStreamer):
    def __init__(self, tokenizer: PreTrainedTokenizerBase, stream: TextIO, keep_special: bool) -> None:
        super().__init__(
            tokenizer, skip_prompt=True, skip_special_tokens=not keep_special, clean_up_tokenization_spaces=False
        )
        self.stream = stream
        self._printed = False

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self._printed |= bool(text)
        if self.stream.isatty():  # on stderr, a piece of the text could pass for a progress bar
            text = printable(text)
        print(text, end="\n" if stream_end and self._printed else "", file=self.stream, flush=True)
