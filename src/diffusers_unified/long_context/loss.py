"""The language-model loss, without the tokens x vocabulary logits."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, pad
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from .interface import is_unified
from .patterns import check_count

_IGNORED = -100


def chunked_lm_loss(model: PreTrainedModel, *, labels: Tensor, chunk_size: int = 1024, **inputs: Any) -> Tensor:
    """The cross-entropy of `model(**inputs, labels=labels)`, with the logits of `chunk_size` tokens at a time.

    It has gradients, for which each chunk's logits are computed again. A router's auxiliary loss is not included.

    Args:
        model: A causal language model of transformers.
        labels: (batch, tokens), not shifted. Tokens labelled -100 do not count.
        chunk_size: How many tokens' logits exist at a time.
        **inputs: The model's inputs, with `input_ids` or `inputs_embeds`.

    Returns:
        The mean loss over the tokens that count.

    Examples:
        >>> chunked_lm_loss(model, input_ids=input_ids, labels=input_ids).backward()
    """
    check_count("chunk_size", chunk_size)
    if is_unified(model):
        raise ValueError("chunked_lm_loss does not support a unified model. Call the model with `labels`.")
    if not hasattr(model, "get_output_embeddings") or model.get_output_embeddings() is None:
        raise ValueError(f"{type(model).__name__} has no language-model head. Load it with AutoModelForCausalLM.")
    tokens = inputs.get("input_ids")
    if tokens is None:
        tokens = inputs.get("inputs_embeds")
    if tokens is None or tokens.shape[:2] != labels.shape:
        raise ValueError(f"`labels` has the shape {tuple(labels.shape)}. Give `input_ids` of the same shape.")

    states: list[Tensor] = []
    cached = inputs.get("cache") is not None or inputs.get("past_key_values") is not None
    with model.get_decoder().register_forward_hook(lambda _, __, output: states.append(output[0])):
        last_logits = model(**{"use_cache": cached, **inputs}, logits_to_keep=1).logits[:, -1:]
    _check_head(model, states[0][:, -1:], last_logits)

    targets = pad(labels[:, 1:], (0, 1), value=_IGNORED).to(states[0].device)
    counted = targets != _IGNORED
    chunks = zip(states[0][counted].split(chunk_size), targets[counted].split(chunk_size), strict=True)
    sums = [checkpoint(_summed_loss, model, *chunk, use_reentrant=False) for chunk in chunks]
    return torch.stack(sums).sum() / counted.sum().clamp(min=1).to(sums[0].device)


def _summed_loss(model: PreTrainedModel, hidden: Tensor, targets: Tensor) -> Tensor:
    logits = _logits(model, hidden).float()
    return cross_entropy(logits, targets.to(logits.device), reduction="sum")


def _logits(model: PreTrainedModel, hidden: Tensor) -> Tensor:
    config = model.config.get_text_config()
    logits = model.get_output_embeddings()(hidden)
    if divisor := getattr(config, "logits_scaling", None):
        logits = logits / divisor
    if factor := getattr(config, "logit_scale", None):
        logits = logits * factor
    if cap := getattr(config, "final_logit_softcapping", None):
        logits = torch.tanh(logits / cap) * cap
    return logits


@torch.no_grad()
def _check_head(model: PreTrainedModel, hidden: Tensor, expected: Tensor) -> None:
    """A model may do anything between its decoder and its logits. A loss that missed it would be wrong in silence."""
    head = model.get_output_embeddings()
    if head.training and any(isinstance(part, torch.nn.Dropout) and part.p for part in head.modules()):
        return  # an adapter's dropout makes two calls differ
    found = _logits(model, hidden).to(expected)
    if found.shape != expected.shape or (found - expected).abs().max() > 0.02 * expected.abs().max():
        raise ValueError(
            f"{type(model).__name__} is not supported: its logits are not a scaled product of its head. "
            "Use the model's own `labels` argument."
        )
