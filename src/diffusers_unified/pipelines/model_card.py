"""The README.md of a saved or linked pipeline, or of a quantised language model."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from diffusers import DiffusionPipeline
from huggingface_hub import ModelCardData
from torch import nn

from ..checkpoints.location import HubLocation
from ..checkpoints.settings import Settings
from ..engine.params import Task
from ..loading.source import INDEX_FILE
from ..quantization.layers import quantized_layers
from .card_text import (
    LOCATION_PLACEHOLDER,
    code_span,
    hub_id_or_none,
    hub_link,
    licence_sentence,
    python_literal,
    stated_licence,
)
from .registry import family_of
from .state import state_of

_TEMPLATE = """---
{metadata}
---

# {name}

{summary}

It needs the `diffusers-unified` package, and runs no remote code.

```python
{card.imports}

pipe = {card.loader}.from_pretrained({location})
image = pipe("a red circle").images[0]
```

{memory}

## Licence

{licence}
"""
_LANGUAGE_MODEL = """---
{metadata}
---

# Quantised {name}

{summary}

It needs the `diffusers-unified` package. Without that, transformers does not know these weights.

```python
from diffusers_unified import load_streamed

model = load_streamed({location})
```

## Licence

{licence}
"""
_TOY = (
    "A toy with the {name} architecture. It was trained from random weights on procedural scenes of flat shapes, "
    "and knows nothing else."
)
_SAVED_MEMORY = (
    'If the weights do not fit, add a budget such as `max_memory={"cpu": "24GiB"}` to stream them from disk.'
)
_LINKED_MEMORY = 'Weights that do not fit in memory are streamed from disk. Add `device_map="cuda"` to use a GPU.'


@dataclass(frozen=True)
class Licence:
    metadata: Mapping[str, Any]  # arguments of `ModelCardData`
    notice: str


def is_toy(pipeline: DiffusionPipeline) -> bool:
    return bool(pipeline.config.get("vocabulary"))


def licence_of(pipeline: DiffusionPipeline) -> Licence:
    """What the checkpoint's own card states, unless the family has a named licence, which binds all its derivatives."""
    card = family_of(pipeline).card
    stated = stated_licence(state_of(pipeline).folder, hub_id_or_none(pipeline.config.base_model))
    if stated and stated != card.licence_metadata and "license_name" not in card.licence_metadata:
        return Licence(stated, licence_sentence(stated))
    return Licence(card.licence_metadata, "Apache-2.0." if is_toy(pipeline) else card.licence_notice)


def model_card(
    pipeline: DiffusionPipeline, repo_id: str | None = None, linked_to: HubLocation | Path | None = None
) -> str:
    """`repo_id` is where it is being pushed. `linked_to` has the weights of a folder that holds none."""
    family = family_of(pipeline)
    base_model = _base_model(pipeline, repo_id)
    summary = f"A {family.name} pipeline in the diffusers layout{_made_from(base_model)}"
    if is_toy(pipeline):
        summary = _TOY.format(name=family.name)
    quantization = _describe_quantization(pipeline.transformer)
    licence = licence_of(pipeline)
    metadata = ModelCardData(
        library_name="diffusers",
        pipeline_tag="text-to-image",
        base_model=base_model,
        base_model_relation="quantized" if base_model and quantization and linked_to is None else None,
        tags=["diffusers-unified", *(family.card.tags if family.supports(Task.TEXT) else ())],
        **licence.metadata,
    )
    return _TEMPLATE.format(
        metadata=metadata.to_yaml(),
        name=family.name,
        summary=summary + quantization + _describe_link(linked_to),
        card=family.card,
        location=python_literal(repo_id or LOCATION_PLACEHOLDER),
        memory=_SAVED_MEMORY if linked_to is None else _LINKED_MEMORY,
        licence=licence.notice,
    )


def language_model_card(model: nn.Module, folder: Path, base_model: str | None, repo_id: str | None = None) -> str:
    """`folder` is the original's."""
    name = type(model).__name__
    licence: dict[str, Any] = stated_licence(folder, base_model)
    metadata = ModelCardData(
        library_name="transformers",
        pipeline_tag="text-generation",
        base_model=base_model,
        base_model_relation="quantized" if base_model else None,
        tags=["diffusers-unified"],
        **licence,
    )
    return _LANGUAGE_MODEL.format(
        metadata=metadata.to_yaml(),
        name=name,
        summary=f"A {name}{_made_from(base_model)}{_describe_quantization(model)}",
        location=python_literal(repo_id or LOCATION_PLACEHOLDER),
        licence=licence_sentence(licence) if licence else "That of the base model.",
    )


def _base_model(pipeline: DiffusionPipeline, repo_id: str | None) -> str | None:
    """A pipeline that is pushed back to where it came from keeps the base that it had there."""
    base_model = pipeline.config.base_model
    folder = state_of(pipeline).folder
    if base_model == repo_id and folder is not None:
        base_model = Settings.read(folder / INDEX_FILE, optional=True).get("base_model", str, None)
    return None if base_model == repo_id else hub_id_or_none(base_model)


def _made_from(base_model: str | None) -> str:
    return f", made from {hub_link(base_model)}." if base_model else "."


def _describe_link(checkpoint: HubLocation | Path | None) -> str:
    if checkpoint is None:
        return ""
    if isinstance(checkpoint, Path):
        return " It holds no weights. They are in a local folder, so it opens only on the machine that made it."
    return (
        f" It holds no weights. They are downloaded from {hub_link(checkpoint.hub_id)}, "
        f"at the commit {code_span(checkpoint.commit)}."
    )


def _describe_quantization(model: nn.Module) -> str:
    counts = Counter(type(layer.format).__name__ for layer in quantized_layers(model).values())
    listed = " and ".join(f"{count} matrices as {name}" for name, count in counts.items())
    return f" It is quantised: it stores {listed}." if counts else ""
