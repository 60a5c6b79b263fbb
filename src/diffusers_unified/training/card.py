"""What a training run says in its adapter's README.md."""

from collections.abc import Sequence

from diffusers import DiffusionPipeline

from ..pipelines.adapter_card import AdapterDescription, adapter_card
from ..pipelines.card_text import code_span, python_literal
from .records import Record
from .samples import Sample
from .settings import TrainingSettings


def sample_file(index: int) -> str:
    return f"samples/final-{index}.png"


def training_card(
    pipeline: DiffusionPipeline,
    settings: TrainingSettings,
    records: Sequence[Record],
    samples: Sequence[Sample],
    trigger: str | None,
    repository: str | None,
) -> str:
    usage = f"Start a prompt with the trigger {code_span(trigger)}." if trigger else "It needs no trigger word."
    paragraphs = [
        f"Trained with `diffusers-unified` for {settings.steps} steps on {len(records)} examples, "
        f"at rank {settings.rank} and a learning rate of {settings.learning_rate:g}. {usage}"
    ]
    images = []
    for index, sample in enumerate(samples):
        if sample.image:
            images.append((sample.record.prompt, sample_file(index)))
        if sample.text is not None:
            paragraphs.append(f"    {python_literal(sample.record.prompt)} -> {python_literal(sample.text)}")
    record = samples[0].record if samples else records[0]
    description = AdapterDescription(
        paragraphs=paragraphs,
        task=_pipeline_tag(record),
        trigger=trigger,
        images=images,
        call=_example_call(record, samples, settings.system_prompt),
        repo_id=repository,
    )
    return adapter_card(pipeline, description)


def _pipeline_tag(record: Record) -> str:
    if record.answer is not None:
        return "image-text-to-text"
    return "image-to-image" if record.input_count else "text-to-image"


def _example_call(record: Record, samples: Sequence[Sample], system_prompt: str | None) -> str:
    """Python source for the call that gives the first sample."""
    arguments = [python_literal(record.prompt), "think=False"]
    if record.input_count:
        files = [f"input-{number + 1}.png" for number in range(record.input_count)]
        arguments.append(f"image={python_literal(files)}")
    if system_prompt is not None:
        arguments.append(f"system_prompt={python_literal(system_prompt)}")
    if samples and samples[0].image:
        arguments += [f"{name}={value}" for name, value in samples[0].options.items() if value]
    arguments.append("generator=torch.Generator().manual_seed(0)")
    if record.answer is not None:
        return f"pipe.generate_text({', '.join(arguments)}).texts[0]"
    return f"pipe({', '.join(arguments)}).images[0]"
