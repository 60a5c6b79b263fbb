import json
import runpy

import pytest
import torch
from diffusers import DiffusionPipeline
from huggingface_hub import ModelCard
from safetensors.torch import load_file

from diffusers_unified import UnifiedPipeline
from diffusers_unified.checkpoints.hub import Repository
from diffusers_unified.pipelines import saving
from diffusers_unified.tools.convert import convert_checkpoint
from tests import tiny
from tests.marks import no_official_prompt, small_images
from tests.peak_memory import peak_bytes
from tests.tiny import draw


def contents(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@no_official_prompt
def test_the_folder_is_ordinary_and_names_only_public_classes(pipe, name, tmp_path):
    pipe.transformer = pipe.transformer  # diffusers records the class again on assignment
    pipe.save_pretrained(tmp_path)
    index = json.loads((tmp_path / "model_index.json").read_text(encoding="utf-8"))
    libraries = {value[0] for value in index.values() if isinstance(value, list)}
    assert libraries == {"diffusers", "transformers", "diffusers_unified"}
    assert index["format_version"] == 1
    assert not any(str(tiny.CHECKPOINTS).encode() in data for data in contents(tmp_path).values())
    torch.testing.assert_close(load_file(tmp_path / "transformer" / "model.safetensors"), pipe.transformer.state_dict())

    card = ModelCard.load(tmp_path / "README.md")
    assert "import diffusers_unified" in card.text
    assert ("European Union, the United Kingdom or South Korea" in card.text) == (name == tiny.HUNYUAN)


@no_official_prompt
@small_images
def test_saving_again_replaces_the_weights_and_keeps_other_files(pipe, tmp_path):
    pipe.save_pretrained(tmp_path, max_shard_size="200KB")
    (tmp_path / "README.md").write_text("my notes", encoding="utf-8")
    pipe.transformer.get_input_embeddings().weight.data.neg_()
    pipe.save_pretrained(tmp_path)
    assert torch.equal(draw(tiny.load(tmp_path)), draw(pipe))
    assert (tmp_path / "README.md").read_text(encoding="utf-8") == "my notes"
    assert not [*tmp_path.glob(".*"), *tmp_path.glob("*/*-of-*")]


@no_official_prompt
def test_a_failed_save_loses_nothing(pipe, tmp_path, monkeypatch):
    pipe.save_pretrained(tmp_path / "old")
    before = contents(tmp_path)

    def full_disk(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(saving, "model_card", full_disk)
    monkeypatch.setattr(pipe.scheduler, "save_pretrained", full_disk)
    for target in ("old", "new"):
        with pytest.raises(OSError, match="No space"):
            pipe.save_pretrained(tmp_path / target)
    assert contents(tmp_path) == before
    assert [entry.name for entry in tmp_path.iterdir()] == ["old"]


def test_nothing_is_written_into_a_publishers_folder(folder):
    before = contents(folder)
    with pytest.raises(ValueError, match="another checkpoint"):
        tiny.load(folder).save_pretrained(folder)
    with pytest.raises(ValueError, match="inside the checkpoint"):
        convert_checkpoint(Repository(folder), folder / "converted")
    assert contents(folder) == before


@pytest.mark.parametrize("loader", [UnifiedPipeline, DiffusionPipeline])
@no_official_prompt
def test_a_later_format_is_refused(sensenova, tmp_path, loader):
    sensenova.save_pretrained(tmp_path)
    tiny.edit_json(tmp_path / "model_index.json", lambda index: index.update(format_version=99))
    with pytest.raises(ValueError, match=r"format 99.*Upgrade"):
        loader.from_pretrained(tmp_path)


@no_official_prompt
def test_a_folder_cannot_choose_what_is_imported(sensenova, tmp_path):
    sensenova.save_pretrained(tmp_path)
    tiny.edit_json(tmp_path / "model_index.json", lambda index: index.update(tokenizer=["subprocess", "Popen"]))
    with pytest.raises(ValueError, match="not a known component"):
        tiny.load(tmp_path)


@no_official_prompt
def test_the_standard_loader_checks_the_files_and_passes_the_dtype(pipe, tmp_path):
    pipe.save_pretrained(tmp_path)
    assert (
        DiffusionPipeline.from_pretrained(tmp_path, dtype=torch.float16, device_map="cpu").transformer.dtype
        == torch.float16
    )
    tiny.rewrite_tensors(tmp_path / "transformer", lambda tensors: tensors.popitem())
    with pytest.raises(ValueError, match="1 missing"):
        DiffusionPipeline.from_pretrained(tmp_path)


@no_official_prompt
def test_an_offloaded_pipeline_saves_its_real_weights(pipe, tmp_path):
    pipe.save_pretrained(tmp_path / "resident")
    pipe.enable_sequential_cpu_offload(device="cpu")
    pipe.save_pretrained(tmp_path / "offloaded")
    assert contents(tmp_path / "offloaded") == contents(tmp_path / "resident")


@no_official_prompt
def test_converting_gives_the_same_folder_with_one_tensor_in_memory(name, tmp_path):
    pipe = UnifiedPipeline.from_pretrained(tiny.CHECKPOINTS / name)
    pipe.save_pretrained(tmp_path / "saved", max_shard_size="1MB")
    peak = peak_bytes(
        lambda: convert_checkpoint(Repository(tiny.CHECKPOINTS / name), tmp_path / "made", shard_size="1MB")
    )
    assert contents(tmp_path / "made") == contents(tmp_path / "saved")
    assert peak <= 3 * max(w.nbytes for model in saving.models_of(pipe).values() for w in model.parameters())


@small_images
@no_official_prompt
def test_the_conversion_script(tmp_path, monkeypatch, capsys):
    source = tiny.CHECKPOINTS / "hunyuan-image-3-distil"
    script = str(tiny.ROOT / "scripts" / "convert" / "to_diffusers.py")
    monkeypatch.setattr("sys.argv", [script, str(source), str(tmp_path / "out"), "--dtype", "float32"])
    with pytest.raises(SystemExit, match=r"^0$"):
        runpy.run_path(script, run_name="__main__")
    assert capsys.readouterr().out == f"{tmp_path / 'out'}\n"
    assert torch.equal(draw(tiny.load(tmp_path / "out", dtype=None)), draw(tiny.load(source)))


def test_a_strangers_folder_with_a_components_name_is_not_replaced(pipe, tmp_path):
    (tmp_path / "tokenizer").mkdir()
    (tmp_path / "tokenizer" / "mine.txt").write_text("mine", encoding="utf-8")
    with pytest.raises(FileExistsError, match="tokenizer is not part of a saved"):
        pipe.save_pretrained(tmp_path)
    assert list(contents(tmp_path).values()) == [b"mine"]
