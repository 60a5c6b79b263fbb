import pytest
import torch

from diffusers_unified.layers import matmul


@pytest.mark.parametrize("shape", [(1,), (9,), (2, 5)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_way_through_float32_gives_the_rounded_product(dtype, shape, monkeypatch):
    monkeypatch.setattr(matmul, "_lacks_instructions", lambda _: True)
    monkeypatch.setattr(matmul, "_BLOCK_VALUES", 7 * 16)
    torch.manual_seed(0)
    inputs, weight, bias = (torch.randn(size).to(dtype) for size in ((*shape, 16), (30, 16), 30))
    expected = inputs.float() @ weight.float().T + bias.float()
    torch.testing.assert_close(matmul.linear(inputs, weight, bias), expected.to(dtype), atol=0.04, rtol=0.01)
    grid = inputs.view(1, -1, 1, 16).transpose(1, 3)
    convolved = matmul.conv2d(grid, weight[:, :, None, None], bias)
    torch.testing.assert_close(convolved.transpose(1, 3).reshape(expected.shape), expected.to(dtype))


@pytest.mark.parametrize("threads", [1, 4, 9])
@pytest.mark.parametrize("shape", [(0,), (), (1,), (9,), (2, 5)])
def test_sharing_a_product_out_changes_nothing(shape, threads, monkeypatch):
    monkeypatch.setattr(matmul, "_idles_threads", lambda: True)
    monkeypatch.setattr(matmul, "_SPLIT_MIN_VALUES", 0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    torch.manual_seed(0)
    inputs, weight, bias = torch.randn(*shape, 16), torch.randn(30, 16), torch.randn(30)
    torch.testing.assert_close(matmul.linear(inputs, weight, bias), inputs @ weight.T + bias)
