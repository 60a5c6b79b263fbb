import hashlib
import re
from pathlib import Path

import pytest
import torch
from PIL import Image

from builtin_model.checker import read_scene
from diffusers_unified import UnifiedPipeline
from diffusers_unified.checkpoints import scanning
from diffusers_unified.checkpoints.header import read_header
from diffusers_unified.cli.main import main
from diffusers_unified.memory.reading import Reader
from diffusers_unified.tools.check import QUESTION, Checkup
from tests import tiny

STAGES = ("files", "weights", "layer", "load", "generate", "answer")
ALL_OK = dict.fromkeys(STAGES, "ok")
NOT_LOADED = dict.fromkeys(STAGES[2:], "skipped")


@pytest.fixture
def check(capsys):
    """Returns the verdict of each stage, and the report."""

    def check(*arguments):
        status = main(["check", "--size", "32x32", "--dtype", "float32", *map(str, arguments)])
        report = capsys.readouterr().out
        verdicts = dict(re.findall(r"^([a-z]+) +(ok|FAILED|skipped) ", report, re.MULTILINE))
        assert tuple(verdicts) == STAGES
        assert status == int("FAILED" in verdicts.values())
        return verdicts, report

    return check


@pytest.fixture
def dense(tmp_path):
    return tiny.copy("sensenova-u1-dense", tmp_path / "checkpoint")


def fill(folder, part, value):
    def change(tensors):
        for tensor in (tensor for name, tensor in tensors.items() if part in name):
            tensor.fill_(value)

    tiny.rewrite_tensors(folder, change)


def test_the_built_in_model(check, tmp_path):
    verdicts, report = check("--size", "64x64", "-o", tmp_path / "a.png")
    assert verdicts == ALL_OK
    assert f"torch {torch.__version__}" in report
    assert [shape.colour for shape in read_scene(Image.open(tmp_path / "a.png")).shapes] == ["red"]


def test_each_family_passes_in_bfloat16_and_little_memory(check, name):
    verdicts, report = check(tiny.CHECKPOINTS / name, "--dtype", "bfloat16", "--max-memory", "140KB")
    assert verdicts == ALL_OK, report
    held, whole = re.search(r"with (.+) of the first layer's (.+) resident", report).groups()
    assert held != whole
    assert "streamed nothing" not in report


def test_flux_and_a_quantised_folder(check, flux, tmp_path):
    assert check(flux)[0] == ALL_OK | {"answer": "skipped"}
    UnifiedPipeline.from_pretrained(quantization_config="int4").save_pretrained(tmp_path / "small")
    assert check(tmp_path / "small")[0] == ALL_OK


def test_a_truncated_shard_fails_the_files_and_the_others_are_still_read(check, tmp_path):
    first, second, *_ = sorted(tiny.copy(tiny.HUNYUAN, tmp_path / "model").glob("*.safetensors"))
    first.write_bytes(first.read_bytes()[:-1])
    second.write_bytes(second.read_bytes()[:-4] + b"\xff" * 4)
    verdicts, report = check(tmp_path / "model")
    assert verdicts == {"files": "FAILED", "weights": "FAILED"} | NOT_LOADED
    assert f"{first.name} is truncated" in report
    assert f"{second.name} has 1 tensor(s) with NaN" in report


@pytest.mark.parametrize(
    ("part", "value", "failing"),
    [
        ("vision_model.embeddings.patch_embedding.weight", float("inf"), ["weights"]),
        ("layers.0.self_attn.o_proj_mot_gen", float("nan"), ["weights", "layer", "generate"]),
        ("layers.1.self_attn.o_proj_mot_gen", float("nan"), ["weights", "generate"]),
        ("lm_head", float("nan"), ["weights", "answer"]),
        ("fm_head", 0, ["generate"]),
    ],
)
def test_damaged_weights_fail_the_stages_that_use_them(check, dense, part, value, failing):
    fill(dense, part, value)
    verdicts, report = check(dense)
    assert verdicts == ALL_OK | dict.fromkeys(failing, "FAILED"), report
    assert f"FAILED: {', '.join(failing)}\n" in report
    assert part in report


def test_an_empty_answer_fails(check, dense):
    pipe = tiny.load(dense)
    (first,) = pipe.generate_text(QUESTION, max_new_tokens=1).token_ids[0]

    def end_at_once(tensors):
        head = tensors["language_model.lm_head.weight"]
        head[pipe.tokenizer.convert_tokens_to_ids("<|im_end|>")] = 2 * head[first]

    tiny.rewrite_tensors(dense, end_at_once)
    verdicts, report = check(dense)
    assert verdicts == ALL_OK | {"answer": "FAILED"}
    assert "is empty" in report


def test_a_fault_in_streamed_reads_fails_the_layer(check, dense, monkeypatch):
    read = Reader.fill

    def misread(self, unit, buffer):
        weights = read(self, unit, buffer)
        if "layers.0.mlp_mot_gen.down_proj" in unit.module:
            weights[0][0] = 0
        return weights

    monkeypatch.setattr(Reader, "fill", misread)
    verdicts, report = check(dense)
    assert verdicts == ALL_OK | {"layer": "FAILED"}
    assert "streamed differs from resident" in report


def test_too_little_memory_fails_the_load(check, dense):
    verdicts, report = check(dense, "--max-memory", "1KB")
    assert verdicts == ALL_OK | NOT_LOADED | {"load": "FAILED"}
    assert "needs at least" in report


def test_one_flipped_bit_in_the_hubs_cache_fails_its_checksum(check, tmp_path):
    folder = tiny.copy("sensenova-u1-dense", tmp_path / "models--a--b" / "snapshots" / "0")
    (blobs := tmp_path / "models--a--b" / "blobs").mkdir()
    file = min(folder.glob("*.safetensors"))
    blob = file.rename(blobs / hashlib.sha256(data := file.read_bytes()).hexdigest())
    file.symlink_to(Path("../../blobs") / blob.name)
    verdicts, report = check(folder)
    assert verdicts == ALL_OK and "1 of " in report
    blob.write_bytes(data[:-4] + bytes([data[-4] ^ 1]) + data[-3:])
    verdicts, report = check(folder)
    assert verdicts == ALL_OK | {"weights": "FAILED"} and "does not match the Hub's checksum" in report


def test_a_hole_is_found_in_a_tensor_that_is_read_in_stretches(dense, monkeypatch):
    monkeypatch.setattr(scanning, "_CHUNK_BYTES", 256)
    file, reads = min(dense.glob("*.safetensors")), []
    name, stored = max(read_header(file).items(), key=lambda entry: entry[1].nbytes)
    with file.open("r+b") as stream:
        stream.seek(stored.offset + 100)
        stream.write(bytes(512))
    assert scanning.scan(file, reads.append).blank == [name]
    assert (max(reads), sum(reads)) == (256, file.stat().st_size)


def test_a_hub_id(check, hub):
    assert check("maker/model")[0] == {"files": "FAILED", "weights": "skipped"} | NOT_LOADED
    hub.publish("maker/model", tiny.CHECKPOINTS / "sensenova-u1-dense")
    assert check("maker/model")[0] == ALL_OK


def test_the_report_has_no_token_or_home_path_even_after_a_fault_of_ours(check, tmp_path, monkeypatch):
    home = tmp_path / "ada lovelace"
    folder = tiny.copy("sensenova-u1-dense", home / "models" / "u1")
    for variable, value in {"HOME": home, "USERPROFILE": home, "HF_TOKEN": "sesame"}.items():
        monkeypatch.setenv(variable, str(value))
    leaks = [folder / "a", home / "b", "sesame", "hf_" + "x" * 34, "http://ada:pw@127.0.0.1/c?key=ada", "/home/ada/d"]

    def layer(_):
        raise KeyError(" ".join(map(str, leaks)))

    monkeypatch.setattr(Checkup, "layer", layer)
    verdicts, report = check(folder)
    assert verdicts == ALL_OK | {"layer": "FAILED"}
    assert "KeyError: '<model>/a ~/b <token> <token> http://127.0.0.1/c ~/d'" in report
    assert "at cli/test_check.py" in report
    assert not re.search(f"ada|sesame|{re.escape(str(tmp_path))}|{re.escape(str(tiny.ROOT))}", report)
