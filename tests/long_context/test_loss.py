import pytest
import torch

from diffusers_unified import chunked_lm_loss
from tests.long_context.language_models import build, left_padded, tokens
from tests.peak_memory import peak_bytes


@pytest.mark.parametrize("family", ["llama", "granitemoe", "cohere", "gemma2"])
def test_the_loss_and_its_gradients_are_the_models_own(family):
    model, ids = build(family, attention="eager").requires_grad_(), left_padded([tokens(50), tokens(31, seed=1)])
    inputs = {"input_ids": ids, "attention_mask": ids != 0, "labels": ids.masked_fill(ids < 20, -100)}
    losses = model(**inputs).loss, chunked_lm_loss(model, **inputs, chunk_size=7)
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*(torch.autograd.grad(loss, list(model.parameters())) for loss in losses))


def test_the_logits_never_exist_at_once_even_for_the_gradients():
    model, ids = build(vocab_size=8000, num_hidden_layers=1).requires_grad_(), tokens(1000)
    peak = peak_bytes(lambda: chunked_lm_loss(model, input_ids=ids, labels=ids, chunk_size=25).backward())
    assert peak < 1000 * 8000 * 4 / 3


def test_no_labels_give_zero_and_mistakes_are_refused():
    model, ids = build(), tokens(10)
    assert chunked_lm_loss(model, input_ids=ids, labels=torch.full_like(ids, -100)) == 0
    with pytest.raises(ValueError, match="`labels` has the shape"):
        chunked_lm_loss(model, input_ids=ids, labels=ids[:, 1:])
    with pytest.raises(ValueError, match="no language-model head"):
        chunked_lm_loss(model.model, input_ids=ids, labels=ids)
    model.config.logit_scale = 2.0  # which Llama does not apply
    with pytest.raises(ValueError, match="not a scaled product of its head"):
        chunked_lm_loss(model, input_ids=ids, labels=ids)
