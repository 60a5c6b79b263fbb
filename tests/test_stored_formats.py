"""What earlier releases wrote. These files never change: a new version of a format gets a new one.

Quantised weights, adapters, training state and attention patterns have theirs beside their own tests.
"""

import pytest
import torch
from diffusers import DiffusionPipeline
from safetensors.torch import load_file

from diffusers_unified import UnifiedPipeline
from diffusers_unified.cli.image_files import recorded_seed
from tests import tiny
from tests.marks import small_images

KEPT = tiny.CHECKPOINTS.parent / "formats"


@pytest.mark.parametrize("loader", [UnifiedPipeline, DiffusionPipeline])
@pytest.mark.parametrize("family", ["sensenova-u1", "hunyuan-image-3"])
@small_images
def test_a_saved_pipeline_of_format_1_still_gives_its_picture(family, loader):
    pipe = loader.from_pretrained(KEPT / f"pipeline-1-{family}", dtype=torch.float32)
    tiny.assert_same(tiny.draw(pipe), load_file(KEPT / "pipeline-1-pictures.safetensors")[family], atol=1e-3)


def test_a_picture_record_of_format_1_still_gives_its_seed():
    assert recorded_seed(str(KEPT / "record-1.png")) == 7
