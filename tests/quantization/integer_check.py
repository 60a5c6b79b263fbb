"""The integer kernel against its plain reference. It runs on a GPU, and under Triton's interpreter."""

import torch

from diffusers_unified.quantization.formats import Int4, Int8
from diffusers_unified.quantization.integer_matmul import integer_matmul, round_inputs

FORMATS = [Int8(70, 100), Int8(130, 64), Int4(96, 96, 32), Int4(160, 256, 128), "grouped int8"]


def sample(format):
    """The codes, the scales, their matrix, and the inputs that share a scale."""
    if format == "grouped int8":  # as a Nunchaku layer gives them
        codes, scales = torch.randint(-8, 8, (40, 128), dtype=torch.int8), torch.rand(40, 2) / 20
        return codes, scales, codes * scales.repeat_interleave(64, dim=1), 64
    parts = format.pack(torch.randn(format.outputs, format.inputs) / format.inputs**0.5 + 0.05)
    return *parts.values(), format.matrix(parts), min(64, getattr(format, "group", 64))


def check(format, dtype, device, tolerance):
    """Row 0 is zero, row 1 has an outlier, row 2 is tiny, and row 3 has a NaN."""
    codes, scales, matrix, block = sample(format)
    inputs = torch.randn(131, matrix.shape[1])
    inputs[0], inputs[1, 5], inputs[2], inputs[3, -1] = 0, 3000, inputs[2] / 500, torch.nan
    inputs = inputs.to(dtype)
    found = integer_matmul(inputs.to(device), codes.to(device), scales.to(device)).cpu().double()
    assert found.shape == (131, len(matrix)) and not found[0].any() and found[3].isnan().all()
    rows = [1, 2, *range(4, 131)]
    for multiplied, bound in ((round_inputs(inputs, block), tolerance), (inputs, 0.02)):
        expected = multiplied[rows].double() @ matrix.double().T
        errors = (found[rows] - expected).norm(dim=1) / expected.norm(dim=1)
        assert errors.max() < bound, (format, errors.max())
