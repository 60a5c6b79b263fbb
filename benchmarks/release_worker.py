"""Measures for `benchmarks.release`, a request a line. It uses only the public API, so any release can run it."""

import json
import sys
import time
import warnings
from functools import lru_cache
from types import SimpleNamespace

import torch

from diffusers_unified import UnifiedPipeline, streaming_stats

_PROMPT = "a lighthouse at dusk"
_STEPS = 4
_TOKENS = 17


@lru_cache(maxsize=1)
def load(checkpoint: str, budget: int | None) -> UnifiedPipeline:
    pipeline = UnifiedPipeline.from_pretrained(checkpoint, max_memory=None if budget is None else {"cpu": budget})
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def measure(checkpoint: str, budget: int | None, side: int) -> dict[str, float]:
    """The mean of the steps and of the tokens after the first."""
    pipeline = load(checkpoint, budget)
    steps: list[tuple[float, int]] = []
    tokens: list[tuple[float, int]] = []

    def now() -> tuple[float, int]:
        return time.perf_counter(), streaming_stats(pipeline).bytes_read

    options = {"height": side, "width": side, "num_inference_steps": _STEPS, "think": False, "system_prompt": ""}
    generator = torch.Generator().manual_seed(0)
    pipeline(_PROMPT, generator=generator, callback_on_step_end=lambda *_: steps.append(now()), **options)
    streamer = SimpleNamespace(put=lambda _: tokens.append(now()), end=lambda: None)
    pipeline.generate_text(_PROMPT, system_prompt="", max_new_tokens=_TOKENS, do_sample=False, streamer=streamer)

    figures = {}
    for name, marks in (("step", steps), ("token", tokens[1:])):  # a streamer gets the prompt first
        figures[f"{name}_seconds"] = (marks[-1][0] - marks[0][0]) / (len(marks) - 1)
        figures[f"{name}_bytes"] = (marks[-1][1] - marks[0][1]) / (len(marks) - 1)
    return figures


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*far from the area")
    for line in sys.stdin:
        print(json.dumps(measure(**json.loads(line))), flush=True)
