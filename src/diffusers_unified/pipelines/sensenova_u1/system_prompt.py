"""The system prompt for pictures. The official one is the publisher's text, so it is read from the user's copy."""

from importlib.util import find_spec
from pathlib import Path

from ...checkpoints.constants import read_text_constant

_CONSTANT = "SYSTEM_MESSAGE_FOR_GEN"
STAND_IN = (
    "You make and edit pictures. Follow the request closely. In an edit, leave alone whatever the request does not "
    "mention. If you plan first, do so in plain words inside <think></think>."
)
STAND_IN_NOTICE = (
    "The official SenseNova-U1 system prompt was not found, so a short one of ours is used; the effect on quality "
    f"is not known. It is {_CONSTANT} in the publisher's utils.py: pass it as system_prompt, put that file in the "
    "checkpoint's folder, or install the publisher's sensenova_u1 package."
)


def read_official(folder: Path) -> str | None:
    return read_text_constant(folder / "utils.py", _CONSTANT)


def read_installed() -> str | None:
    spec = find_spec("sensenova_u1")  # finds the package without importing it
    folders = (spec and spec.submodule_search_locations) or []
    texts = (read_official(Path(folder, "models", "neo_unify")) for folder in folders)
    return next((text for text in texts if text is not None), None)
