"""Decode with a real mixture of experts: streamed beside accelerate's disk offload, and resident beside transformers.

python -m benchmarks.streamed_decoding

Linux only. The page cache helps neither side: accelerate's files are dropped from it after each token, and our reads
are direct.
"""

import argparse
import os
import statistics
import tempfile
import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import psutil
import torch
from huggingface_hub.constants import HF_HUB_CACHE
from transformers import AutoModelForCausalLM, AutoTokenizer

from diffusers_unified import load_streamed, streaming_stats
from diffusers_unified.memory.buffers import DIRECT_VARIABLE

from .language_models import GRANITE, download
from .small import parse_arguments
from .timing import describe_disk, describe_machine, drop_from_page_cache

PROMPT = "Explain how a lighthouse works, and why ships still need them."


@dataclass
class Run:
    tokens: list[int]
    seconds: float  # the mean of a token
    bytes_read: float


def decode(model: torch.nn.Module, ids: torch.Tensor, tokens: int, cold: list[Path]) -> Run:
    """The prompt's pass and the dropping of cached files are not timed."""
    marks = []

    def after_token(*_: object, **__: object) -> bool:
        ended, read = time.perf_counter(), psutil.Process().io_counters().read_bytes
        drop_from_page_cache(cold)
        marks.append((ended, time.perf_counter(), read))
        return False

    options = {
        "max_new_tokens": tokens,
        "eos_token_id": model.config.vocab_size,  # no token has it. `min_new_tokens` would add work to each step.
        "do_sample": False,
        "stopping_criteria": [after_token],
    }
    output = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
    seconds = statistics.mean(after[0] - before[1] for before, after in pairwise(marks))
    return Run(output[0, ids.shape[1] :].tolist(), seconds, (marks[-1][2] - marks[0][2]) / (len(marks) - 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--budget", default="900MB")
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--repeats", type=int, default=3)
    args = parse_arguments(parser, budget="220MB", tokens=3, repeats=1)
    folder, budget = download(args.model, args.small), {"cpu": args.budget}
    messages = [{"role": "user", "content": PROMPT}]
    ids = (
        AutoTokenizer.from_pretrained(folder)
        .apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        .input_ids
    )
    os.environ[DIRECT_VARIABLE] = "1"

    with tempfile.TemporaryDirectory(dir=HF_HUB_CACHE) as offload:
        stock = AutoModelForCausalLM.from_pretrained
        loaders = {
            "transformers, resident": lambda: stock(folder),
            "ours, resident": lambda: load_streamed(folder, device_map="cpu"),
            f"accelerate, {args.budget}": lambda: stock(
                folder, device_map="auto", max_memory=budget, offload_folder=offload
            ),
            f"ours, {args.budget}": lambda: load_streamed(folder, max_memory=budget),
        }
        runs: dict[str, list[Run]] = {label: [] for label in loaders}
        for _ in range(args.repeats):
            for label, load in loaders.items():
                model = load()
                os.sync()
                runs[label].append(
                    decode(model, ids, args.tokens, [] if "resident" in label else [folder, Path(offload)])
                )
                stats = streaming_stats(model)
                del model

    print(f"{describe_machine()}; {describe_disk(folder)}\n| Run | Seconds a token | MB read a token | Same tokens |")
    expected = runs["transformers, resident"][0].tokens
    for label, own in runs.items():
        seconds, read = (statistics.median(getattr(run, name) for run in own) for name in ("seconds", "bytes_read"))
        print(f"| {label} | {seconds:.3f} | {read / 1e6:.0f} | {all(run.tokens == expected for run in own)} |")
    print(f"Our last streamed run, prompt included: {stats}")


if __name__ == "__main__":
    main()
