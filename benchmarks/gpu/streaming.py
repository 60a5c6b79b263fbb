"""A streamed step beside the link's own rate, and beside accelerate's offload of the same layers."""

from collections.abc import Iterator
from pathlib import Path

import accelerate
from accelerate.utils import OffloadedWeightsLoader
from safetensors import safe_open
from torch import nn

from ..timing import drop_from_page_cache
from .machine import disk_rate, flush_to_disk, host_rate
from .models import load, step_seconds
from .report import megabytes, milliseconds
from .runner import Row
from .sizes import Model, Setup


def compare_with_accelerate(setup: Setup, model: Model, tier: str) -> Iterator[Row]:
    checkpoint, repeats = setup.checkpoint(model), setup.repeats(tier)
    if tier == "disk":
        flush_to_disk(checkpoint)
    rate = disk_rate(setup, checkpoint) if tier == "disk" else host_rate(setup)

    pipeline = load(setup, model, device_map=setup.device)
    resident = step_seconds(pipeline, model, setup.sizes.repeats)
    name = _name_of_layers(pipeline.transformer)
    used = _track_used_weights(pipeline.transformer.get_submodule(name))
    weights = _weights_on_disk(checkpoint, name) if tier == "disk" else None
    accelerate.cpu_offload(pipeline.transformer.get_submodule(name), setup.device, state_dict=weights)
    moved = []

    def between_steps() -> None:
        moved.append(sum(used.values()))
        used.clear()
        if tier == "disk":
            drop_from_page_cache([checkpoint])

    offloaded = step_seconds(pipeline, model, repeats, between_steps)
    del pipeline

    device_map = {"": setup.device, f"transformer.{name}": "disk" if tier == "disk" else "cpu"}
    streamed = step_seconds(load(setup, model, device_map=device_map), model, repeats)
    moving = moved[-1] / rate
    yield {
        "Model": model.name,
        "From": tier,
        "Moved a step": megabytes(moved[-1]),
        "Link": f"{rate / 1e9:.3g} GB/s",
        "Link alone": milliseconds(moving),
        "Resident": milliseconds(resident),
        "Streamed": milliseconds(streamed),
        "Over the larger": f"{streamed / max(moving, resident):.2f}",
        "accelerate": milliseconds(offloaded),
        "Speed-up": f"{offloaded / streamed:.2f}x",
    }


def _name_of_layers(transformer: nn.Module) -> str:
    return next(name for name, _ in transformer.named_modules() if name.endswith("model.layers"))


def _track_used_weights(layers: nn.Module) -> dict[nn.Module, int]:
    """The result gains the bytes of each linear layer as it runs. An expert without a token is never moved."""
    used = {}
    for module in layers.modules():
        if isinstance(module, nn.Linear):
            module.register_forward_pre_hook(lambda linear, _: used.update({linear: linear.weight.nbytes}))
    return used


def _weights_on_disk(checkpoint: Path, prefix: str) -> OffloadedWeightsLoader:
    """accelerate reads the checkpoint's own files, as it does for a model that transformers has offloaded."""
    index = {}
    for file in checkpoint.glob("*.safetensors"):
        with safe_open(file, "pt") as stored:
            names = stored.keys()
        for name in names:
            if name.startswith(f"{prefix}."):
                index[name.removeprefix(f"{prefix}.")] = {"safetensors_file": str(file), "weight_name": name}
    return OffloadedWeightsLoader(index=index)
