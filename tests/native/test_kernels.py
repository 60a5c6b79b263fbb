"""Each native kernel against plain arithmetic in float64, on every instruction set that this processor has."""

import mmap
import random
import sys
from ctypes import CDLL, c_size_t, c_void_p

import pytest
import torch

from diffusers_unified.layers.matmul import linear
from diffusers_unified.native import library, operations
from diffusers_unified.native.formats import dense_format
from diffusers_unified.quantization.formats import Int4, Int8
from diffusers_unified.quantization.gguf_blocks import BLOCK_TYPES, GgufBlocks
from diffusers_unified.quantization.repacks import BitsAndBytesInt8
from diffusers_unified.quantization.row_formats import W4A8, RotatedInt8, ScaledFp8

# Of a row's norm. In half precision, nearly all of it is the rounding of the result.
ERRORS = {torch.float32: 2e-6, torch.float16: 0.001, torch.bfloat16: 0.004}
GGUF = ("Q8_0", "Q4_0", "Q4_K", "Q5_K", "Q6_K")
KINDS = ("int4", "int8", "bitsandbytes", "convrot", "fp8", "w4a8", *GGUF)


@pytest.fixture(autouse=True)
def seeded_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def random_format(kind, rng):
    outputs = rng.choice([1, rng.randint(2, 150), 64])
    inputs = rng.choice([1, rng.randint(2, 300), 1280])
    if kind == "int4":
        return Int4(outputs, inputs, Int4.fitting_group(inputs, rng.choice([32, 64, 128, 256])))
    if kind == "int8":
        return Int8(outputs, inputs)
    if kind == "bitsandbytes":
        return BitsAndBytesInt8(outputs, inputs, rng.random() < 0.5)
    if kind in GGUF:
        return GgufBlocks(outputs, inputs + -inputs % BLOCK_TYPES[kind].values, kind)
    rotation = rng.choice([1, 4, 16, 256])
    inputs += -inputs % rotation
    if kind == "w4a8":
        return W4A8(outputs, inputs + -inputs % 16, rotation, 16, rng.random() < 0.5)
    scale_shape = rng.choice([None, (), (outputs,)])
    if kind == "fp8":
        return ScaledFp8(outputs, inputs, rotation, scale_shape, torch.float8_e4m3fn)
    return RotatedInt8(outputs, inputs, rotation, scale_shape)


def random_parts(format):
    parts = {}
    for name, like in format.layout().items():
        if like.is_floating_point():
            parts[name] = (torch.randn(like.shape) / (1 if "codebook" in name else 1000)).to(like.dtype)
        else:
            parts[name] = torch.randint(256, like.shape, dtype=torch.uint8).view(like.dtype)
    if isinstance(format, ScaledFp8):
        parts["weight"][parts["weight"] & 127 == 127] = 0  # NaN
    if isinstance(format, W4A8):
        parts["weight_s_rel"] %= 113
    if isinstance(format, GgufBlocks):  # so that every scale is small
        parts["weight"][:, 1::2] &= 0b10001111
    return parts


def awkward_rows(count, width):
    rows = torch.randn(count, width)
    rows[1::4] = 0
    rows[2::4, width // 2] *= 300
    rows[3::4, : width // 2] = 0
    return rows


def assert_near(found, inputs, matrix):
    """A sum that cancels is measured against the size of its terms."""
    expected = inputs.double() @ matrix.double().T
    size = (inputs.double().square() @ matrix.double().square().T).sum(dim=1).sqrt()
    allowed = ERRORS[inputs.dtype] * torch.maximum(size, expected.norm(dim=1))
    if inputs.dtype == torch.float16:
        allowed += 1e-7 * len(matrix)  # its smallest step
    assert found.dtype == inputs.dtype
    assert ((found.double() - expected).norm(dim=1) <= allowed).all()


def plain_matrix(format, parts, use_kernel, kernel):
    use_kernel("none")
    matrix = format.matrix(parts)
    use_kernel(kernel)
    return matrix


@pytest.mark.parametrize("kind", KINDS)
def test_a_packed_matmul_equals_its_matrix_on_odd_shapes_zeros_and_outliers(kind, kernel, use_kernel, monkeypatch):
    rng = random.Random(0)
    for _ in range(12):
        format = random_format(kind, rng)
        monkeypatch.setattr(type(format), "multiply_in_torch", None)
        parts = random_parts(format)
        matrix = plain_matrix(format, parts, use_kernel, kernel)
        for dtype in ERRORS:
            inputs = (awkward_rows(rng.choice([1, 2, 3, 5, 7, 64]), format.inputs) / 100).to(dtype)
            assert_near(format.multiply(inputs, parts), inputs, matrix)


@pytest.mark.parametrize("kind", ["fp8", "w4a8", *GGUF])
def test_unpacking_equals_torchs_exactly(kind, kernel, use_kernel):
    rng = random.Random(0)
    for _ in range(6):
        format = random_format(kind, rng)
        parts = random_parts(format)
        rows = slice(32 if format.outputs > 32 else 0, format.outputs)
        for dtype in ERRORS:
            use_kernel("none")
            expected = format.unpack(parts, rows, dtype)
            use_kernel(kernel)
            assert torch.equal(format.unpack(parts, rows, dtype), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_plain_matmul_equals_its_matrix(dtype, kernel, monkeypatch):
    monkeypatch.setattr(torch.nn.functional, "linear", None)
    rng = random.Random(0)
    for _ in range(10):
        weight = torch.randn(rng.randint(1, 150), rng.randint(512, 700)).to(dtype)
        inputs = awkward_rows(rng.randint(1, 8), weight.shape[1]).to(dtype)
        assert_near(linear(inputs, weight), inputs, weight)
    bias = torch.randn(len(weight)).to(dtype)
    assert torch.equal(linear(inputs[None], weight, bias)[0], linear(inputs, weight) + bias)


def test_the_largest_sums_do_not_overflow(kernel):
    format = Int4(32, 256, 256)
    parts = Int4.arrange(torch.full((32, 256), 15, dtype=torch.uint8), torch.ones(32, 1, 2).bfloat16())
    inputs = torch.tensor([[1.0], [-1.0]]).expand(2, 256)
    assert_near(format.multiply(inputs, parts), inputs, torch.full((32, 256), 8.0))


@pytest.mark.parametrize("kind", ["int4", "int8"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_shows_in_its_row_alone(kind, value, kernel):
    format = Int4(40, 128, 64) if kind == "int4" else Int8(40, 128)
    inputs = torch.randn(2, 128).bfloat16()
    inputs[0, 70] = value
    outputs = format.multiply(inputs, format.pack(torch.randn(40, 128)))
    assert not outputs[0].isfinite().any() and outputs[1].isfinite().all()


@pytest.mark.parametrize("format", [Int4(1000, 512, 64), Int8(1000, 500), GgufBlocks(1000, 512, "Q4_K")], ids=repr)
def test_a_rows_bits_depend_on_neither_the_other_rows_nor_the_threads(format, kernel):
    parts, inputs = random_parts(format), torch.randn(7, format.inputs)
    alone = torch.cat([format.multiply(row[None], parts) for row in inputs])
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        assert torch.equal(format.multiply(inputs, parts), alone)
    finally:
        torch.set_num_threads(threads)


def before_a_guard_page(tensor):
    """A copy that ends where unreadable memory begins."""
    size = tensor.nbytes + -tensor.nbytes % mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), dtype=torch.uint8)
    assert CDLL(None).mprotect(c_void_p(memory.data_ptr() + size), c_size_t(mmap.PAGESIZE), 0) == 0
    return memory[size - tensor.nbytes : size].view(tensor.dtype).view(tensor.shape).copy_(tensor)


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("kind", KINDS)
def test_nothing_is_read_beyond_a_tensor(kind, kernel):
    rng = random.Random(1)
    for _ in range(6):
        format = random_format(kind, rng)
        parts, inputs = random_parts(format), torch.randn(3, format.inputs).bfloat16()
        guarded = {name: before_a_guard_page(part) for name, part in parts.items()}
        assert torch.equal(format.multiply(before_a_guard_page(inputs), guarded), format.multiply(inputs, parts))


def test_tensors_that_do_not_fit_are_converted_or_refused(kernel):
    format, inputs = Int4(64, 128, 64), torch.randn(128, 2).T
    parts = format.pack(torch.randn(64, 128))
    expected = format.multiply(inputs.contiguous(), parts)
    assert torch.equal(format.multiply(inputs, parts | {"group_scales": parts["group_scales"].float()}), expected)
    for wrong in (parts["weight"][:1], parts["weight"].to("meta")):
        with pytest.raises(RuntimeError, match="expected 4096 values"):
            format.multiply(inputs, parts | {"weight": wrong})
    with pytest.raises(RuntimeError, match="128 inputs was given rows of 100"):
        format.multiply(inputs[:, :100], parts)
    assert format.multiply(inputs[:0], parts).shape == (0, 64)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rms_norm_equals_torchs(dtype, kernel):
    for width in (1, 37, 1024):
        inputs, weight = awkward_rows(5, width).to(dtype), torch.randn(width).to(dtype)
        expected = torch.nn.functional.rms_norm(inputs.double(), (width,), weight.double(), 1e-6)
        found = operations.rms_norm(inputs, weight, 1e-6)
        torch.testing.assert_close(found.double(), expected, rtol=ERRORS[dtype], atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_tokens_attention_equals_torchs(dtype, kernel):
    rng = random.Random(0)
    for tokens in (1, 2, 31, 65, 700):
        heads, group, width = rng.choice([1, 3]), rng.choice([1, 2, 5]), rng.choice([32, 96, 128])
        queries = awkward_rows(heads * group, width)[:, None].to(dtype)
        keys, values = torch.randn(2, heads, tokens + 3, width).to(dtype)[:, :, :tokens]
        assert operations.can_attend(queries, keys, values)
        wide = [tensor.double() for tensor in (queries, keys, values)]
        expected = torch.nn.functional.scaled_dot_product_attention(*wide, scale=0.1, enable_gqa=True)
        error = (operations.attend(queries, keys, values, 0.1) - expected).norm(dim=-1)
        assert (error <= max(ERRORS[dtype], 2e-5) * expected.norm(dim=-1)).all()
    assert not operations.can_attend(queries, keys.mT.contiguous().mT, values)
    assert not operations.can_attend(queries[..., :16], keys[..., :16].contiguous(), values[..., :16].contiguous())
    keys[0, 5, 0] = torch.nan
    assert operations.attend(queries, keys, values, 0.1)[0].isnan().all()


def test_a_narrow_or_float16_weight_is_left_to_torch():
    assert dense_format(torch.Size([4096, 512]), torch.bfloat16)
    assert not dense_format(torch.Size([4096, 511]), torch.bfloat16)
    assert not dense_format(torch.Size([4096, 512]), torch.float16)


def test_a_kernel_that_does_not_exist_is_refused(use_kernel):
    use_kernel("sse")
    with pytest.raises(ValueError, match=f"{library.KERNEL_VARIABLE} is 'sse', which is not a kernel. Set it to"):
        library.native_kernel()
