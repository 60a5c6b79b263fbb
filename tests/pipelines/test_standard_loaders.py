"""diffusers' own ways to open a pipeline, and to build one from another's components."""

import copy
import json
import os

import diffusers
import pytest
import torch
from diffusers import AutoModel, DiffusionPipeline
from huggingface_hub import hf_hub_download

from diffusers_unified import HunyuanImage3Pipeline, SenseNovaU1Model, SenseNovaU1Pipeline, UnifiedPipeline
from diffusers_unified.pipelines.inheritance import settings_in
from diffusers_unified.pipelines.loading import BUILTIN_MODEL
from tests import tiny
from tests.marks import no_official_prompt, small_images, thumbnail_vae
from tests.tiny import draw

pytestmark = [no_official_prompt, small_images, thumbnail_vae]
KEPT = tiny.CHECKPOINTS.parent / "formats"
FRESH_PROCESS = """
import sys, torch
from diffusers import DiffusionPipeline

result, *names = sys.argv[1:]
assert "diffusers_unified" not in sys.modules
call = {"height": 32, "width": 64, "num_inference_steps": 2, "think": False, "system_prompt": "Draw."}
images = []
for name in names:
    pipe = DiffusionPipeline.from_pretrained(name, custom_pipeline=name, trust_remote_code=True)
    images.append(pipe("a red fox", generator=torch.Generator().manual_seed(0), output_type="pt", **call).images)
torch.save(images, result)
"""


@pytest.fixture(scope="module", params=tiny.FAMILIES)
def saved(request, tmp_path_factory):
    pipe = tiny.load(request.param, system_prompt="")
    folder = tmp_path_factory.mktemp("saved")
    pipe.save_pretrained(folder)
    return pipe, folder


def test_a_fresh_process_opens_a_pushed_and_a_saved_pipeline_without_our_import(hub, hunyuan, sensenova, tmp_path):
    hunyuan.push_to_hub("me/fresh")
    sensenova.save_pretrained(tmp_path / "saved")
    environment = os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    tiny.run_python("-c", FRESH_PROCESS, tmp_path / "images.pt", "me/fresh", tmp_path / "saved", env=environment)
    tiny.assert_same(torch.load(tmp_path / "images.pt"), [draw(hunyuan), draw(sensenova)])


@pytest.mark.parametrize("loader", [UnifiedPipeline, DiffusionPipeline])
def test_after_our_import_no_file_of_the_folder_is_run(hub, sensenova, tmp_path, loader):
    sensenova.save_pretrained(tmp_path)
    scripts = list(tmp_path.rglob("*.py"))
    assert len(scripts) == 2
    for script in scripts:
        script.write_text("raise SystemExit('it ran')", encoding="utf-8")
    hub.publish("me/scripts", tmp_path)
    for name in (tmp_path, "me/scripts"):
        assert type(loader.from_pretrained(name, trust_remote_code=True)) is SenseNovaU1Pipeline


@pytest.mark.parametrize("task", ["Text2Image", "Image2Image", "Inpainting"])
def test_auto_pipelines(saved, hub, task):
    pipe, folder = saved
    auto = getattr(diffusers, f"AutoPipelineFor{task}")
    hub.publish("me/auto", folder)
    inputs = {} if task == "Text2Image" else {"image": tiny.photo(64, 32)}
    if task == "Inpainting":
        inputs["mask_image"] = tiny.photo(64, 32, seed=1).convert("L")
    shared = auto.from_pipe(pipe)
    assert shared.transformer is pipe.transformer
    expected = draw(pipe, **inputs)
    for found in (shared, auto.from_pretrained("me/auto" if task == "Text2Image" else folder)):
        assert torch.equal(draw(found, **inputs), expected)


def test_auto_model(saved, hub, tmp_path):
    pipe, folder = saved
    hub.publish("me/parts", folder)
    budget = {"cpu": "1GB"}
    transformer = AutoModel.from_pretrained("me/parts", subfolder="transformer", cache_dir=tmp_path, max_memory=budget)
    assert torch.equal(draw(tiny.load(folder, transformer=transformer, proxies=None)), draw(pipe))
    if "vae" in pipe.components:
        torch.testing.assert_close(AutoModel.from_pretrained(str(folder / "vae")).state_dict(), pipe.vae.state_dict())


def test_proxies_are_refused_with_the_alternative():
    with pytest.raises(TypeError, match="HTTPS_PROXY"):
        UnifiedPipeline.from_pretrained(proxies={"https": "http://127.0.0.1:9"})


@pytest.mark.parametrize(
    ("loader", "folder"),
    [
        (UnifiedPipeline, BUILTIN_MODEL),
        (UnifiedPipeline, tiny.CHECKPOINTS / "hunyuan-image-3-base"),
        (UnifiedPipeline, tiny.CHECKPOINTS / "hunyuan-image-3-distil"),
        (DiffusionPipeline, BUILTIN_MODEL),
        (DiffusionPipeline, KEPT / "pipeline-1-hunyuan-image-3"),
    ],
)
def test_a_pipeline_made_of_anothers_components_has_the_checkpoints_defaults(loader, folder):
    pipe = loader.from_pretrained(folder)
    changed = type(pipe)(**pipe.components, num_inference_steps=50, guidance_scale=9.0)
    assert (changed.config.num_inference_steps, changed.config.guidance_scale) == (50, 9.0)
    components = pipe.components | {"transformer": copy.deepcopy(pipe.transformer)}
    assert settings_in(type(pipe)(**components).config) == settings_in(pipe.config)


def test_components_that_are_loaded_one_by_one_bring_the_defaults_too(hub, tmp_path):
    toy = UnifiedPipeline.from_pretrained()
    hub.publish("me/toy", BUILTIN_MODEL)
    transformer = SenseNovaU1Model.from_pretrained("me/toy", subfolder="transformer", cache_dir=tmp_path)
    built = SenseNovaU1Pipeline(transformer, toy.tokenizer, toy.scheduler)
    assert settings_in(built.config) == settings_in(toy.config) | {"base_model": "me/toy"}


def test_a_transformer_that_is_passed_to_the_loader_does_not_change_the_defaults():
    toy = UnifiedPipeline.from_pretrained()
    assert tiny.load(tiny.SENSENOVA, transformer=toy.transformer).config.num_inference_steps == 50
    assert SenseNovaU1Pipeline(**toy.components).config.num_inference_steps == 8


class Plain(SenseNovaU1Pipeline):
    pass


class Signed(SenseNovaU1Pipeline):
    def __init__(self, transformer, tokenizer, scheduler, signature="nobody"):
        super().__init__(transformer, tokenizer, scheduler)
        self.register_to_config(signature=signature)


class Forwarding(SenseNovaU1Pipeline):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)


@pytest.mark.parametrize("subclass", [Plain, Signed, Forwarding])
def test_a_subclass_loads_shares_and_saves(subclass, tmp_path):
    toy = UnifiedPipeline.from_pretrained()
    loaded = subclass.from_pretrained(BUILTIN_MODEL)
    loaded.save_pretrained(tmp_path)
    for pipe in (loaded, subclass.from_pipe(toy), subclass(**toy.components), subclass.from_pretrained(tmp_path)):
        assert type(pipe) is subclass
        assert settings_in(pipe.config).items() >= settings_in(toy.config).items()
    assert type(DiffusionPipeline.from_pretrained(tmp_path)) is SenseNovaU1Pipeline
    with pytest.raises(ValueError, match=r"is a HunyuanImage-3\.0 checkpoint"):
        subclass.from_pretrained(tiny.CHECKPOINTS / tiny.HUNYUAN)


def test_a_subclass_keeps_its_own_setting_and_opens_a_folder_under_its_own_name(tmp_path):
    Signed.from_pretrained(BUILTIN_MODEL, signature="me").save_pretrained(tmp_path)
    tiny.edit_json(tmp_path / "model_index.json", lambda index: index.update(_class_name="Signed"))
    assert Signed.from_pretrained(tmp_path).config.signature == "me"


def test_from_pipe_leaves_streamed_weights_in_their_dtype():
    pipe = tiny.load(tiny.HUNYUAN, dtype="bfloat16", device_map="disk")
    pipe.register_to_config(guidance_scale=7.0)
    shared = HunyuanImage3Pipeline.from_pipe(pipe, num_inference_steps=3)
    assert (shared.transformer.dtype, shared.config.guidance_scale) == (torch.bfloat16, 7.0)
    assert shared.config.num_inference_steps == 3
    with pytest.raises(ValueError, match="Use HunyuanImage3Pipeline"):
        SenseNovaU1Pipeline.from_pipe(pipe)


def test_a_push_removes_the_index_that_would_hide_its_weights(hub, sensenova, tmp_path):
    sensenova.save_pretrained(tmp_path / "first", max_shard_size="1MB", push_to_hub=True, repo_id="me/twice")
    hub.repositories["me/twice"]["transformer/notes.safetensors"] = b"mine"
    sensenova.push_to_hub("me/twice")
    weights = {name for name in hub.repositories["me/twice"] if "safetensors" in name}
    assert weights == {"transformer/model.safetensors", "transformer/notes.safetensors"}
    with open(hf_hub_download("me/twice", "model_index.json", cache_dir=tmp_path), encoding="utf-8") as index:
        assert json.load(index)["_class_name"] == "SenseNovaU1Pipeline"
