"""The extension's operations on tensors. A caller first asks `library.takes` about its activations."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from . import library
from .formats import FLOAT_ENCODINGS, NativeFormat, address_of

_TILE = 32  # the extension pads its rows to this


def _machine(dtype: torch.dtype) -> tuple[int, int, int]:
    return library.native_kernel().number, torch.get_num_threads(), FLOAT_ENCODINGS[dtype]


def linear(inputs: Tensor, format: NativeFormat, parts: Iterable[Tensor]) -> Tensor:
    """(..., inputs) -> (..., outputs). Sums are in float32, and a row's result does not depend on the other rows."""
    dtype = inputs.dtype
    if dtype is torch.float16:
        return linear(inputs.float(), format, parts).half()
    *leading, width = inputs.shape
    if width != format.inputs:
        raise RuntimeError(f"A layer with {format.inputs} inputs was given rows of {width}.")
    inputs = inputs.contiguous()
    outputs = inputs.new_empty((*leading, format.outputs))
    copies: list[Tensor] = []
    matrix = format.addresses(iter(parts), copies)
    rows = inputs.numel() // width
    library.extension.linear(_machine(dtype), format.fields, matrix, inputs.data_ptr(), rows, outputs.data_ptr())
    return outputs


def unpack(format: NativeFormat, parts: Iterable[Tensor], rows: slice, dtype: torch.dtype) -> Tensor:
    """These rows of an fp8, W4A8 or GGUF matrix, before their scales and rotation."""
    if dtype not in FLOAT_ENCODINGS:
        return unpack(format, parts, rows, torch.float32).to(dtype)
    wanted = range(format.outputs)[rows]
    values = torch.empty(len(wanted), format.inputs, dtype=dtype, device="cpu")
    copies: list[Tensor] = []
    matrix = format.addresses(iter(parts), copies)
    stop = wanted.start + len(wanted)
    library.extension.unpack(_machine(dtype), format.fields, matrix, wanted.start, stop, values.data_ptr())
    return values


def rms_norm(inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Over the last axis. Both tensors are float32, or both bfloat16."""
    inputs = inputs.contiguous()
    weight = weight.contiguous()
    outputs = torch.empty_like(inputs)
    width = inputs.shape[-1]
    rows = inputs.numel() // width
    scales = address_of(weight, width)
    library.extension.rms_norm(
        _machine(inputs.dtype), inputs.data_ptr(), rows, width, scales, epsilon, outputs.data_ptr()
    )
    return outputs


def rotary_(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate one token's heads in place, as Llama does. `cos` and `sin` have the size and the dtype of a head."""
    width = cos.numel()
    if not heads.is_contiguous() or heads.numel() % width or not heads.dtype is cos.dtype is sin.dtype:
        raise RuntimeError("A rotary embedding does not fit its heads.")
    cos = cos.contiguous()
    sin = sin.contiguous()
    count = heads.numel() // width
    machine = _machine(heads.dtype)
    library.extension.rotary(machine, heads.data_ptr(), count, width, address_of(cos, width), address_of(sin, width))
    return heads


def can_attend(queries: Tensor, keys: Tensor, values: Tensor) -> bool:
    """For one token's queries, and (..., heads, tokens, head size) keys and values of one sequence."""
    *_, heads, _, width = keys.shape
    return queries.dtype is keys.dtype and _is_native_past(keys, values) and queries.numel() % (heads * width) == 0


def _is_native_past(keys: Tensor, values: Tensor) -> bool:
    *_, heads, tokens, width = keys.shape
    return (
        keys.dtype is values.dtype
        and keys.dtype in FLOAT_ENCODINGS
        and keys.is_cpu
        and values.is_cpu
        and keys.shape == values.shape
        and keys.numel() == heads * tokens * width > 0
        and width % _TILE == 0
        and keys.stride()[-2:] == values.stride()[-2:] == (width, 1)
    )


def attend(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    """Where `can_attend` holds. The result has the shape of the queries."""
    *_, heads, _, width = keys.shape
    queries = queries.contiguous()
    outputs = torch.empty_like(queries)
    group = queries.numel() // (heads * width)
    past = _past(keys, values)
    library.extension.attention(_machine(queries.dtype), queries.data_ptr(), group, past, scale, outputs.data_ptr())
    return outputs


def _past(keys: Tensor, values: Tensor) -> tuple[int, int, int, int, int, int, int]:
    *_, heads, tokens, width = keys.shape
    strides = keys.stride(-3) * keys.itemsize, values.stride(-3) * keys.itemsize
    return heads, tokens, width, keys.data_ptr(), values.data_ptr(), *strides


def fits_attention_layer(hidden: Tensor, formats: Sequence[NativeFormat], cos: Tensor, keys: Tensor) -> bool:
    """For one token, the formats of its four projections, and the (1, heads, tokens, head size) keys before it."""
    query, key, value, output = formats
    if keys.ndim != 4 or not keys.is_cpu or not hidden.dtype is cos.dtype is keys.dtype:
        return False
    batch, heads, _, width = keys.shape
    return (
        batch == 1
        and width % _TILE == 0
        and hidden.dtype in FLOAT_ENCODINGS
        and hidden.numel() == query.inputs == key.inputs == value.inputs
        and key.outputs == value.outputs == heads * width
        and query.outputs == output.inputs
        and query.outputs % key.outputs == 0
    )


def attention_layer(
    hidden: Tensor,
    projections: Sequence[tuple[NativeFormat, Iterable[Tensor]]],
    rotation: tuple[Tensor, Tensor],
    past: tuple[Tensor, Tensor],
    scale: float,
) -> Tensor:
    """One token through Llama's attention layer, where `fits_attention_layer` holds. The projections are q, k, v and o.

    `rotation` is the cosines and the sines. `past` is the keys and the values, whose last token this writes.
    """
    keys, values = past
    width = keys.shape[-1]
    if not _is_native_past(keys, values) or rotation[1].dtype is not hidden.dtype:
        raise RuntimeError("A cache or a rotary embedding does not fit its attention layer.")
    hidden = hidden.contiguous()
    cos, sin = map(Tensor.contiguous, rotation)
    copies: list[Tensor] = []
    matrices = [(format.fields, format.addresses(iter(parts), copies)) for format, parts in projections]
    outputs = hidden.new_empty((1, 1, projections[-1][0].outputs))
    inputs = hidden.data_ptr(), address_of(cos, width), address_of(sin, width)
    library.extension.attention_layer(
        _machine(hidden.dtype), matrices, *inputs, _past(keys, values), scale, outputs.data_ptr()
    )
    return outputs


def swiglu_experts(
    hidden: Tensor,
    chosen: Tensor,
    weights: Tensor,
    formats: Sequence[NativeFormat],
    gate_is_first: bool,
    groups: Iterable[Sequence[tuple[int, Sequence[Tensor]]]],
) -> Tensor:
    """The weighted sum of each token's experts, in one call for each group of (expert's index, its tensors).

    `formats` are those of gate, up and down, or of one matrix for the first two and down. An expert that is in no group
    counts as zero. The result does not depend on how the experts are grouped.
    """
    if hidden.dtype is torch.float16:
        return swiglu_experts(hidden.float(), chosen, weights, formats, gate_is_first, groups).half()
    tokens, width = hidden.shape
    _check_shapes(formats, width)
    hidden = hidden.contiguous()
    chosen = chosen.long().contiguous()
    weights = weights.float().contiguous()
    top_k = chosen.shape[1]
    pairs = tokens * top_k
    outputs = weights.new_zeros((pairs, width + -width % _TILE))
    mixed = torch.zeros_like(hidden)
    routing = tokens, top_k, address_of(chosen, pairs), address_of(weights, pairs), outputs.data_ptr()
    machine = _machine(hidden.dtype)
    fields = tuple(format.fields for format in formats)
    for group in groups:
        copies: list[Tensor] = []
        experts: list[tuple[int, *tuple[list[int], ...]]] = []
        for index, tensors in group:
            remaining = iter(tensors)
            matrices = [format.addresses(remaining, copies) for format in formats]
            experts.append((index, *tuple(matrices)))
        library.extension.experts(machine, fields, gate_is_first, experts, routing, hidden.data_ptr(), mixed.data_ptr())
    return mixed


def _check_shapes(formats: Sequence[NativeFormat], width: int) -> None:
    *first, down = formats
    for format in first:
        if format.inputs != width or down.outputs != width or len(first) * format.outputs != 2 * down.inputs:
            raise RuntimeError(f"An expert's projections do not fit each other, or tokens of width {width}.")
