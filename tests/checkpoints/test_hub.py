import pytest
import torch
from diffusers import DiffusionPipeline

from tests import tiny
from tests.tiny import draw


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
