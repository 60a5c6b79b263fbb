"""A decoded token with its experts multiplied on the CPU, and with them copied to the device."""

import warnings
from collections.abc import Iterator

from diffusers_unified.layers.experts import Experts
from diffusers_unified.memory.streaming import stores_of

from .models import load, token_seconds
from .report import milliseconds
from .runner import Row
from .sizes import Model, Setup


def compare_cpu_with_copies(setup: Setup, model: Model, format: str) -> Iterator[Row]:
    """Every expert is in host memory and none stays on the device, so that each path does all of the work."""
    outline = load(setup, model, device_map="disk").transformer
    layers = [name for name, module in outline.named_modules() if isinstance(module, Experts)]
    if not layers:
        return
    checkpoint = setup.checkpoint(model)
    if format != "bfloat16":
        checkpoint = checkpoint.with_name(f"{checkpoint.name}-{format}")
        with warnings.catch_warnings(action="ignore"):  # a random checkpoint has no official system prompt
            load(setup, model, device_map=setup.device, quantization_config=format).save_pretrained(checkpoint)

    has_gpu = setup.device != "cpu"  # without one, all three runs take the same path
    device_map = {"": setup.device} | {f"transformer.{name}": "cpu" if has_gpu else "disk" for name in layers}
    cells = {}
    for column, forced in (("On the CPU", True), ("Copied", False), ("By default", None)):
        pipeline = load(setup, model, checkpoint, device_map=device_map, cpu_experts=forced if has_gpu else None)
        token_seconds(pipeline, 32 * has_gpu + 1)  # the same tokens follow, so their experts have been read
        cells[column] = milliseconds(token_seconds(pipeline, 2 * setup.sizes.repeats))
        choice = "the CPU" if stores_of(pipeline)[0].plan.cpu_experts or not has_gpu else "copies"
        del pipeline
    yield {"Model": model.name, "Experts": format, **cells, "The default is": choice}
