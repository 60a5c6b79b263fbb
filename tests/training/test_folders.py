import json
import unicodedata

import pytest
import torch
from PIL import Image

from diffusers_unified.training.batches import ExampleStream, check_records
from diffusers_unified.training.cache import ImageCache
from diffusers_unified.training.folders import FolderReader
from diffusers_unified.training.loss import objective_of
from diffusers_unified.training.settings import TrainingSettings
from tests.tiny import photo


def make(folder, files):
    """A file with no content given is a picture."""
    for name, content in files.items():
        (file := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if content is None or isinstance(content, Image.Image):
            (content or photo(8, 8)).save(file)
        else:
            file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def read(folder, **options):
    return {own.image and own.image.name: own for own in FolderReader(folder, **options).read().records}


def prompts(folder, **options):
    return {name: record.prompt for name, record in read(folder, **options).items()}


def test_kohya_folders(tmp_path):
    files = {"IMG_1.JPG": None, "img_1.TXT": "one", "b.jpeg": None, "b.caption": "two", "c.webp": None}
    files |= {"c.webp.txt": "three", "a.v2.png": None, "a.v2.txt": "four", "a.txt": "wrong", "10_cat/d.png": None}
    files |= {"2024_05/e.png": None, "2024_05/e.txt": "five"}
    expected = {"IMG_1.JPG": "one", "b.jpeg": "two", "c.webp": "three", "a.v2.png": "four", "d.png": "cat"}
    assert prompts(make(tmp_path, files)) == {**expected, "e.png": "five"}
    assert {name: own.repeats for name, own in read(tmp_path).items() if own.repeats > 1} == {"d.png": 10}


def test_clutter_and_outputs_are_skipped_and_counted(tmp_path):
    clutter = dict.fromkeys([".DS_Store", "._a.jpg", "Thumbs.db", "__MACOSX/a.png", "a.npz"], b"\0")
    outputs = {"old/adapter_config.json": "{}", "old/samples/s.png": None, "out/samples/s.png": None}
    make(tmp_path, {"a.png": None, "a.txt": "one", "b.png": None, **clutter, **outputs})
    (tmp_path / "loop").symlink_to(tmp_path)
    survey = FolderReader(tmp_path, default_caption="two", output=tmp_path / "out").read()
    assert str(survey).startswith("Found 2 images: 1 captioned, 6 skipped")
    with pytest.raises(ValueError, match="nothing to train on"):
        FolderReader(make(tmp_path / "empty", clutter)).read()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_caption_encodings(tmp_path, encoding):
    make(tmp_path, {"a.png": None, "a.txt": "café 猫 🦊\r\n{b}\r\n".encode(encoding)})
    assert prompts(tmp_path) == {"a.png": "café 猫 🦊\n{b}"}


def test_what_the_writer_cannot_see_is_dropped_from_a_caption(tmp_path):
    make(tmp_path, {"a.png": None, "a.txt": "\x1b[1ma\xa0red\x1b[0m fox \t\n# 2\0\n\x1a"})
    assert prompts(tmp_path) == {"a.png": "a red fox\n# 2"}


def test_accents_are_joined_to_their_letters(tmp_path):
    apart = unicodedata.normalize("NFD", "café")
    make(tmp_path, {"a.png": None, "a.txt": apart, "b.png": None, "metadata.csv": f"file_name,text\nb.png,{apart}"})
    assert [record.prompt for record in read(tmp_path).values()] == ["café", "café"]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("captions.tsv", "photo\ttext\na.png\ta fox", "captions.tsv has no header line"),
        ("metadata.json", '[{"file_name": "a.png", "text": "a fox"},]', "line 1 is not valid JSON"),
        ("metadata.xlsx", "", "Export the examples as metadata.csv"),
        ("a.rtf", "", "Save a caption as plain text"),
    ],
)
def test_missing_captions_are_traced_to_the_file_that_was_meant(tmp_path, name, text, cause):
    with pytest.raises(ValueError, match=cause):
        read(make(tmp_path, {"a.png": None, name: text}))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le"])
def test_another_encoding_is_named(tmp_path, encoding):
    with pytest.raises(ValueError, match=r"a\.txt.*Save it as UTF-8"):
        read(make(tmp_path, {"a.png": None, "a.txt": "café au lait".encode(encoding)}))


def test_an_empty_or_absent_caption_takes_the_default_or_stops(tmp_path):
    make(tmp_path, {"a.png": None, "a.txt": " \n", "b.png": None, "c.png": None, "c.txt": "a Tok cat"})
    with pytest.raises(ValueError, match=r"2 example.*a\.png.*--caption"):
        read(tmp_path)
    expected = {"a.png": "tok, token", "b.png": "tok, token", "c.png": "a Tok cat"}
    assert prompts(tmp_path, default_caption="token", trigger="tok") == expected
    record = read(tmp_path, default_caption="", question="What?")["c.png"]
    assert (record.prompt, record.answer) == ("What?", "a Tok cat")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("metadata.csv", 'file_name,text\nsub/é.png,"a, ""b""; c"\n'),
        ("metadata.csv", '\ufeffsep=;\r\nMy pictures\r\n"File Name"; Caption;\r\n;;\r\nsub\\É.png;"a, ""b""; c";\r\n'),
        ("Metadata.CSV", 'id\tprompt\timage\n1\ta, "b"; c\t./sub/é.png'),
        ("metadata.jsonl", '\n{"file_name": "sub/é.png", "text": "a, \\"b\\"; c", "score": 1}\r\n\r\n'),
        ("metadata.csv", '```csv\nfile_name,text\nsub/é.png,"\x1b[32ma,\xa0""b""; c\x1b[0m\0"\n```\n'),
        ("metadata.jsonl", '```json\n// mine\n{"file_name": "sub/é.png", "text": "a, \\"b\\"; c\\u0000",}\n# end\n```'),
        ("metadata.jsonl", json.dumps([{"file_name": "sub/é.png", "prompt": 'a, "b"; c'}], indent=2)),
    ],
)
def test_metadata_files(tmp_path, name, text):
    picture = unicodedata.normalize("NFD", "é.png")
    make(tmp_path, {f"train/sub/{picture}": None, f"train/{name}": text, "train/unlisted.png": None})
    assert prompts(tmp_path) == {picture: 'a, "b"; c'}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("metadata.csv", "a.png,cat", "no header"),
        ("metadata.csv", "file_name,text\na.png,a cat, sitting", "line 2 has more cells"),
        ("metadata.csv", 'file_name,text\na.png,"a cat\na.png,a dog\n', "never closed"),
        ("metadata.csv", "file_name,text\nb.png,cat", r"line 2 names 'b\.png'"),
        ("metadata.jsonl", '{"file_name": "a.png", "text": "a"}\n{"file_name"', "line 2 is not valid JSON"),
        ("metadata.jsonl", '{"file_name": "a.png", "text": ["a"]}', "where a text belongs"),
        ("metadata.jsonl", '{"file_name": "a.png", "text": "a", "caption": "b"}', "Keep one"),
    ],
)
def test_bad_metadata_is_named(tmp_path, name, text, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        read(make(tmp_path, {"a.png": None, name: text}))


def test_edit_pairs_and_answers_from_metadata(tmp_path):
    rows = [{"file_name": "a.png", "source_file_name": "b.png", "text": "edit"}, {"prompt": "hi", "answer": "ho"}]
    records = read(make(tmp_path, {"a.png": None, "b.png": None, "metadata.jsonl": "\n".join(map(json.dumps, rows))}))
    assert records["a.png"].sources == (tmp_path / "b.png",) and records[None].answer == "ho" and len(records) == 2


def stream(pipe, folder, sources=(), **settings):
    records = FolderReader(folder, sources, default_caption="a fox").read().records
    return ExampleStream(records, objective_of(pipe), TrainingSettings(resolution=128, **settings))


def test_buckets_follow_the_upright_shape_and_never_stretch(pipe, tmp_path):
    wide = Image.new("RGB", (400, 200))
    wide.paste("white", (160, 60, 240, 140))
    make(tmp_path, {"a.png": wide})
    (exif := Image.Exif())[0x0112] = 6
    wide.save(tmp_path / "b.jpg", exif=exif)
    examples = stream(pipe, tmp_path)
    pictures = [examples[number][0].target_image for number in range(6)]  # three passes over two
    assert sorted(picture.width > picture.height for picture in pictures) == [False] * 3 + [True] * 3
    for picture in pictures:
        left, top, right, bottom = picture.convert("L").point(lambda value: value > 128).getbbox()
        assert abs((right - left) - (bottom - top)) <= 1 and 0.7 < picture.width * picture.height / 128**2 < 1.3


def test_an_edit_pair_shares_one_crop_and_flip(pipe, tmp_path):
    make(tmp_path, {"a.png": photo(150, 100), "before/a.bmp": photo(150, 100), "style/a.png": photo(50, 90)})
    examples = stream(pipe, tmp_path, [tmp_path / "before", tmp_path / "style"], flip=True)
    drawn = [examples[number][0] for number in range(8)]
    assert all(own.image[0].tobytes() == own.target_image.tobytes() and own.image[1].size == (50, 90) for own in drawn)
    assert len({own.target_image.tobytes() for own in drawn}) == 2
    with pytest.raises(FileNotFoundError, match="no source image named b"):
        stream(pipe, make(tmp_path, {"b.png": None}), [tmp_path / "before", tmp_path / "style"])


def test_a_broken_picture_or_prompt_is_named_before_training(sensenova, tmp_path):
    make(tmp_path, {"a.png": photo(), "a.txt": "like <image>"})
    with pytest.raises(ValueError, match=r"a\.png.*placeholder"):
        check_records(sensenova, FolderReader(tmp_path).read().records, "")
    (tmp_path / "a.png").write_bytes((tmp_path / "a.png").read_bytes()[:200])
    with pytest.raises(ValueError, match=r"a\.png cannot be read"):
        check_records(sensenova, FolderReader(tmp_path).read().records, "")


def test_cached_latents_follow_the_picture_and_its_size(hunyuan, tmp_path):
    objective, calls = objective_of(hunyuan, ImageCache(tmp_path, "tiny")), []
    pictures = [photo(32, 32), photo(32, 32), photo(32, 32, seed=1), photo(32, 32).resize((48, 48))]
    expected = [objective_of(hunyuan).encode(picture) for picture in pictures]
    hunyuan.vae.encoder.register_forward_hook(lambda *_: calls.append(1))
    assert all(map(torch.equal, map(objective.encode, pictures), expected)) and len(calls) == 3
    for file in tmp_path.iterdir():
        file.write_bytes(b"damaged")
    assert torch.equal(objective.encode(pictures[0]), expected[0])
