"""The optimisers that a run can use."""

from collections.abc import Iterable
from importlib.util import find_spec

import torch
from torch import nn
from torch.optim import Optimizer
from transformers import Adafactor

from ..engine.arguments import warn
from .settings import TrainingSettings

# The float32 values that each keeps for a value of the adapter. Adafactor's rows and columns are rounded up to one.
STATE_VALUES = {"adamw": 2, "adafactor": 1, "sgd": 1, "prodigy": 4}


def check_optimizer(settings: TrainingSettings) -> None:
    if settings.optimizer != "prodigy":
        return
    if find_spec("prodigyopt") is None:
        raise ValueError("--optimizer prodigy needs a package. Install it: pip install 'diffusers-unified[prodigy]'")
    if settings.learning_rate < 0.1:
        warn(
            f"Prodigy finds its own step size and multiplies it by --learning-rate, which is "
            f"{settings.learning_rate:g}. Give --learning-rate 1, or it will learn very little."
        )


def create_optimizer(weights: Iterable[nn.Parameter], settings: TrainingSettings) -> Optimizer:
    shared = {"lr": settings.learning_rate, "weight_decay": settings.weight_decay}
    if settings.optimizer == "adafactor":  # as in transformers' Trainer: the schedule alone sets the step size
        return Adafactor(weights, scale_parameter=False, relative_step=False, **shared)
    if settings.optimizer == "prodigy":
        from prodigyopt import Prodigy

        return Prodigy(weights, use_bias_correction=True, safeguard_warmup=True, **shared)
    if settings.optimizer == "sgd":
        return torch.optim.SGD(weights, settings.learning_rate, momentum=0.9, weight_decay=settings.weight_decay)
    return torch.optim.AdamW(weights, settings.learning_rate, weight_decay=settings.weight_decay, foreach=True)
