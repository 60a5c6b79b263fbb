"""How a family's single files name their tensors."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from ..checkpoints.encoded import FileTensor, FileTensors
from ..checkpoints.header import CheckpointError
from ..checkpoints.settings import shown

_MOST_TENSORS = 2**17  # once stacks are cut into experts


@dataclass(frozen=True, kw_only=True, eq=False)
class SingleFileLayout:
    """A family declares one to be opened from single files. But for the patterns, all names are the publisher's.

    Attributes:
        markers: Tensors that together show a file to hold this family's transformer.
        default_config: Chooses the publisher's repository from the names of the transformer's tensors.
        renamings: Patterns for the start of a name, each with its replacement. They are applied in order.
        stacks: For the end of the name of stacked experts, that of expert number `{}`.
        text_head: The transformer's modules that only decoding needs, and that a file may therefore lack.
        prefixes: Where each component's tensors are.
        unused_prefixes: The tensors that no component needs.
    """

    markers: tuple[str, ...]
    default_config: Callable[[Collection[str]], str]
    renamings: Mapping[str, str] = field(default_factory=dict)
    stacks: Mapping[str, str] = field(default_factory=dict)
    text_head: tuple[str, ...] = ()
    prefixes: Mapping[str, str] = field(default_factory=lambda: {"transformer": ""})
    unused_prefixes: tuple[str, ...] = ()

    def published_name(self, name: str) -> str:
        for pattern, replacement in self.renamings.items():
            if match := re.match(pattern, name):
                name = match.expand(replacement) + name[match.end() :]
        return name

    def recognises(self, names: Collection[str]) -> bool:
        return set(map(self.published_name, names)).issuperset(self.markers)

    def locate(self, published_name: str) -> tuple[str, str] | None:
        """The component, and the name within it. None for a tensor that is not needed."""
        if published_name.startswith(self.unused_prefixes):
            return None
        fitting = [component for component, prefix in self.prefixes.items() if published_name.startswith(prefix)]
        component = max(fitting, key=lambda component: len(self.prefixes[component]))
        return component, published_name.removeprefix(self.prefixes[component])

    def as_published(self, tensors: FileTensors) -> FileTensors:
        """Under the publisher's names, with a tensor for each expert."""
        published: FileTensors = {}
        for name, tensor in tensors.items():
            for new_name, new_tensor in self._unstacked(self.published_name(name), tensor).items():
                if new_name in published:
                    raise _damaged(tensor, f"it has {shown(new_name)} under two names")
                published[new_name] = new_tensor
            if len(published) > _MOST_TENSORS:
                raise _damaged(tensor, f"it has over {_MOST_TENSORS:,} tensors")
        return published

    def _unstacked(self, name: str, tensor: FileTensor) -> FileTensors:
        ending = next((ending for ending in self.stacks if name.endswith(ending)), None)
        if ending is None:
            return {name: tensor}
        shares_first_axis = all(part.shape[:1] == tensor.shape[:1] for part in tensor.parts.values())
        if len(tensor.shape) != 3 or not shares_first_axis or tensor.shape[0] > _MOST_TENSORS:
            raise _damaged(tensor, f"{shown(name)} does not have a matrix and its scales for each expert")
        start = name.removesuffix(ending)
        return {start + self.stacks[ending].format(expert): tensor.at(expert) for expert in range(tensor.shape[0])}


def _damaged(tensor: FileTensor, fault: str) -> CheckpointError:
    return CheckpointError(f"{tensor.stored.file} is damaged: {fault}. Download it again.")
