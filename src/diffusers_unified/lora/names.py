"""Find the module that a key of an adapter's file names."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from torch import nn

_WRAPPERS = re.compile(r"\.(?:base_layer|_orig_mod)(?=\.|$)")
_DOTTED_PREFIXES = re.compile(
    r"^(?:base_model\.model\.|_orig_mod\.|transformer\.|(?:model\.)?diffusion_model\.|unet\.)*"
)
_FLATTENED_PREFIXES = re.compile(r"^(?:lora_unet_|lora_transformer_|lycoris_|lora_)")
_INTERNEVO_NAMES = {  # of the framework that SenseNova-U1's publisher trains with
    r"^language_model\.layers": "language_model.model.layers",
    r"\.attention\.w([qkvo])(?=_|$)": r".self_attn.\1_proj",
    r"\.feed_forward(\w*)\.w1$": r".mlp\1.gate_proj",
    r"\.feed_forward(\w*)\.w2$": r".mlp\1.down_proj",
    r"\.feed_forward(\w*)\.w3$": r".mlp\1.up_proj",
}


class Location(NamedTuple):
    """Where a layer of the trainer's model is in ours."""

    modules: tuple[str, ...]  # several if their outputs are one layer's there, in this order
    swaps_halves: bool = False  # whether the first half of the outputs is the second there


class Names:
    """A model's modules, and the names that trainers give them. A name must match whole, never by its end."""

    components: tuple[str, ...] = ()  # models other than the transformer, whose modules' names start with theirs

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self.modules = dict(modules)
        self._dotted: dict[str, Location] = {}
        self._flattened: dict[str, Location | None] = {}
        for name in modules:
            self.add(name, Location((name,)))

    def add(self, name: str, location: Location) -> None:
        self._dotted[name] = location
        flattened = name.replace(".", "_")
        is_ambiguous = self._flattened.get(flattened, location) != location
        self._flattened[flattened] = None if is_ambiguous else location

    def locate(self, name: str) -> Location | None:
        name = _DOTTED_PREFIXES.sub("", _WRAPPERS.sub("", name))
        if name in self._dotted:
            return self._dotted[name]
        if _FLATTENED_PREFIXES.match(name):
            return self.locate_flattened(_FLATTENED_PREFIXES.sub("", name))
        for pattern, replacement in _INTERNEVO_NAMES.items():
            name = re.sub(pattern, replacement, name)
        return self._dotted.get(name)

    def locate_flattened(self, name: str) -> Location | None:
        """Underscores may stand for dots."""
        return self._flattened.get(name.replace(".", "_"))
