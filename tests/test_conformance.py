import pytest
import torch

from diffusers_unified import UnifiedPipeline
from tests import cases, tiny
from tests.marks import no_official_prompt, small_images
from tests.ranks import SLOW_TESTS


def load_for(case, **options):
    return UnifiedPipeline.from_pretrained(tiny.CHECKPOINTS / cases.read(case)[0]["checkpoint"], **options)


@pytest.mark.parametrize("case", cases.NAMES)
@small_images
def test_publishers_layout(case):
    cases.check(case, load_for(case, dtype=torch.float32))


FRESH_PROCESS = """
import sys, torch
import diffusers_unified
from diffusers import DiffusionPipeline
from tests import cases

for case in sys.argv[2:]:
    folder = f"{sys.argv[1]}/{cases.read(case)[0]['checkpoint']}"
    cases.check(case, DiffusionPipeline.from_pretrained(folder, dtype=torch.float32))
    print(case)
"""


@no_official_prompt
def test_saved_folders_through_the_standard_loader_in_a_fresh_process(tmp_path):
    for name in tiny.ALL:
        UnifiedPipeline.from_pretrained(tiny.CHECKPOINTS / name, dtype=torch.float32).save_pretrained(tmp_path / name)
    one_for_each_checkpoint = {cases.read(case)[0]["checkpoint"]: case for case in reversed(cases.NAMES)}
    names = cases.NAMES if SLOW_TESTS else list(one_for_each_checkpoint.values())
    assert tiny.run_python("-c", FRESH_PROCESS, tmp_path, *names).split() == names


@pytest.mark.parametrize("case", ["hunyuan-image-3-instruct-edit-two", "hunyuan-image-3-instruct-think-auto-size"])
def test_the_model_chooses_the_publishers_size(case):
    """Without the case's noise, whose shape would give the size away."""
    output = cases.run(case, load_for(case, dtype=torch.float32), latents=None, num_inference_steps=1)
    assert output.images.shape == cases.read(case)[1]["images"].shape
