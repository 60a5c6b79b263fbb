"""The README.md of a saved pipeline."""

from typing import Any

from huggingface_hub import ModelCard, ModelCardData

_TEMPLATE = """---
{metadata}
---

# {name}

{summary}

It needs the `diffusers-unified` package, and runs no remote code.

```python
import diffusers_unified  # tells diffusers about the pipeline class
from diffusers import DiffusionPipeline

pipe = DiffusionPipeline.from_pretrained("THIS_FOLDER_OR_REPOSITORY")
picture = pipe("a red circle").images[0]
```

## Licence

{licence}
"""
_TOY = (
    "A toy with the {name} architecture. It was trained from random weights on procedural scenes of flat shapes, "
    "and knows nothing else."
)


def model_card(pipeline: Any) -> ModelCard:
    traits, base_model = pipeline._traits, pipeline.config.base_model
    summary = f"A {traits.name} pipeline in the diffusers layout"
    summary += f", made from [{base_model}](https://huggingface.co/{base_model})." if base_model else "."
    licence = traits.licence_notice
    if pipeline.config.get("vocabulary"):
        summary, licence = _TOY.format(name=traits.name), "Apache-2.0."
    metadata = ModelCardData(
        library_name="diffusers",
        pipeline_tag="text-to-image",
        base_model=base_model,
        tags=["diffusers-unified", "image-to-image", "image-text-to-text"],
        **traits.licence_metadata,
    )
    return ModelCard(_TEMPLATE.format(metadata=metadata.to_yaml(), name=traits.name, summary=summary, licence=licence))
