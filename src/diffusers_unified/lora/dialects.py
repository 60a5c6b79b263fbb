"""Read the many spellings of LoRA keys as one form."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import cast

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
    adapter = read_adapter(source, weight_name, lambda header_only: parse_adapter(header_only, targets))
    parse_adapter(adapter, targets)
    return adapter


def parse_adapter(adapter: AdapterFile, targets: Mapping[str, nn.Module]) -> dict[str, LowRankUpdate]:
    """The update of each module. `targets` are the model's layers that can take one. No tensor is left unused."""
    flattened = _flattened_names(targets)
    by_module: dict[str, dict[str, Tensor]] = defaultdict(dict)
    faults: dict[str, list[str]] = defaultdict(list)
    for key, tensor in adapter.tensors.items():
        match = _KEY.fullmatch(key)
        if match is None:
            faults["tensor(s) that are not LoRA matrices, which cannot be applied"].append(key)
            continue
        module = _PREFIXES.sub("", match["module"])
        if module not in targets:
            module = flattened.get(module) or _from_internevo(module)
        role = _role(match["side"])
        if module not in targets:
            faults["key(s) that match no layer"].append(key)
        elif role in by_module[module]:
            faults["key(s) that repeat another"].append(key)
        else:
            by_module[module][role] = tensor

    for module, tensors in by_module.items():
        if "down" not in tensors or "up" not in tensors:
            faults["layer(s) with only part of a pair"].append(module)
        elif not _fits(tensors, targets[module]):
            faults["layer(s) of another shape"].append(module)
        elif "alpha" in tensors and not is_number(float(tensors["alpha"])):
            faults["layer(s) whose alpha is not finite"].append(module)
    if faults or not by_module:
        summary = "; ".join(describe(kind, names) for kind, names in faults.items()) or "nothing in it"
        raise ValueError(
            f"The adapter {adapter.name} ({len(adapter.tensors)} tensors) does not fit this model: it has {summary}. "
            "Use a plain LoRA that was trained on this base model."
        )

    alpha_of = _configured_alpha(Settings(adapter.peft_config, f"The config of the adapter {adapter.name}"))
    updates = {}
    for module, tensors in by_module.items():
        rank = len(tensors["down"])
        alpha = float(tensors["alpha"]) if "alpha" in tensors else alpha_of(module, rank)
        updates[module] = LowRankUpdate(tensors["down"], tensors["up"], alpha)
    return updates


def _flattened_names(targets: Mapping[str, nn.Module]) -> dict[str, str]:
    """The module that each name with underscores for dots stands for."""
    flattened = {}
    for name in targets:
        for prefix in _FLATTENED_PREFIXES:
            flattened[prefix + name.replace(".", "_")] = name
    return flattened


def _role(side: str | None) -> str:
    """What a key holds, from the `side` group of `_KEY`."""
    if side is None:
        return "alpha"
    return "down" if side.endswith(("A", "down")) else "up"


def _from_internevo(module: str) -> str:
    for pattern, replacement in _INTERNEVO_NAMES.items():
        module = re.sub(pattern, replacement, module)
    return module


def _fits(tensors: Mapping[str, Tensor], layer: nn.Module) -> bool:
    if isinstance(layer, nn.Linear):  # its weight may be packed, and then has another shape
        outputs = layer.out_features
        inputs = [layer.in_features]
    else:
        outputs, *inputs = cast(nn.Conv2d, layer).weight.shape
    down = tensors["down"]
    up = tensors["up"]
    if list(down.shape[1:]) != inputs or len(down) == 0:
        return False
    pointwise_kernel = (1,) * (len(inputs) - 1)
    if up.shape != (outputs, len(down), *pointwise_kernel):
        return False
    if not down.is_floating_point() or not up.is_floating_point():
        return False
    return "alpha" not in tensors or tensors["alpha"].numel() == 1


def _configured_alpha(config: Settings) -> Callable[[str, int], float]:
    """A function that gives a module's alpha from its name and rank."""
    default_alpha = config.get("lora_alpha", float, None)
    uses_rslora = config.get("use_rslora", bool, False)
    by_pattern = Settings(config.get("alpha_pattern", dict, {}), f"{config.origin} (alpha_pattern)")
    patterns = []
    for text in by_pattern.values:
        pattern = _compile(text, by_pattern.origin)
        patterns.append((pattern, by_pattern.get(text, float, default_alpha)))

    def alpha_of(module: str, rank: int) -> float:
        matching = (alpha for pattern, alpha in patterns if pattern.fullmatch(module))
        alpha = next(matching, default_alpha)
        if alpha is None:
            alpha = float(rank)
        return alpha * math.sqrt(rank) if uses_rslora else alpha

    return alpha_of


def _compile(pattern: str, origin: str) -> re.Pattern[str]:
    """As peft matches it. Python cannot limit the time of a match, so a pattern that could take ages is refused."""
    bare = re.sub(r"\\.", "x", pattern, flags=re.DOTALL).replace("(?:", "(")
    risky = re.search(r"\)[*+{]|\(\?|\{\d{3}", bare) or len(re.findall(r"[*+?{(]", bare)) > _MOST_CHOICES
    if len(pattern) <= 1000 and not risky:
        with suppress(re.error, OverflowError):
            return re.compile(rf"(.*\.)?({pattern})")
    raise ValueError(f"{origin} has {shown(pattern)}, which is not a simple pattern. Use the names of the modules.")
