"""Real-size models, on the meta device only."""

import gzip
import json
import os
from pathlib import Path

import pytest

from diffusers_unified import SenseNovaU1Config, SenseNovaU1Model
from diffusers_unified.checkpoints.settings import Settings
from diffusers_unified.loading.empty import empty_model
from diffusers_unified.pipelines.hunyuan_image_3.family import HunyuanImage3Family
from diffusers_unified.pipelines.sensenova_u1.family import SenseNovaU1Family

# Folders that each hold a release's config.json and tensors.json.gz. They are the publishers', so are not kept here.
PUBLISHED = sorted(Path(os.environ["PUBLISHED_CONFIGS"]).iterdir()) if "PUBLISHED_CONFIGS" in os.environ else []


@pytest.mark.parametrize("folder", PUBLISHED, ids=lambda folder: folder.name)
def test_takes_every_published_tensor(folder):
    config = Settings.read(folder / "config.json")
    family = SenseNovaU1Family if config.values["model_type"] == "neo_chat" else HunyuanImage3Family
    built = {
        family.published_prefixes[component] + name: list(tensor.shape)
        for component, model in family.published_models(config).items()
        for name, tensor in model.state_dict().items()
    }
    listed = json.loads(gzip.decompress((folder / "tensors.json.gz").read_bytes()))
    assert built == {name: shape for name, (_, shape) in listed.items() if not name.startswith("vision_model.head.")}


def test_the_default_sensenova_config_is_the_8b_model():
    assert empty_model(SenseNovaU1Model, SenseNovaU1Config()).num_parameters() == 17_552_340_992
