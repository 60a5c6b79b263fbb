"""Read the many spellings of LoRA keys as one form."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ..checkpoints.hub import Repository
from ..checkpoints.matching import describe
from ..checkpoints.settings import Settings, is_number, shown
from .files import AdapterFile, read_adapter

_KEY = re.compile(
    r"(?P<module>.+)\.(?:(?P<side>lora_A|lora_B|lora_down|lora_up|lora\.down|lora\.up)(?:\.\w+)?\.weight|alpha)"
)
_PREFIXES = re.compile(r"^(?:base_model\.model\.|transformer\.|diffusion_model\.)*")
_MOST_CHOICES = 4  # groups and repeats in a pattern; each can multiply the time that a match takes
_FLATTENED_PREFIXES = ("lora_unet_", "lora_transformer_")
_INTERNEVO_NAMES = {  # of the framework that SenseNova-U1's publisher trains with
    r"^language_model\.layers": "language_model.model.layers",
    r"\.attention\.w([qkvo])(?=_|$)": r".self_attn.\1_proj",
    r"\.feed_forward(\w*)\.w1$": r".mlp\1.gate_proj",
    r"\.feed_forward(\w*)\.w2$": r".mlp\1.down_proj",
    r"\.feed_forward(\w*)\.w3$": r".mlp\1.up_proj",
}


@dataclass(frozen=True)
class LowRankUpdate:
    """weight += alpha / rank * up @ down"""

    down: Tensor
    up: Tensor
    alpha: float

    @property
    def rank(self) -> int:
        return len(self.down)


def read_fitting_adapter(source: Repository, weight_name: str | None, targets: Mapping[str, nn.Module]) -> AdapterFile:
    """An adapter that does not fit `targets` is refused, and one on the Hub before it is downloaded."""
    adapter = read_adapter(source, weight_name, lambda outline: parse_adapter(outline, targets))
    parse_adapter(adapter, targets)
    return adapter


def parse_adapter(adapter: AdapterFile, targets: Mapping[str, nn.Module]) -> dict[str, LowRankUpdate]:
    """The update of each module. `targets` are the model's layers that can take one. No tensor is left unused."""
    flattened = {prefix + name.replace(".", "_"): name for name in targets for prefix in _FLATTENED_PREFIXES}
    parts: dict[str, dict[str, Tensor]] = defaultdict(dict)
    faults: dict[str, list[str]] = defaultdict(list)
    for key, tensor in adapter.tensors.items():
        if not (match := _KEY.fullmatch(key)):
            faults["tensor(s) that are not LoRA matrices, which cannot be applied"].append(key)
            continue
        module = _PREFIXES.sub("", match["module"])
        module = module if module in targets else flattened.get(module) or _from_internevo(module)
        side = "alpha" if not match["side"] else "down" if match["side"].endswith(("A", "down")) else "up"
        if module not in targets:
            faults["key(s) that match no layer"].append(key)
        elif side in parts[module]:
            faults["key(s) that repeat another"].append(key)
        else:
            parts[module][side] = tensor

    for module, own in parts.items():
        if "down" not in own or "up" not in own:
            faults["layer(s) with only part of a pair"].append(module)
        elif not _fits(own, targets[module]):
            faults["layer(s) of another shape"].append(module)
        elif "alpha" in own and not is_number(float(own["alpha"])):
            faults["layer(s) whose alpha is not finite"].append(module)
    if faults or not parts:
        summary = "; ".join(describe(kind, names) for kind, names in faults.items()) or "nothing in it"
        raise ValueError(
            f"The adapter {adapter.name} ({len(adapter.tensors)} tensors) does not fit this model: it has {summary}. "
            "Use a plain LoRA that was trained on this base model."
        )
    alpha_of = _configured_alpha(Settings(adapter.peft_config, f"The config of the adapter {adapter.name}"))
    return {
        module: LowRankUpdate(
            own["down"], own["up"], float(own["alpha"]) if "alpha" in own else alpha_of(module, len(own["down"]))
        )
        for module, own in parts.items()
    }


def _from_internevo(module: str) -> str:
    for pattern, replacement in _INTERNEVO_NAMES.items():
        module = re.sub(pattern, replacement, module)
    return module


def _fits(own: Mapping[str, Tensor], layer: Any) -> bool:
    outputs, *inputs = (layer.out_features, layer.in_features) if isinstance(layer, nn.Linear) else layer.weight.shape
    down, up = own["down"], own["up"]
    return (
        list(down.shape[1:]) == inputs
        and len(down) > 0
        and up.shape == (outputs, len(down), *[1] * (len(inputs) - 1))
        and down.is_floating_point()
        and up.is_floating_point()
        and ("alpha" not in own or own["alpha"].numel() == 1)
    )


def _configured_alpha(config: Settings) -> Callable[[str, int], float]:
    """A function of a module's name and rank."""
    usual, is_stabilised = config.get("lora_alpha", float, None), config.get("use_rslora", bool, False)
    by_pattern = Settings(config.get("alpha_pattern", dict, {}), f"{config.origin} (alpha_pattern)")
    patterns = [(_compile(text, by_pattern.origin), by_pattern.get(text, float, usual)) for text in by_pattern.values]

    def alpha_of(module: str, rank: int) -> float:
        alpha = next((alpha for pattern, alpha in patterns if pattern.fullmatch(module)), usual)
        return (float(rank) if alpha is None else alpha) * (math.sqrt(rank) if is_stabilised else 1)

    return alpha_of


def _compile(pattern: str, origin: str) -> re.Pattern[str]:
    """As peft matches it. Python cannot limit the time of a match, so a pattern that could take ages is refused."""
    bare = re.sub(r"\\.", "x", pattern, flags=re.DOTALL).replace("(?:", "(")
    risky = re.search(r"\)[*+{]|\(\?|\{\d{3}", bare) or len(re.findall(r"[*+?{(]", bare)) > _MOST_CHOICES
    if len(pattern) <= 1000 and not risky:
        with suppress(re.error, OverflowError):
            return re.compile(rf"(.*\.)?({pattern})")
    raise ValueError(f"{origin} has {shown(pattern)}, which is not a simple pattern. Use the names of the modules.")
