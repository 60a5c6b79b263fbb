"""Read and write a pattern for each head. MInference's files are read too."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeVar, cast

from transformers import PreTrainedConfig

from ..checkpoints.writing import check_writable, staged_file
from .patterns import PATTERNS, AShape, BlockSparse, Pattern, VerticalSlash, make_pattern

_Container = TypeVar("_Container", list, dict)

FORMAT = "diffusers-unified-attention-patterns"
VERSION = 1
_MODEL_KEYS = ("model_type", "num_hidden_layers", "num_attention_heads", "hidden_size")
_MINFERENCE_DEFAULT = VerticalSlash(1000, 6096)
_LARGEST_FILE = 2**25  # many times a file for the largest model: weights given by mistake are not read
_FIX = "Make a file for this model with `diffusers-unified search`, or give a pattern's name."


def describe_model(config: PreTrainedConfig) -> dict[str, object]:
    return {key: getattr(config, key) for key in _MODEL_KEYS}


def check_output(path: Path) -> None:
    check_writable(path)
    if not path.parent.is_dir():
        raise FileNotFoundError(f"The folder {path.parent} does not exist. Create it, or write somewhere else.")


def write_patterns(
    path: Path, config: PreTrainedConfig, layers: Sequence[Sequence[Mapping[str, object]]]
) -> dict[str, object]:
    contents = {"format": FORMAT, "format_version": VERSION, "model": describe_model(config), "layers": layers}
    with staged_file(path) as staging:
        staging.write_text(json.dumps(contents, indent=1) + "\n", encoding="utf-8")
    return contents


def read_patterns(path: Path, config: PreTrainedConfig) -> list[list[Pattern]]:
    if not path.is_file():
        names = ", ".join(map(repr, PATTERNS))
        kind = FileNotFoundError if path.suffix or len(path.parts) > 1 else ValueError
        raise kind(f"{str(path)!r} is neither a pattern nor a file. Give a pattern file, or one of {names}.")
    try:
        size = path.stat().st_size
        if size > _LARGEST_FILE:
            raise ValueError(f"it has {size // 2**20} MiB, which is far too much")
        contents = json.loads(path.read_bytes())
        if isinstance(contents, list):
            return _from_minference(contents, config)
        return _from_native(contents, config)
    except (ValueError, RecursionError) as error:
        cause = f"it is not valid JSON ({error})" if isinstance(error, json.JSONDecodeError) else str(error).rstrip(".")
        if len(cause) > 240:  # it may quote much of the file
            cause = f"{cause[:100]} ... {cause[-120:]}"
        raise ValueError(f"{path} is not a pattern file for this model: {cause}. {_FIX}") from None


def _from_native(contents: object, config: PreTrainedConfig) -> list[list[Pattern]]:
    if not isinstance(contents, dict) or contents.get("format") != FORMAT:
        raise ValueError(f"expected MInference's list of layers, or an object whose format is {FORMAT!r}")
    if contents.get("format_version") != VERSION:
        raise ValueError(f"its version is {contents.get('format_version')!r}, and this release reads version {VERSION}")
    made_for = _expect(contents.get("model"), dict, "'model'")
    for key, value in describe_model(config).items():
        if made_for.get(key) != value:
            raise ValueError(f"it was made for {key} = {made_for.get(key)!r}, and the model has {value!r}")
    layers = _expect(contents.get("layers"), list, "'layers'")
    _check_size("layers", len(layers), config.num_hidden_layers)
    for layer in layers:
        _check_size("heads", len(_expect(layer, list, "a layer")), config.num_attention_heads)
    patterns = []
    for layer in layers:
        patterns.append([_native_head(head) for head in layer])
    return patterns


def _native_head(entry: object) -> Pattern:
    head = _expect(entry, dict, "a head")
    budget = _expect(head.get("budget", {}), dict, "a budget")
    return make_pattern(head.get("pattern"), budget)


def _from_minference(layers: list[object], config: PreTrainedConfig) -> list[list[Pattern]]:
    _check_size("layers", len(layers), config.num_hidden_layers)
    heads = [str(number) for number in range(config.num_attention_heads)]
    tables = [_expect(layer, dict, "a layer") for layer in layers]
    unknown_heads = set().union(*tables) - set(heads)
    if unknown_heads:
        last = max(unknown_heads, key=lambda name: (len(name), name))
        raise ValueError(f"it names head {last!r}, and the model has {len(heads)} heads")
    # Heads may be left out. But the same first few in every layer are a whole file for a smaller model.
    listed_count = len(tables[0])
    first_heads = set(heads[:listed_count])
    if listed_count > 1 and all(set(table) == first_heads for table in tables):
        _check_size("heads", listed_count, len(heads))
    patterns = []
    for table in tables:
        patterns.append([_minference_head(table[head]) if head in table else _MINFERENCE_DEFAULT for head in heads])
    return patterns


def _minference_head(entry: object) -> Pattern:
    match cast(list, entry):  # the match checks the shape, and each pattern checks its numbers
        case ["vertical_and_slash", columns, diagonals, *_]:
            return VerticalSlash(columns, diagonals)
        case ["stream_llm", sink, window, *_]:
            return AShape(sink, window)
        case ["block_sparse", *_]:
            return BlockSparse(100)
    raise ValueError(f"a head is {entry!r}; expected [vertical_and_slash, stream_llm or block_sparse, a, b, score]")


def _check_size(name: str, found: int, expected: int) -> None:
    if found != expected:
        raise ValueError(f"it has {found} {name}, and the model has {expected}")


def _expect(value: object, kind: type[_Container], name: str) -> _Container:
    if not isinstance(value, kind):
        raise ValueError(f"{name} is of type {type(value).__name__}; expected {kind.__name__}")
    return value
