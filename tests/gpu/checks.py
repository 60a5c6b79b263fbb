"""Ways to place a model, and a comparison that suits a GPU's rounding."""

import torch

TIERS = ("resident", "host", "disk")
# Of a row's norm. The half types have 8 and 11 bits; a wrong mask or a wrong index gives errors near 1.
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 0.025, torch.float16: 0.004}


def placement(tier, device, budget=500_000):
    """Arguments of `from_pretrained`. With "host" and "disk", the device has room for only `budget` bytes."""
    if tier == "resident":
        return {"device_map": str(device)}
    if tier == "disk":
        return {"max_memory": {str(device): budget}}
    if device.type == "cpu":  # its nearest equal: weights are read once, and then stay in the host's cache
        return {"device_map": "disk", "max_memory": {"cpu": "1GB"}}
    return {"max_memory": {str(device): budget, "cpu": "1GB"}}


def assert_rows_close(found, expected, tolerance):
    """Each vector along the last axis is judged alone, so that one wrong row cannot hide among many."""
    assert found.shape == expected.shape
    found, expected = (tensor.detach().to("cpu", torch.float64) for tensor in (found, expected))
    errors = (found - expected).norm(dim=-1) / expected.norm(dim=-1)
    wrong = ~(errors <= tolerance)  # NaN is wrong too
    assert not wrong.any(), f"Errors up to {errors.max():.2g}, first in rows {wrong.nonzero()[:8].tolist()}"
