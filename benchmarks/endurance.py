"""Show each family's resident memory over hundreds of mixed calls, with its weights in memory and streamed.

python -m benchmarks.endurance

The models are the tests' small ones, beside whose weights a leak stands out. The calls generate, edit, answer and swap
an adapter, and some are interrupted. What malloc keeps of freed memory counts too.
"""

import argparse
import gc
import multiprocessing
import random
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from itertools import islice

import diffusers
import psutil

from tests import tiny, tiny_flux
from tests.mixed_calls import mixed_calls
from tests.rank_tasks import load

from .small import parse_arguments

_FAMILIES = (*tiny.FAMILIES, "flux")
_PLACEMENTS = ("resident", "streamed")
_ADAPTER_TENSORS = 16


def resident_bytes(checkpoint: str, placement: str, counts: list[int]) -> list[int]:
    """After each of these numbers of calls."""
    warnings.simplefilter("ignore")
    diffusers.logging.set_verbosity_error()  # FLUX.1 reports each prompt that it cuts
    pipe = load(checkpoint, streamed=placement == "streamed")
    adapter = dict(islice(tiny_flux.lora(pipe.transformer).items(), _ADAPTER_TENSORS))
    calls = islice(mixed_calls(pipe, adapter, random.Random(0)), max(counts))
    sizes = []
    for count, call in enumerate(calls, 1):
        with suppress(KeyboardInterrupt):
            call()
        if count in counts:
            gc.collect()
            sizes.append(psutil.Process().memory_info().rss)
    return sizes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--calls", type=int, nargs="+", default=[50, 150, 300, 500], help="when to measure")
    parser.add_argument("--families", nargs="+", choices=_FAMILIES, default=_FAMILIES)
    parser.add_argument("--weights", nargs="+", choices=_PLACEMENTS, default=_PLACEMENTS)
    args = parse_arguments(parser, calls=[7, 14], weights=["streamed"])
    counts = sorted(set(args.calls))
    print("| Model | Weights |", *(f"After {count} calls |" for count in counts), "Growth |")
    # Each row has a new process, as the libraries' caches would be full from the row before.
    processes = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with processes, tempfile.TemporaryDirectory() as flux:
        tiny_flux.build().save_pretrained(flux)
        for family in args.families:
            for placement in args.weights:
                checkpoint = flux if family == "flux" else family
                sizes = processes.submit(resident_bytes, checkpoint, placement, counts).result()
                cells = [f"{size / 1e6:.1f} MB |" for size in (*sizes, sizes[-1] - sizes[0])]
                print(f"| {family} | {placement} |", *cells, flush=True)


if __name__ == "__main__":
    main()
