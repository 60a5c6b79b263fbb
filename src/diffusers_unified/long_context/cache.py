"""What the small caches share. They need the queries, which transformers never shows a cache, so they also attend."""

import copy
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from inspect import signature
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, PreTrainedConfig, PreTrainedModel
from transformers.cache_utils import CacheLayerMixin

from .interface import IMPLEMENTATION, find_decoder, is_unified
from .masks import CausalMask
from .rotation import Rotation


@dataclass(frozen=True)
class Context:
    """What a memory needs to know of one layer in one pass."""

    scale: float
    causal: Callable[[Tensor, Tensor, Tensor], Tensor]  # the model's attention: dense, or sparse if that is enabled
    end: int  # the batch's length after this pass, with padding
    rotation: Rotation | None  # if the keys and queries come unrotated


class Memory:
    """One sequence's past in one layer, without padding. Copies share tensors, so it changes none in place."""

    def attend(self, context: Context, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Take in new tokens, and return their attention. Every tensor is (heads, tokens, head size)."""
        raise NotImplementedError

    def tensors(self) -> list[Tensor]:
        """The tensors that it holds on the model's device."""
        return [value for value in vars(self).values() if isinstance(value, Tensor)]


def extended(stored: Tensor | None, new: Tensor) -> Tensor:
    """Always a copy: a view would keep a whole prompt's keys alive."""
    return torch.cat([new] if stored is None else [stored, new], dim=-2)


class _Layer(CacheLayerMixin):
    """Counts tokens, and hands the new ones on to the attention function."""

    supports_early_init = False

    def __init__(self) -> None:
        super().__init__()
        self.reset()

    def reset(self) -> None:
        self.cumulative_length = 0
        self.memories: list[Memory] = []

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        pass

    def update(self, key_states: Tensor, value_states: Tensor, *_: object, **__: object) -> tuple[Tensor, Tensor]:
        self.cumulative_length += key_states.shape[2]
        return key_states, value_states

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return query_length, self.cumulative_length

    def get_seq_length(self) -> int:
        return self.cumulative_length

    def get_max_length(self) -> int:
        return -1


class AttendingCache(Cache):
    _rotation: Rotation | None = None

    def __init__(self, model: PreTrainedModel) -> None:
        decoder = find_decoder(model)
        kinds = set(getattr(decoder.config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
        shares_keys = bool(getattr(decoder.config, "num_kv_shared_layers", 0))
        if is_unified(decoder) or kinds or shares_keys:
            raise ValueError(
                f"{type(self).__name__} does not support {type(model).__name__}: it needs `generate`, and attention "
                "with keys of its own in every layer. `enable_sparse_attention` does not."
            )
        super().__init__(layer_class_to_replicate=_Layer)
        self._registration = _HookRegistration.of(decoder)

    @property
    def nbytes(self) -> int:
        """The bytes that the cache holds on the model's devices. Shared storage counts once."""
        sizes = {}
        for layer in self.layers:
            for memory in layer.memories:
                for tensor in memory.tensors():
                    storage = tensor.untyped_storage()
                    sizes[storage.data_ptr()] = storage.nbytes()
        return sum(sizes.values())

    def update(self, *arguments: Any, **options: Any) -> tuple[Tensor, Tensor]:
        if self._registration.hooks.saved_attention is None:
            raise ValueError(f"This {type(self).__name__} was made for another model. Make a new one for this model.")
        return super().update(*arguments, **options)

    def reset(self) -> None:
        self.layers.clear()

    def batch_select_indices(self, indices: Tensor) -> None:
        rows = indices.nonzero()[:, 0].tolist() if indices.dtype is torch.bool else indices.tolist()
        for layer in self.layers:
            layer.memories = [copy.copy(layer.memories[row]) for row in rows]

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        for layer in self.layers:
            repeated = []
            for memory in layer.memories:
                repeated += [copy.copy(memory) for _ in range(repeats)]
            layer.memories = repeated

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove:
            raise ValueError(f"{type(self).__name__} cannot take tokens back, so it rules out assisted decoding.")

    def _row_attention(
        self, layer: int, mask: CausalMask, scale: float, causal: Callable[[Tensor, Tensor, Tensor], Tensor]
    ) -> Callable[..., Tensor]:
        name = type(self).__name__
        batch = mask.arguments["batch_size"]
        if mask.window is not None and (self._rotation is None or mask.window < self._rotation.span):
            raise ValueError(
                f"This model sees {mask.window} tokens back, and {name} would show it more. Use the default cache, "
                "which is bounded for such a model, or StreamingLLMCache or InfLLMCache with a smaller `window`."
            )
        if not self.layers[layer].memories:
            self.layers[layer].memories = [self._new_memory() for _ in range(batch)]
        memories = self.layers[layer].memories
        if len(memories) != batch:
            raise ValueError(f"This {name} holds {len(memories)} sequences, and the batch {batch}. Use a new one.")
        context = Context(scale, causal, mask.end, self._rotation)
        return lambda row, *tensors: memories[row.number].attend(context, *tensors)

    def _new_memory(self) -> Memory:
        raise NotImplementedError

    def _start_pass(self, decoder: PreTrainedModel, inputs: dict[str, object]) -> None:
        """May change the decoder's keyword arguments."""


class _Hooks:
    """Switch a decoder to our attention for the passes that use one of these caches. Other passes are as they were."""

    def __init__(self) -> None:
        self.saved_attention: tuple[PreTrainedConfig, str] | None = (
            None  # during a pass: the config, and its own choice of attention
        )

    def before_pass(
        self, decoder: PreTrainedModel, arguments: tuple, inputs: dict[str, object]
    ) -> tuple[tuple, dict[str, object]]:
        self.restore()  # Ctrl-C skips the hook after a pass
        caches = [value for value in (*arguments, *inputs.values()) if isinstance(value, AttendingCache)]
        if not caches or caches[0]._registration.hooks is not self:
            return arguments, inputs
        cache = caches[0]
        parameters = signature(decoder.forward).parameters
        inputs = {**dict(zip(parameters, arguments, strict=False)), **inputs}
        if "cache" in inputs and "cache" not in parameters:  # its newer name, which an older transformers would ignore
            inputs["past_key_values"] = inputs.pop("cache")
        cache._start_pass(decoder, inputs)
        self.saved_attention = decoder.config, decoder.config._attn_implementation
        decoder.config._attn_implementation = IMPLEMENTATION
        return (), {**inputs, "row_attention": cache._row_attention}

    def restore(self, *_: object) -> None:
        if self.saved_attention is not None:
            config, implementation = self.saved_attention
            config._attn_implementation = implementation
            self.saved_attention = None


class _HookRegistration:
    """Shared by a decoder's caches and their copies. The hooks go when the last of them does."""

    _by_decoder: "weakref.WeakKeyDictionary[PreTrainedModel, weakref.ref[_HookRegistration]]" = (
        weakref.WeakKeyDictionary()
    )

    def __init__(self, decoder: PreTrainedModel) -> None:
        self.hooks = _Hooks()
        before = decoder.register_forward_pre_hook(self.hooks.before_pass, with_kwargs=True)
        after = decoder.register_forward_hook(self.hooks.restore, always_call=True)
        for undo in (before.remove, after.remove, self.hooks.restore):
            weakref.finalize(self, undo)
        self._by_decoder[decoder] = weakref.ref(self)

    @classmethod
    def of(cls, decoder: PreTrainedModel) -> "_HookRegistration":
        reference = cls._by_decoder.get(decoder)
        registration = None if reference is None else reference()
        return cls(decoder) if registration is None else registration

    def __deepcopy__(self, _: object) -> "_HookRegistration":
        return self
