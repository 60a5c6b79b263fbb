"""Time a streamed denoising step beside its reads alone and its computing alone, on files with real bytes.

python -m benchmarks.streamed_step
"""

import argparse
import os
import threading
import time
import warnings
from pathlib import Path
from unittest import mock

import torch

from diffusers_unified import UnifiedPipeline
from diffusers_unified.memory.buffers import DIRECT_VARIABLE
from diffusers_unified.memory.streaming import stores_of

from .checkpoints import DEFAULT_FOLDER, mid_size
from .publisher import PROMPT
from .small import parse_arguments
from .timing import describe_machine, in_turns, seconds


def step_seconds(pipeline: UnifiedPipeline, side: int, after_step=lambda step: None) -> float:
    """The second of two steps."""
    ends = []

    def note(_: object, step: int, *__: object) -> None:
        ends.append(time.perf_counter())
        after_step(step)

    options = {"height": side, "width": side, "think": False, "system_prompt": "", "num_inference_steps": 2}
    pipeline(PROMPT, generator=torch.Generator().manual_seed(0), callback_on_step_end=note, **options)
    return ends[1] - ends[0]


def readers_cpu_seconds() -> float:
    readers = [thread for thread in threading.enumerate() if "reader" in thread.name]
    return sum(time.clock_gettime(time.pthread_getcpuclockid(thread.ident)) for thread in readers)


def compare(resident: UnifiedPipeline, streamed: UnifiedPipeline, side: int, repeats: int) -> str:
    (store,), ends = stores_of(streamed), []
    with mock.patch.object(store, "use", wraps=store.use) as use:
        step_seconds(streamed, side, lambda step: ends.append((use.call_count, store.stats.bytes_read)))
    uses = [call.args for call in use.call_args_list[ends[0][0] : ends[1][0]]]

    def reads_alone() -> None:
        for unit, upcoming, _ in uses:
            store.use(unit, upcoming, lambda: None)
            store.release(unit.kind)

    timers = [lambda: step_seconds(streamed, side), lambda: seconds(reads_alone), lambda: step_seconds(resident, side)]
    both, reading, computing = in_turns(timers, repeats)
    read, marks = (ends[1][1] - ends[0][1]) / 1e6, []
    step_seconds(streamed, side, lambda step: marks.append((store.stats.seconds_waiting, readers_cpu_seconds())))
    waiting, readers = (after - before for before, after in zip(*marks, strict=True))
    times = " | ".join(f"{own:.2f} s" for own in (reading, computing, both))
    return f"{read:.0f} MB | {times} | {both / max(reading, computing):.2f} | {waiting:.2f} s | {readers:.2f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, default=DEFAULT_FOLDER, help="where to keep the checkpoint")
    parser.add_argument("--dtype", default="bfloat16", help="the files' own; another adds a conversion to each read")
    parser.add_argument("--budget", default="300MB")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--sides", type=int, nargs="+", default=[32, 64, 128, 256], help="of the images")
    args = parse_arguments(parser, budget="300KB", repeats=1, sides=[32])
    warnings.filterwarnings("ignore", ".*far from the area")
    os.environ[DIRECT_VARIABLE] = "1"
    checkpoint = mid_size("hunyuan-image-3-instruct", args.folder, args.small)
    pipelines = [
        UnifiedPipeline.from_pretrained(checkpoint, dtype=args.dtype, max_memory=m)
        for m in (None, {"cpu": args.budget})
    ]
    for pipeline in pipelines:
        pipeline.set_progress_bar_config(disable=True)
    print(describe_machine())
    print("| Picture | Read | Reads alone | Computing alone | Streamed | Over the larger | Waiting | Readers' CPU |")
    for side in args.sides:
        print(f"| {side} x {side} | {compare(*pipelines, side, args.repeats)} |", flush=True)


if __name__ == "__main__":
    main()
