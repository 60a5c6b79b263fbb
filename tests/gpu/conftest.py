import os
import warnings

import pytest
import torch


@pytest.fixture(autouse=True)
def device(request):
    """The device of `--device`, with TF32 off, so that float32 there differs from the CPU's only by rounding."""
    chosen = torch.device(request.config.getoption("device"))
    if chosen.type == "cuda":
        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
        chosen = torch.device("cuda", chosen.index or 0)
    torch.manual_seed(0)
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False), warnings.catch_warnings():
        # A fallback gives the right answer too, and would hide the fault that caused it.
        warnings.filterwarnings("error", "(?s).*(slower kernel|kernel failed|lock no more)")
        yield chosen
    torch.set_float32_matmul_precision(precision)


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.float16], ids=str)
def dtype(request):
    return request.param


@pytest.fixture(params=[torch.bfloat16, torch.float16], ids=str)
def triton_dtype(request, device):
    """The dtypes that Triton's kernels take here. On the CPU they run only in its interpreter."""
    pytest.importorskip("triton")
    if device.type == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("needs a GPU, or TRITON_INTERPRET=1")
    if device.type == "cpu" and request.param == torch.bfloat16:
        pytest.skip("Triton's interpreter has no bfloat16 arithmetic")
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        pytest.skip("needs compute capability 8.0")
    return request.param
