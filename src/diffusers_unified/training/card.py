"""The README.md of a trained adapter."""

import json
from collections.abc import Sequence

from diffusers import DiffusionPipeline
from huggingface_hub import ModelCard, ModelCardData

from ..pipelines.registry import family_of
from .folders import Record
from .samples import Sample
from .settings import TrainingSettings

LOCATION_PLACEHOLDER = "THIS_FOLDER_OR_REPOSITORY"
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
    pipeline: DiffusionPipeline,
    settings: TrainingSettings,
    records: Sequence[Record],
    samples: Sequence[Sample],
    trigger: str | None,
    repository: str | None,
) -> ModelCard:
    """It names the base by its Hub id, and never by a local path."""
    family = family_of(pipeline)
    base = pipeline.config.base_model
    is_toy = bool(pipeline.config.get("vocabulary"))
    record = samples[0].record if samples else records[0]
    images = [(sample.record.prompt, sample_file(index)) for index, sample in enumerate(samples) if sample.image]
    metadata = ModelCardData(
        library_name="diffusers",
        pipeline_tag=_pipeline_tag(record),
        base_model=base,
        base_model_relation="adapter" if base else None,
        instance_prompt=trigger,
        tags=["lora", "diffusers-unified"],
        widget=[{"text": prompt, "output": {"url": file}} for prompt, file in images] or None,
        **family.card.licence_metadata,
    )
    loading = ""
    if base or not is_toy:
        dtype = str(pipeline.transformer.dtype).removeprefix("torch.")
        loading = f'{_literal(base or "BASE_MODEL_FOLDER")}, dtype="{dtype}", device_map="auto"'
    shown = [f"![Sample]({file})" for _, file in images]
    for sample in samples:
        if sample.text is not None:
            shown.append(f"    {_literal(sample.record.prompt)} -> {_literal(sample.text)}")
    return ModelCard(
        _TEMPLATE.format(
            metadata=metadata.to_yaml(),
            base=base or ("the built-in toy model" if is_toy else family.name),
            settings=settings,
            count=len(records),
            trigger=f"Start a prompt with the trigger {_literal(trigger)}." if trigger else "It needs no trigger word.",
            samples="\n\n".join(shown),
            loading=loading,
            location=_literal(repository or LOCATION_PLACEHOLDER),
            call=_example_call(record, samples, settings.system_prompt),
            licence="Apache-2.0." if is_toy else family.card.licence_notice,
        )
    )


def _pipeline_tag(record: Record) -> str:
    if record.answer is not None:
        return "image-text-to-text"
    return "image-to-image" if record.input_count else "text-to-image"


def _example_call(record: Record, samples: Sequence[Sample], system_prompt: str | None) -> str:
    """Python source for the call that gives the first sample."""
    arguments = [_literal(record.prompt), "think=False"]
    if record.input_count:
        files = [f"input-{number + 1}.png" for number in range(record.input_count)]
        arguments.append(f"image={_literal(files)}")
    if system_prompt is not None:
        arguments.append(f"system_prompt={_literal(system_prompt)}")
    if samples and samples[0].image:
        arguments += [f"{name}={value}" for name, value in samples[0].options.items() if value]
    arguments.append("generator=torch.Generator().manual_seed(0)")
    if record.answer is not None:
        return f"pipe.generate_text({', '.join(arguments)}).texts[0]"
    return f"pipe({', '.join(arguments)}).images[0]"


def _literal(value: str | list[str]) -> str:
    """Python source that cannot end a Markdown code block."""
    return json.dumps(value, ensure_ascii=False).replace("`", "\\x60")
