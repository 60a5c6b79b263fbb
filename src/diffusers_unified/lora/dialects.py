"""Read the adapters of many trainers as one form. Every tensor finds its module, or the adapter is refused."""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor, nn

from ..checkpoints.hub import Repository
from ..checkpoints.matching import describe
from .assembly import Misfit, Target, assemble
from .config import AdapterConfig
from .files import AdapterFile, read_adapter
from .keys import readings, without_shadowed
from .modules import weight_shape
from .names import Location, Names
from .updates import LayerUpdate

_MOST_LISTED = 10  # of each kind of fault


@dataclass
class _Group:
    """The tensors of one of the trainer's layers."""

    name: str
    tensors: dict[str, Tensor] = field(default_factory=dict)  # by role


def read_fitting_adapter(source: Repository, weight_name: str | None, targets: Mapping[str, nn.Module]) -> AdapterFile:
    """An adapter that does not fit `targets` is refused, and one on the Hub before it is downloaded."""
    adapter = read_adapter(source, weight_name, partial(parse_adapter, targets=targets))
    parse_adapter(adapter, targets)
    return adapter


def parse_adapter(adapter: AdapterFile, targets: Mapping[str, nn.Module] | Names) -> dict[str, LayerUpdate]:
    """The update of each module. `targets` are the model's modules that have a weight."""
    names = targets if isinstance(targets, Names) else Names(targets)
    configs = _configs(adapter, names.components)
    faults: dict[str, list[str]] = defaultdict(list)
    groups = _group_tensors(adapter, names, faults)
    updates: dict[str, LayerUpdate] = {}
    for location, group in groups.items():
        component, _, inside = location.modules[0].partition(".")
        config = configs.get(component, configs[""])
        spellings = [location.modules[0], group.name, inside] if component in configs else [location.modules[0]]
        try:
            parts = _layer_updates(group, location, names, config, partial(config.scale, spellings))
        except Misfit as fault:
            faults[f"layer(s) {fault}"].append(group.name)
            continue
        if parts.keys() & updates.keys():
            faults["layer(s) that are also named in another way"].append(group.name)
        updates |= parts
    if faults or not updates:
        summary = "; ".join(describe(kind, keys, _MOST_LISTED) for kind, keys in faults.items()) or "nothing in it"
        raise ValueError(
            f"The adapter {adapter.name} ({len(adapter.tensors)} tensors) does not fit this model: it has {summary}. "
            "Use a LoRA, DoRA, LoKr or LoHa that was trained on this base model."
        )
    _check_whole_tensors(adapter, updates, names, configs[""])
    return updates


def _configs(adapter: AdapterFile, components: tuple[str, ...]) -> dict[str, AdapterConfig]:
    """The transformer's is under the empty name."""
    configs = {"": AdapterConfig(adapter.peft_config, adapter.name)}
    for component in components:
        prefix = f"{component}."
        values = {
            key.removeprefix(prefix): value for key, value in adapter.peft_config.items() if key.startswith(prefix)
        }
        configs[component] = AdapterConfig(values, adapter.name)
    return configs


def _group_tensors(adapter: AdapterFile, names: Names, faults: dict[str, list[str]]) -> dict[Location, _Group]:
    groups: dict[Location, _Group] = {}
    for key in without_shadowed(list(adapter.tensors)):
        candidates = list(readings(key))
        for name, role in candidates:
            location = names.locate(name)
            if location is not None:
                group = groups.setdefault(location, _Group(name))
                if role in group.tensors:
                    faults["key(s) that repeat another"].append(key)
                group.tensors[role] = torch.as_tensor(adapter.tensors[key])
                break
        else:
            faults["key(s) that match no layer" if candidates else "tensor(s) of an unknown kind"].append(key)
    return groups


def _layer_updates(
    group: _Group, location: Location, names: Names, config: AdapterConfig, scale_of: Callable[[int | None], float]
) -> dict[str, LayerUpdate]:
    """A layer of the trainer's model may be several of ours."""
    modules = [names.modules[name] for name in location.modules]
    heights = [weight_shape(module)[0] for module in modules]
    shape = (sum(heights), *weight_shape(modules[0])[1:])
    update = assemble(group.tensors, Target(location.modules, modules[0], shape, scale_of))
    if "down" in group.tensors and isinstance(modules[0], nn.Linear):
        update = replace(update, initialization=config.initialization)
    if len(modules) == 1 and not location.swaps_halves:
        return {location.modules[0]: update}
    rows = torch.arange(shape[0], device="cpu")
    if location.swaps_halves:
        rows = rows.roll(shape[0] // 2)
    return {name: update.select(0, part) for name, part in zip(location.modules, rows.split(heights), strict=True)}


def _check_whole_tensors(
    adapter: AdapterFile, updates: Mapping[str, LayerUpdate], names: Names, config: AdapterConfig
) -> None:
    sizes = {name: math.prod(weight_shape(module)) for name, module in names.modules.items()}
    replaced = sum(sizes[name] for name, update in updates.items() if update.weight is not None)
    transformer_size = sum(size for name, size in sizes.items() if name.partition(".")[0] not in names.components)
    if 2 * replaced > transformer_size and all(update.delta is None for update in updates.values()):
        raise ValueError(f"{adapter.name} holds most of a model's weights, and no adapter. Load it as a model.")
    has_biases = any(getattr(names.modules[name], "bias", None) is not None for name in updates)
    if config.trains_biases and has_biases and all(update.bias is None for update in updates.values()):
        warnings.warn(
            f"The config of {adapter.name} says that biases were trained, but its file has none, as peft leaves out "
            "those of bias='lora_only'. The pipeline's save_lora_weights() saves them.",
            stacklevel=1,
        )
