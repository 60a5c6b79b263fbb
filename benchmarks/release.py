"""Step time, token time and bytes read, beside another checkout such as the last release.

python -m benchmarks.release PATH_OF_ITS_SRC

Each checkout runs in a process of its own, and the two take turns.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from .checkpoints import DEFAULT_FOLDER, mid_size
from .small import parse_arguments
from .timing import describe_machine

_WORKER = Path(__file__).with_name("release_worker.py")
_THIS_SOURCE = Path(__file__).parents[1] / "src"
_MODELS = ("sensenova-u1-dense", "hunyuan-image-3-instruct")


def start_worker(source: Path) -> subprocess.Popen[str]:
    environment = {**os.environ, "PYTHONPATH": str(source)}
    command = [sys.executable, "-P", str(_WORKER)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment)


def measure(worker: subprocess.Popen[str], request: dict[str, object]) -> dict[str, float]:
    print(json.dumps(request), file=worker.stdin, flush=True)
    return json.loads(worker.stdout.readline())


def compare(workers: list[subprocess.Popen[str]], request: dict[str, object], repeats: int) -> str:
    """The medians, after a round to warm up."""
    rounds = [[measure(worker, request) for worker in workers] for _ in range(repeats + 1)]
    cells = []
    for figure in ("step_seconds", "token_seconds", "step_bytes", "token_bytes"):
        other, this = (statistics.median(results[side][figure] for results in rounds[1:]) for side in (0, 1))
        scale, unit = (1e3, "ms") if figure.endswith("seconds") else (1e-6, "MB")
        cells.append(f"{this * scale:.1f} {unit} ({this / other:.2f}x)" if other else f"{this * scale:g} {unit}")
    return " | ".join(cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other", type=Path, help="the src folder of the other checkout")
    parser.add_argument("--folder", type=Path, default=DEFAULT_FOLDER, help="where to keep the checkpoints")
    parser.add_argument("--side", type=int, default=128, help="of the image")
    parser.add_argument("--repeats", type=int, default=5)
    args = parse_arguments(parser, side=32, repeats=1)
    if not (args.other / "diffusers_unified").is_dir():
        parser.error(f"{args.other} has no diffusers_unified folder")

    print(describe_machine())
    print("This checkout's figures, with their ratio to the other's.")
    print("| Model | Weights | Step | Token | Read a step | Read a token |")
    with ExitStack() as running:
        workers = [running.enter_context(start_worker(source)) for source in (args.other, _THIS_SOURCE)]
        for name in _MODELS:
            checkpoint = mid_size(name, args.folder, args.small)
            size = sum(file.stat().st_size for file in checkpoint.glob("*.safetensors"))
            for label, budget in (("resident", None), ("streamed in half their size", size // 2)):
                request = {"checkpoint": str(checkpoint), "budget": budget, "side": args.side}
                print(f"| {name} | {label} | {compare(workers, request, args.repeats)} |", flush=True)


if __name__ == "__main__":
    main()
