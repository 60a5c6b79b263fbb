"""The planner's times and peak memory beside those of a run."""

import io
import json
import statistics
import time
from collections.abc import Iterator
from contextlib import redirect_stdout
from itertools import pairwise
from types import SimpleNamespace

from diffusers_unified import UnifiedPipeline
from diffusers_unified.cli.main import main as run_command

from ..publisher import PROMPT
from .machine import flush_to_disk, peak_bytes
from .models import load, step_seconds
from .report import megabytes, milliseconds
from .runner import Row
from .sizes import Model, Setup

_ROOM_FOR_ALL = "16GB"


def compare_with_plan(setup: Setup, model: Model, tier: str) -> Iterator[Row]:
    max_memory = {setup.device: _ROOM_FOR_ALL if tier == "resident" else model.budget}
    if tier == "host":
        max_memory["cpu"] = _ROOM_FOR_ALL
    if tier == "disk":
        flush_to_disk(setup.checkpoint(model))
    plan, measured = _plan(setup, model, max_memory), {}

    def run() -> None:
        pipeline = load(setup, model, max_memory=max_memory)
        measured["step"] = step_seconds(pipeline, model, setup.repeats(tier))
        measured["token"] = _token_seconds(pipeline, 2 * setup.repeats(tier))

    peak = peak_bytes(setup.device, run)
    figures = {
        "Step": (measured["step"], plan["step"]["seconds"], milliseconds),
        "Token": (measured["token"], plan["token"]["seconds"], milliseconds),
        "Peak memory": (peak, plan["peak_bytes"], megabytes),
    }
    for figure, (found, forecast, show) in figures.items():
        yield {
            "Model": model.name,
            "Weights": tier,
            "Figure": figure,
            "Measured": show(found),
            "Forecast": show(forecast),
            "Forecast over measured": f"{forecast / found:.2g}",
        }


def _plan(setup: Setup, model: Model, max_memory: dict[str, str]) -> dict:
    budget = ",".join(f"{device}={size}" for device, size in max_memory.items())
    options = ["--json", f"--max-memory={budget}", f"--size={model.side}x{model.side}"]
    with redirect_stdout(io.StringIO()) as printed:
        status = run_command(["plan", str(setup.checkpoint(model)), *options])
    if status:
        raise RuntimeError(f"`plan {' '.join(options)}` ended with status {status}, and gave its reason on stderr.")
    return json.loads(printed.getvalue())


def _token_seconds(pipeline: UnifiedPipeline, tokens: int) -> float:
    """The streamer gets each token once it has reached the host. The prompt and two tokens warm up."""
    arrivals = []
    streamer = SimpleNamespace(put=lambda _: arrivals.append(time.perf_counter()), end=lambda: None)
    pipeline.generate_text(PROMPT, system_prompt="", max_new_tokens=tokens + 2, do_sample=False, streamer=streamer)
    return statistics.median(after - before for before, after in pairwise(arrivals[2:]))
