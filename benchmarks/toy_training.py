"""Teach the built-in model a style and an edit from 16 pictures each, with the manual's commands, and score it.

python -m benchmarks.toy_training [--picture docs/images/training.png]
"""

import argparse
import shlex
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from builtin_model import lessons

from .small import parse_arguments
from .timing import seconds

_OPTIONS = "--learning-rate 3e-3 --schedule cosine --timestep-shift 3 --modules attention fm_head"
COMMANDS = {
    "paper": f"train examples/graph-paper -o paper --steps 400 {_OPTIONS}",
    "landscape": (
        f'train examples/landscape -o landscape --sources examples/landscape/before --caption "{lessons.INSTRUCTION}" '
        f"--steps 1000 {_OPTIONS}"
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--picture", type=Path, help="of the first ten trials, before and after")
    parser.add_argument("--trials", type=int, default=100)
    args = parse_arguments(parser, trials=2)
    briefly = ["--steps", "2", "--samples", "0"] if args.small else []
    with tempfile.TemporaryDirectory() as scratch:
        for name, command in COMMANDS.items():
            whole = [sys.executable, "-m", "diffusers_unified", *shlex.split(command), "-o", Path(scratch, name)]
            whole += briefly
            print(f"{name}: {seconds(partial(subprocess.run, whole, check=True, capture_output=True)):.0f} s")
        lessons.score([str(Path(scratch, name)) for name in COMMANDS], args.trials, args.picture)


if __name__ == "__main__":
    main()
