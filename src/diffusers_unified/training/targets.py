"""Put a fresh adapter on the layers that a run trains."""

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

import torch
from torch import nn

from ..layers.forward_batch import Stage
from ..layers.model_plan import plan_of
from ..lora import adapters
from ..lora.updates import LowRankUpdate
from ..quantization.selection import IN_A_ROUTER
from .settings import TrainingSettings

ADAPTER = "trained"


def choose_targets(model: nn.Module, wanted: Sequence[str], stages: Collection[Stage]) -> dict[str, nn.Linear]:
    """A group has only the layers that the `stages` use, so an image adapter leaves a separate text pathway alone."""
    adaptable = adapters.adaptable_layers(model)
    layers = {name: layer for name, layer in adaptable.items() if isinstance(layer, nn.Linear)}
    plan = plan_of(model)
    used = [name for name in layers if plan.stage_of(name) in (None, *stages) and not IN_A_ROUTER.search(name)]
    groups = {
        "attention": [name for name in used if ".self_attn." in name],
        "mlp": [name for name in used if ".layers." in name and ".mlp" in name and ".experts." not in name],
        "experts": [name for name in used if ".experts." in name],
    }
    chosen: set[str] = set()
    for pattern in wanted:
        if pattern in groups:
            found = groups[pattern]
        else:
            found = [name for name in layers if fnmatchcase(f".{name}.", f"*.{pattern}.*")]
        if not found and (pattern not in groups or len(wanted) == 1):
            raise ValueError(
                f"--modules has {pattern!r}, which leaves nothing to train in this model. Use attention, mlp, "
                f"experts, or part of a name such as {used[0]}."
            )
        chosen.update(found)
    if not chosen:
        raise ValueError(f"--modules {' '.join(wanted)} leaves nothing to train in this model. Add attention.")
    if Stage.DENOISING not in stages:
        idle = [name for name in chosen if plan.stage_of(name) is Stage.DENOISING]
    elif Stage.TEXT not in stages:
        idle = [name for name in chosen if name.endswith("lm_head")]
    else:
        idle = []
    if len(idle) == len(chosen):
        raise ValueError("No layer in --modules affects the loss on this data, so nothing would be learnt.")
    return {name: layer for name, layer in layers.items() if name in chosen}


def add_trainable_adapter(
    model: nn.Module, targets: dict[str, nn.Linear], settings: TrainingSettings, device: torch.device
) -> dict[str, nn.Parameter]:
    """In float32 whatever the base is. It starts as peft's does, but from the seed alone, the same in each process."""
    generator = torch.Generator().manual_seed(settings.seed)
    updates = {}
    for name, layer in targets.items():
        down = torch.empty(settings.rank, layer.in_features, device="cpu")
        bound = layer.in_features**-0.5
        down.uniform_(-bound, bound, generator=generator)
        up = down.new_zeros(layer.out_features, settings.rank)
        updates[name] = LowRankUpdate(down, up, settings.alpha or settings.rank)
    model.requires_grad_(False)
    adapters.add_adapter(model, ADAPTER, updates, device)
    weights = {}
    for name, update in updates.items():
        adapted = model.get_submodule(name)
        for side, start in (("lora_A", update.down), ("lora_B", update.up)):
            factor = getattr(adapted, side)[ADAPTER]
            factor.weight = nn.Parameter(start.to(factor.weight.device))
            weights[f"{name}.{side}"] = factor.weight
    return weights
