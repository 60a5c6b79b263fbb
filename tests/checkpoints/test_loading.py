import json
import random
import shutil

import pytest
import torch
from diffusers import FlowMatchHeunDiscreteScheduler

from diffusers_unified import HunyuanImage3Pipeline, SenseNovaU1Pipeline, UnifiedPipeline
from diffusers_unified.checkpoints.header import CheckpointError, StoredTensor, read_header
from tests import tiny
from tests.marks import small_images
from tests.peak_memory import peak_bytes
from tests.tiny import draw


def snapshot(folder):
    return {file: file.stat().st_mtime_ns for file in [folder, *folder.rglob("*")]}


@small_images
def test_an_odd_read_only_folder_of_links_under_the_home_folder(name, tmp_path, monkeypatch):
    folder = tmp_path / "flux v1.5 模型"
    folder.mkdir()
    for file in (tiny.CHECKPOINTS / name).iterdir():
        (folder / file.name).symlink_to(file)
    for module in ("configuration_neo_chat", "modeling_neo_chat", "configuration_hunyuan_image_3"):
        (folder / f"{module}.py").write_text("raise SystemExit('remote code ran')", encoding="utf-8")
    folder.chmod(0o555)
    before = snapshot(folder)
    monkeypatch.setenv("HOME", str(tmp_path))
    pipe = tiny.load(f"~/{folder.name}")
    assert type(pipe) is (SenseNovaU1Pipeline if name == tiny.SENSENOVA else HunyuanImage3Pipeline)
    assert torch.equal(draw(pipe), draw(tiny.load(name)))
    assert snapshot(folder) == before


def test_all_bad_files_are_listed_before_any_weight_is_read(folder, monkeypatch):
    missing, cut, pointer, junk, *_ = sorted(folder.glob("*.safetensors"))
    missing.unlink()
    cut.write_bytes(cut.read_bytes()[:-1])
    pointer.write_text("version https://git-lfs.github.com/spec/v1\n", encoding="utf-8")
    junk.write_text("<html>Please log in</html>", encoding="utf-8")
    monkeypatch.delattr(StoredTensor, "read")
    with pytest.raises(OSError, match="hf download") as caught:
        tiny.load(folder)
    faults = {missing: "missing", cut: "truncated", pointer: "a Git LFS pointer", junk: "not a safetensors"}
    assert all(f"{file.name} is {fault}" in str(caught.value) for file, fault in faults.items())


@pytest.mark.parametrize("file", ["model.safetensors.index.json", "config.json", "vocab.json"])
def test_a_missing_or_broken_small_file_is_named(folder, file):
    path = folder / (file if (folder / file).exists() else "tokenizer.json")
    path.write_text('{"cut', encoding="utf-8")
    with pytest.raises(ValueError, match=f"{path.name}|tokenizer files"):
        tiny.load(folder)
    path.unlink()
    with pytest.raises(OSError, match=path.name):
        tiny.load(folder)


@pytest.mark.parametrize("target", ["../outside.safetensors", "/etc/passwd", "C:\\x.safetensors", ""])
def test_an_index_cannot_point_outside_its_folder(folder, target):
    tiny.edit_json(folder / "model.safetensors.index.json", lambda index: index["weight_map"].update(x=target))
    with pytest.raises(OSError, match="not a file inside"):
        tiny.load(folder)


@small_images
def test_one_unsharded_file_is_read_a_tensor_at_a_time(folder, name):
    tiny.rewrite_tensors(folder, lambda tensors: None)
    loaded = []
    peak = peak_bytes(lambda: loaded.append(tiny.load(folder)))
    weights = [
        w.nbytes for m in loaded[0].components.values() if isinstance(m, torch.nn.Module) for w in m.parameters()
    ]
    assert peak <= sum(weights) + max(weights)
    assert torch.equal(draw(loaded[0]), draw(tiny.load(name)))


def test_missing_surplus_and_misshapen_tensors_are_counted(folder):
    def damage(tensors):
        first, second, third, *_ = (name for name in tensors if "o_proj" in name or "input_layernorm" in name)
        del tensors[first], tensors[second]
        tensors.update({third: tensors[third][:1].clone(), "stray.weight": torch.zeros(1)})

    tiny.rewrite_tensors(folder, damage)
    with pytest.raises(ValueError, match=r"2 missing \(.*1 unexpected \(stray.weight\); 1 misshapen"):
        tiny.load(folder)


def cast(dtype):
    return lambda tensors: tensors.update({name: t.to(dtype) for name, t in tensors.items() if "down_proj" in name})


@pytest.mark.parametrize(
    ("repack", "message"),
    [
        (cast(torch.float8_e4m3fn), "FP8"),
        (cast(torch.int8), "INT8"),
        (lambda tensors: tensors.update({"x.weight.quant_state.bitsandbytes__fp4": torch.zeros(1)}), "FP4"),
        (lambda tensors: tensors.pop(next(name for name in tensors if "lm_head" in name)), "text head removed"),
    ],
)
def test_a_repack_is_named_and_refused(folder, repack, message):
    tiny.rewrite_tensors(folder, repack)
    with pytest.raises(ValueError, match=f"{message}.*original"):
        tiny.load(folder)


def test_a_repack_is_refused_by_its_config(folder):
    tiny.edit_json(folder / "config.json", lambda config: config.update(quantization_config={"quant_method": "awq"}))
    with pytest.raises(ValueError, match="awq"):
        tiny.load(folder)


@pytest.mark.parametrize(("file", "message"), [("model.gguf", "GGUF"), ("pytorch_model.bin", "pickle")])
def test_other_file_formats_are_named_and_refused(folder, file, message):
    for old in list(folder.glob("*.safetensors*")):
        old.unlink()
    (folder / file).write_bytes(b"x")
    for path in (folder, folder / file):
        with pytest.raises(ValueError, match=message):
            tiny.load(path)


def test_another_kind_of_model_is_refused(folder, name):
    with pytest.raises(ValueError, match="Load it with UnifiedPipeline"):
        (SenseNovaU1Pipeline if name == tiny.HUNYUAN else HunyuanImage3Pipeline).from_pretrained(folder)
    tiny.edit_json(folder / "config.json", lambda config: config.update(model_type="llama"))
    with pytest.raises(ValueError, match=r"'llama'.*neo_chat"):
        tiny.load(folder)


def test_loader_arguments(name):
    path, scheduler = tiny.CHECKPOINTS / name, FlowMatchHeunDiscreteScheduler()
    pipe = UnifiedPipeline.from_pretrained(path, torch_dtype=torch.float16, scheduler=scheduler, system_prompt="Hi")
    assert (pipe.transformer.dtype, pipe.scheduler, pipe.config.system_prompt) == (torch.float16, scheduler, "Hi")
    assert tiny.load(name, transformer=pipe.transformer).transformer is pipe.transformer
    for options in ({"dtpye": "float16"}, {"dtype": torch.int8}, {"device_map": "gpu"}):
        with pytest.raises((TypeError, ValueError), match=r"dtpye|dtype|'gpu'"):
            tiny.load(name, **options)


def test_no_model_has_a_buffer_that_loading_could_leave_unset(pipe):
    models = [part for part in pipe.components.values() if isinstance(part, torch.nn.Module)]
    assert [name for model in models for name, _ in model.named_buffers()] == []


def test_a_damaged_header_gives_only_clear_errors(tmp_path):
    path = tmp_path / "shard.safetensors"
    shutil.copy(tiny.CHECKPOINTS / tiny.SENSENOVA / "model-00001-of-00016.safetensors", path)
    original, rng, refused = path.read_bytes(), random.Random(0), 0
    header_end = 8 + int.from_bytes(original[:8], "little")
    assert json.loads(original[8:header_end])
    for _ in range(300):
        damaged = bytearray(original)
        damaged[rng.randrange(header_end)] = rng.choice(b'-9.e"[]{},\0\xff')
        path.write_bytes(damaged)
        try:
            assert all(tensor.read().shape == tensor.shape for tensor in read_header(path).values())
        except CheckpointError:
            refused += 1
    assert refused > 100
