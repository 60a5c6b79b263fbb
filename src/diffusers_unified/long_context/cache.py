"""What the small caches share. They need the queries, which transformers never shows a cache, so they also attend."""

import copy
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from inspect import signature
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, PreTrainedConfig, PreTrainedModel
from transformers.cache_utils import CacheLayerMixin, DynamicLayer, DynamicSlidingWindowLayer, LinearAttentionLayer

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

    def __init__(self, window: int | None = None) -> None:
        super().__init__()
        self.window = window  # set in a sliding layer between layers of full attention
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
    """In a model with several kinds of layer, it shrinks those of full attention. The others are bounded already."""

    # The kinds of layer that keep transformers' own cache, where the model has layers of full attention too.
    _stock_layers: tuple[type, ...] = (DynamicSlidingWindowLayer, LinearAttentionLayer)

    def __init__(self, model: PreTrainedModel) -> None:
        decoder = find_decoder(model)
        kinds = set() if is_unified(decoder) else {type(layer) for layer in DynamicCache(config=decoder.config).layers}
        is_known = kinds <= {DynamicLayer, DynamicSlidingWindowLayer, LinearAttentionLayer}
        shares_keys = bool(getattr(decoder.config, "num_kv_shared_layers", 0))
        if not kinds or not is_known or shares_keys:
            raise ValueError(
                f"{type(self).__name__} does not support {type(model).__name__}: it needs `generate`, and layers of "
                "full, sliding or linear attention that share no keys. `enable_sparse_attention` does not."
            )
        self.mixed_config = decoder.config if len(kinds) > 1 else None
        if self.mixed_config is None:
            super().__init__(layer_class_to_replicate=_Layer)
        else:
            super().__init__(layers=self._new_layers())
        self._registration = _HookRegistration.of(model, decoder)

    def _new_layers(self) -> list[Any]:
        """Layers of one kind are made as they are first used."""
        if self.mixed_config is None:
            return []
        layers = []
        for stock in DynamicCache(config=self.mixed_config).layers:
            is_kept = isinstance(stock, self._stock_layers)
            layers.append(stock if is_kept else _Layer(getattr(stock, "sliding_window", None)))
        return layers

    @property
    def nbytes(self) -> int:
        """The bytes that the cache holds on the model's devices. Shared storage counts once."""
        sizes = {}
        for layer in self.layers:
            for tensor in _tensors_of(layer):
                storage = tensor.untyped_storage()
                sizes[storage.data_ptr()] = storage.nbytes()
        return sum(sizes.values())

    def update(self, *arguments: Any, **options: Any) -> tuple[Tensor, Tensor]:
        if self._registration.hooks.saved_attention is None:
            raise ValueError(f"This {type(self).__name__} was made for another model. Make a new one for this model.")
        return super().update(*arguments, **options)

    def reset(self) -> None:
        self.layers = self._new_layers()

    def batch_select_indices(self, indices: Tensor) -> None:
        if indices.dtype is torch.bool:
            indices = indices.nonzero()[:, 0]
        rows = indices.tolist()
        for layer in self.layers:
            if isinstance(layer, _Layer):
                layer.memories = [copy.copy(layer.memories[row]) for row in rows]
            else:
                layer.reorder_cache(indices)  # which moves them to its own device

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        batch = max((len(layer.memories) for layer in self.layers if isinstance(layer, _Layer)), default=0)
        self.batch_select_indices(torch.arange(batch, device="cpu").repeat_interleave(repeats))

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove:
            raise ValueError(f"{type(self).__name__} cannot take tokens back, so it rules out assisted decoding.")

    def _row_attention(
        self, number: int, mask: object, scale: float, causal: Callable[[Tensor, Tensor, Tensor], Tensor]
    ) -> Callable[..., Tensor] | None:
        """None for a layer that keeps transformers' own cache."""
        layer = self.layers[number]
        if not isinstance(layer, _Layer):
            return None
        if not isinstance(mask, CausalMask):
            raise ValueError("This cache cannot follow a custom mask. Give a 2-D `attention_mask`, or none.")
        name = type(self).__name__
        batch = mask.arguments["batch_size"]
        rotation = self._rotation_of(number)
        if layer.window is None and mask.window is not None and (rotation is None or mask.window < rotation.span):
            raise ValueError(
                f"This model sees {mask.window} tokens back, and {name} would show it more. Use the default cache, "
                "which is bounded for such a model, or StreamingLLMCache or InfLLMCache with a smaller `window`."
            )
        if not layer.memories:
            layer.memories = [
                self._new_memory() if layer.window is None else self._new_window(layer.window) for _ in range(batch)
            ]
        memories = layer.memories
        if len(memories) != batch:
            raise ValueError(f"This {name} holds {len(memories)} sequences, and the batch {batch}. Use a new one.")
        context = Context(scale, causal, mask.end, rotation)
        return lambda row, *tensors: memories[row.number].attend(context, *tensors)

    def _new_memory(self) -> Memory:
        raise NotImplementedError

    def _new_window(self, size: int) -> Memory:
        """For a sliding layer, unless those are among `_stock_layers`."""
        raise NotImplementedError

    def _rotation_of(self, layer: int) -> Rotation | None:
        return None

    def _start_pass(self, decoder: PreTrainedModel, inputs: dict[str, object]) -> None:
        """May change the decoder's keyword arguments."""


def _tensors_of(layer: object) -> Iterator[Tensor]:
    if isinstance(layer, _Layer):
        for memory in layer.memories:
            yield from memory.tensors()
        return
    for value in vars(layer).values():  # a linear layer has its states in dicts
        held = value.values() if isinstance(value, dict) else [value]
        yield from (tensor for tensor in held if isinstance(tensor, Tensor))


class _Hooks:
    """Switch a decoder to our attention for the passes that use one of these caches. Other passes are as they were."""

    def __init__(self) -> None:
        # During a pass: the config, and its own choice of attention.
        self.saved_attention: tuple[PreTrainedConfig, str] | None = None

    def before_wrapper(self, wrapper: PreTrainedModel, arguments: tuple, inputs: dict[str, object]) -> None:
        """A model with a vision tower may make the masks before it calls its decoder."""
        self.restore()
        if self._cache_among(arguments, inputs) is not None:
            self._switch(wrapper.get_decoder().config)

    def before_pass(
        self, decoder: PreTrainedModel, arguments: tuple, inputs: dict[str, object]
    ) -> tuple[tuple, dict[str, object]]:
        self.restore()  # Ctrl-C skips the hook after a pass
        cache = self._cache_among(arguments, inputs)
        if cache is None:
            return arguments, inputs
        parameters = signature(decoder.forward).parameters
        inputs = {**dict(zip(parameters, arguments, strict=False)), **inputs}
        if "cache" in inputs and "cache" not in parameters:  # its newer name, which an older transformers would ignore
            inputs["past_key_values"] = inputs.pop("cache")
        cache._start_pass(decoder, inputs)
        self._switch(decoder.config)
        return (), {**inputs, "row_attention": cache._row_attention}

    def _cache_among(self, arguments: tuple, inputs: dict[str, object]) -> AttendingCache | None:
        for value in (*arguments, *inputs.values()):
            if isinstance(value, AttendingCache) and value._registration.hooks is self:
                return value
        return None

    def _switch(self, config: PreTrainedConfig) -> None:
        self.saved_attention = config, config._attn_implementation
        config._attn_implementation = IMPLEMENTATION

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

    def __init__(self, model: PreTrainedModel, decoder: PreTrainedModel) -> None:
        self.hooks = _Hooks()
        hooked: dict[PreTrainedModel, Callable[..., Any]] = {decoder: self.hooks.before_pass}
        for module in model.modules():
            if (
                isinstance(module, PreTrainedModel)
                and module.config is not decoder.config
                and decoder in module.children()
            ):
                hooked[module] = self.hooks.before_wrapper
        for module, hook in hooked.items():
            weakref.finalize(self, module.register_forward_pre_hook(hook, with_kwargs=True).remove)
            weakref.finalize(self, module.register_forward_hook(self.hooks.restore, always_call=True).remove)
        weakref.finalize(self, self.hooks.restore)
        self._by_decoder[decoder] = weakref.ref(self)

    @classmethod
    def of(cls, model: PreTrainedModel, decoder: PreTrainedModel) -> "_HookRegistration":
        reference = cls._by_decoder.get(decoder)
        registration = None if reference is None else reference()
        return cls(model, decoder) if registration is None else registration

    def __deepcopy__(self, _: object) -> "_HookRegistration":
        return self
