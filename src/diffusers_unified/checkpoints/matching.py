"""Check that a checkpoint holds exactly the tensors of a model."""

from collections.abc import Mapping, Sequence

import torch

from .folder import Tensors
from .settings import Settings

_WEIGHT_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_USE_THE_ORIGINAL = "Use the publisher's original checkpoint."


def refuse_repack(config: Settings) -> None:
    """Refuse a quantised copy by its config, before its weights are downloaded."""
    if "quantization_config" in config:
        repack = config.section("quantization_config").values
        method = repack.get("quant_method") or "an unnamed method"
        if repack.get("load_in_4bit") or repack.get("load_in_8bit"):
            method = (
                f"bitsandbytes {repack.get('bnb_4bit_quant_type', '4-bit') if repack.get('load_in_4bit') else 'int8'}"
            )
        raise ValueError(
            f"{config.origin} describes weights quantised with {method}: not supported. {_USE_THE_ORIGINAL}"
        )


def check_match(wanted: Mapping[str, Sequence[int]], stored: Tensors, origin: object) -> None:
    """`wanted` has the shape of each of the model's tensors."""
    if packed := _packed_format(wanted, stored):
        raise ValueError(f"{origin} holds {packed}: not supported. {_USE_THE_ORIGINAL}")
    missing = [name for name in wanted if name not in stored]
    if missing and all("lm_head" in name for name in missing):
        raise ValueError(f"{origin} is a repack with the text head removed ({missing[0]}). {_USE_THE_ORIGINAL}")
    faults = {
        "missing": missing,
        "unexpected": [name for name in stored if name not in wanted],
        "misshapen": [
            f"{name} is {stored[name].shape}, not {tuple(shape)}"
            for name, shape in wanted.items()
            if name in stored and stored[name].shape != tuple(shape)
        ],
    }
    if any(faults.values()):
        summary = "; ".join(describe(kind, names) for kind, names in faults.items() if names)
        raise ValueError(
            f"The tensors in {origin} do not match its config: {summary}. "
            "Check that the config and the weights come from the same release."
        )


def describe(kind: str, names: Sequence[str]) -> str:
    return f"{len(names)} {kind} ({', '.join(names[:3])}{', ...' if len(names) > 3 else ''})"


def _packed_format(wanted: Mapping[str, Sequence[int]], stored: Tensors) -> str | None:
    for name in stored:
        if "bitsandbytes__" in name:
            return f"bitsandbytes {name.rpartition('__')[2].upper()} weights"
        if name.endswith(".SCB"):
            return "bitsandbytes INT8 weights"
    for name, tensor in stored.items():
        if tensor.dtype not in _WEIGHT_DTYPES and (name in wanted or "weight" in name):
            kind = "FP8" if tensor.dtype.is_floating_point else str(tensor.dtype).removeprefix("torch.").upper()
            return f"quantised {kind} weights, such as {name}"
    return None
