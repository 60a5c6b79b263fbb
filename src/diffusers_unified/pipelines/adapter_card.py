"""The README.md of an adapter. It names the base by its Hub id, and never by a local path."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from diffusers import DiffusionPipeline
from huggingface_hub import ModelCardData

from ..loading.source import INDEX_FILE
from ..lora.builtin_version import builtin_version
from ..lora.modules import base_model
from .card_text import (
    CARD_FILE,
    LOCATION_PLACEHOLDER,
    code_span,
    hub_id_or_none,
    hub_link,
    is_users_card,
    python_literal,
    write_card,
)
from .model_card import licence_of
from .registry import family_of
from .state import state_of

_BASE_PLACEHOLDER = "BASE_MODEL_FOLDER"
_TEMPLATE = """---
{metadata}
---

# LoRA for {title}

{paragraphs}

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


@dataclass(frozen=True, kw_only=True)
class AdapterDescription:
    """What the pipeline cannot tell. A training run knows most of it."""

    paragraphs: Sequence[str] = ()  # Markdown
    task: str = "text-to-image"
    trigger: str | None = None
    images: Sequence[tuple[str, str]] = ()  # each sample's prompt and file
    call: str = 'pipe("a red circle", generator=torch.Generator().manual_seed(0)).images[0]'
    repo_id: str | None = None
    weight_name: str | None = None


def adapter_card(pipeline: DiffusionPipeline, adapter: AdapterDescription) -> str:
    base = hub_id_or_none(pipeline.config.base_model)
    licence = licence_of(pipeline)
    metadata = ModelCardData(
        library_name="diffusers",
        pipeline_tag=adapter.task,
        base_model=base,
        base_model_relation="adapter" if base else None,
        instance_prompt=adapter.trigger,
        tags=["lora", "diffusers-unified"],
        widget=[{"text": prompt, "output": {"url": file}} for prompt, file in adapter.images] or None,
        **licence.metadata,
    )
    paragraphs = [*adapter.paragraphs, *(f"![Sample]({file})" for _, file in adapter.images)]
    if base and _is_saved_locally(pipeline):
        paragraphs.append(f"Its base is a local model that was made from {hub_link(base)}, and may differ from that.")
    paragraphs.append("It needs the `diffusers-unified` package.")
    location = python_literal(adapter.repo_id or LOCATION_PLACEHOLDER)
    if adapter.weight_name:
        location += f", weight_name={python_literal(adapter.weight_name)}"
    unnamed = "the built-in toy model" if _is_builtin(pipeline) else family_of(pipeline).name
    return _TEMPLATE.format(
        metadata=metadata.to_yaml(),
        title=code_span(base) if base else unnamed,
        paragraphs="\n\n".join(paragraphs),
        loading=_loading_arguments(pipeline, base),
        location=location,
        call=adapter.call,
        licence=licence.notice,
    )


def save_adapter_card(pipeline: DiffusionPipeline, staging: Path, folder: Path, weight_name: str | None) -> None:
    """The user's card stays, and so does that of a model in the same folder."""
    holds_model = (folder / INDEX_FILE).exists() or (folder / "config.json").exists()
    if not holds_model and not is_users_card(folder / CARD_FILE):
        write_card(adapter_card(pipeline, AdapterDescription(weight_name=weight_name)), staging / CARD_FILE)


def _is_builtin(pipeline: DiffusionPipeline) -> bool:
    return builtin_version(base_model(pipeline.transformer)) is not None


def _is_saved_locally(pipeline: DiffusionPipeline) -> bool:
    """Nothing tells a fine-tune in such a folder from a plain copy of its base."""
    state = state_of(pipeline)
    return state.location is None and state.folder is not None and (state.folder / INDEX_FILE).exists()


def _loading_arguments(pipeline: DiffusionPipeline, base: str | None) -> str:
    """Python source that opens the very weights that the adapter was made on."""
    if _is_builtin(pipeline):
        return ""
    name = _BASE_PLACEHOLDER if base is None or _is_saved_locally(pipeline) else base
    arguments = [python_literal(name)]
    location = state_of(pipeline).location
    if location is not None and location.hub_id == name:
        if not location.is_main:
            arguments.append(f"revision={python_literal(location.commit)}")
        if location.subfolder:
            arguments.append(f"subfolder={python_literal(location.subfolder)}")
    dtype = str(pipeline.transformer.dtype).removeprefix("torch.")
    return ", ".join([*arguments, f'dtype="{dtype}"', 'device_map="auto"'])
