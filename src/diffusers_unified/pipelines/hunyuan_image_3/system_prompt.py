"""The official system prompts. They are the publisher's text, so they are read from the user's copy."""

from pathlib import Path

from ...checkpoints.constants import read_text_constant
from ...checkpoints.settings import Settings

_CONSTANTS = {
    "en_unified": "unified_system_prompt_en",
    **{name: f"t2i_system_prompt_{name}" for name in ("en_vanilla", "en_recaption", "en_think_recaption")},
}
_DYNAMIC = {"image": "en_vanilla", "recaption": "en_recaption", "think": "en_think_recaption"}
ABSENT_NOTICE = (
    "This checkpoint expects the official HunyuanImage-3.0 system prompt, but its system_prompt.py was not found, so "
    "none is used; the effect on quality is not known. Put the publisher's file in the checkpoint's folder, or pass "
    "system_prompt."
)


def read_official(folder: Path, generation: Settings) -> str | dict[str, str] | None:
    """One prompt, or one for each way of thinking. None if the checkpoint wants one that its folder lacks."""
    generation.require("use_system_prompt", *_CONSTANTS, "dynamic", "None", "custom")
    wanted = generation.get("use_system_prompt", str, "None")

    def read(name: str) -> str | None:
        return read_text_constant(folder / "system_prompt.py", _CONSTANTS[name])

    if wanted == "dynamic":
        found = {mode: text for mode, name in _DYNAMIC.items() if (text := read(name)) is not None}
        return found if len(found) == len(_DYNAMIC) else None
    return read(wanted) if wanted in _CONSTANTS else ""
