"""Attach a store to models, and keep them from operations that would need all their weights."""

import inspect
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import astuple
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, Any, Protocol, cast

import torch
from torch import Tensor, nn

from ..layers.experts import Experts
from ..layers.forward_batch import ForwardBatch, Stage
from ..layers.model_plan import plan_of
from .activation_room import ActivationRoom
from .available import free_bytes
from .binding import StreamedExperts, StreamedModule, StreamedTable
from .copy_streams import copy_stream_to
from .expert_feed import ExpertFeed
from .plan import PlacementPlan
from .state import PlaceholderParameter, leave_out_streamed
from .stats import StreamingStats
from .store import WeightStore
from .units import Kind, Unit, Weight

if TYPE_CHECKING:
    from diffusers import ModelMixin
    from transformers import PreTrainedModel

ANCHOR = "_streaming_anchor"


class Pipeline(Protocol):
    @property
    def components(self) -> Mapping[str, object]: ...


class Streaming:
    """What each streamed model holds, as a plain attribute. When the last lets go, the threads and buffers end."""

    def __init__(self, store: WeightStore) -> None:
        self.store = store
        weakref.finalize(self, store.close).atexit = False


def stream(root: nn.Module, models: Mapping[str, nn.Module], plan: PlacementPlan, units: Sequence[Unit]) -> None:
    """`root` has the `models` as its children, or is the only one. `units` are those that were planned."""
    store = WeightStore(plan, copy_stream_to(plan.device))
    streaming = Streaming(store)
    _install_placeholders(root, plan)
    _attach_dense(store, root, [unit for unit in plan.streamed if unit.kind is Kind.DENSE])
    _attach_experts(store, root, [unit for unit in units if unit.kind is Kind.EXPERT])
    for unit in plan.streamed:
        if unit.kind is Kind.TABLE:
            StreamedTable(store, root, unit)
    weights: list[Weight] = []
    for unit in units:
        if unit not in plan.resident:
            weights += unit.weights
    for prefix, model in models.items():
        start = f"{prefix}." if prefix else ""
        by_name = {weight.name.removeprefix(start): weight for weight in weights if weight.name.startswith(start)}
        if by_name:
            _guard(model, streaming, by_name)


def streaming_of(model: object) -> Streaming | None:
    return getattr(model, "weight_streaming", None)


def stores_of(subject: nn.Module | Pipeline) -> list[WeightStore]:
    """Of a model, or of a pipeline's models."""
    models = [subject] if isinstance(subject, nn.Module) else subject.components.values()
    stores = []
    for model in models:
        streaming = streaming_of(model)
        if streaming is not None and streaming.store not in stores:
            stores.append(streaming.store)
    return stores


def exclusive(subject: nn.Module | Pipeline) -> ExitStack:
    """Keeps other threads from the subject's stores, whose buffers serve one call at a time."""
    with ExitStack() as locks:
        for store in stores_of(subject):
            locks.enter_context(store.lock)
            store.release_all()  # an interrupted call may have left a piece of a weight in its module
        return locks.pop_all()


def make_room(model: nn.Module, size: int, device: torch.device) -> None:
    """Drop the cached weights if activations of this size would not fit beside them."""
    for store in stores_of(model):
        store.set_loan(0)
    if size > free_bytes(device):
        for store in stores_of(model):
            store.free_device()


def streaming_stats(pipeline_or_model: nn.Module | Pipeline) -> StreamingStats:
    """Report how much a pipeline or a model has streamed since it was loaded.

    Args:
        pipeline_or_model: A pipeline, or a model from `load_streamed`.

    Returns:
        A snapshot of the counters. All are zero if nothing is streamed.

    Examples:
        >>> model = load_streamed("Qwen/Qwen3-30B-A3B", max_memory={"cpu": "8GiB"})
        >>> model.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=8)
        >>> streaming_stats(model).bytes_read
    """
    by_store = [astuple(store.stats) for store in stores_of(pipeline_or_model)]
    totals = [sum(counter) for counter in zip(*by_store, strict=True)]
    return StreamingStats(*totals)


def read_streamed(model: nn.Module, name: str) -> Tensor | None:
    """A fresh copy of a parameter, if it is streamed."""
    weight: Weight | None = getattr(model, "streamed_weights", {}).get(name)
    return None if weight is None else weight.stored.read()


def _install_placeholders(root: nn.Module, plan: PlacementPlan) -> None:
    names: set[str] = set()
    for unit in plan.streamed:
        names.update(weight.name for weight in unit.weights if not weight.index)
    for name in names:
        owner, _, leaf = name.rpartition(".")
        placeholder = PlaceholderParameter.of(root.get_parameter(name), plan.device)
        root.get_submodule(owner).register_parameter(leaf, placeholder)


def _attach_dense(store: WeightStore, root: nn.Module, units: Sequence[Unit]) -> None:
    sequences: dict[object, list[Unit]] = defaultdict(list)
    for unit in units:
        sequences[unit.sequence].append(unit)
    for sequence in sequences.values():
        done = 0
        for _, group in groupby(sequence, key=lambda unit: unit.module):
            pieces = list(group)
            done += len(pieces)
            StreamedModule(store, root, pieces, sequence[done:])


def _attach_experts(store: WeightStore, root: nn.Module, experts: Sequence[Unit]) -> None:
    layers = []
    for name, group in groupby(experts, key=lambda unit: unit.module.rpartition(".")[0]):
        layers.append((name, list(group)))
    following: dict[Stage | None, ExpertFeed | None] = {}  # for each stage, the next layer
    for name, layer_units in reversed(layers):
        stage = layer_units[0].stage
        streamed = [None if unit in store.plan.resident else unit for unit in layer_units]
        feed = None
        if any(streamed):
            feed = ExpertFeed(store, streamed, _find_router(root, name, len(streamed)), following.get(stage))
            layer: Any = root.get_submodule(name)
            if isinstance(layer, Experts):
                layer.store = StreamedExperts(layer, feed)
            else:
                layer.expert_feed = feed  # for the function that we register with transformers' experts interface
        following[stage] = feed


def _find_router(root: nn.Module, layer: str, experts: int) -> Tensor | None:
    """The resident matrix beside a layer of experts that has a row for each, if there is just one."""
    parent, _, child = layer.rpartition(".")
    matrices = []
    for name, weight in root.get_submodule(parent).named_parameters():
        if weight.ndim == 2 and len(weight) == experts and not name.startswith(f"{child}."):
            matrices.append(weight)
    if len(matrices) != 1 or matrices[0].is_meta or not matrices[0].is_floating_point():
        return None
    return matrices[0]


def _guard(model: "PreTrainedModel | ModelMixin", streaming: Streaming, weights: dict[str, Weight]) -> None:
    """The replacements hold the model weakly, so that dropping it frees its memory at once."""
    model.weight_streaming = streaming
    model.streamed_weights = weights
    model.requires_grad_(False)
    # The libraries take a model's device and dtype from its first parameter, which must then not be on "meta".
    anchor = torch.empty(0, dtype=model.dtype, device=streaming.store.plan.device)
    model.register_parameter(ANCHOR, nn.Parameter(anchor, requires_grad=False))
    model._apply = partial(_apply_if_unchanged, weakref.ref(model))
    model.save_pretrained = partial(_refuse, "be saved on its own")
    if any(hasattr(module, "expert_feed") for module in model.modules()):
        model.set_experts_implementation = partial(_refuse, "use another experts implementation")
    if not plan_of(model).meta_state_dict:
        model.register_state_dict_post_hook(leave_out_streamed)
    model.forward = _Locked(model, streaming.store)


class _Locked:
    """A model's `forward`, for one thread at a time."""

    def __init__(self, model: nn.Module, store: WeightStore) -> None:
        self._model = weakref.ref(model)
        self._lock = store.lock
        self._activation_room = ActivationRoom(store)
        self.__signature__ = inspect.signature(model.forward)  # `generate` reads it

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        model: Any = self._model()
        with self._lock:
            if isinstance(batch := options.get("batch"), ForwardBatch):
                self._activation_room.before_pass(batch)
            return type(model).forward(model, *arguments, **options)


def _apply_if_unchanged(
    reference: Callable[[], nn.Module | None], convert: Callable[[Tensor], Tensor], recurse: bool = True
) -> nn.Module:
    """All of `to`, `cuda`, `half` and the like end here. Only those that would change nothing are allowed."""
    model = cast(nn.Module, reference())  # it is alive, as this is one of its methods
    anchor = getattr(model, ANCHOR)
    converted = convert(anchor)
    if (converted.device, converted.dtype) != (anchor.device, anchor.dtype):
        raise _refusal("be moved or cast")
    return model


def _refuse(action: str, *_: object, **__: object) -> None:
    raise _refusal(action)


def _refusal(action: str) -> ValueError:
    return ValueError(
        f"A model whose weights are streamed cannot {action}. Load it again with the `dtype`, `device_map` and "
        "`max_memory` that you want. A streamed pipeline can be saved with its own save_pretrained."
    )
