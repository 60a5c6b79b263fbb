"""Where the official system prompts are. They are the publisher's text, so this package does not hold them."""

from importlib.util import find_spec
from pathlib import Path

from ...checkpoints.constants import read_text_constant
from ...checkpoints.pinned import PinnedText
from ..system_prompts import OfficialPrompt

_REPOSITORY = "OpenSenseNova/SenseNova-U1"
_COMMIT = "238d6cf3421d12989ec4a240b173d60c924a760b"
STAND_IN = (
    "You make and edit pictures. Follow the request closely. In an edit, leave alone whatever the request does not "
    "mention. If you plan first, do so in plain words inside <think></think>."
)
GENERATION = OfficialPrompt(
    setting="system_prompt",
    title="SenseNova-U1 system prompt",
    pin=PinnedText(
        host="github",
        repository=_REPOSITORY,
        commit=_COMMIT,
        path="src/sensenova_u1/models/neo_unify/utils.py",
        variable="SYSTEM_MESSAGE_FOR_GEN",
        sha256="97bc0d73e6f61b20689dd81ad2bcf9eb795a65de5d07dd2e2c01d16503f44492",
    ),
    fallback=STAND_IN,
)
INTERLEAVED = OfficialPrompt(
    setting="interleaved_system_prompt",
    title="SenseNova-U1 system prompt for interleaving",
    pin=PinnedText(
        host="github",
        repository=_REPOSITORY,
        commit=_COMMIT,
        path="examples/interleave/inference.py",
        variable="DEFAULT_SYSTEM_MESSAGE",
        sha256="4d46ea4c8a19ea09d8099c03a96c3d2046ca9b4a5620c62fe265ba8cf5b63603",
    ),
)


def read_official(folder: Path, prompt: OfficialPrompt) -> str | None:
    return read_text_constant(folder / prompt.pin.file_name, prompt.pin.variable)


def read_installed() -> str | None:
    """The prompt for images, from the publisher's package."""
    spec = find_spec("sensenova_u1")  # finds the package without importing it
    if spec is None:
        return None
    for folder in spec.submodule_search_locations or ():
        text = read_official(Path(folder, "models", "neo_unify"), GENERATION)
        if text is not None:
            return text
    return None
