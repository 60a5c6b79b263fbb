"""A container for matching a checkpoint's names."""

from typing import Any

from torch import nn


def group(**children: nn.Module) -> Any:
    """A module that does nothing but give its children a name prefix."""
    container = nn.Module()
    for name, child in children.items():
        container.add_module(name, child)
    return container
