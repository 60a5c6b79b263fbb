"""The language-model loss, without the tokens x vocabulary logits."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, pad
from torch.utils.checkpoint import checkpoint

from .patterns import check_count

_IGNORED = -100


def chunked_lm_loss(model: Any, *, labels: Tensor, chunk_size: int = 1024, **inputs: Any) -> Tensor:
    """The cross-entropy of `model(**inputs, labels=labels)`, with the logits of `chunk_size` tokens at a time.

    It has gradients, for which each chunk's logits are computed again. A router's auxiliary loss is not included.
    """
    check_count("chunk_size", chunk_size)
    if not hasattr(model, "get_output_embeddings") or model.get_output_embeddings() is None:
        raise ValueError(f"{type(model).__name__} has no language-model head. Load it with AutoModelForCausalLM.")
    tokens = next((inputs[key] for key in ("input_ids", "inputs_embeds") if inputs.get(key) is not None), None)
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


def _summed_loss(model: Any, hidden: Tensor, targets: Tensor) -> Tensor:
    logits = _logits(model, hidden).float()
    return cross_entropy(logits, targets.to(logits.device), reduction="sum")


def _logits(model: Any, hidden: Tensor) -> Tensor:
    config, logits = model.config.get_text_config(), model.get_output_embeddings()(hidden)
    if divisor := getattr(config, "logits_scaling", None):
        logits = logits / divisor
    if factor := getattr(config, "logit_scale", None):
        logits = logits * factor
    if cap := getattr(config, "final_logit_softcapping", None):
        logits = torch.tanh(logits / cap) * cap
    return logits


@torch.no_grad()
def _check_head(model: Any, hidden: Tensor, expected: Tensor) -> None:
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
