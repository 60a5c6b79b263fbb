"""What StreamingLLM and InfLLM share: keys stored unrotated, and positions that never grow past a window."""

from collections.abc import Iterator
from typing import cast

import torch
from torch import Tensor
from transformers import PreTrainedModel

from .cache import AttendingCache
from .interface import find_decoder
from .rotation import INTERLEAVED, Rotation

ROWS = 256  # queries whose scores are held at a time


class BoundedCache(AttendingCache):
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

    def __bool__(self) -> bool:
        # Phi-3's `generate` throws a true cache away as it changes rotary tables. Unrotated keys stay valid.
        return False

    def _start_pass(self, decoder: PreTrainedModel, inputs: dict[str, object]) -> None:
        name = "inputs_embeds" if inputs.get("input_ids") is None else "input_ids"
        tokens = cast(Tensor, inputs[name])
        zeros = tokens.new_zeros(1, tokens.shape[1], dtype=torch.long)
        inputs["position_ids"] = zeros  # so that keys and queries arrive unrotated
        length = min(self.get_seq_length() + tokens.shape[1], self._span)
        # Dynamic kinds of RoPE set their frequencies by the highest position that they are asked for.
        decoder.rotary_emb(zeros.float(), zeros[:, :1] + length - 1)
        interleaved = INTERLEAVED[decoder.config.model_type]
        frequencies = decoder.rotary_emb.inv_freq.clone()  # the model's own call will set them back
        self._rotation = Rotation(frequencies, interleaved, self._span, length + ROWS)


def split_steps(queries: Tensor, keys: Tensor, values: Tensor, size: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the queries of `size` tokens at a time, with their keys and values stacked."""
    steps = zip(queries.split(size, dim=1), keys.split(size, dim=1), values.split(size, dim=1), strict=True)
    for step_queries, step_keys, step_values in steps:
        yield step_queries, torch.stack([step_keys, step_values])


def scores(queries: Tensor, keys: Tensor) -> Tensor:
    """(heads, queries, keys), with each group of query heads stacked against its shared keys."""
    heads, rows, size = queries.shape
    return (queries.reshape(len(keys), -1, size) @ keys.mT).view(heads, rows, keys.shape[1])


def attend_far_and_near(far: Tensor, far_values: Tensor, near: Tensor, near_values: Tensor) -> tuple[Tensor, Tensor]:
    """One softmax over two sets of scores. Returns the output, and the weights of the near keys."""
    heads, rows, far_count = far.shape
    weights = torch.cat([far, near], dim=2).softmax(2, dtype=torch.float32)
    grouped = weights.to(near_values.dtype).view(len(near_values), -1, weights.shape[2])
    output = torch.baddbmm(grouped[:, :, :far_count] @ far_values, grouped[:, :, far_count:], near_values)
    return output.view(heads, rows, -1), weights[:, :, far_count:]


def hide_future(scores: Tensor) -> Tensor:
    """In place, for queries that are the last of the keys."""
    rows = scores.shape[1]
    if rows > 1:
        future = torch.ones(rows, rows, dtype=torch.bool, device=scores.device).triu_(1)
        scores[:, :, -rows:].masked_fill_(future[:, max(0, rows - scores.shape[2]) :], -torch.inf)
    return scores
