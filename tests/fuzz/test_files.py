"""Safetensors headers, indexes, adapters, training folders and PNG records."""

import json
import os
import zlib

import pytest
import torch
from PIL.PngImagePlugin import PngInfo
from safetensors.torch import save, save_file
from torch import nn

from diffusers_unified.checkpoints.folder import list_tensors
from diffusers_unified.checkpoints.header import read_header
from diffusers_unified.checkpoints.hub import Repository
from diffusers_unified.cli.image_files import RECORD_KEY, recorded_seed, save_image
from diffusers_unified.engine.image_input import load_image
from diffusers_unified.lora.dialects import parse_adapter
from diffusers_unified.lora.files import AdapterFile, read_adapter
from diffusers_unified.lora.updates import moved
from diffusers_unified.training.folders import FolderReader
from tests import tiny
from tests.fuzz.harness import TEXTS, damaged_bytes, damaged_file, fuzz

LAYER = "model.layers.10.self_attn.o_proj_mot_gen"
TARGETS = {LAYER: nn.Linear(4, 6), "head.conv": nn.Conv2d(3, 5, 3)}
PAIRS = {
    f"{LAYER}.lora_A.weight": torch.ones(2, 4),
    f"{LAYER}.lora_B.weight": torch.ones(6, 2),
    "lora_unet_head_conv.lora_down.weight": torch.ones(1, 3, 3, 3),
    "lora_unet_head_conv.lora_up.weight": torch.ones(5, 1, 1, 1),
    "lora_unet_head_conv.alpha": torch.tensor(3),
}


def with_damaged_header(rng, data):
    end = 8 + int.from_bytes(data[:8], "little")
    if rng.random() < 0.15:
        return damaged_bytes(rng, data)
    header = damaged_file(rng, json.loads(data[8:end]))
    return len(header).to_bytes(8, "little") + header + data[end:]


def test_a_header(tmp_path):
    good = save({"a": torch.ones(2, 3), "b": torch.ones(0, 4), "c": torch.tensor(1, dtype=torch.int8)}, {"k": "v"})

    def case(rng):
        size = (tmp_path / "model.safetensors").write_bytes(with_damaged_header(rng, good))
        assert sum(stored.read().nbytes for stored in list_tensors(tmp_path).values()) < size

    fuzz(case, 500)


def test_an_index_reads_nothing_outside_its_folder(tmp_path):
    (folder := tmp_path / "model" / "inner").mkdir(parents=True)
    folder, outside = folder.parent, tmp_path / "a.safetensors"
    for file in (outside, folder / "a.safetensors", folder / "inner" / "a.safetensors"):
        save_file({"a": torch.ones(1), "b": torch.ones(1)}, file)
    (folder / "link").symlink_to(tmp_path)
    (folder / "loop").symlink_to("loop")
    os.mkfifo(folder / "pipe.safetensors")
    steps = ["..", ".", "", "link", "loop", "inner", "model", "~", "*", "a.safetensors", "..\\", "C:", str(tmp_path)]

    def case(rng):
        way = [
            *rng.choices(steps, k=rng.randrange(4)),
            rng.choice(["a.safetensors"] * 20 + ["pipe.safetensors", *TEXTS]),
        ]
        index = {"metadata": {"total_size": 8}, "weight_map": {"a": "a.safetensors", "b": "/".join(way)}}
        data = damaged_file(rng, index) if rng.random() < 0.4 else json.dumps(index).encode()
        (folder / "model.safetensors.index.json").write_bytes(data)
        opened = []
        try:
            list_tensors(folder, lambda file: opened.append(file) or read_header(file))
        finally:
            assert all(os.path.realpath(file).startswith(os.path.realpath(folder)) for file in opened)

    fuzz(case, 500)


def test_adapter_keys_and_tensors():
    shapes = [(), (0,), (1,), (0, 4), (2, 4), (6, 2), (4, 2), (2, 4, 1), (1, 3, 3, 3)]

    def case(rng):
        tensors = dict(PAIRS)
        tensor = tensors.pop(key := rng.choice(list(tensors)))
        if rng.random() < 0.6:
            prefix = rng.choice(["", "", "transformer.", "base_model.model." * 2000, "lora_unet_", *TEXTS])
            key = prefix + (damaged_bytes(rng, key.encode()).decode("latin-1") if rng.random() < 0.6 else key)
        else:
            dtype = rng.choice([torch.float32, torch.float64, torch.bool, torch.int8, torch.float8_e4m3fn])
            value = rng.choice([0, 1, float("nan"), 1e300])
            tensor = torch.full(rng.choice([*shapes, tensor.shape]), value, dtype=torch.float64).to(dtype)
        check_updates(AdapterFile({**tensors, key: tensor}, {}, "style"))

    fuzz(case, 500)


def test_the_tensors_of_lycoris_and_dora():
    layers = [
        {"lokr_w1": (2, 2), "lokr_w2_a": (3, 1), "lokr_w2_b": (1, 2), "dora_scale": (1, 4), "alpha": ()},
        {"lokr_w1_a": (2, 1), "lokr_w1_b": (1, 2), "lokr_w2": (3, 2), "diff_b": (6,)},
        {"hada_w1_a": (6, 2), "hada_w1_b": (2, 4), "hada_w2_a": (6, 2), "hada_w2_b": (2, 4), "bias": (6,)},
    ]
    roles = ["hada_t1", "lokr_t2", "lora_mid.weight", "diff", "weight", *layers[0], *layers[1], *layers[2]]

    def case(rng):
        shapes = dict(rng.choice(layers))
        shapes[rng.choice(roles)] = rng.choices([0, 1, 2, 3, 4, 6], k=rng.randrange(5))
        if rng.random() < 0.3:
            del shapes[rng.choice(list(shapes))]
        check_updates(
            AdapterFile({f"{LAYER}.{role}": torch.ones(shape) for role, shape in shapes.items()}, {}, "style")
        )

    fuzz(case, 500)


def check_updates(adapter):
    for name, update in parse_adapter(adapter, TARGETS).items():
        if update.delta is not None:
            assert update.delta.shape == moved(update.delta, "cpu", torch.float32).dense().shape
            assert update.delta.shape == TARGETS[name].weight.shape
        assert update.plain_lora is None or torch.tensor(update.plain_lora.scale).isfinite()


@pytest.mark.parametrize("place", ["beside", "inside", "header"])
def test_an_adapters_file_and_config(tmp_path, place):
    patterns = ["o_proj_mot_gen", r"layers\.\d+\..*", "(.*)*x", "(.|.)+x", ".*" * 12 + "x", "(.?){99}x", "[", "(?i)x"]

    def case(rng):
        config = {"r": 2, "lora_alpha": 4, "use_rslora": False, "alpha_pattern": {rng.choice(patterns): 8}}
        text = json.dumps(config).encode() if place == "header" else damaged_file(rng, config)
        if place == "beside":
            (tmp_path / "adapter_config.json").write_bytes(text)
        data = save(PAIRS, {"lora_adapter_metadata": text.decode("latin-1"), "diffusers_unified_format_version": "1"})
        (tmp_path / "style.safetensors").write_bytes(with_damaged_header(rng, data) if place == "header" else data)
        check_updates(read_adapter(Repository(tmp_path), None))

    fuzz(case, 200)


ROWS = [
    {"file_name": "a.png", "text": 'a "red", fox', "source_file_names": ["b.png"]},
    {"file_name": "b.png", "question": "what?", "answer": "月"},
]


@pytest.mark.parametrize(
    ("file", "good"),
    [
        ("a.txt", "a red fox\r\nin snow".encode("utf-16")),
        ("a.txt", "a café, 月\n".encode()),
        ("metadata.csv", b'file_name,text,answer\r\na.png,"a ""red"",\nfox",\r\nb.png,what?,this\r\n'),
        ("metadata.jsonl", "\n".join(map(json.dumps, ROWS)).encode()),
    ],
    ids=["utf-16", "caption", "csv", "jsonl"],
)
def test_captions_and_metadata(tmp_path, file, good):
    for name in ("a.png", "b.png"):
        (tmp_path / name).touch()
    (tmp_path / "b.txt").write_text("a dog", encoding="utf-8")

    def case(rng):
        by_value = file.endswith("jsonl") and rng.random() < 0.6
        (tmp_path / file).write_bytes(damaged_file(rng, ROWS) if by_value else damaged_bytes(rng, good))
        for record in FolderReader(tmp_path, trigger="tok").read().records:
            assert record.prompt and isinstance(record.prompt, str) and isinstance(record.answer, str | None)
            assert all(path.is_file() for path in (record.image, *record.sources) if path)

    fuzz(case, 200)


def test_a_png_and_its_record(tmp_path):
    record, picture, file = {"seed": 7, "prompt": "a fox"}, tiny.photo(4, 4), tmp_path / "a.png"
    save_image(picture, file, record)
    good = file.read_bytes()
    assert recorded_seed(str(file)) == 7

    def case(rng):
        if (kind := rng.random()) < 0.4:
            (info := PngInfo()).add_itxt(RECORD_KEY, damaged_file(rng, record).decode("latin-1"), zip=kind < 0.2)
            picture.save(file, pnginfo=info)
        elif kind < 0.6:  # another size or colour type, under a right checksum
            head = bytearray(good[12:29])
            head[rng.randrange(4, 17)] = rng.choice([0, 1, 3, 16, 255])
            file.write_bytes(good[:12] + head + zlib.crc32(head).to_bytes(4, "big") + good[33:])
        else:
            file.write_bytes(damaged_bytes(rng, good))
        assert isinstance(recorded_seed(str(file)), int | None)
        assert load_image(file).mode == "RGB"

    fuzz(case, 250)
