"""Measure a GPU on a few layers at each family's real width, and write a Markdown report.

python -m benchmarks.gpu [-o REPORT.md]
python -m benchmarks.gpu --device cpu --small

It needs no network. At full size it needs 24 GB on the GPU, 32 GB of memory and 25 GB of disk. Linux only.
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from itertools import product
from pathlib import Path

from ..small import parse_arguments
from .report import render
from .runner import Job, Worker
from .sizes import FULL, SMALL, Setup


def list_jobs(setup: Setup) -> Iterator[Job]:
    """Those that depend on the disk come last, so that a slow one takes no time from the others."""

    def job(section: str, label: str, function: str, *arguments: object, limit: float = 75) -> Job:
        return Job(section, label, f"{__package__}.{function}", (setup, *arguments), limit)

    models = setup.sizes.models
    yield job("Machine", setup.device, "machine:describe", limit=150)  # it includes the first import of torch
    for model in models:
        yield job("Models", model.name, "models:write", model, limit=120)
        yield job("A step beside its bare products", model.name, "models:compare_with_products", model)
    for matrix in setup.sizes.matrices:
        yield job("Quantised kernels", "{} x {}".format(*matrix), "kernels:compare_with_bfloat16", matrix)
        yield job("Integer matmuls", "{} x {}".format(*matrix), "kernels:compare_integers", matrix)
    for model, format in product(models, setup.sizes.expert_formats):
        yield job("Experts on the CPU", f"{model.name}, {format}", "experts:compare_cpu_with_copies", model, format)
    for length in setup.sizes.lengths:
        yield job("Sparse attention", f"{length} tokens", "attention:compare_with_dense", length)
    for tier in ("resident", "host", "disk"):
        for model in models:
            label = f"{model.name}, {tier}"
            yield job("The planner", label, "planner:compare_with_plan", model, tier)
            if tier != "resident":
                yield job("Streaming", label, "streaming:compare_with_accelerate", model, tier, limit=120)


def run(jobs: list[Job], output: Path, small: bool, time_limit: float) -> int:
    """The report is written anew after each job. Returns the exit status."""
    started, results = time.monotonic(), []
    with closing(Worker()) as worker:
        for job in jobs:
            outcome = worker.run(job, started + time_limit - time.monotonic())
            results.append((job, outcome))
            elapsed = time.monotonic() - started
            output.write_text(render(results, small, elapsed), encoding="utf-8")
            status = outcome.failure.splitlines()[-1] if outcome.failure else "done"
            print(f"{elapsed:3.0f} s  {job.section}, {job.label}: {status}", file=sys.stderr, flush=True)
            if outcome.failure and job.section == "Machine":  # then nothing else can run
                break
    return int(any(outcome.failure for _, outcome in results))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-o", "--output", type=Path, default=Path("gpu-report.md"), help="default: %(default)s")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="CUDA_VISIBLE_DEVICES picks a GPU")
    parser.add_argument("--folder", type=Path, help="on the disk to measure (default: the temporary folder)")
    parser.add_argument("--time-limit", type=float, default=600, help="in seconds, for all jobs (default: %(default)s)")
    args = parse_arguments(parser)
    for folder in filter(None, (args.folder, args.output.parent)):
        if not folder.is_dir():
            parser.error(f"{folder} is not a folder. Make it first.")
    os.environ.update(HF_HUB_OFFLINE="1", DIFFUSERS_UNIFIED_DIRECT_READS="1")
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        setup = Setup("cuda:0" if args.device == "cuda" else "cpu", Path(folder), SMALL if args.small else FULL)
        status = run(list(list_jobs(setup)), args.output, args.small, args.time_limit)
    print(args.output.read_text(encoding="utf-8"))
    return status
