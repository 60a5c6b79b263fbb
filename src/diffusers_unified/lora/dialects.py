"""Read the many spellings of LoRA keys as one form."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ..checkpoints.matching import describe
from .files import AdapterFile

_KEY = re.compile(
    r"(?P<module>.+)\.(?:(?P<side>lora_A|lora_B|lora_down|lora_up|lora\.down|lora\.up)(?:\.\w+)?\.weight|alpha)"
)
_PREFIXES = re.compile(r"^(?:base_model\.model\.|transformer\.|diffusion_model\.)*")
_FLATTENED_PREFIXES = ("lora_unet_", "lora_transformer_")


@dataclass(frozen=True)
class LowRankUpdate:
    """weight += alpha / rank * up @ down"""

    down: Tensor
    up: Tensor
    alpha: float

    @property
    def rank(self) -> int:
        return len(self.down)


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
        module = flattened.get(module, module)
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
    if faults or not parts:
        summary = "; ".join(describe(kind, names) for kind, names in faults.items()) or "nothing in it"
        raise ValueError(
            f"The adapter {adapter.name} ({len(adapter.tensors)} tensors) does not fit this model: it has {summary}. "
            "Use a plain LoRA that was trained on this base model."
        )
    return {
        module: LowRankUpdate(own["down"], own["up"], _alpha(module, own, adapter.peft_config))
        for module, own in parts.items()
    }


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


def _alpha(module: str, own: Mapping[str, Tensor], config: Mapping[str, Any]) -> float:
    rank = len(own["down"])
    if "alpha" in own:
        return float(own["alpha"])
    patterns = (config.get("alpha_pattern") or {}).items()
    alphas = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
    alpha = float(next(alphas, config.get("lora_alpha", rank)))
    return alpha * math.sqrt(rank) if config.get("use_rslora") else alpha
