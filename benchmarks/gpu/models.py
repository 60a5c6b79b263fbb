"""Write the checkpoints, and time their steps."""

import statistics
import time
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import torch

from diffusers_unified import UnifiedPipeline

from ..checkpoints import write_random_checkpoint
from ..overhead import step_and_products
from ..publisher import PROMPT
from ..timing import seconds
from .machine import release_memory
from .report import megabytes, milliseconds
from .runner import Row
from .sizes import Model, Setup


def write(setup: Setup, model: Model) -> Iterator[Row]:
    folder = setup.checkpoint(model)
    write_random_checkpoint(model.template, folder, model.config, setup.device)
    config = load(setup, model, device_map="disk").transformer.config  # this reads only norms and biases
    yield {
        "Model": model.name,
        "Layers": str(config.num_hidden_layers),
        "Width": str(config.hidden_size),
        "Weights": megabytes(sum(file.stat().st_size for file in folder.glob("*.safetensors"))),
        "Image": f"{model.side} x {model.side}",
        "System prompt": f"{model.prefix_tokens} tokens",
    }


def load(setup: Setup, model: Model, checkpoint: Path | None = None, **placement: object) -> UnifiedPipeline:
    release_memory()
    pipeline = UnifiedPipeline.from_pretrained(checkpoint or setup.checkpoint(model), **placement)
    pipeline.set_progress_bar_config(disable=True)
    if hasattr(pipeline, "vae"):
        pipeline.vae.enable_tiling()  # as the planner assumes
    return pipeline


def call_options(model: Model) -> dict[str, object]:
    return {"height": model.side, "width": model.side, "system_prompt": "1" * model.prefix_tokens}  # a digit is a token


def step_seconds(
    pipeline: UnifiedPipeline, model: Model, repeats: int, between_steps: Callable[[], object] = lambda: None
) -> float:
    """The median of the steps after the first, which warms up kernels and caches. `between_steps` is not timed."""
    starts, ends = [], []

    def after_step(*_: object) -> None:
        seconds(lambda: None)  # waits for the device
        ends.append(time.perf_counter())
        between_steps()
        starts.append(time.perf_counter())

    options = {"think": False, "generator": torch.Generator().manual_seed(0), **call_options(model)}
    pipeline(PROMPT, num_inference_steps=repeats + 1, callback_on_step_end=after_step, **options)
    return statistics.median(end - start for start, end in zip(starts[:-1], ends[1:], strict=True))


def token_seconds(pipeline: UnifiedPipeline, tokens: int) -> float:
    """The streamer gets each token once it has reached the host. The prompt and two tokens warm up."""
    arrivals = []
    streamer = SimpleNamespace(put=lambda _: arrivals.append(time.perf_counter()), end=lambda: None)
    pipeline.generate_text(PROMPT, system_prompt="", max_new_tokens=tokens + 2, do_sample=False, streamer=streamer)
    return statistics.median(after - before for before, after in pairwise(arrivals[2:]))


def compare_with_products(setup: Setup, model: Model) -> Iterator[Row]:
    pipeline = load(setup, model, device_map=setup.device)
    whole, bare = step_and_products(pipeline, setup.sizes.repeats, **call_options(model))
    yield {
        "Model": model.name,
        "Step": milliseconds(whole),
        "Products alone": milliseconds(bare),
        "Ratio": f"{whole / bare:.2f}",
    }
