"""Folders laid out for other trainers. Each must give the examples of the same data in our own layout."""

import json
import random

import pytest
from PIL import Image

from diffusers_unified.training.columns import ColumnChoice
from diffusers_unified.training.folders import FolderReader
from diffusers_unified.training.locations import choose_reader
from tests.training.test_folders import make


def survey(folder, **options):
    return choose_reader(str(folder), FolderReader(folder, **options)).read()


def examples(found, root):
    def name(file):
        return file and file.relative_to(root).as_posix()

    return [(name(one.image), one.prompt, [*map(name, one.sources)], name(one.mask)) for one in found.records]


def lines(*rows):
    return "\n".join(map(json.dumps, rows))


IMAGES = dict.fromkeys(["after/a.png", "before/b.png", "before/c.png"])
B, C = "before/b.png", "before/c.png"


@pytest.mark.parametrize(
    ("name", "text", "sources"),
    [
        ("metadata.csv", f"image,prompt,edit_image\nafter/a.png,blue,{B}", [B]),
        ("metadata.csv", f"Image;Prompt;Kontext Images\nafter/a.png;blue;{B}", [B]),
        ("metadata_edit.csv", f"image,prompt,controlnet_image\nafter/a.png,blue,{B}", [B]),
        ("metadata.json", json.dumps([{"image": "after/a.png", "prompt": "blue", "edit_image": [C, B]}]), [C, B]),
        (
            "train.jsonl",
            lines({"image_path": "/elsewhere/data/after/a.png", "caption": "blue", "control_path": B}),
            [B],
        ),
        (
            "metadata.jsonl",
            lines({"image_path": "data/after/a.png", "caption": "blue", "control_path_10": B, "control_path_2": C}),
            [C, B],
        ),
        ("metadata.csv", f"original_image,edit_prompt,edited_image\n{B},blue,after/a.png", [B]),
        ("metadata.csv", f"file_name,text,conditioning_image_file_name\nafter/a.png,blue,{B}", [B]),
        ("meta_cap.json", json.dumps({"after/a": {"caption": "blue"}}), []),
    ],
)
def test_the_columns_of_other_trainers(tmp_path, name, text, sources):
    folder = make(tmp_path / "data", {**IMAGES, name: text})
    for given in (folder, folder / name):
        found = survey(given)
        assert examples(found, folder) == [("after/a.png", "blue", sources, None)]
        assert ("Not used" in str(found)) == (len(sources) < 2)


def test_a_column_is_used_or_reported(tmp_path):
    row = {"image": B, "result": "after/a.png", "says": "blue", "ipadapter_images": C, "loss_weight": 2, "id": 1}
    make(tmp_path, {**IMAGES, "metadata.jsonl": lines(row)})
    with pytest.raises(ValueError, match=r"no caption.*--caption-column.*'says'"):
        survey(tmp_path)
    found = survey(tmp_path, columns=ColumnChoice(image="Result", sources=["image"], caption="says"))
    assert examples(found, tmp_path) == [("after/a.png", "blue", [B], None)]
    assert "look like inputs, and are not used: 'ipadapter_images', 'loss_weight'." in found.warnings[-1]
    assert found.details == ["Columns that are not used: 'id'."]
    with pytest.raises(ValueError, match=r"no column 'matte'.*'result'"):
        survey(tmp_path, columns=ColumnChoice(caption="says", mask="matte"))


def test_kohyas_tags_follow_the_caption_and_a_foreign_metadata_json_is_only_reported(tmp_path):
    make(tmp_path, {"a.png": None, "metadata.json": json.dumps({"a.png": {"caption": " a fox ", "tags": "red, snow"}})})
    assert survey(tmp_path).records[0].prompt == "a fox, red, snow"
    found = survey(make(tmp_path, {"a.txt": "one", "metadata.json": '{"camera": "x"}'}))
    assert found.records[0].prompt == "one" and "1 table(s) (metadata.json)" in str(found)
    with pytest.raises(ValueError, match=r"no caption.*metadata\.json, line 1 is not valid JSON"):
        survey(make(tmp_path, {"a.txt": "", "metadata.json": '[{"image": "a.png", "prompt": "fox"},]'}))


@pytest.mark.parametrize("captions", [{}, {"a.v2.txt": "fox", "b.txt": "fox"}], ids=["option", "files"])
def test_onetrainers_labels(tmp_path, captions):
    names = ["a.v2.jpg", "a.v2-masklabel.png", "b.png", "B-condlabel.PNG", "gone-masklabel.png"]
    found = survey(make(tmp_path, dict.fromkeys(names) | captions), default_caption="fox")
    expected = [("a.v2.jpg", "fox", [], "a.v2-masklabel.png"), ("b.png", "fox", ["B-condlabel.PNG"], None)]
    assert examples(found, tmp_path) == expected
    assert "1 with input images, 1 with a mask" in str(found) and "1 image(s) (gone-masklabel.png)" in str(found)


def test_control_and_mask_folders_are_found_or_named(tmp_path):
    names = ["img/a.png", "img/a_1.png", "control/a_0000.jpg", "control/a_0002.png", "control/a_1.png", "masks/a.png"]
    make(tmp_path, dict.fromkeys([*names, "control/z.png", "img/_controls/a.depth.jpg", "img/_latent_cache/a.png"]))
    expected = [
        ("img/a.png", "tok fox", ["control/a_0000.jpg", "control/a_0002.png"], "masks/a.png"),
        ("img/a_1.png", "tok fox", ["control/a_1.png"], None),
    ]
    captions = {"default_caption": "[trigger] fox", "trigger": "tok"}
    named = {"source_folders": [tmp_path / "control"], "mask_folder": tmp_path / "masks"}
    for found in (survey(tmp_path, **captions), survey(tmp_path / "img", **captions, **named)):
        assert examples(found, tmp_path) == expected
        (warning,) = found.warnings
        assert "2 image(s)" in warning and "z.png" in warning and "a.depth.jpg" in warning
    assert "without --trigger" in str(survey(tmp_path, default_caption="[trigger] fox"))
    with pytest.raises(FileNotFoundError, match="no mask with the name"):
        survey(tmp_path / "img", mask_folder=make(tmp_path / "other", {"q.png": None}), **captions)


def test_photos_of_masks_are_no_masks(tmp_path):
    make(tmp_path, dict.fromkeys(["hats/1.png", "masks/1.png", "masks/1_mask.png"]))
    make(tmp_path, dict.fromkeys(["hats/1.txt", "masks/1.txt", "masks/1_mask.txt"], "worn"))
    found = survey(tmp_path)
    assert [record.mask for record in found.records] == [None] * 3 and not found.warnings


@pytest.mark.parametrize(
    ("extra", "targets", "message"),
    [
        ({"a_mask.png": None}, 1, "1 image(s) (a_mask.png)"),
        ({"conditioning/a.png": None}, 2, "--sources or --masks"),
        ({"b.txt": "lost"}, 1, "1 text file(s) (b.txt)"),
        ({"a.caption": "second"}, 1, "1 text file(s) (a.caption)"),
        ({"dataset.toml": ""}, 1, "1 config file(s) (dataset.toml)"),
        ({"clip.mp4": ""}, 1, "(clip.mp4)"),
        ({"metadata.csv": "image,text\na.png,x", "metadata.jsonl": '{"image": "a.png"}'}, 2, "each metadata file"),
    ],
)
def test_what_looks_like_an_input_is_reported(tmp_path, extra, targets, message):
    found = survey(make(tmp_path, {"a.png": None, "a.txt": "fox", **extra}), default_caption="fox")
    assert len(found.records) == targets and message in " ".join(found.warnings)


def test_every_image_is_used_or_reported(tmp_path):
    folders = ["", "control/", "masks/", "before/", "00_x/", "3_y/", "_controls/"]
    names = [folder + stem for folder in folders for stem in ("a", "a_0", "a-masklabel", "a-condlabel", "a_mask")]
    for seed in range(40):
        chosen = {"a", *random.Random(seed).sample(names, 4)}
        folder = make(tmp_path / str(seed), {f"{name}.png": Image.new("L", (1, 1)) for name in chosen})
        try:
            found = survey(folder, default_caption="fox")
        except FileNotFoundError as error:
            assert "has no source image" in str(error)
            continue
        used = {file for record in found.records if record.repeats for file in record.files}
        unused = len(chosen) - len(used)
        assert (f"Not used: {unused} image(s)" in str(found)) == (unused > 0), chosen


@pytest.mark.parametrize(
    ("repeats", "forced"),
    [
        ({"00_front": 1, "01_side": 1}, [0, 1]),
        ({"09_front": 1, "10_side": 1}, [9, 10]),
        ({"0_front": 1, "1_side": 1, "2_back": 1}, [0, 1, 2]),
        ({"1_front": 1, "2_side": 1, "3_back": 1}, [1, 2, 3]),
        ({"100_FUJI": 1, "101_PANA": 1, "phone": 1}, [100, 101, 1]),
        ({"1_dog": 1, "2_cat": 2}, [1, 2]),
        ({"01_set/5_cat": 5, "100_ohwx": 100, "phone": 1}, [1, 100, 1]),
    ],
)
def test_a_folders_number_is_a_repeat_count_only_if_it_looks_like_one(tmp_path, repeats, forced):
    make(tmp_path, {f"{folder}/a.png": None for folder in repeats})
    found = survey(tmp_path, default_caption="fox")
    assert [record.repeats for record in found.records] == list(repeats.values())
    assert all(f"'{folder}': 1 image(s) x {count} repeat(s)" in str(found) for folder, count in repeats.items())
    for use, expected in ((True, forced), (False, [1] * len(repeats))):
        assert [one.repeats for one in survey(tmp_path, default_caption="", folder_repeats=use).records] == expected
