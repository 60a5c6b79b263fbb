"""The names, signatures and flags that programs rely on. A line of public-surface.txt may be added, never taken back.

To add what is new: python -m tests.test_public_surface > tests/public-surface.txt
"""

import dataclasses
import inspect
from pathlib import Path

import diffusers_unified
from diffusers_unified.cli.main import build_parser
from diffusers_unified.pipelines.flux import pipeline as flux

PINNED = Path(__file__).with_name("public-surface.txt")
MODEL_METHODS = (
    "from_pretrained",
    "compile_repeated_blocks",
    "enable_layerwise_casting",
    "enable_tiling",
    "disable_tiling",
    "encode",
    "decode",
)


def parameters(name, function):
    """A line for each, so that adding one takes nothing away."""
    yield name
    listed = [own for own in inspect.signature(function).parameters.values() if own.name not in ("self", "cls")]
    for place, own in enumerate(listed):
        if own.kind in (own.VAR_POSITIONAL, own.VAR_KEYWORD):
            yield f"{name}({'*' if own.kind is own.VAR_POSITIONAL else '**'})"
        else:
            default = "" if own.default is own.empty else f"={own.default!r}"
            yield f"{name}({'' if own.kind is own.KEYWORD_ONLY else f'{place}: '}{own.name}{default})"


def members(name, cls, inherited_from=None):
    is_component = name.endswith(("Model", "Config", "Generation")) or name.startswith("Autoencoder")
    is_component = is_component and name not in ("ParallelConfig", "QuantizationConfig")
    yield from [name] if is_component else parameters(name, cls.__init__)
    if dataclasses.is_dataclass(cls) and not is_component:
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(cls))
    bases = [base for base in cls.__mro__ if base.__module__.startswith("diffusers_unified")]
    for member in sorted({own for base in bases for own in vars(base) if own[0] != "_" or own == "__call__"}):
        value = inspect.getattr_static(cls, member)
        if (is_component and member not in MODEL_METHODS) or value is inspect.getattr_static(inherited_from, member, 0):
            continue
        if name.endswith("Cache") and member != "nbytes":  # the rest is transformers' interface
            continue
        if callable(bound := getattr(cls, member)):
            yield from parameters(f"{name}.{member}", bound)
        elif isinstance(value, property):
            yield f"{name}.{member}"


def python_surface():
    shared = diffusers_unified.UnifiedPipeline
    for name in diffusers_unified.__all__:
        value = getattr(diffusers_unified, name)
        if inspect.isclass(value):
            yield from members(name, value, shared if value is not shared and issubclass(value, shared) else None)
        else:
            yield from parameters(name, value)
    yield from members("FLUX.1", flux.FluxPipeline)


def command_surface():
    (commands,) = (action.choices for action in build_parser()._actions if action.dest == "command")
    for command, parser in commands.items():
        for action in parser._actions:
            for flag in action.option_strings or [action.dest.upper()]:
                yield f"{command} {flag}" + (f" = {action.default}" if action.default and action.dest != "help" else "")
            yield from (f"{command} {action.option_strings[-1]} {choice}" for choice in action.choices or ())


def surface():
    return list(dict.fromkeys([*python_surface(), *command_surface()]))


def test_nothing_public_is_taken_away_or_added_by_accident():
    pinned, found = set(PINNED.read_text(encoding="utf-8").splitlines()), set(surface())
    assert not pinned - found, "this breaks programs written against a release"
    assert not found - pinned, "make it private, or promise it for good in public-surface.txt"


if __name__ == "__main__":
    print(*surface(), sep="\n")
