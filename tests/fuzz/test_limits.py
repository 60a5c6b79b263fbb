"""Each limit of docs/limits.md is refused from a length or a header, before the work that it would cost."""

import os
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile
from safetensors.torch import save_file

from diffusers_unified.checkpoints import header, settings, text
from diffusers_unified.checkpoints.folder import list_tensors
from diffusers_unified.cli import batch
from diffusers_unified.cli.webui import forms, jobs, studio
from diffusers_unified.engine import limits
from diffusers_unified.engine.image_input import load_image
from diffusers_unified.engine.text_codec import TextCodec
from diffusers_unified.memory.budget import parse_device
from diffusers_unified.models import config
from diffusers_unified.training import folders
from tests import tiny
from tests.fuzz.harness import capped
from tests.marks import small_images


def sparse(file, size, opening=b""):
    file.write_bytes(opening)
    os.truncate(file, size)
    return file


def test_the_page_states_the_limits_in_force():
    stated = (tiny.ROOT / "docs" / "limits.md").read_text(encoding="utf-8")
    modules = (limits, header, text, config, folders, batch, forms, jobs, studio)
    values = [value for module in modules for name, value in vars(module).items() if name.startswith("MAX_")]
    numbers = [settings.MAX_JSON_BYTES, *limits.MAX_COUNTS.values(), *(own for own in values if type(own) is int)]
    assert [number for number in numbers if f" {number:,} " not in stated] == []


@pytest.mark.parametrize(
    "options", [{"height": 8192, "width": 8256}, {"width": 10**400}, {"num_inference_steps": 10**9}]
)
@small_images
def test_a_call_that_asks_too_much(sensenova, options):
    with tiny.recorded(sensenova.transformer) as passes, capped(), pytest.raises(ValueError, match="over the limit"):
        tiny.call(sensenova, **options)
    assert not passes


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [11_000, 60_000])
def test_a_huge_picture_is_refused_by_its_header(tmp_path, side, monkeypatch):
    tiny.photo(4, 4).save(file := tmp_path / "a.png")
    data = file.read_bytes()
    head = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    file.write_bytes(data[:12] + head + struct.pack(">I", zlib.crc32(head)) + data[33:])
    monkeypatch.delattr(ImageFile.ImageFile, "load")
    for source in (file, np.broadcast_to(np.uint8(0), (side, side, 3))):
        with capped(), pytest.raises(ValueError, match="over the limit of 120,000,000 pixels"):
            load_image(source)


def test_postscript_is_not_run(tmp_path):
    Image.new("RGB", (4, 4)).save(tmp_path / "a.png", "EPS")
    with pytest.raises(ValueError, match="PostScript"):
        load_image(tmp_path / "a.png")


def test_huge_files_are_refused_unread(tmp_path):
    size, _ = 4 * 2**30, (tmp_path / "a.png").touch()
    with capped():
        with pytest.raises(OSError, match="over the limit of 100,000,000 bytes"):
            header.read_header(sparse(tmp_path / "a.safetensors", size, (size - 8).to_bytes(8, "little")))
        with pytest.raises(ValueError, match="at most 100,000,000 bytes"):
            settings.read_json(sparse(tmp_path / "config.json", size))
        sparse(tmp_path / "a.txt", 2**29)
        with pytest.raises(ValueError, match=r"a\.txt is larger than the limit of 2,000,000"):
            folders.FolderReader(tmp_path).read()


def test_tensors_may_not_share_their_bytes(tmp_path):
    save_file({"a": torch.ones(1), "b": torch.ones(1)}, file := tmp_path / "a.safetensors")
    file.write_bytes(file.read_bytes().replace(b"[4,8]", b"[0,4]"))
    with pytest.raises(OSError, match="overlap"):
        header.read_header(file)


def test_an_index_follows_links_to_files_as_in_the_hubs_cache_but_not_to_folders(tmp_path):
    (snapshot := tmp_path / "snapshots" / "0").mkdir(parents=True)
    (blobs := tmp_path / "blobs").mkdir()
    save_file({"a": torch.ones(1)}, blobs / "1.safetensors")
    (snapshot / "a.safetensors").symlink_to("../../blobs/1.safetensors")
    (snapshot / "model.safetensors.index.json").symlink_to("../../blobs/2")
    (snapshot / "out").symlink_to("../../blobs")
    (blobs / "2").write_text('{"weight_map": {"a": "a.safetensors"}}', encoding="utf-8")
    assert list_tensors(snapshot)["a"].read().tolist() == [1]
    (blobs / "2").write_text('{"weight_map": {"a": "out/1.safetensors"}}', encoding="utf-8")
    with pytest.raises(OSError, match="not a file inside"):
        list_tensors(snapshot)


@pytest.mark.parametrize("name", [256, "256", "cuda:256"])
def test_a_gpus_number_does_not_wrap_round(name):
    with pytest.raises(ValueError, match="not a device"):
        parse_device(name)


@pytest.mark.parametrize("shape", ["prompt", "messages", "system_prompt"])
def test_a_huge_prompt_is_refused_before_it_is_tokenised(sensenova, shape, monkeypatch):
    half = "a " * (limits.MAX_PROMPT_CHARACTERS // 4 + 1)
    given = {"prompt": [{"role": "user", "content": half}] * 2} if shape == "messages" else {shape: half * 2}
    monkeypatch.delattr(TextCodec, "encode")
    with pytest.raises(ValueError, match="characters, over the limit"):
        tiny.ask(sensenova, **given)


def test_flux_has_the_same_limits(flux):
    pipe = tiny.load(flux)
    for prompt, side in (("a fox", 8208), ("a" * (limits.MAX_PROMPT_CHARACTERS + 1), 16)):
        with capped(), pytest.raises(ValueError, match="over the limit"):
            pipe(prompt, height=side, width=side)
