"""`convert --link`: a diffusers folder whose weights stay where they are."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from diffusers import AutoModel, AutoPipelineForText2Image, DiffusionPipeline
from huggingface_hub import ModelCard, snapshot_download

from diffusers_unified import SenseNovaU1Model, UnifiedPipeline, streaming_stats
from diffusers_unified.cli.main import main
from diffusers_unified.memory import budget
from diffusers_unified.pipelines.loading import BUILTIN_MODEL
from tests import cases, tiny
from tests.long_context.language_models import build, save_with_tokenizer
from tests.marks import no_official_prompt, small_images
from tests.ranks import SLOW_TESTS
from tests.tiny import draw

pytestmark = [no_official_prompt, small_images]


def link(model, folder, *options):
    assert main(["convert", str(model), str(folder), "--link", *options]) == 0
    return folder


def edit_link(folder, **changes):
    tiny.edit_json(folder / "transformer" / "link.json", lambda values: values.update(changes))


@pytest.fixture(scope="module")
def local_link(tmp_path_factory):
    return link(BUILTIN_MODEL, tmp_path_factory.mktemp("links") / "toy")


@pytest.fixture
def linked(local_link, tmp_path):
    return Path(shutil.copytree(local_link, tmp_path / "linked"))


@pytest.mark.parametrize("place", ["disk", "hub"])
@pytest.mark.parametrize("checkpoint", tiny.ALL if SLOW_TESTS else [tiny.SENSENOVA, "hunyuan-image-3-distil"])
def test_a_linked_folder_gives_the_conformance_outputs(hub, checkpoint, place, tmp_path):
    if place == "disk":
        name = link(tiny.CHECKPOINTS / checkpoint, tmp_path / "linked")
    else:
        name = f"me/{checkpoint}"
        hub.publish(f"maker/{checkpoint}", tiny.CHECKPOINTS / checkpoint)
        link(f"maker/{checkpoint}", tmp_path / "linked", "--push-to-hub", name)
        assert not any(file.endswith(".safetensors") for file in hub.downloads)
    assert sum(file.stat().st_size for file in (tmp_path / "linked").rglob("*") if file.is_file()) < 50_000

    pipe = DiffusionPipeline.from_pretrained(name, dtype=torch.float32)
    names = [case for case in cases.NAMES if cases.read(case)[0]["checkpoint"] == checkpoint]
    assert names
    for case in names if SLOW_TESTS else names[:1]:
        cases.check(case, pipe)
        pipe.unload_lora_weights()


def test_a_pushed_link_is_pinned_streams_and_works_offline(hub, hunyuan, tmp_path):
    hub.publish("maker/pinned", tiny.CHECKPOINTS / tiny.HUNYUAN)
    commit = hub.commit("maker/pinned")
    link("maker/pinned", tmp_path / "linked", "--push-to-hub", "me/pinned", "--dtype", "float32")
    card = ModelCard(hub.repositories["me/pinned"]["README.md"].decode())
    assert (card.data.base_model, card.data.license_name) == ("maker/pinned", "tencent-hunyuan-community")
    assert commit in card.text and 'from_pretrained("me/pinned")' in card.text

    hub.requests.clear()
    cache = {"cache_dir": tmp_path / "cache"}
    size = sum(weight.nbytes for weight in hunyuan.transformer.parameters())
    others = sum(weight.nbytes for model in (hunyuan.vae, hunyuan.image_encoder) for weight in model.parameters())
    pipe = DiffusionPipeline.from_pretrained("me/pinned", max_memory={"cpu": others + size // 2}, **cache)
    tiny.assert_same(draw(pipe), draw(hunyuan))
    assert streaming_stats(pipe).bytes_read > 0
    assert pipe.config.base_model == "maker/pinned"
    assert all(commit in path for path in hub.requests if "maker/pinned" in path)

    hub.reset()
    tiny.assert_same(draw(tiny.load("me/pinned", local_files_only=True, **cache)), draw(hunyuan))
    assert hub.requests == []


@pytest.mark.filterwarnings("ignore:Only .* is left for activations")
def test_the_standard_loader_streams_a_link_that_does_not_fit(linked, monkeypatch):
    size = (BUILTIN_MODEL / "transformer" / "model.safetensors").stat().st_size
    expected = draw(tiny.load(BUILTIN_MODEL), "a red circle")
    monkeypatch.setattr(budget, "_usable_bytes", lambda devices: dict.fromkeys(devices, size))
    pipe = DiffusionPipeline.from_pretrained(linked, dtype=torch.float32)
    tiny.assert_same(draw(pipe, "a red circle"), expected)
    assert streaming_stats(pipe).bytes_read > 0


def test_a_link_serves_every_command_and_saves_whole(linked, tmp_path):
    expected = draw(tiny.load(BUILTIN_MODEL), "a red circle")
    assert str(BUILTIN_MODEL) not in (linked / "README.md").read_text(encoding="utf-8")
    assert main(["plan", str(linked)]) == 0
    assert main(["check", str(linked), "--steps", "1", "-o", str(tmp_path / "check.png")]) == 0
    assert main(["convert", str(linked), str(tmp_path / "converted")]) == 0
    link(linked, tmp_path / "second")
    UnifiedPipeline.from_pretrained(linked).save_pretrained(linked)
    assert not list(linked.rglob("link.json"))
    assert "holds no weights" not in (linked / "README.md").read_text(encoding="utf-8")
    for folder in (tmp_path / "converted", tmp_path / "second", linked):
        assert torch.equal(draw(tiny.load(folder), "a red circle"), expected)


def test_a_link_to_a_quantised_pipeline(tmp_path):
    tiny.load(tiny.SENSENOVA, quantization_config="int8").save_pretrained(tmp_path / "int8")
    pipe = DiffusionPipeline.from_pretrained(link(tmp_path / "int8", tmp_path / "linked"))
    assert torch.equal(draw(pipe), draw(tiny.load(tmp_path / "int8")))


def test_a_link_of_format_1_still_opens(hub, tmp_path):
    """The mock's commit depends on the order of its files, so the kept link gets today's."""
    kept = tiny.CHECKPOINTS.parent / "formats"
    folder = Path(shutil.copytree(kept / "pipeline-1-sensenova-u1", tmp_path / "linked"))
    (folder / "transformer" / "model.safetensors").unlink()
    shutil.copyfile(kept / "link-1.json", folder / "transformer" / "link.json")
    hub.publish("maker/kept", kept / "pipeline-1-sensenova-u1" / "transformer")
    edit_link(folder, commit=hub.commit("maker/kept"))
    pipe = DiffusionPipeline.from_pretrained(folder, dtype=torch.float32)
    assert torch.equal(draw(pipe), draw(tiny.load(kept / "pipeline-1-sensenova-u1")))


def test_a_folder_from_the_hub_never_points_at_a_local_path(hub, linked, tmp_path):
    hub.publish("me/local", linked)
    snapshot = snapshot_download("me/local")
    (tmp_path / "alias").symlink_to(snapshot)
    (linked / ".git").mkdir()
    names = [
        "me/local",
        snapshot,
        tmp_path / "alias",
        snapshot_download("me/local", local_dir=tmp_path / "copy"),
        linked,
    ]
    for name in map(str, names):
        for loader in (UnifiedPipeline, DiffusionPipeline, AutoPipelineForText2Image):
            with pytest.raises(ValueError, match="points at a local path"):
                loader.from_pretrained(name)
        for loader in (AutoModel, SenseNovaU1Model):
            with pytest.raises(ValueError, match="points at a local path"):
                loader.from_pretrained(name, subfolder="transformer")


def test_a_hub_id_in_a_link_is_never_a_local_folder(hub, linked, tmp_path, monkeypatch):
    shutil.copytree(BUILTIN_MODEL, tmp_path / "maker" / "here")
    monkeypatch.chdir(tmp_path)
    edit_link(linked, path=None, repository="maker/here", commit="0" * 40)
    with pytest.raises(OSError, match="the Hub did not serve it"):
        DiffusionPipeline.from_pretrained(linked)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 2}, "format 2.*Upgrade"),
        ({"path": "relative"}, "an absolute path"),
        ({"path": str(BUILTIN_MODEL / "gone")}, "has moved"),
        ({"component": "../transformer"}, "name of a component"),
        ({"prefixes": {"vae": ""}}, "has no 'transformer'"),
        ({"path": None, "repository": str(BUILTIN_MODEL), "commit": "0" * 40}, "never a local path"),
        ({"path": None, "repository": "a/b", "commit": "main"}, "40 digits"),
        ({"path": None, "repository": "a/b", "commit": "0" * 40, "subfolder": "a/../.."}, "inside the repository"),
        ({"path": None, "repository": "a/b", "commit": "0" * 40, "subfolder": "/a"}, "inside the repository"),
    ],
)
def test_a_bad_link_is_named(linked, changes, message):
    edit_link(linked, **changes)
    with pytest.raises((ValueError, OSError), match=rf"link\.json.*{message}"):
        UnifiedPipeline.from_pretrained(linked)


def test_weights_beside_a_link_are_not_passed_over(linked):
    shutil.copy(BUILTIN_MODEL / "transformer" / "model.safetensors", linked / "transformer")
    with pytest.raises(ValueError, match="has weights beside it"):
        DiffusionPipeline.from_pretrained(linked)


def test_a_snapshots_path_is_linked_by_its_id(hub, tmp_path):
    hub.publish("maker/cached", BUILTIN_MODEL)
    folder = link(snapshot_download("maker/cached"), tmp_path / "linked")
    values = json.loads((folder / "transformer" / "link.json").read_text(encoding="utf-8"))
    assert (values["repository"], values["commit"]) == ("maker/cached", hub.commit("maker/cached"))


def test_what_cannot_be_linked_is_refused_by_name(hub, flux, tmp_path, capsys):
    save_with_tokenizer(build(num_hidden_layers=1), tmp_path / "language")
    shutil.copytree(BUILTIN_MODEL, tmp_path / "whole")
    damaged = tiny.copy(tiny.SENSENOVA, tmp_path / "damaged")
    tiny.rewrite_tensors(damaged, lambda tensors: tensors.popitem())
    out = tmp_path / "out"
    refusals = {
        "FLUX.1 is made of": [flux, out],
        "is a language model": [tmp_path / "language", out],
        "1 missing": [damaged, out],
        "--quantize has no effect": [BUILTIN_MODEL, out, "--quantize", "int8"],
        "cannot be pushed": [BUILTIN_MODEL, out, "--push-to-hub", "me/local"],
        "holds weights": [BUILTIN_MODEL, tmp_path / "whole"],
    }
    for message, arguments in refusals.items():
        assert main(["convert", *map(str, arguments), "--link"]) != 0
        assert message in capsys.readouterr().err
    assert not out.exists() and not hub.repositories
