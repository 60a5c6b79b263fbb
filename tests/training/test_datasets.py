"""Datasets of the `datasets` library. Each must give the examples of the same data in a folder."""

import io
import sys
from pathlib import Path

import pytest
import torch

from diffusers_unified import training_loss
from diffusers_unified.cli.main import main
from diffusers_unified.training.columns import ColumnChoice
from diffusers_unified.training.folders import FolderReader
from diffusers_unified.training.images import read_image
from diffusers_unified.training.locations import choose_reader
from tests.marks import no_official_prompt, small_images
from tests.tiny import photo, seeded
from tests.training.test_folders import make
from tests.training.test_masks import corner
from tests.training.test_runs import adapter, command, fresh_accelerator  # noqa: F401

datasets = pytest.importorskip("datasets")
pytestmark = [small_images, no_official_prompt]

TARGETS, SOURCES, TEXTS = [photo(seed=0), photo(seed=1)], [photo(seed=2), photo(seed=3)], ["a red fox", "a dog"]
EXPECTED = [(text, target.tobytes()) for text, target in zip(TEXTS, TARGETS, strict=True)]


@pytest.fixture(autouse=True)
def no_viewer(monkeypatch):
    """The library would ask a second host, beside the Hub, about a dataset."""
    monkeypatch.setattr(datasets.config, "USE_PARQUET_EXPORT", False)


@pytest.fixture
def dataset():
    return datasets.Dataset.from_dict({"image": TARGETS, "text": TEXTS})


def survey(location, split=None, config=None, **options):
    return choose_reader(str(location), FolderReader(Path(location).absolute(), **options), split, config).read()


def contents(found):
    return [(record.prompt, read_image(record.image).tobytes()) for record in found.records]


def test_saved_datasets_and_parquet_files(dataset, tmp_path):
    dataset.save_to_disk(tmp_path / "one")
    datasets.DatasetDict(train=dataset, test=dataset.select([1])).save_to_disk(tmp_path / "two")
    dataset.to_parquet(tmp_path / "clone" / "data" / "train-00000-of-00001.parquet")
    dataset.select([1]).to_parquet(tmp_path / "clone" / "data" / "test-00000-of-00001.parquet")
    files = [next((tmp_path / "one").glob("*.arrow")), tmp_path / "clone" / "data" / "train-00000-of-00001.parquet"]
    for location in (tmp_path / "one", tmp_path / "two", tmp_path / "clone", *files):
        assert contents(survey(location)) == EXPECTED
    for name, split in (("two", "test"), ("clone", "test"), ("clone", "train[1:]")):
        assert contents(survey(tmp_path / name, split)) == EXPECTED[1:]
    for name in ("one", "two", "clone"):
        with pytest.raises(ValueError, match=r"no split 'other'.*'train'"):
            survey(tmp_path / name, "other")
    with pytest.raises(ValueError, match="--source-column"):
        survey(tmp_path / "one", source_folders=[tmp_path])


def test_labels_lists_of_captions_and_unused_images(dataset, tmp_path):
    dataset = dataset.add_column("label", ["cat", "dog"]).class_encode_column("label")
    dataset.add_column("all", [["a", "b"], ["c"]]).save_to_disk(tmp_path / "set")
    for column, prompts in (("label", ["cat", "dog"]), ("all", ["a", "b", "c"])):
        found = survey(tmp_path / "set", columns=ColumnChoice(caption=column))
        assert [record.prompt for record in found.records] == prompts and "'text'" in found.warnings[0]
    datasets.Dataset.from_dict({"image": TARGETS, "text": TEXTS, "hint": SOURCES}).save_to_disk(tmp_path / "hints")
    assert "are not used: 'hint'" in str(survey(tmp_path / "hints"))


def test_datasets_on_the_hub(dataset, tmp_path, hub):
    dataset.to_parquet(tmp_path / "table" / "train-00000-of-00001.parquet")
    files = {"train/0.png": TARGETS[0], "train/1.png": TARGETS[1], "test/2.png": None}
    make(tmp_path / "files", {**files, "train/0.txt": TEXTS[0], "train/1.txt": TEXTS[1], "files.py": "1 / 0"})
    make(tmp_path / "script", {"script.py": f"open({str(tmp_path / 'ran')!r}, 'w')"})
    local = make(tmp_path, {"private.png": None}) / "private.png"
    make(tmp_path / "pointer", {"metadata.csv": f"file_name,text\n{local},mine"})
    datasets.Dataset.from_dict({"image": [str(local)], "text": ["mine"]}).to_parquet(tmp_path / "paths" / "a.parquet")
    for name in ("table", "files", "script", "pointer", "paths"):
        hub.publish(f"datasets/someone/{name}", tmp_path / name)

    assert contents(survey("someone/table")) == contents(survey("someone/files")) == EXPECTED
    for name, message in (("script", "never run"), ("pointer", "not in"), ("paths", "not in"), ("absent", "the Hub")):
        with pytest.raises((ValueError, OSError), match=message):
            survey(f"someone/{name}")
    assert not (tmp_path / "ran").exists() and not any(name.endswith(".py") for name in hub.downloads)


def test_bad_datasets_are_named(dataset, tmp_path, monkeypatch):
    postscript = io.BytesIO()
    photo().save(postscript, "EPS")
    datasets.Dataset.from_dict({"image": [postscript.getvalue()], "text": ["a"]}).to_parquet(tmp_path / "eps.parquet")
    with pytest.raises(ValueError, match="row 0 of 'image' cannot be read"):
        contents(survey(tmp_path / "eps.parquet"))
    make(tmp_path, {"cut.parquet": (tmp_path / "eps.parquet").read_bytes()[:100], "load.py": "1 / 0"})
    for name, message in (("cut.parquet", "cut.parquet cannot be read"), ("load.py", "never run")):
        with pytest.raises(ValueError, match=message):
            survey(tmp_path / name)
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(ValueError, match=r"pip install 'diffusers-unified\[datasets\]'"):
        survey(tmp_path / "eps.parquet")


def test_a_dataset_and_other_trainers_folders_train_the_same_adapter(tmp_path):
    mask = corner(40, 40)
    columns = {"after": TARGETS, "image": [[source] for source in SOURCES], "says": TEXTS, "mask": [mask, None]}
    datasets.Dataset.from_dict(columns).save_to_disk(tmp_path / "dataset")
    images = {"a.png": TARGETS[0], "b.png": TARGETS[1], "a-masklabel.png": mask}
    sources = {"a-condlabel.png": SOURCES[0], "b-condlabel.png": SOURCES[1]}
    make(tmp_path / "onetrainer", {**images, **sources, "a.txt": TEXTS[0], "b.txt": TEXTS[1]})
    table = f"image,prompt,edit_image\na.png,{TEXTS[0]},c.png\nb.png,{TEXTS[1]},d.png"
    make(tmp_path / "diffsynth", {**images, "c.png": SOURCES[0], "d.png": SOURCES[1], "metadata.csv": table})

    def trained(name, *options):
        output = tmp_path / f"{name}-{len(options)}"
        assert main(command(tmp_path / name, output, "--steps", 2, "--flip", *options)) == 0
        return adapter(output)

    expected = trained("onetrainer")
    chosen = ["--image-column", "after", "--source-column", "image", "--caption-column", "says"]
    torch.testing.assert_close(trained("dataset", *chosen), expected, atol=0, rtol=0)
    torch.testing.assert_close(trained("diffsynth"), expected, atol=0, rtol=0)
    unmasked = trained("onetrainer", "--unmasked-weight", 1)
    assert not all(torch.equal(unmasked[key], expected[key]) for key in expected)


def test_the_loss_takes_a_dataset_or_a_slice_of_one(sensenova):
    dataset = datasets.Dataset.from_dict({"prompt": TEXTS, "target_image": TARGETS})
    rows = [{"prompt": text, "target_image": image} for text, image in zip(TEXTS, TARGETS, strict=True)]
    first, *others = (training_loss(sensenova, form, generator=seeded()) for form in (rows, dataset, dataset[:2]))
    assert others == [first, first]
    with pytest.raises(ValueError, match="one length"):
        training_loss(sensenova, {"prompt": "a fox", "target_image": TARGETS})
