"""The README.md of a saved pipeline or a quantised language model."""

from collections import Counter

from diffusers import DiffusionPipeline
from huggingface_hub import ModelCard, ModelCardData
from torch import nn

from ..quantization.layers import quantized_layers
from .registry import family_of

_TEMPLATE = """---
{metadata}
---

# {name}

{summary}

It needs the `diffusers-unified` package, and runs no remote code.

```python
{card.imports}

pipe = {card.loader}.from_pretrained("THIS_FOLDER_OR_REPOSITORY")
picture = pipe("a red circle").images[0]
```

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

model = load_streamed("THIS_FOLDER_OR_REPOSITORY")
```

## Licence

That of the base model.
"""
_TOY = (
    "A toy with the {name} architecture. It was trained from random weights on procedural scenes of flat shapes, "
    "and knows nothing else."
)


def model_card(pipeline: DiffusionPipeline) -> ModelCard:
    family = family_of(pipeline)
    base_model = pipeline.config.base_model
    summary = f"A {family.name} pipeline in the diffusers layout{_made_from(base_model)}"
    licence = family.card.licence_notice
    if pipeline.config.get("vocabulary"):
        summary = _TOY.format(name=family.name)
        licence = "Apache-2.0."
    quantization = _describe_quantization(pipeline.transformer)
    summary += quantization
    metadata = ModelCardData(
        library_name="diffusers",
        pipeline_tag="text-to-image",
        base_model=base_model,
        base_model_relation="quantized" if base_model and quantization else None,
        tags=["diffusers-unified", *family.card.tags],
        **family.card.licence_metadata,
    )
    texts = {"name": family.name, "summary": summary, "licence": licence, "card": family.card}
    return ModelCard(_TEMPLATE.format(metadata=metadata.to_yaml(), **texts))


def language_model_card(model: nn.Module, base_model: str | None) -> ModelCard:
    name = type(model).__name__
    metadata = ModelCardData(
        library_name="transformers",
        pipeline_tag="text-generation",
        base_model=base_model,
        base_model_relation="quantized" if base_model else None,
        tags=["diffusers-unified"],
    )
    summary = f"A {name}{_made_from(base_model)}{_describe_quantization(model)}"
    return ModelCard(_LANGUAGE_MODEL.format(metadata=metadata.to_yaml(), name=name, summary=summary))


def _made_from(base_model: str | None) -> str:
    return f", made from [{base_model}](https://huggingface.co/{base_model})." if base_model else "."


def _describe_quantization(model: nn.Module) -> str:
    counts = Counter(type(layer.format).__name__ for layer in quantized_layers(model).values())
    listed = " and ".join(f"{count} matrices as {name}" for name, count in counts.items())
    return f" It is quantised: it stores {listed}." if counts else ""
