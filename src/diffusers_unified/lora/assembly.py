"""Make one layer's tensors into its update, with the arithmetic of the tool that trained them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from ..checkpoints.settings import is_number
from .keys import LOHA_ROLES, LOKR_ROLES
from .updates import Delta, DenseUpdate, HadamardUpdate, KroneckerUpdate, LayerUpdate, LowRankUpdate, Magnitude

_LORA_ROLES = ("down", "up", "mid", "up_bias", "table_down", "table_up")
_WRONG_SHAPE = "of another shape"
_INCOMPLETE = "with only part of a pair"


class Misfit(ValueError):
    """Its text goes after the word "layers"."""


@dataclass(frozen=True)
class Target:
    """The layer as its trainer had it."""

    names: tuple[str, ...]
    module: nn.Module
    shape: tuple[int, ...]
    configured_scale: Callable[[int | None], float]  # from the rank, for a layer without an alpha of its own


def assemble(by_role: Mapping[str, Tensor], target: Target) -> LayerUpdate:
    tensors = _Tensors(by_role, target)
    delta = _delta(tensors)
    if delta is not None and delta.shape != target.shape:
        raise Misfit(_WRONG_SHAPE)
    bias_difference = tensors.shaped("diff_b", target.shape[:1])
    up_bias = tensors.shaped("up_bias", target.shape[:1])
    if up_bias is not None and isinstance(delta, LowRankUpdate):
        scaled = delta.scale * up_bias.float()
        bias_difference = scaled if bias_difference is None else bias_difference + scaled
    weight = tensors.shaped("weight", target.shape)
    bias = tensors.shaped("bias", target.shape[:1])
    if getattr(target.module, "bias", None) is None:
        can_add_bias = isinstance(target.module, nn.Linear | nn.Conv2d)
        if bias is not None or (bias_difference is not None and not can_add_bias):
            raise Misfit("with a bias that the model lacks")
    if delta is None and (tensors.has("row_lengths", "lengths") or by_role.keys() == {"alpha"}):
        raise Misfit(_INCOMPLETE)
    return LayerUpdate(delta, bias_difference, _magnitude(tensors), weight, bias)


class _Tensors:
    """A layer's tensors by role, checked as they are taken."""

    def __init__(self, by_role: Mapping[str, Tensor], target: Target) -> None:
        self.by_role = by_role
        self.target = target

    def has(self, *roles: str) -> bool:
        return any(role in self.by_role for role in roles)

    def __getitem__(self, role: str) -> Tensor:
        if role not in self.by_role:
            raise Misfit(_INCOMPLETE)
        tensor = self.by_role[role]
        if not tensor.is_floating_point():
            raise Misfit("with integers in place of weights")
        if tensor.ndim == 0 or tensor.numel() == 0:
            raise Misfit(_WRONG_SHAPE)
        return tensor.bfloat16() if tensor.itemsize == 1 else tensor

    def matrix(self, role: str) -> Tensor:
        if self[role].ndim != 2:
            raise Misfit(_WRONG_SHAPE)
        return self[role]

    def shaped(self, role: str, shape: tuple[int, ...]) -> Tensor | None:
        if not self.has(role):
            return None
        if self[role].shape != shape:
            raise Misfit(_WRONG_SHAPE)
        return self[role]

    def scale(self, rank: int) -> float:
        alpha = self.by_role.get("alpha")
        if alpha is None:
            return self.target.configured_scale(rank)
        if alpha.numel() != 1:
            raise Misfit(_WRONG_SHAPE)
        if not is_number(float(alpha)):
            raise Misfit("whose alpha is not finite")
        return float(alpha) / rank


def _delta(tensors: _Tensors) -> Delta | None:
    kinds = {_lora: _LORA_ROLES, _lokr: LOKR_ROLES, _loha: LOHA_ROLES}
    readers = [reader for reader, roles in kinds.items() if tensors.has(*roles)]
    if len(readers) + tensors.has("diff") > 1:
        raise Misfit("with several kinds of adapter at once")
    if not readers:
        return DenseUpdate(tensors["diff"]) if tensors.has("diff") else None
    module = tensors.target.module
    if not isinstance(module, nn.Linear | nn.Conv2d | nn.Embedding) or getattr(module, "groups", 1) != 1:
        raise Misfit("that cannot take a low-rank update")
    return readers[0](tensors)


def _lora(tensors: _Tensors) -> LowRankUpdate:
    if tensors.has("table_up", "table_down"):
        if tensors.has("down", "up", "mid"):
            raise Misfit("with several kinds of adapter at once")
        lora = _low_rank(tensors, tensors.matrix("table_up").T, tensors.matrix("table_down").T)
    elif tensors.has("mid"):
        lora = _tucker(tensors, tensors["mid"], _pointwise(tensors["up"]), _pointwise(tensors["down"]))
    else:
        down = tensors["down"]
        if down.ndim > 2 and down.shape[2:] != tensors.target.shape[2:]:
            raise Misfit(_WRONG_SHAPE)
        lora = _low_rank(tensors, _pointwise(tensors["up"]), down)
    return replace(lora, alpha=tensors.scale(lora.rank) * lora.rank)


def _loha(tensors: _Tensors) -> HadamardUpdate:
    first = _lycoris_factor(tensors, "hada_w1", "hada_t1")
    second = _lycoris_factor(tensors, "hada_w2", "hada_t2")
    if first.shape != second.shape:
        raise Misfit(_WRONG_SHAPE)
    return HadamardUpdate(replace(first, alpha=tensors.scale(first.rank) * first.rank), second)


def _lokr(tensors: _Tensors) -> KroneckerUpdate:
    rank = None
    if not tensors.has("lokr_w1"):
        up = tensors.matrix("lokr_w1_a")
        down = tensors.matrix("lokr_w1_b")
        rank = len(down)
        if up.shape[1] != rank:
            raise Misfit(_WRONG_SHAPE)
        small = up.float() @ down.float()
    elif tensors.has("lokr_w1_a", "lokr_w1_b"):
        raise Misfit("with a factor given twice")
    else:
        small = tensors.matrix("lokr_w1").float()

    large: Delta
    if not tensors.has("lokr_w2"):
        large = _lycoris_factor(tensors, "lokr_w2", "lokr_t2")
        rank = large.rank
    elif tensors.has("lokr_w2_a", "lokr_w2_b", "lokr_t2"):
        raise Misfit("with a factor given twice")
    elif tensors["lokr_w2"].ndim < 2:
        raise Misfit(_WRONG_SHAPE)
    else:
        large = DenseUpdate(tensors["lokr_w2"])
    # With both factors whole, LyCORIS ignores the alpha that it stores. peft stores none, and does scale.
    scale = tensors.target.configured_scale(None) if rank is None else tensors.scale(rank)
    return KroneckerUpdate(scale * small, large)


def _lycoris_factor(tensors: _Tensors, name: str, core: str) -> LowRankUpdate:
    up = tensors[f"{name}_a"]
    down = tensors[f"{name}_b"]
    if tensors.has(core):
        return _tucker(tensors, tensors[core], _pointwise(up).T, _pointwise(down))
    return _low_rank(tensors, _pointwise(up), down)


def _tucker(tensors: _Tensors, core: Tensor, up: Tensor, down: Tensor) -> LowRankUpdate:
    """A convolution's kernel is in the core, between two pointwise matrices."""
    if core.ndim != 4 or core.shape[1] != len(down):
        raise Misfit(_WRONG_SHAPE)
    return _low_rank(tensors, up, torch.einsum("abhw,bi->aihw", core.float(), down.float()))


def _low_rank(tensors: _Tensors, up: Tensor, down: Tensor) -> LowRankUpdate:
    """At scale 1, in the shapes of peft's layers. A convolution's `down` may come flattened."""
    kernel = tensors.target.shape[2:]
    rank = len(down)
    if down.ndim < 2 or up.shape[1] != rank or down[0].numel() % math.prod(kernel):
        raise Misfit(_WRONG_SHAPE)
    return LowRankUpdate(down.reshape(rank, -1, *kernel), up.reshape(*up.shape, *[1] * len(kernel)), rank)


def _pointwise(tensor: Tensor) -> Tensor:
    """A matrix, or the weight of a 1x1 convolution as one."""
    if tensor.ndim < 2 or math.prod(tensor.shape[2:]) != 1:
        raise Misfit(_WRONG_SHAPE)
    return tensor.flatten(1)


def _magnitude(tensors: _Tensors) -> Magnitude | None:
    """peft and ai-toolkit scale rows. A `dora_scale` is (outputs, 1) for rows, and (1, inputs) for columns."""
    if not tensors.has("row_lengths", "lengths"):
        return None
    target = tensors.target
    if not isinstance(target.module, nn.Linear | nn.Conv2d):
        raise Misfit("that cannot take a DoRA")
    if not tensors.has("lengths"):
        lengths = tensors["row_lengths"]
        axis = 0
    elif tensors.has("row_lengths"):
        raise Misfit("with a factor given twice")
    else:
        lengths = tensors["lengths"]
        axis = int(lengths.ndim > 1 and len(lengths) == 1)
    if lengths.numel() != target.shape[axis] or lengths.numel() != max(lengths.shape):
        raise Misfit(_WRONG_SHAPE)
    return Magnitude(lengths.flatten(), axis, target.names if len(target.names) > 1 else ())
