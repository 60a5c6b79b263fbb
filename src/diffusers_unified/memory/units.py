"""Cut a model's weights into units: what is read, held and dropped together."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

import torch
from torch import nn

from ..checkpoints.header import StoredTensor
from ..layers.experts import Experts

TEXT, DENOISING = "text", "denoising"  # the stages of a call, which need different weights
# In a parameter's name. A layer has modules of its own: a numbered matrix, as in a projector, is none.
NUMBERED_LAYER = re.compile(r"(.*?\.)??(layers|h|\w*blocks)\.\d+(?=\.\w+\.)")


class Kind(Enum):
    SMALL = "small"  # norms and biases, which are always resident
    TABLE = "table"  # an embedding, of which only the rows that are looked up are needed
    DENSE = "dense"
    EXPERT = "expert"


@dataclass(frozen=True, slots=True)
class Weight:
    name: str  # of the parameter
    stored: StoredTensor
    dtype: torch.dtype  # in memory
    index: tuple[int | slice, ...] = ()  # the part of the parameter that `stored` fills
    packed: int | None = None  # set in a part of a quantised matrix: the matrix's values, or 0 in all parts but one

    @property
    def multiplications(self) -> int:
        """For each token."""
        return math.prod(self.stored.shape) if self.packed is None else self.packed

    @property
    def nbytes(self) -> int:
        return math.prod(self.stored.shape) * self.dtype.itemsize


@dataclass(frozen=True, eq=False, slots=True)
class Unit:
    module: str  # whose call needs the weights
    weights: tuple[Weight, ...]
    kind: Kind
    stage: str | None = None  # the only stage that uses it, if there is one
    auxiliary: bool = False  # used once or twice a call, so not worth keeping
    share: float = 1.0  # of the tokens that pass through it
    output_axis: int | None = None  # set if each row of the weight gives one slice of this axis of the output
    rows: slice | None = None  # set in a piece of a larger unit

    @property
    def nbytes(self) -> int:
        return sum(weight.nbytes for weight in self.weights)

    @property
    def sequence(self) -> tuple[str | None, str]:
        """Dense units with the same value run in the order in which they are listed."""
        return self.stage, re.split(r"\.\d+(?:\.|$)", self.module)[0]

    @property
    def layer(self) -> str:
        """The numbered layer that it is part of, or ""."""
        match = NUMBERED_LAYER.match(self.weights[0].name)
        return match[0] if match else ""

    @property
    def owner(self) -> str:
        """A small unit is named after its parameter, and a stacked expert has no module. This is always one."""
        return self.module.rpartition(".")[0] if self.kind is Kind.SMALL or self.weights[0].index else self.module

    def pieces(self, limit: int) -> list["Unit"]:
        """Units of at most `limit` bytes, where that is possible, whose outputs join to give this one's."""
        if self.output_axis is None or self.nbytes <= limit:
            return [self]
        (weight,) = self.weights
        total = weight.stored.shape[0]
        step = math.ceil(total / math.ceil(total / max(1, limit * total // weight.nbytes)))
        spans = (slice(start, min(start + step, total)) for start in range(0, total, step))
        return [
            replace(self, weights=(replace(weight, stored=weight.stored.rows(s.start, s.stop)),), rows=s) for s in spans
        ]


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix and name else prefix or name


def list_units(model: nn.Module, stored: Mapping[str, StoredTensor], prefix: str = "") -> list[Unit]:
    """The units of the parameters in `stored`, in the model's order, with names under `prefix`.

    A model may declare `stage_of(module name)`, and with `calls_its_leaves` that no module reads another's weights.
    Without that promise, its `_no_split_modules` are kept whole.
    """
    homes, modules = dict(_homes(model)), dict(model.named_modules(remove_duplicate=False))
    groups: dict[tuple[str, Kind, float], list[Weight]] = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if name in stored:
            owner, _, leaf = name.rpartition(".")
            module: Any = modules[owner]
            packed = None
            if leaf in getattr(module, "streamed_parts", ()):
                packed = module.in_features * module.out_features if leaf == "weight" else 0
            large = packed is not None or (parameter.ndim > 1 and owner)
            home = homes[owner] if large else (name, Kind.SMALL, 1.0)
            groups[home].append(Weight(join(prefix, name), stored[name], parameter.dtype, packed=packed))
    stage_of, auxiliary = getattr(model, "stage_of", lambda _: None), getattr(model, "is_auxiliary", False)
    units = []
    for (name, kind, share), weights in groups.items():
        axis = _output_axis(model.get_submodule(name)) if kind is Kind.DENSE else None
        units.append(Unit(join(prefix, name), tuple(weights), kind, stage_of(name), auxiliary, share, axis))
    return units


def _homes(model: nn.Module) -> Iterator[tuple[str, tuple[str, Kind, float]]]:
    """For each module: the module that its weights are fetched for, their kind and their share of the tokens."""
    whole = () if getattr(model, "calls_its_leaves", False) else getattr(model, "_no_split_modules", None) or ()
    homes: dict[str, tuple[str, Kind, float]] = {}
    for name, module in model.named_modules():
        if name not in homes and type(module).__name__ in whole:
            homes |= {inner: (name, Kind.DENSE, 1.0) for inner, _ in module.named_modules(prefix=name)}
        if isinstance(module, Experts):
            parent: Any = model.get_submodule(name.rpartition(".")[0])
            share = (module.top_k or parent.top_k) / len(module)
            for index, expert in enumerate(module):
                own = f"{name}.{index}"
                homes |= {inner: (own, Kind.EXPERT, float(share)) for inner, _ in expert.named_modules(prefix=own)}
        yield name, homes.get(name) or (name, Kind.TABLE if type(module) is nn.Embedding else Kind.DENSE, 1.0)


def _output_axis(module: nn.Module) -> int | None:
    return -1 if type(module) is nn.Linear else getattr(module, "output_axis", None)
