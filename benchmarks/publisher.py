"""Time the pipeline beside the publisher's code, on the CPU in float32, and check that both give the same result.

python -m benchmarks.publisher sensenova-u1 --peer SenseNova-U1/src --peer-python OTHER_ENVIRONMENT/bin/python
"""

import argparse
import json
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from diffusers_unified import UnifiedPipeline

from .checkpoints import DEFAULT_FOLDER, MID_SIZE, mid_size
from .small import parse_arguments
from .timing import describe_machine, in_turns, seconds

PROMPT = "a red fox in the snow at dawn"


def tasks_for(name: str, scratch: Path, steps: int, small: bool) -> dict[str, dict]:
    """Pictures have 256 tokens, a sixteenth of the real ones; system prompts and thoughts shrink alike."""
    is_hunyuan = name.startswith("hunyuan")
    side, picture = 256 if is_hunyuan else 64 if small else 512, str(scratch / "input.png")
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (side, side, 3), dtype=np.uint8)).save(picture)
    text = {"prompt": PROMPT, "system_prompt": "1" * (75 if is_hunyuan else 16)}  # a digit is a token
    drawing = {
        **text,
        "height": side,
        "width": side,
        "num_inference_steps": steps,
        "guidance_scale": 2.5,
        "think": False,
    }
    tasks = {"text to image": drawing}
    if is_hunyuan:
        tasks["think + edit"] = {**drawing, "image": picture, "think": True, "max_new_tokens": 32}
    else:
        tasks |= {"edit": {**drawing, "image": picture}, "batch of 4": {**drawing, "num_images_per_prompt": 4}}
    return {**tasks, "decoding": {**text, "max_new_tokens": 4 if small else 128}}


@contextmanager
def peer_process(args: argparse.Namespace, checkpoint: Path, log: Path) -> Iterator[subprocess.Popen]:
    command = [args.peer_python, Path(__file__).with_name("peer_worker.py"), args.peer, checkpoint]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with log.open("w", encoding="utf-8") as errors, subprocess.Popen(command, stderr=errors, **pipes) as process:
        yield process


def compare(pipeline: UnifiedPipeline, peer: subprocess.Popen, task: dict, scratch: Path, repeats: int) -> str:
    results = {}

    def ours() -> None:
        if "height" in task:
            results["ours"] = pipeline(**task, generator=torch.Generator().manual_seed(0), output_type="pt").images
        else:
            results["ours"] = torch.tensor(pipeline.generate_text(**task).token_ids)

    def theirs() -> float:
        print(json.dumps([task, str(scratch / "peer.npy")]), file=peer.stdin, flush=True)
        if not (reply := peer.stdout.readline()):
            sys.exit(f"The publisher's code failed:\n{(scratch / 'peer.log').read_text(encoding='utf-8')[-3000:]}")
        elapsed, version = json.loads(reply)
        if version != torch.__version__:
            sys.exit(f"The peer has torch {version} and we have {torch.__version__}. Use one version for both.")
        return elapsed

    their_time, our_time = in_turns([theirs, lambda: seconds(ours)], repeats)
    difference = (results["ours"] - torch.from_numpy(np.load(scratch / "peer.npy"))).abs().float()
    agreement = (
        f"mean pixel difference {difference.mean():.1g}"
        if "height" in task
        else f"{difference.count_nonzero()} tokens differ"
    )
    return f"{our_time:.2f} s | {their_time:.2f} s | {their_time / our_time:.2f}x | {agreement}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prefix", help=f"start of the names to run: {', '.join(MID_SIZE)}")
    parser.add_argument("--peer", required=True, help="folder that holds the sensenova_u1 or hunyuan_image_3 package")
    parser.add_argument("--peer-python", required=True, help="a Python with the libraries that the publisher pins")
    parser.add_argument("--folder", type=Path, default=DEFAULT_FOLDER, help="where to keep the checkpoints")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--repeats", type=int, default=3)
    args = parse_arguments(parser, steps=1, repeats=1)
    warnings.filterwarnings("ignore", ".*far from the area")
    print(f"{describe_machine()}\n| Model | Task | Ours | Publisher's | Speed-up | Agreement |")
    for name in (name for name in MID_SIZE if name.startswith(args.prefix)):
        checkpoint = mid_size(name, args.folder, args.small)
        pipeline = UnifiedPipeline.from_pretrained(checkpoint, dtype=torch.float32)
        pipeline.set_progress_bar_config(disable=True)
        with tempfile.TemporaryDirectory() as folder, peer_process(args, checkpoint, Path(folder, "peer.log")) as peer:
            for label, task in tasks_for(name, Path(folder), args.steps, args.small).items():
                print(f"| {name} | {label} | {compare(pipeline, peer, task, Path(folder), args.repeats)} |", flush=True)


if __name__ == "__main__":
    main()
