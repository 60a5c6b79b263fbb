"""Score and time the step cache on the built-in model, beside taking fewer steps in the same time.

python -m benchmarks.step_cache

The tasks are the held-out drawings and edits of `builtin_model.score`. Every setting takes each task in turn.
"""

import argparse
import random
import statistics
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from builtin_model.score import draws, edits
from diffusers_unified import UnifiedPipeline

from .small import parse_arguments
from .timing import describe_machine, in_turns, seconds


def psnr(picture: Any, exact: Any) -> float:
    """Of 8-bit pictures. One that is exact counts as having a single value off by one."""
    errors = np.square(np.asarray(picture, dtype=np.float64) - np.asarray(exact))
    return float(10 * np.log10(255**2 * errors.size / max(errors.sum(), 1)))


@dataclass
class Setting:
    """Stands for the pipeline in a task, and keeps each call's picture and time."""

    pipeline: Any
    steps: int
    method: str | None = None
    pictures: list[Any] = field(default_factory=list)
    times: list[float] = field(default_factory=list)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        pipeline, outputs = self.pipeline, []
        if self.method:
            pipeline.enable_step_cache(self.method)
        taken = seconds(lambda: outputs.append(pipeline(*arguments, num_inference_steps=self.steps, **options)))
        pipeline.disable_step_cache()
        self.times.append(taken)
        self.pictures.append(outputs[0].images[0])
        return outputs[0]


def steps_in_the_same_time(pipeline: Any, steps: int, task: Any) -> int:
    """As the default cache takes, from the line through the times of one step and of all."""

    def timer(setting: Setting) -> float:
        task(setting, random.Random(len(setting.times)))
        return setting.times[-1]

    settings = Setting(pipeline, 1), Setting(pipeline, steps), Setting(pipeline, steps, "taylor")
    one, whole, cached = in_turns([lambda own=own: timer(own) for own in settings], 5)
    return min(steps, max(1, round(1 + (steps - 1) * (cached - one) / (whole - one))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--trials", type=int, default=50, help="of each task")
    args = parse_arguments(parser, steps=12, trials=1)
    torch.set_num_threads(1)
    pipeline = UnifiedPipeline.from_pretrained(None)
    pipeline.set_progress_bar_config(disable=True)
    print(f"{describe_machine()}\n| Task | Steps | Cache | Time | Speed-up | Mean PSNR | Least PSNR | Checker |")
    for task in (draws, edits):
        settings = [Setting(pipeline, args.steps, method) for method in (None, "taylor", "first-block")]
        settings.append(Setting(pipeline, steps_in_the_same_time(pipeline, args.steps, task)))
        rounds = [[task(own, random.Random(trial)) for own in settings] for trial in range(args.trials)]
        for own, right in zip(settings, zip(*rounds, strict=True), strict=True):
            ratios = list(map(psnr, own.pictures, settings[0].pictures))
            quality = "| |" if own is settings[0] else f"| {statistics.mean(ratios):.1f} dB | {min(ratios):.1f} dB"
            taken, whole = statistics.mean(own.times), statistics.mean(settings[0].times)
            speed = f"{taken:.3f} s | {whole / taken:.2f}x"
            print(f"| {task.__name__} | {own.steps} | {own.method} | {speed} {quality} | {np.mean(right):.0%} |")


if __name__ == "__main__":
    main()
