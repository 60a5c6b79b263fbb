import json

import pytest
import torch
from diffusers import DiffusionPipeline
from huggingface_hub import constants, snapshot_download

from diffusers_unified.cli.main import main
from tests import tiny
from tests.marks import no_official_prompt, small_images
from tests.tiny import draw

pytestmark = small_images


@no_official_prompt
def test_a_publishers_repository(hub, folder, name, tmp_path):
    for extra in ("modeling.py", "adapters/fast.safetensors", "pytorch_model.bin"):
        (folder / extra).parent.mkdir(exist_ok=True)
        (folder / extra).write_text(extra, encoding="utf-8")
    hub.publish("maker/model", folder)
    options = {"cache_dir": tmp_path / "cache", "token": "secret", "revision": "main"}
    pipe = tiny.load("maker/model", **options)
    assert torch.equal(draw(pipe), draw(tiny.load(name)))
    assert sorted(set(hub.downloads) - {file.name for file in (tiny.CHECKPOINTS / name).iterdir()}) == []
    assert hub.tokens - {None} == {"Bearer secret"}

    hub.reset()
    assert torch.equal(draw(tiny.load("maker/model", local_files_only=True, **options)), draw(pipe))
    pipe.save_pretrained(tmp_path / "saved")
    assert "base_model: maker/model" in (tmp_path / "saved" / "README.md").read_text(encoding="utf-8")


@no_official_prompt
def test_a_saved_repository_through_both_loaders(hub, pipe, tmp_path):
    pipe.save_pretrained(tmp_path / "saved", max_shard_size="1MB", push_to_hub=True, repo_id="me/saved", token="secret")
    ours = tiny.load("me/saved", cache_dir=tmp_path / "ours")
    standard = DiffusionPipeline.from_pretrained("me/saved", cache_dir=tmp_path / "standard")
    assert torch.equal(draw(ours), draw(pipe))
    assert torch.equal(draw(standard), draw(pipe))


def test_a_bad_config_is_refused_before_the_weights_are_downloaded(hub, folder, tmp_path):
    tiny.edit_json(folder / "config.json", lambda config: config.update(quantization_config={"quant_method": "awq"}))
    hub.publish("maker/model", folder)
    with pytest.raises(ValueError, match="awq"):
        tiny.load("maker/model", cache_dir=tmp_path / "cache")
    assert "config.json" in hub.downloads
    assert not any(file.endswith(".safetensors") for file in hub.downloads)


@pytest.mark.parametrize("missing", ["nobody/nothing", "./no/such/folder"])
def test_a_name_that_leads_nowhere(hub, missing):
    with pytest.raises(OSError, match=missing):
        tiny.load(missing)


def test_the_advice_for_a_gated_repository_is_whole(hub):
    with pytest.raises(OSError, match=r"accept its terms.*hf auth login"):
        tiny.load("nobody/nothing")


def test_offline_with_a_cache_that_another_loader_filled(hub, tmp_path):
    folder = tiny.copy(tiny.SENSENOVA, tmp_path / "model")
    for extra in ("LICENSE.md", "results.json"):
        (folder / extra).write_text("{}", encoding="utf-8")
    hub.publish("maker/model", folder)
    cache = {"cache_dir": tmp_path / "cache"}
    snapshot = snapshot_download("maker/model", ignore_patterns=["LICENSE.md", "results.json"], **cache)
    hub.reset()
    assert torch.equal(draw(tiny.load("maker/model", local_files_only=True, **cache)), draw(tiny.load(folder)))

    (tmp_path / snapshot / "model-00005-of-00016.safetensors").unlink()
    with pytest.raises(OSError, match=r"model-00005-of-00016\.safetensors is missing"):
        tiny.load("maker/model", local_files_only=True, **cache)
    assert hub.requests == []


def test_offline_mode_with_a_cache_that_has_no_listing(tmp_path, monkeypatch):
    cached, commit = tmp_path / "models--maker--model", "0" * 40
    tiny.copy(tiny.SENSENOVA, cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(commit, encoding="utf-8")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert torch.equal(draw(tiny.load("maker/model", cache_dir=tmp_path)), draw(tiny.load(tiny.SENSENOVA)))


@pytest.fixture
def unsharded(tmp_path):
    folder = tiny.copy("sensenova-u1-dense", tmp_path / "model")
    tiny.rewrite_tensors(folder, lambda _: None)
    return folder


def test_an_unknown_dtype_in_a_remote_header_is_named(hub, unsharded, tmp_path):
    header = json.dumps({"scales": {"dtype": "F6_E3M2", "shape": [4], "data_offsets": [0, 4]}}).encode()
    (unsharded / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(4))
    hub.publish("maker/model", unsharded)
    with pytest.raises(OSError, match=r"model\.safetensors.*'scales' has the dtype 'F6_E3M2'"):
        tiny.load("maker/model", cache_dir=tmp_path / "cache", max_memory={"cpu": "1GB"})
    assert "model.safetensors" not in hub.downloads


@pytest.mark.parametrize("others", [(), ("SenseNova-U1.6-FP8.safetensors", "SenseNova-U1.6-INT8.safetensors")])
@no_official_prompt
def test_a_single_file_of_any_name_loads_by_id(hub, unsharded, tmp_path, others):
    expected = draw(tiny.load(unsharded))
    (unsharded / "model.safetensors").rename(unsharded / "SenseNova-U1.6-BF16.safetensors")
    for other in others:
        (unsharded / other).write_text("for another runtime", encoding="utf-8")
    repository = f"maker/native-{len(others)}"
    hub.publish(repository, unsharded)
    assert main(["plan", repository]) == 0
    assert main(["convert", repository, str(tmp_path / "converted")]) == 0
    assert torch.equal(draw(tiny.load(tmp_path / "converted")), expected)
    assert torch.equal(draw(tiny.load(repository)), expected)
    assert {file for file in hub.downloads if file.endswith(".safetensors")} == {"SenseNova-U1.6-BF16.safetensors"}
    assert torch.equal(draw(tiny.load(repository, local_files_only=True)), expected)
    assert torch.equal(draw(tiny.load(unsharded)), expected)


def test_several_single_files_are_named_and_none_is_downloaded(hub, unsharded, tmp_path):
    (unsharded / "model.safetensors").rename(unsharded / "first.safetensors")
    (unsharded / "second.safetensors").touch()
    hub.publish("maker/model", unsharded)
    with pytest.raises(OSError, match=r"first\.safetensors.*second\.safetensors"):
        tiny.load("maker/model", cache_dir=tmp_path / "cache")
    assert not any(file.endswith(".safetensors") for file in hub.downloads)
