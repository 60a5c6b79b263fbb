"""The small checkpoints, and quick calls on them."""

import json
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from diffusers_unified import UnifiedPipeline
from diffusers_unified.engine.job import Job, run_step

ROOT = Path(__file__).parents[1]
CHECKPOINTS = ROOT / "tests" / "data" / "checkpoints"
SENSENOVA, HUNYUAN = FAMILIES = ("sensenova-u1-moe", "hunyuan-image-3-instruct")
ALL = sorted(folder.name for folder in CHECKPOINTS.iterdir())
# Input pictures stay small. The conformance cases run with the real bounds.
SMALL_INPUTS = {"min_edit_pixels": 32**2, "min_question_pixels": 32**2, "max_input_pixels": 64**2}


def load(name, **options):
    """`name` is a small checkpoint's, or any path."""
    path = CHECKPOINTS / name if name in ALL else name
    pipe = UnifiedPipeline.from_pretrained(path, **{"dtype": torch.float32, **options})
    pipe.set_progress_bar_config(disable=True)
    if "min_edit_pixels" in pipe.config:
        pipe.register_to_config(**SMALL_INPUTS)
    return pipe


def copy(name, target):
    return Path(shutil.copytree(CHECKPOINTS / name, target))


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def call(pipe, prompt="a red fox", **options):
    defaults = {"height": 32, "width": 64, "num_inference_steps": 2, "think": False, "system_prompt": "Draw."}
    return pipe(prompt, **{**defaults, "generator": seeded(), "output_type": "pt", **options})


def draw(pipe, prompt="a red fox", **options):
    return call(pipe, prompt, **options).images


def ask(pipe, prompt="name a red dog", **options):
    return pipe.generate_text(prompt, **{"system_prompt": "Answer.", "max_new_tokens": 6, **options})


def photo(width=40, height=40, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def assert_same(first, second, atol=1e-4):
    torch.testing.assert_close(first, second, atol=atol, rtol=0)


def assert_different(first, second):
    assert (first - second).abs().max() > 1e-3


def edit_json(path, change):
    values = json.loads(path.read_text(encoding="utf-8"))
    change(values)
    path.write_text(json.dumps(values), encoding="utf-8")


def rewrite_tensors(folder, change):
    """Leaves one unsharded file."""
    tensors = {}
    for file in list(folder.glob("*.safetensors")):
        tensors |= {name: tensor.clone() for name, tensor in load_file(file).items()}
        file.unlink()
    (folder / "model.safetensors.index.json").unlink(missing_ok=True)
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


@contextmanager
def recorded(module):
    """The first argument of each call of the module. Of a unified transformer, the hidden states of its batch."""
    inputs = []

    def record(_, args, kwargs):
        inputs.append(kwargs["batch"].hidden if "batch" in kwargs else [*args, *kwargs.values()][0])

    handle = module.register_forward_pre_hook(record, with_kwargs=True)
    yield inputs
    handle.remove()


def run_steps(model, steps):
    """The result of a part of a job, such as `runner.prefill(...)`."""

    class Part(Job):
        def run(self):
            return (yield from steps)

    job = Part(model)
    while not job.finished:
        run_step([job])
    return job.result()


def cpu_as_accelerator():
    """diffusers 0.40 looks the accelerator up even to offload groups to the CPU."""
    return mock.patch.object(torch.accelerator, "current_accelerator", lambda **_: torch.device("cpu"))


def open_files():
    return sorted(file.path for file in psutil.Process().open_files())


def run_python(*arguments, **options):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, **{"cwd": ROOT, **options}
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
