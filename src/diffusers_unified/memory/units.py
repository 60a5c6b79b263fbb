"""Cut a model's weights into units: what is read, held and dropped together."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, NamedTuple, cast

import torch
from torch import nn

from ..checkpoints.header import StoredTensor
from ..layers.experts import Experts
from ..layers.forward_batch import Stage
from ..layers.model_plan import ModelPlan, no_split_classes, plan_of

# In a parameter's name. A layer has modules of its own: a numbered matrix, as in a projector, is none.
NUMBERED_LAYER = re.compile(r"(.*?\.)??(layers|h|\w*blocks)\.\d+(?=\.\w+\.)")


class Kind(Enum):
    SMALL = "small"  # norms and biases, which are always resident
    TABLE = "table"  # an embedding, of which only the rows that are looked up are needed
    DENSE = "dense"
    EXPERT = "expert"

    __hash__ = object.__hash__  # Enum's own runs in Python, and a lane is looked up for every use of a unit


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
    stage: Stage | None = None  # the only stage that uses it, if there is one
    auxiliary: bool = False  # used once or twice a call, so not worth keeping
    share: float = 1.0  # of the tokens that pass through it
    output_axis: int | None = None  # set if each row of the weight gives one slice of this axis of the output
    rows: slice | None = None  # set in a piece of a larger unit

    @property
    def nbytes(self) -> int:
        return sum(weight.nbytes for weight in self.weights)

    @property
    def sequence(self) -> tuple[Stage | None, str]:
        """Dense units with the same value run in the order in which they are listed."""
        return self.stage, re.split(r"\.\d+(?:\.|$)", self.module)[0]

    @property
    def layer(self) -> str:
        """The numbered layer that it is part of, or ""."""
        match = NUMBERED_LAYER.match(self.weights[0].name)
        return match[0] if match else ""

    @property
    def owner(self) -> str:
        """A small unit is named after its parameter, and a stacked expert has no module. This is a real module."""
        if self.kind is Kind.SMALL or self.weights[0].index:
            return self.module.rpartition(".")[0]
        return self.module

    def pieces(self, limit: int) -> list["Unit"]:
        """Units of at most `limit` bytes, where that is possible, whose outputs join to give this one's."""
        if self.output_axis is None or self.nbytes <= limit:
            return [self]
        (weight,) = self.weights
        total_rows = weight.stored.shape[0]
        max_rows = max(1, limit * total_rows // weight.nbytes)
        piece_count = math.ceil(total_rows / max_rows)
        rows_per_piece = math.ceil(total_rows / piece_count)
        pieces = []
        for start in range(0, total_rows, rows_per_piece):
            stop = min(start + rows_per_piece, total_rows)
            part = replace(weight, stored=weight.stored.rows(start, stop))
            pieces.append(replace(self, weights=(part,), rows=slice(start, stop)))
        return pieces


def join(prefix: str, name: str) -> str:
    if prefix and name:
        return f"{prefix}.{name}"
    return prefix or name


class _UnitKey(NamedTuple):
    """The unit that a parameter belongs to."""

    module: str  # that the weights are fetched for
    kind: Kind
    share: float = 1.0  # of the tokens


def list_units(model: nn.Module, stored: Mapping[str, StoredTensor], prefix: str = "") -> list[Unit]:
    """The units of the parameters in `stored`, in the model's order, with names under `prefix`."""
    plan = plan_of(model)
    keys = _unit_keys(model, plan)
    modules = dict(model.named_modules(remove_duplicate=False))
    groups: dict[_UnitKey, list[Weight]] = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if name not in stored:
            continue
        owner, _, leaf = name.rpartition(".")
        packed = _packed_values(modules[owner], leaf)
        is_large = packed is not None or (parameter.ndim > 1 and owner != "")
        key = keys[owner] if is_large else _UnitKey(name, Kind.SMALL)
        if key.kind is Kind.TABLE and not plan.stream_embeddings and type(modules[owner]) is nn.Embedding:
            key = _UnitKey(name, Kind.SMALL)
        groups[key].append(Weight(join(prefix, name), stored[name], parameter.dtype, packed=packed))

    units = []
    for key, weights in groups.items():
        axis = _output_axis(modules[key.module]) if key.kind is Kind.DENSE else None
        stage = plan.stage_of(key.module)
        auxiliary = plan.is_auxiliary(key.module)
        units.append(Unit(join(prefix, key.module), tuple(weights), key.kind, stage, auxiliary, key.share, axis))
    return units


def _packed_values(layer: nn.Module, leaf: str) -> int | None:
    """`Weight.packed` for a parameter of the layer."""
    if leaf not in getattr(layer, "streamed_parts", ()):
        return None
    if leaf != "weight" or isinstance(layer, nn.Embedding):
        return 0
    quantized = cast(nn.Linear, layer)
    return quantized.in_features * quantized.out_features


def _unit_keys(model: nn.Module, plan: ModelPlan) -> dict[str, _UnitKey]:
    """For each module, the unit that its large parameters belong to."""
    whole_classes = set() if plan.stream_leaves else no_split_classes(model)
    keys: dict[str, _UnitKey] = {}

    def claim(module: nn.Module, key: _UnitKey) -> None:
        for inner, _ in module.named_modules(prefix=key.module):
            keys[inner] = key

    for name, module in model.named_modules():
        if name not in keys and type(module).__name__ in whole_classes:
            claim(module, _UnitKey(name, Kind.DENSE))
        if isinstance(module, Experts):
            parent: Any = model.get_submodule(name.rpartition(".")[0])
            share = float((module.top_k or parent.top_k) / len(module))
            for index, expert in enumerate(module):
                claim(expert, _UnitKey(f"{name}.{index}", Kind.EXPERT, share))
        kind = Kind.TABLE if _is_table(module) else Kind.DENSE
        keys.setdefault(name, _UnitKey(name, kind))
    return keys


def _is_table(module: nn.Module) -> bool:
    """Gemma's embedding, and others of that name, only scale the rows. Another subclass may do more than look up."""
    only_looks_up = type(module).__name__.endswith("ScaledWordEmbedding") or hasattr(module, "streamed_parts")
    return type(module) is nn.Embedding or (isinstance(module, nn.Embedding) and only_looks_up)


def _output_axis(module: nn.Module) -> int | None:
    return -1 if type(module) is nn.Linear else getattr(module, "output_axis", None)
