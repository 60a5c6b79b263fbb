"""Keep an answer, a caption or a file's name from driving the terminal: its control characters are shown as text."""

import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO, cast

# All but the tab and the line feed. A surrogate stands for a byte of a file's name, which may be a control too.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_CURSOR_UP = re.compile(r"(\x1b\[A)+")


def printable(text: str) -> str:
    """With each control character spelled as in Python, such as \\x1b."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


@contextmanager
def printable_streams() -> Iterator[None]:
    """For all that is printed or logged, by any library. Output that goes to a pipe or a file stays exact."""
    stdout = _Filtered(sys.stdout, printable) if sys.stdout.isatty() else sys.stdout
    stderr = _Filtered(sys.stderr, _printable_diagnostics)
    with redirect_stdout(cast(TextIO, stdout)), redirect_stderr(cast(TextIO, stderr)):
        yield


def _printable_diagnostics(text: str) -> str:
    """A progress bar starts each write with a carriage return, and moves up in a write of its own."""
    if _CURSOR_UP.fullmatch(text):
        return text
    start = "\r" if text.startswith("\r") else ""
    without_colours = _COLOUR.sub("", text.removeprefix(start))  # some libraries colour their logs
    return start + printable(without_colours)


class _Filtered:
    def __init__(self, stream: TextIO, change: Callable[[str], str]) -> None:
        self._stream = stream
        self._change = change

    def write(self, text: str) -> int:
        self._stream.write(self._change(text))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
