"""Check that a checkpoint holds exactly the tensors of a model."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from .folder import Tensors

_WEIGHT_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
USE_THE_ORIGINAL = (
    "Use the publisher's original checkpoint; `diffusers-unified convert MODEL OUT --quantize int4` makes it small."
)


def check_match(wanted: Mapping[str, Tensor], stored: Tensors, origin: object) -> None:
    """`wanted` has the model's tensors, on the meta device."""
    if packed := _packed_format(wanted, stored):
        raise ValueError(f"{origin} holds {packed}: not supported. {USE_THE_ORIGINAL}")
    missing = [name for name in wanted if name not in stored]
    if missing and all("lm_head" in name for name in missing):
        raise ValueError(f"{origin} is a repack with the text head removed ({missing[0]}). {USE_THE_ORIGINAL}")
    unexpected = [name for name in stored if name not in wanted]
    misshapen = []
    not_packed = []
    for name, expected in wanted.items():
        found = stored.get(name)
        if found is None:
            continue
        if found.shape != tuple(expected.shape):
            misshapen.append(f"{name} is {found.shape}, not {tuple(expected.shape)}")
        if expected.dtype in (torch.uint8, torch.int8) and found.dtype != expected.dtype:
            not_packed.append(name)
    faults = {"missing": missing, "unexpected": unexpected, "misshapen": misshapen, "not packed": not_packed}
    if any(faults.values()):
        summary = "; ".join(describe(kind, names) for kind, names in faults.items() if names)
        raise ValueError(
            f"The tensors in {origin} do not match its config: {summary}. "
            "Check that the config and the weights come from the same release."
        )


def describe(kind: str, names: Sequence[str], most: int = 3) -> str:
    examples = ", ".join(map(_printable, names[:most]))
    if len(names) > most:
        examples += ", ..."
    return f"{len(names)} {kind} ({examples})"


def _printable(name: str) -> str:
    """A name from a file may be of any length, and may hold a terminal's control codes."""
    if len(name) > 300:
        name = f"{name[:150]}...{name[-150:]}"
    return name if name.isprintable() else repr(name)


def _packed_format(wanted: Mapping[str, Tensor], stored: Tensors) -> str | None:
    """A description of the quantised weights that the model was not fitted to, if there are any."""
    for name in stored:
        if name in wanted:
            continue
        if "bitsandbytes__" in name or name.endswith(".SCB"):
            kind = "INT8" if name.endswith(".SCB") else name.rpartition("__")[2].upper()
            module = name.partition(".weight")[0].removesuffix(".SCB")
            return _printable(f"bitsandbytes {kind} weights in {module}")
    for name, tensor in stored.items():
        if name in wanted and tensor.dtype == wanted[name].dtype:
            continue
        if tensor.dtype not in _WEIGHT_DTYPES and (name in wanted or "weight" in name):
            kind = "FP8" if tensor.dtype.is_floating_point else str(tensor.dtype).removeprefix("torch.").upper()
            return f"quantised {kind} weights, such as {_printable(name)}"
    return None
