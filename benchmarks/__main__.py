"""Rerun the benchmarks behind every figure in the docs, one after another. It takes hours on two cores.

python -m benchmarks [NAME...] [--small] [--book BOOK.txt] [--releases FOLDER] ...

A benchmark whose input, peer package or GPU is missing is skipped, and named at the end. With --small each one runs at
tiny sizes, which shows in minutes that it works, but gives none of the docs' figures.
"""

import argparse
import os
import shlex
import subprocess
import sys
import time
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from string import Formatter

import torch

from .checkpoints import DEFAULT_FOLDER
from .small import LABEL, parse_arguments

INPUTS = {
    "book": "The Adventures of Sherlock Holmes, as plain text",
    "releases": "a folder of releases, each with its config.json and tensors.json.gz",
    "sensenova": "SenseNova-U1's src folder",
    "hunyuan": "HunyuanImage-3.0's repository",
    "peer_python": "a Python that can run the publishers' code",
    "llama_cpp": "the folder of llama.cpp's programs",
    "vllm_python": "a Python with vLLM's CPU build",
    "last_release": "the src folder of a checkout of the last release",
    "omni_wheel": "the wheel of vllm-omni 0.30.0, which holds the official system prompts",
}


@dataclass(frozen=True)
class Command:
    """The arguments of `python -m`: `common`, then `full` or `small`, then `optional` if its inputs are given."""

    common: str
    full: str = ""
    small: str = "--small"
    optional: str = ""
    peer: str | None = None  # a package that it imports


_RANKS = "torch.distributed.run --nproc-per-node 2 -m benchmarks.parallel"
_DISTIL = "benchmarks.rehearsal {releases}/HunyuanImage-3.0-Instruct-Distil"
_DENSE = "benchmarks.rehearsal {releases}/SenseNova-U1-8B-MoT"
_BRIEF_REHEARSAL = "--layers 1 --side 32"
_ONE_THREAD = ("benchmarks.rehearsal",)
# By the page that has the figures.
COMMANDS = {
    "benchmarks": [
        Command("benchmarks.publisher sensenova-u1 --peer {sensenova} --peer-python {peer_python}"),
        Command("benchmarks.publisher hunyuan --peer {hunyuan} --peer-python {peer_python}"),
        Command("benchmarks.overhead"),
        Command("benchmarks.release {last_release}"),
        Command("benchmarks.streamed_decoding", "--tokens 32"),
        Command("benchmarks.disk"),
        Command("benchmarks.streamed_step", "--sides 128 256"),
        Command(_DISTIL, "--budget 10GiB", f"--budget 500MB {_BRIEF_REHEARSAL}"),
        Command(f"{_DISTIL} --int4", "--budget 6GiB", f"--budget 500MB {_BRIEF_REHEARSAL}"),
        Command(f"{_DISTIL} --w4a8", "--budget 6.5GiB --side 16 --tokens 3", f"--budget 500MB {_BRIEF_REHEARSAL}"),
        Command(_DENSE, "--budget 4.5GiB", f"--budget 300MB {_BRIEF_REHEARSAL}"),
        Command("benchmarks.rehearsal_cli {releases}/SenseNova-U1.5-8B-MoT --wheel {omni_wheel}", "--layers 2", ""),
        Command("benchmarks.rehearsal_cli {releases}/HunyuanImage-3.0-Instruct-Distil --wheel {omni_wheel}", small=""),
        Command("benchmarks.precision"),
        Command("benchmarks.endurance"),
    ],
    "gpu": [Command("benchmarks.gpu -o {folder}/gpu-report.md", small="--small --device {device}")],
    "memory": [Command("benchmarks.full_size_plans {releases}")],
    "other-models": [
        Command("benchmarks.architectures", small="mixtral"),
        Command("benchmarks.architectures --fp8", small="mixtral"),
    ],
    "builtin-model": [Command("builtin_model.score", small="--trials 2")],
    "quantization": [
        Command("benchmarks.quantized_quality experts {book}", peer="bitsandbytes"),
        Command("benchmarks.quantized_quality activations {book}"),
        Command("benchmarks.quantized_quality integers {book}", "--tokens 1022"),
        Command("benchmarks.quantized_toy"),
        Command("benchmarks.native_matmul", optional="--llama-cpp {llama_cpp}"),
        Command("benchmarks.quantized_decoding --profile", optional="--llama-cpp {llama_cpp} --book {book}"),
        Command("benchmarks.wide_decoding"),
    ],
    "training": [
        Command("benchmarks.toy_training"),
        Command("benchmarks.streamed_training {book}"),
        Command(f"{_DISTIL} --train", "--budget 6GiB", f"--budget 500MB {_BRIEF_REHEARSAL}"),
    ],
    "parallel": [
        Command(f"{_RANKS} sensenova-u1-dense --modes guidance tensor sequence --steps 2", "--side 32"),
        Command(f"{_RANKS} sensenova-u1-dense --modes guidance tensor sequence"),
        Command(f"{_RANKS} flux", "--side 24"),
        Command(f"{_RANKS} hunyuan-image-3-instruct --modes tensor expert --dtype bfloat16"),
        Command("benchmarks.parallel_estimate"),
    ],
    "serving": [Command("benchmarks.serving"), Command("benchmarks.serving_soak")],
    "step-cache": [Command("benchmarks.step_cache"), Command("benchmarks.step_cache_flux", peer="cache_dit")],
    "long-context": [
        Command("benchmarks.long_quality {book} {folder}/long-16k --facts tuning", peer="kvpress"),
        Command("benchmarks.long_speed {book} {folder}/long-16k --repeats 1"),
        Command(
            "benchmarks.long_speed {book} {folder}/long-64k --repeats 1 --memory",
            "--length 65536 --layers 3",
            "--small --layers 1",
        ),
        Command("benchmarks.long_streaming {book}"),
        Command("benchmarks.long_vllm --peer-python {vllm_python}"),
    ],
}


def missing_inputs(template: str, inputs: dict[str, object]) -> list[str]:
    return [name for _, name, _, _ in Formatter().parse(template) if name and not inputs[name]]


def run(command: Command, inputs: dict[str, object], small: bool) -> str:
    """Returns the command's line of the summary."""
    template = f"{command.common} {command.small if small else command.full}".strip()
    if missing := missing_inputs(template, inputs):
        return f"skipped, as it needs --{missing[0].replace('_', '-')}: {template}"
    if command.peer and not find_spec(command.peer):
        return f"skipped, as it needs the package {command.peer}: {template}"
    if template.startswith("benchmarks.gpu") and inputs["device"] == "cpu" and not small:
        return f"skipped, as it needs a GPU: {template}"
    left_out = missing_inputs(command.optional, inputs)
    words = template.split() + ([] if left_out else command.optional.split())
    arguments = [word.format(**inputs) for word in words]
    print(f"\n$ python -m {shlex.join(arguments)}", flush=True)
    root, environment = Path(__file__).parents[1], dict(os.environ)
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(root / "scripts"), os.environ.get("PYTHONPATH")]))
    if arguments[0] in _ONE_THREAD:
        environment["OMP_NUM_THREADS"] = "1"
    started = time.monotonic()
    if subprocess.call([sys.executable, "-m", *arguments], cwd=root, env=environment):
        return f"FAILED: {template}"
    without = f", without --{left_out[0].replace('_', '-')}" if left_out else ""
    return f"done in {time.monotonic() - started:.0f} s{without}: {template}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"part of a command, or one of {', '.join(COMMANDS)}")
    for name, meaning in INPUTS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=os.path.abspath, metavar="PATH", help=meaning)
    args = parse_arguments(parser)
    chosen = [
        command
        for page, commands in COMMANDS.items()
        for command in commands
        if not args.names or any(name == page if name in COMMANDS else name in command.common for name in args.names)
    ]
    if not chosen:
        parser.error(f"no benchmark is named like {' or '.join(args.names)}")
    folder = DEFAULT_FOLDER / "small" if args.small else DEFAULT_FOLDER
    folder.mkdir(parents=True, exist_ok=True)
    inputs = vars(args) | {"folder": folder, "device": "cuda" if torch.cuda.is_available() else "cpu"}
    summary = [run(command, inputs, args.small) for command in chosen]
    print("", *summary, *([LABEL] if args.small else []), sep="\n")
    return any(line.startswith("FAILED") for line in summary)


if __name__ == "__main__":
    sys.exit(main())
