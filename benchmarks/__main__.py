"""Rerun the benchmarks behind every figure in the docs, one after another. It takes hours on two cores.

python -m benchmarks [NAME...] [--book BOOK.txt] [--releases FOLDER] ...

A benchmark whose input or peer is not given is skipped, and named at the end. Those that compare with bitsandbytes,
kvpress, cache-dit or llama.cpp need that package (for llama.cpp, gguf) to be importable.
"""

import argparse
import os
import shlex
import subprocess
import sys
from pathlib import Path
from string import Formatter

from .checkpoints import DEFAULT_FOLDER

INPUTS = {
    "book": "The Adventures of Sherlock Holmes, as plain text",
    "releases": "a folder of releases, each with its config.json and tensors.json.gz",
    "sensenova": "SenseNova-U1's src folder",
    "hunyuan": "HunyuanImage-3.0's repository",
    "peer_python": "a Python that can run the publishers' code",
    "llama_cpp": "the folder of llama.cpp's programs",
    "vllm_python": "a Python with vLLM's CPU build",
}
_RANKS = "torch.distributed.run --nproc-per-node 2 -m benchmarks.parallel"
_DISTIL = "{releases}/HunyuanImage-3.0-Instruct-Distil"
_ONE_THREAD = ("benchmarks.long_speed", "benchmarks.rehearsal")
# Arguments of `python -m`, by the page that has the figures.
COMMANDS = {
    "benchmarks": [
        "benchmarks.publisher sensenova-u1 --peer {sensenova} --peer-python {peer_python}",
        "benchmarks.publisher hunyuan --peer {hunyuan} --peer-python {peer_python}",
        "benchmarks.overhead",
        "benchmarks.streamed_decoding --tokens 32",
        "benchmarks.streamed_step --repeats 3",
        f"benchmarks.rehearsal {_DISTIL} --budget 10GiB",
        f"benchmarks.rehearsal {_DISTIL} --budget 6GiB --int4",
        "benchmarks.rehearsal {releases}/SenseNova-U1-8B-MoT --budget 4.5GiB",
        "benchmarks.precision",
    ],
    "memory": ["benchmarks.full_size_plans {releases}"],
    "builtin-model": ["builtin_model.score"],
    "quantization": [
        "benchmarks.quantized_quality experts {book}",
        "benchmarks.quantized_quality activations {book}",
        "benchmarks.quantized_toy",
        "benchmarks.quantized_decoding --llama-cpp {llama_cpp} --profile",
    ],
    "training": [
        "benchmarks.toy_training",
        "benchmarks.streamed_training {book}",
        f"benchmarks.rehearsal {_DISTIL} --budget 6GiB --train",
    ],
    "parallel": [
        f"{_RANKS} sensenova-u1-dense --modes guidance tensor sequence --side 32 --steps 2",
        f"{_RANKS} sensenova-u1-dense --modes guidance tensor sequence",
        f"{_RANKS} flux --side 24",
        f"{_RANKS} hunyuan-image-3-instruct --modes tensor expert --dtype bfloat16",
        "benchmarks.parallel_estimate",
    ],
    "step-cache": ["benchmarks.step_cache", "benchmarks.step_cache_flux"],
    "long-context": [
        "benchmarks.long_quality {book} {folder}/long-16k",
        "benchmarks.long_speed {book} {folder}/long-16k --repeats 1",
        "benchmarks.long_speed {book} {folder}/long-64k --repeats 1 --length 65536 --layers 3 --memory",
        "benchmarks.long_streaming {book}",
        "benchmarks.long_vllm --peer-python {vllm_python}",
    ],
}


def run(command: str, inputs: dict[str, object]) -> str:
    if absent := [name for _, name, _, _ in Formatter().parse(command) if name and not inputs[name]]:
        return f"skipped: give --{absent[0].replace('_', '-')}"
    arguments = [word.format(**inputs) for word in command.split()]
    print(f"\n$ python -m {shlex.join(arguments)}", flush=True)
    root, environment = Path(__file__).parents[1], dict(os.environ)
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(root / "scripts"), os.environ.get("PYTHONPATH")]))
    if arguments[0] in _ONE_THREAD:
        environment["OMP_NUM_THREADS"] = "1"
    return "FAILED" if subprocess.call([sys.executable, "-m", *arguments], cwd=root, env=environment) else "done"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"part of a command, or one of {', '.join(COMMANDS)}")
    for name, meaning in INPUTS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=os.path.abspath, metavar="PATH", help=meaning)
    args = parser.parse_args()
    chosen = [
        command
        for page, commands in COMMANDS.items()
        for command in commands
        if not args.names or any(name == page if name in COMMANDS else name in command for name in args.names)
    ]
    if not chosen:
        parser.error(f"no benchmark is named like {' or '.join(args.names)}")
    outcomes = {command: run(command, {**vars(args), "folder": DEFAULT_FOLDER}) for command in chosen}
    print("", *(f"{outcome}: {command}" for command, outcome in outcomes.items()), sep="\n")
    return "FAILED" in outcomes.values()


if __name__ == "__main__":
    sys.exit(main())
