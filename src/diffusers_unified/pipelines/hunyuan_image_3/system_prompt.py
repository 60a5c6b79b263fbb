"""The official system prompts. They are the publisher's text, so this package does not hold them."""

from pathlib import Path

from ...checkpoints.constants import read_text_constant
from ...checkpoints.pinned import PinnedText
from ...checkpoints.settings import Settings
from ...engine.params import Think
from ..system_prompts import OfficialPrompt, PromptFinder

MODES: dict[Think, str] = {False: "image", "recaption": "recaption", True: "think"}
_CONSTANTS = {
    "en_unified": "unified_system_prompt_en",
    "en_vanilla": "t2i_system_prompt_en_vanilla",
    "en_recaption": "t2i_system_prompt_en_recaption",
    "en_think_recaption": "t2i_system_prompt_en_think_recaption",
}
_DYNAMIC = {"image": "en_vanilla", "recaption": "en_recaption", "think": "en_think_recaption"}
UNIFIED = OfficialPrompt(
    setting="system_prompt",
    title="HunyuanImage-3.0 system prompt",
    pin=PinnedText(
        host="hub",
        repository="tencent/HunyuanImage-3.0-Instruct-Distil",
        commit="c8ffd07206f1b843697606968196e8f59f8ff38c",
        path="system_prompt.py",
        variable=_CONSTANTS["en_unified"],
        sha256="876a734167e95468c7d969d717a1e0463d418c43919ab1c1b90d6d6ba9cca227",
    ),
)


def wants_unified(generation: Settings) -> bool:
    """Every release that has a system prompt uses this one, so the others are not pinned."""
    return generation.get("use_system_prompt", str, "None") == "en_unified"


def read_official(folder: Path, generation: Settings) -> str | dict[str, str] | None:
    """One prompt, or one for each way of thinking. None if the checkpoint wants one that its folder lacks."""
    generation.require("use_system_prompt", *_CONSTANTS, "dynamic", "None", "custom")
    wanted = generation.get("use_system_prompt", str, "None")

    def read(name: str) -> str | None:
        return read_text_constant(folder / "system_prompt.py", _CONSTANTS[name])

    if wanted == "dynamic":
        found = {}
        for mode, name in _DYNAMIC.items():
            text = read(name)
            if text is not None:
                found[mode] = text
        return found if len(found) == len(_DYNAMIC) else None
    return read(wanted) if wanted in _CONSTANTS else ""


def choose_system_prompt(setting: str | dict[str, str] | None, finder: PromptFinder, think: Think) -> str:
    """`setting` is a text, one for each of `MODES`, or None for the official one."""
    if setting is None:
        return finder.text_or_fallback(UNIFIED)
    return setting if isinstance(setting, str) else setting[MODES[think]]
