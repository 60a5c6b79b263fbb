import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from diffusers_unified.layers import experts as experts_module
from diffusers_unified.layers.expert_store import ResidentStore
from diffusers_unified.layers.experts import Experts, route
from diffusers_unified.layers.feed_forward import FusedSwiGLU, SwiGLU


def random_layer(seed, tokens=None):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    count, kind = rng.choice([2, 5, 16]), rng.choice([SwiGLU, FusedSwiGLU])
    hidden = torch.randn(tokens or rng.choice([1, 2, 3, 50]), 16)
    return (
        Experts(kind(16, 24) for _ in range(count)),
        hidden,
        *route(torch.randn(len(hidden), count), rng.randint(1, 2)),
    )


def token_by_token(layer, hidden, chosen, weights):
    rows = zip(hidden, chosen.tolist(), weights, strict=True)
    return torch.stack([sum(w * layer[e](row) for e, w in zip(own, ws, strict=True)) for row, own, ws in rows])


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("seed", range(15))
@torch.no_grad()
def test_equals_a_loop_over_tokens(seed, grouped, monkeypatch):
    monkeypatch.setattr(experts_module, "has_grouped_matmul", lambda _: grouped)
    monkeypatch.setattr(experts_module, "_GROUPED_TOKENS", 20)
    layer, *inputs = random_layer(seed)
    expected = token_by_token(layer, *inputs)
    torch.testing.assert_close(layer(*inputs), expected)


@pytest.mark.parametrize("seed", range(4))
def test_gradients_equal_a_loop_over_tokens(seed):
    layer, hidden, chosen, weights = random_layer(seed)
    leaves = [hidden.requires_grad_(), weights.requires_grad_(), *layer[int(chosen[0, 0])].parameters()]
    expected = torch.autograd.grad(token_by_token(layer, hidden, chosen, weights).square().sum(), leaves)
    torch.testing.assert_close(torch.autograd.grad(layer(hidden, chosen, weights).square().sum(), leaves), expected)


@torch.no_grad()
def test_stacking_keeps_one_copy_and_follows_changes():
    layer, *_ = random_layer(0)
    stack = layer.store.stacked(layer)["down_proj"]
    assert [expert.down_proj.weight.data_ptr() for expert in layer] == [row.data_ptr() for row in stack]
    assert layer.store.stacked(layer)["down_proj"].data_ptr() == stack.data_ptr()
    layer.bfloat16()
    torch.testing.assert_close(layer.store.stacked(layer)["down_proj"], stack.bfloat16())
    layer[1].down_proj = torch.nn.Sequential(layer[1].down_proj)
    assert layer.store.stacked(layer) is None


@pytest.mark.parametrize("tokens", [1, 2])
def test_only_routed_experts_are_asked_of_the_store(tokens):
    class Watching(ResidentStore):
        def fetch(self, experts, indexes):
            asked.append(list(indexes))
            return super().fetch(experts, indexes)

    asked, layer = [], Experts(SwiGLU(16, 8) for _ in range(16))
    layer.store = Watching()
    chosen = torch.tensor([[9, 2], [2, 5]])[:tokens]
    layer(torch.randn(tokens, 16), chosen, torch.ones(tokens, 2))
    assert asked == [chosen.unique().tolist()]


@pytest.mark.parametrize("tokens", [1, 40])
def test_one_read_back_from_the_device(tokens, monkeypatch):
    class Synchronising(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), options=None):
            if {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(operation.tags):
                is_plain_index = operation is torch.ops.aten.index.Tensor and arguments[1][0].dtype == torch.long
                reads.extend([] if is_plain_index else [operation])
            return operation(*arguments, **options or {})

    layer, *inputs = random_layer(1, tokens)
    reads, tolist = [], torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, "tolist", lambda tensor: reads.append("tolist") or tolist(tensor))
    with Synchronising():
        layer(*inputs)
    assert reads == ["tolist"]


@torch.no_grad()
def test_experts_that_cannot_be_stacked_for_lack_of_memory_are_tried_once(monkeypatch):
    experts, tries = Experts(FusedSwiGLU(16, 16) for _ in range(2)), []

    def run_out(_):
        tries.append(1)
        raise torch.OutOfMemoryError

    monkeypatch.setattr("diffusers_unified.layers.expert_store._as_stack", run_out)
    assert [experts.store.stacked(experts) for _ in range(2)] == [None, None] and len(tries) == 1
