"""Read a text file that a person wrote, with whatever editor."""

import codecs
import re
import unicodedata
from pathlib import Path

MAX_TEXT_BYTES = 2**30
# UTF-32's little-endian mark starts with UTF-16's.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_INVISIBLE = re.compile(r"\x1b\[[\d;]*m|[\0\x1a\ufeff]")  # a terminal's colours, padding, and marks of a file's ends


def read_text(file: Path, limit: int = MAX_TEXT_BYTES) -> str:
    """UTF-8, or UTF-16 or UTF-32 with a byte order mark. Every line ends in a line feed."""
    if file.stat().st_size > limit:
        raise ValueError(f"{file} is larger than the limit of {limit:,} bytes for such a file. Shorten it.")
    data = file.read_bytes()
    try:
        text = data.decode(_encoding_of(data))
    except UnicodeDecodeError:
        text = None
    # Some exports pad a text with a NUL. Many of them mean UTF-16 without its mark, or no text at all.
    if text is None or 10 * text.rstrip("\0").count("\0") > len(text):
        raise ValueError(f"{file} is neither UTF-8 nor marked as UTF-16. Save it as UTF-8.")
    if text.startswith("{\\rtf1"):  # what TextEdit and WordPad save by default
        raise ValueError(f"{file} is in Rich Text Format. Save it as plain text.")
    return text.replace("\0", "").replace("\r\n", "\n").replace("\r", "\n")


def without_code_fence(text: str) -> str:
    """For a file that was pasted from a chat. The lines keep their numbers."""
    if not text.lstrip().startswith("```"):
        return text
    return re.sub(r"(?m)^```\w*[ \t]*$", "", text)


def tidy(text: str) -> str:
    """Remove the characters that a person cannot see but a tokenizer can."""
    visible = _INVISIBLE.sub("", text).replace("\xa0", " ")
    return "\n".join(line.rstrip() for line in visible.split("\n")).strip()


def tidy_prompt(text: str) -> str:
    """Also joins accents to their letters, as they are typed. Text that is pasted on macOS may have them apart."""
    return unicodedata.normalize("NFC", tidy(text))


def _encoding_of(data: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if data.startswith(mark):
            return encoding
    return "utf-8-sig"
