"""A GPU's figures in one report: `python -m benchmarks.gpu`."""

from .command import main

__all__ = ["main"]
