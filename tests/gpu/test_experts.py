"""The experts layer, by each of its kernels, against every expert on every token in float64."""

import copy

import pytest
import torch

from diffusers_unified.layers.experts import Experts, choose_experts_kernel, route
from diffusers_unified.layers.feed_forward import FusedSwiGLU, SwiGLU
from tests.gpu.checks import TOLERANCES, assert_rows_close

pytestmark = pytest.mark.gpu

EXPERTS, WIDTH = 16, 128


def random_layer(kind, tokens, dtype):
    logits = torch.randn(tokens, EXPERTS)
    logits[:, [0, 5, -1]] = -torch.inf  # experts without a token: first, in the middle and last
    layer = Experts(kind(WIDTH, 96) for _ in range(EXPERTS)).to(dtype)
    return layer, torch.randn(tokens, WIDTH).to(dtype), *route(logits, 4)


def exact_output(layer, hidden, chosen, weights):
    outputs = torch.stack([expert(hidden.double()) for expert in copy.deepcopy(layer).double()], dim=1)
    return (outputs.take_along_dim(chosen[..., None], dim=1) * weights[..., None]).sum(dim=1)


@pytest.mark.parametrize("kind", [SwiGLU, FusedSwiGLU])
@pytest.mark.parametrize("tokens", [1, 2, 50, 4100])
@torch.no_grad()
def test_inference(tokens, kind, dtype, device):
    layer, *inputs = random_layer(kind, tokens, dtype)
    expected = exact_output(layer, *inputs)
    found = layer.to(device)(*(part.to(device) for part in inputs))
    assert_rows_close(found, expected, TOLERANCES[dtype])


@pytest.mark.parametrize("kind", [SwiGLU, FusedSwiGLU])
@pytest.mark.parametrize("tokens", [2, 50, 4100])
@pytest.mark.parametrize("grouped", [False, True])
@torch.no_grad()
def test_each_kernel_whichever_is_the_faster(grouped, tokens, kind, device):
    candidates = choose_experts_kernel(device, torch.bfloat16).operation.candidates
    obstacle = next(candidate.obstacle for candidate in candidates if candidate.kernel == grouped)
    if obstacle and device.type != "cpu":  # there, torch emulates the grouped matmul
        pytest.skip(obstacle)
    layer, *inputs = random_layer(kind, tokens, torch.bfloat16)
    expected = exact_output(layer, *inputs)
    found = layer.to(device).run_tokens(*(part.to(device) for part in inputs), grouped=grouped)
    assert_rows_close(found, expected, TOLERANCES[torch.bfloat16])
    assert layer.store.stacked(layer) is not None  # or else the grouped matmul was passed over


@pytest.mark.parametrize("kind", [SwiGLU, FusedSwiGLU])
def test_gradients(kind, dtype, device):
    layer, hidden, chosen, weights = random_layer(kind, 50, dtype)
    upstream = torch.randn_like(hidden)
    exact = hidden.double().requires_grad_()
    exact_output(layer, exact, chosen, weights).backward(upstream.double())
    moved = hidden.to(device).requires_grad_()
    layer.to(device)(moved, chosen.to(device), weights.to(device)).backward(upstream.to(device))
    assert_rows_close(moved.grad, exact.grad, TOLERANCES[dtype])
