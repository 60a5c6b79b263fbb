"""The planner's times and peak memory beside those of a run."""

import io
import json
from collections.abc import Iterator
from contextlib import redirect_stdout

from diffusers_unified.cli.main import main as run_command

from .machine import flush_to_disk, peak_bytes
from .models import load, step_seconds, token_seconds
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
        measured["token"] = token_seconds(pipeline, 2 * setup.repeats(tier))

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
