"""Read which adapters a call wants, and at what strength."""

from collections.abc import Mapping, Sequence

from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from ..lora.catalog import fused_adapters
from ..lora.choice import ACTIVE_ADAPTERS, AdapterChoice, check_loaded
from ..lora.modules import base_model
from .arguments import real_number, warn


def read_adapter_choice(
    adapters: Mapping[str, float] | None, attention_kwargs: object, models: Sequence[nn.Module]
) -> AdapterChoice:
    strengths = None
    if adapters is not None:
        strengths = tuple((name, real_number(adapters[name], f"adapters[{name!r}]")) for name in sorted(adapters))
    choice = AdapterChoice(strengths, _read_scale(attention_kwargs))
    if choice == ACTIVE_ADAPTERS:
        return choice
    check_loaded(models, choice)
    for name in fused_adapters(base_model(models[0])):
        if name in (adapters or ()):
            raise ValueError(f"The adapter {name!r} is fused. Call unfuse_lora() first.")

    layers = [layer for model in models for layer in model.modules() if isinstance(layer, BaseTunerLayer)]
    if any(layer.merged for layer in layers):
        raise ValueError(
            "An adapter that peft has merged cannot be left out, or scaled by `attention_kwargs`. Unmerge it first."
        )
    if adapters is None and not any(layer.active_adapters and not layer.disable_adapters for layer in layers):
        warn("attention_kwargs['scale'] has no effect, as no adapter is active. Fused adapters keep their strength.")
    return choice


def _read_scale(attention_kwargs: object) -> float:
    if attention_kwargs is None:
        return 1.0
    if not isinstance(attention_kwargs, Mapping) or set(attention_kwargs) - {"scale"}:
        raise ValueError(
            f"`attention_kwargs` is {attention_kwargs!r:.80}, but it takes only the adapters' strength, as in "
            "{'scale': 0.5}."
        )
    return real_number(attention_kwargs.get("scale", 1.0), "attention_kwargs['scale']")
