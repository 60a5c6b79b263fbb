"""What release 0.1.0 made with its built-in model, which is version 1 of ours.

The folder holds that release's `train` after 4 steps, its adapter after 2 more, and its images with and without the
first adapter.
"""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from diffusers_unified import UnifiedPipeline
from diffusers_unified.checkpoints.header import read_metadata
from diffusers_unified.cli.main import main
from diffusers_unified.lora.files import BUILTIN_KEY
from tests import tiny

RELEASED = tiny.CHECKPOINTS.parent / "formats" / "builtin-v1"
WEIGHTS = "adapter_model.safetensors"


def load(**options):
    pipe = UnifiedPipeline.from_pretrained(**options)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def generate(pipe):
    return pipe("a red circle", generator=tiny.seeded(1)).images[0]


def difference(image, other):
    """In levels of 255. Other libraries may round one of them differently."""
    other = Image.open(RELEASED / other) if isinstance(other, str) else other
    return np.abs(np.asarray(image, dtype=int) - np.asarray(other, dtype=int)).max()


def recorded_version(folder):
    return read_metadata(folder / WEIGHTS)[BUILTIN_KEY]


def record_in(file):
    return json.loads(Image.open(file).info["diffusers-unified"])


@pytest.fixture(scope="module")
def latest_image():
    return generate(load())


@pytest.fixture(scope="module")
def new_adapter(tmp_path_factory):
    pipe, folder = load(), tmp_path_factory.mktemp("new")
    pipe.load_lora_weights(pipe.lora_state_dict(RELEASED))
    pipe.save_lora_weights(folder)
    assert recorded_version(folder) == "v2"
    assert difference(generate(pipe), "with.png") > 2
    return folder


@pytest.mark.parametrize("options", [{}, {"device_map": "disk"}], ids=["resident", "streamed"])
def test_the_first_version_gives_the_releases_image(options, latest_image):
    assert difference(generate(load(revision="v1", **options)), "plain.png") <= 1
    assert difference(latest_image, "plain.png") > 2


def test_an_unknown_version_is_refused():
    with pytest.raises(ValueError, match=r"no revision 'v3'.*v1.*v2"):
        load(revision="v3")


@pytest.mark.parametrize("remove", ["unload_lora_weights", "delete_adapters"])
def test_an_adapter_brings_its_version_and_takes_it_away(remove, latest_image, tmp_path):
    pipe = load()
    pipe.load_lora_weights(RELEASED, "old")
    assert difference(generate(pipe), "with.png") <= 1
    pipe.save_lora_weights(tmp_path)
    assert recorded_version(tmp_path) == "v1"
    getattr(pipe, remove)(*["old"] * (remove == "delete_adapters"))
    assert difference(generate(pipe), latest_image) == 0


def test_a_fused_adapter_keeps_its_version_for_good():
    pipe = load()
    pipe.load_lora_weights(RELEASED)
    pipe.fuse_lora()
    pipe.unload_lora_weights()
    assert difference(generate(pipe), "with.png") <= 1


def test_a_swapped_adapter_brings_its_version_and_a_second_one_warns(new_adapter):
    pipe = load()
    pipe.load_lora_weights(new_adapter, "style")
    pipe.load_lora_weights(RELEASED, "style", hotswap=True)
    assert difference(generate(pipe), "with.png") <= 1
    with pytest.warns(UserWarning, match="trained on v2 of the built-in model, but runs on v1"):
        pipe.load_lora_weights(new_adapter)


def test_weights_that_are_streamed_or_changed_are_left_alone():
    changed = load()
    embeddings = changed.transformer.get_input_embeddings().weight
    expected = embeddings.data.mul_(2).clone()
    for pipe in (changed, load(device_map="disk")):
        with pytest.warns(UserWarning, match="trained on v1 .* with the revision v1"):
            pipe.load_lora_weights(RELEASED)
    assert torch.equal(embeddings, expected)


@pytest.mark.parametrize("options", [[], ["--max-memory", "3MB"]], ids=["resident", "streamed"])
def test_the_command_line_chooses_the_adapters_version_and_records_it(options, tmp_path):
    output = tmp_path / "out.png"
    assert main(["generate", "a red circle", "--seed", "1", "--lora", str(RELEASED), "-o", str(output), *options]) == 0
    assert difference(Image.open(output), "with.png") <= 1
    assert record_in(output)["revision"] == "v1"


def test_a_record_without_a_revision_is_of_the_first_version(tmp_path):
    record = record_in(RELEASED / "plain.png")
    assert record["model"] is None and "revision" not in record
    assert main(["generate", "--from", str(RELEASED / "plain.png"), "-o", str(tmp_path / "again.png")]) == 0
    assert difference(Image.open(tmp_path / "again.png"), "plain.png") <= 1
    assert main(["generate", "a red circle", "-o", str(tmp_path / "new.png")]) == 0
    assert record_in(tmp_path / "new.png")["revision"] == "v2"


def test_a_run_resumes_on_the_version_that_it_began_on(tmp_path):
    (tmp_path / "data").mkdir()
    for file in (tiny.ROOT / "examples" / "graph-paper").glob("0[01].*"):
        shutil.copy(file, tmp_path / "data")
    shutil.copytree(RELEASED, tmp_path / "old")

    def train(folder, steps):
        options = f"--rank 1 --samples 0 --modules attention --learning-rate 0.02 --resume --steps {steps}"
        assert main(["train", str(tmp_path / "data"), "-o", str(tmp_path / folder), *options.split()]) == 0
        return recorded_version(tmp_path / folder)

    assert [train("old", 5), train("old", 6), train("new", 1), train("new", 2)] == ["v1", "v1", "v2", "v2"]
    tiny.assert_same(load_file(tmp_path / "old" / WEIGHTS), load_file(RELEASED / "resumed" / WEIGHTS), atol=1e-3)
