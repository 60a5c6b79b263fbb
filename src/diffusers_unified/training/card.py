"""The README.md of a trained adapter."""

import json
from collections.abc import Sequence
from typing import Any

from huggingface_hub import ModelCard, ModelCardData

from ..pipelines.registry import family_of
from .folders import Record
from .samples import Sample
from .settings import TrainingSettings

THIS = "THIS_FOLDER_OR_REPOSITORY"
_TEMPLATE = """---
{metadata}
---

# LoRA for {base}

Trained with `diffusers-unified` for {settings.steps} steps on {count} examples, at rank {settings.rank} and a learning
rate of {settings.learning_rate:g}. {trigger}

{samples}

```python
import torch
from diffusers_unified import UnifiedPipeline

pipe = UnifiedPipeline.from_pretrained({loading})
pipe.load_lora_weights({location})
result = {call}
```

## Licence

{licence}
"""


def sample_file(index: int) -> str:
    return f"samples/final-{index}.png"


def adapter_card(
    pipeline: Any,
    settings: TrainingSettings,
    records: Sequence[Record],
    samples: Sequence[Sample],
    trigger: str | None,
    repository: str | None,
) -> ModelCard:
    """It names the base by its Hub id, and never by a local path."""
    family, base, is_toy = family_of(pipeline), pipeline.config.base_model, bool(pipeline.config.get("vocabulary"))
    record = samples[0].record if samples else records[0]
    writes = record.answer is not None
    inputs = len(record.sources) + (writes and record.picture is not None)
    pictures = [(sample.record.prompt, sample_file(index)) for index, sample in enumerate(samples) if sample.picture]
    metadata = ModelCardData(
        library_name="diffusers",
        pipeline_tag=("image-text-to-text" if writes else "image-to-image" if inputs else "text-to-image"),
        base_model=base,
        base_model_relation="adapter" if base else None,
        instance_prompt=trigger,
        tags=["lora", "diffusers-unified"],
        widget=[{"text": prompt, "output": {"url": file}} for prompt, file in pictures] or None,
        **family.card.licence_metadata,
    )
    arguments = [_literal(record.prompt), "think=False"]
    arguments += [f"image={_literal([f'input-{number + 1}.png' for number in range(inputs)])}"] if inputs else []
    arguments += [] if settings.system_prompt is None else [f"system_prompt={_literal(settings.system_prompt)}"]
    if samples and samples[0].picture:
        arguments += [f"{name}={value}" for name, value in samples[0].options.items() if value]
    arguments.append("generator=torch.Generator().manual_seed(0)")
    placement = f'dtype="{str(pipeline.transformer.dtype).removeprefix("torch.")}", device_map="auto"'
    shown = [f"![Sample]({file})" for _, file in pictures]
    shown += [f"    {_literal(own.record.prompt)} -> {_literal(own.text)}" for own in samples if own.text is not None]
    return ModelCard(
        _TEMPLATE.format(
            metadata=metadata.to_yaml(),
            base=base or ("the built-in toy model" if is_toy else family.name),
            settings=settings,
            count=len(records),
            trigger=f"Start a prompt with the trigger {_literal(trigger)}." if trigger else "It needs no trigger word.",
            samples="\n\n".join(shown),
            loading="" if is_toy and not base else f"{_literal(base or 'BASE_MODEL_FOLDER')}, {placement}",
            location=_literal(repository or THIS),
            call=f"pipe{'.generate_text' * writes}({', '.join(arguments)}).{'texts' if writes else 'images'}[0]",
            licence="Apache-2.0." if is_toy else family.card.licence_notice,
        )
    )


def _literal(value: Any) -> str:
    """Python source that cannot end a Markdown code block."""
    return json.dumps(value, ensure_ascii=False).replace("`", "\\x60")
