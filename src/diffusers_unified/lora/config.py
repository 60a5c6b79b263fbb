"""What peft's config of an adapter says about applying its tensors."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ..checkpoints.settings import Settings, shown

_KINDS = ("LORA", "LOKR", "LOHA")
_UNSUPPORTED = (  # each changes the arithmetic, and not every one leaves a tensor that would show it
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "target_parameters",
    "trainable_token_indices",
    "use_bdlora",
    "use_qalora",
)
_KEEP_THE_BASE = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
_REPEATABLE = ("pissa", "olora")  # these change the base, in a way that follows from its weights alone
_MOST_CHOICES = 4  # groups and repeats in a pattern; each can multiply the time that a match takes


def base_changing_initialization(values: dict[str, Any]) -> str | None:
    """The config's `init_lora_weights`, if peft takes the adapter's first update out of the base weights for it."""
    given = values.get("init_lora_weights")
    initialization = "true" if given is None else str(given).lower()
    return None if initialization in _KEEP_THE_BASE else initialization


class AdapterConfig:
    """An adapter that came without a config has an empty one."""

    def __init__(self, values: dict[str, Any], adapter: str) -> None:
        config = Settings(values, f"The config of the adapter {adapter}")
        kind = config.get("peft_type", str, "LORA")
        if kind not in _KINDS:
            raise ValueError(f"The adapter {adapter} is of peft's type {shown(kind)}. Only {_KINDS} are supported.")
        for key in _UNSUPPORTED:
            if values.get(key):
                raise ValueError(f"The adapter {adapter} uses peft's `{key}`, which only PeftModel can load.")
        self.initialization = base_changing_initialization(values)
        if self.initialization not in (None, *_REPEATABLE):
            raise ValueError(
                f"The adapter {adapter} was initialised with {shown(self.initialization)}, which changes the base "
                "weights in a way that cannot be repeated. Save it with peft's "
                "save_pretrained(path_initial_model_for_weight_conversion=...), which writes a plain LoRA."
            )
        self.trains_biases = config.get("bias", str, "none") != "none"
        self._uses_rslora = config.get("use_rslora", bool, False)
        self._alpha = _ByModule(config, "lora_alpha" if kind == "LORA" else "alpha", "alpha_pattern")
        self._rank = _ByModule(config, "r", "rank_pattern") if kind == "LOKR" else None

    def scale(self, names: Sequence[str], rank: int | None) -> float:
        """The factor on the update of the module with these names. A LoKr of two whole matrices shows no rank."""
        alpha = self._alpha.of(names)
        divisor = rank or (self._rank.of(names) if self._rank else None)
        if not divisor:
            return 1.0
        if alpha is None:
            alpha = divisor
        return alpha / (math.sqrt(divisor) if self._uses_rslora else divisor)


class _ByModule:
    """A number, with exceptions for the modules that match a pattern."""

    def __init__(self, config: Settings, key: str, patterns_key: str) -> None:
        self.default: float | None = config.get(key, float, None)
        by_pattern = Settings(config.get(patterns_key, dict, {}), f"{config.origin} ({patterns_key})")
        self.patterns: list[tuple[re.Pattern[str], float | None]] = []
        for text in by_pattern.values:
            self.patterns.append((_compile(text, by_pattern.origin), by_pattern.get(text, float, self.default)))

    def of(self, names: Sequence[str]) -> float | None:
        for pattern, value in self.patterns:
            if any(map(pattern.fullmatch, names)):
                return value
        return self.default


def _compile(pattern: str, origin: str) -> re.Pattern[str]:
    """As peft matches it. Python cannot limit the time of a match, so a pattern that could take ages is refused."""
    bare = re.sub(r"\\.", "x", pattern, flags=re.DOTALL).replace("(?:", "(")
    risky = re.search(r"\)[*+{]|\(\?|\{\d{3}", bare) or len(re.findall(r"[*+?{(]", bare)) > _MOST_CHOICES
    if len(pattern) <= 1000 and not risky:
        with suppress(re.error, OverflowError):
            return re.compile(rf"(.*\.)?({pattern})")
    raise ValueError(f"{origin} has {shown(pattern)}, which is not a simple pattern. Use the names of the modules.")
