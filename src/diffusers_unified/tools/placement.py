"""Where the weights of a loaded pipeline or language model are."""

from collections import Counter
from collections.abc import Mapping

from diffusers import DiffusionPipeline
from torch import nn
from transformers import PreTrainedModel

from ..memory.budget import format_bytes
from ..memory.plan import total_bytes
from ..memory.streaming import stores_of


def describe_placement(pipeline: DiffusionPipeline | PreTrainedModel) -> dict[str, str]:
    """Lines for people, by their labels."""
    if isinstance(pipeline, PreTrainedModel):
        models, main, device = [pipeline], pipeline, pipeline.device
    else:
        models = [part for part in pipeline.components.values() if isinstance(part, nn.Module)]
        main, device = pipeline.transformer, pipeline._execution_device
    resident: Counter[str] = Counter()
    for model in models:
        for weight in model.parameters():
            if not weight.is_meta:
                resident[str(weight.device)] += weight.nbytes
    dtype = str(main.dtype).removeprefix("torch.")
    lines = {"Computed": f"in {dtype} on {device}", "Resident": _on_devices(resident)}
    lines["Streamed"] = "nothing"
    for store in stores_of(pipeline):
        plan = store.plan
        source = "disk" if plan.buffers.layout.direct else "disk, through the page cache"
        lines["Computed"] = f"in {dtype} on {plan.device}"
        lines["Streamed"] = f"{format_bytes(total_bytes(plan.streamed))} from {source}"
        lines["Cache"] = _on_devices({str(plan.device): plan.device_cache, "cpu": plan.host_cache})
        lines["Read buffers"] = format_bytes(plan.buffers.nbytes)
    return lines


def _on_devices(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{format_bytes(size)} on {device}" for device, size in sizes.items() if size) or "nothing"
