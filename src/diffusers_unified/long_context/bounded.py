"""What StreamingLLM and InfLLM share: keys stored unrotated, and positions that never grow past a window."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.cache_utils import LinearAttentionLayer

from .cache import AttendingCache, Context, Memory, extended
from .interface import find_decoder
from .rotation import INTERLEAVED, Rotation

_FULL = "full_attention"
_SLIDING = "sliding_attention"
ROWS = 256  # queries whose scores are held at a time


class BoundedCache(AttendingCache):
    _stock_layers = (LinearAttentionLayer,)  # a sliding layer's keys arrive unrotated too, so it needs a memory of ours

    def __init__(self, model: PreTrainedModel, span: int) -> None:
        config = find_decoder(model).config
        if config.model_type not in INTERLEAVED:
            raise ValueError(
                f"{type(self).__name__} does not support {config.model_type}, whose use of positions it does not know. "
                f"Supported: {', '.join(sorted(INTERLEAVED))}."
            )
        if span > config.max_position_embeddings:
            raise ValueError(
                f"{type(self).__name__} would use {span} positions, and this model knows "
                f"{config.max_position_embeddings}. Give it a smaller `window`."
            )
        super().__init__(model)
        self._span = span
        self._layer_types: list[str] = getattr(config, "layer_types", None) or [_FULL] * config.num_hidden_layers
        self._rotations: dict[str, Rotation] = {}

    def __bool__(self) -> bool:
        # Phi-3's `generate` throws a true cache away as it changes rotary tables. Unrotated keys stay valid.
        return False

    def _start_pass(self, decoder: PreTrainedModel, inputs: dict[str, object]) -> None:
        name = "inputs_embeds" if inputs.get("input_ids") is None else "input_ids"
        tokens = cast(Tensor, inputs[name])
        zeros = tokens.new_zeros(1, tokens.shape[1], dtype=torch.long)
        inputs["position_ids"] = zeros  # so that keys and queries arrive unrotated
        interleaved = INTERLEAVED[decoder.config.model_type]
        rotary = next(child for child in decoder.children() if type(child).__name__.endswith("RotaryEmbedding"))
        for kind in {_FULL, _SLIDING}.intersection(self._layer_types):
            has_own_window = kind == _SLIDING and self.mixed_config is not None
            span = decoder.config.sliding_window if has_own_window else self._span
            length = min(self.get_seq_length() + tokens.shape[1], span)
            frequencies = _frequencies(rotary, kind, zeros[:, :1] + length - 1)
            self._rotations[kind] = Rotation(frequencies, interleaved, span, length + ROWS)

    def _rotation_of(self, layer: int) -> Rotation:
        return self._rotations[self._layer_types[layer]]

    def _new_window(self, size: int) -> Memory:
        return SinkAndWindow(0, size)


def _frequencies(rotary: nn.Module, kind: str, last_position: Tensor) -> Tensor:
    """Dynamic kinds of RoPE set them by the highest position that they are asked for, until the model's own call."""
    if hasattr(rotary, "mrope_section"):  # it takes a position on each of three axes, which are equal for text
        last_position = last_position.expand(3, 1, 1)
    if hasattr(rotary, f"{kind}_inv_freq"):
        rotary(last_position.float(), last_position, kind)
        return rotary.get_buffer(f"{kind}_inv_freq").clone()
    rotary(last_position.float(), last_position)
    return rotary.get_buffer("inv_freq").clone()


@dataclass
class SinkAndWindow(Memory):
    sink: int
    window: int
    seen: int = 0
    sink_kv: Tensor | None = None  # (keys and values, kv heads, tokens, head size)
    window_kv: Tensor | None = None

    def attend(self, context: Context, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        outputs = []
        for step_queries, new_kv in split_steps(queries, keys, values, ROWS):
            outputs.append(self._step(context, step_queries * context.scale, new_kv))
        return torch.cat(outputs, dim=1)

    def _step(self, context: Context, queries: Tensor, new_kv: Tensor) -> Tensor:
        rotate = context.rotation
        assert rotate is not None
        rows = queries.shape[1]
        sink_room = max(0, self.sink - self.seen)
        self.sink_kv = extended(self.sink_kv, new_kv[:, :, :sink_room])
        still_visible = None
        if self.window_kv is not None:
            start = max(0, self.window_kv.shape[2] - self.window + 1)
            still_visible = self.window_kv[:, :, start:]
        self.window_kv = extended(still_visible, new_kv[:, :, sink_room:])
        positions = torch.arange(self.seen, self.seen + rows, device=queries.device)
        self.seen += rows

        far_queries = rotate(queries, positions.clamp(max=self.sink + self.window - 1))
        far_keys = rotate(self.sink_kv[0], slice(self.sink_kv.shape[2]))
        far = scores(far_queries, far_keys)
        if sink_room:
            future = torch.arange(far.shape[2], device=far.device) > positions[:, None]
            far.masked_fill_(future, -torch.inf)

        # Only distances matter, so the window's positions start again from zero.
        count = self.window_kv.shape[2]
        end = max(count, rows)
        near_queries = rotate(queries, slice(end - rows, end))
        near_keys = rotate(self.window_kv[0], slice(end - count, end))
        near = hide_future(scores(near_queries, near_keys))
        surplus = count - self.window
        if surplus > 0:  # the first keys are outside the window of the later queries
            outside = torch.ones(rows, surplus, dtype=torch.bool, device=near.device).tril_(surplus - rows)
            near[:, :, :surplus].masked_fill_(outside, -torch.inf)
        return attend_far_and_near(far, self.sink_kv[1], near, self.window_kv[1])


def split_steps(
    queries: Tensor, keys: Tensor, values: Tensor, size: int | list[int]
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the queries of `size` tokens at a time, with their keys and values stacked."""
    steps = zip(queries.split(size, dim=1), keys.split(size, dim=1), values.split(size, dim=1), strict=True)
    for step_queries, step_keys, step_values in steps:
        yield step_queries, torch.stack([step_keys, step_values])


def scores(queries: Tensor, keys: Tensor) -> Tensor:
    """(heads, queries, keys), with each group of query heads stacked against its shared keys."""
    heads, rows, size = queries.shape
    return (queries.reshape(len(keys), -1, size) @ keys.mT).view(heads, rows, keys.shape[1])


def attend_far_and_near(far: Tensor, far_values: Tensor, near: Tensor, near_values: Tensor) -> Tensor:
    """One softmax over two sets of scores."""
    heads, rows, far_count = far.shape
    weights = torch.cat([far, near], dim=2).softmax(2)
    grouped = weights.view(len(near_values), -1, weights.shape[2])
    output = torch.baddbmm(grouped[:, :, :far_count] @ far_values, grouped[:, :, far_count:], near_values)
    return output.view(heads, rows, -1)


def hide_future(scores: Tensor) -> Tensor:
    """In place, for queries that are the last of the keys."""
    rows = scores.shape[1]
    if rows > 1:
        future = torch.ones(rows, rows, dtype=torch.bool, device=scores.device).triu_(1)
        scores[:, :, -rows:].masked_fill_(future[:, max(0, rows - scores.shape[2]) :], -torch.inf)
    return scores
