"""The official system prompts, with stand-ins for the publishers' texts, from a mock server."""

import hashlib
import json
import socket
import time
import warnings
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
from diffusers import DiffusionPipeline
from huggingface_hub import constants
from PIL import Image

from diffusers_unified import UnifiedPipeline
from diffusers_unified.checkpoints import pinned
from diffusers_unified.cli.main import main
from diffusers_unified.pipelines.hunyuan_image_3 import system_prompt as hunyuan_prompts
from diffusers_unified.pipelines.sensenova_u1 import system_prompt as sensenova_prompts
from tests import tiny
from tests.marks import no_official_prompt, small_images, thumbnail_vae

pytestmark = [small_images, thumbnail_vae]

KEPT = tiny.CHECKPOINTS.parent / "formats"
PROMPTS = {
    tiny.SENSENOVA: (sensenova_prompts, "GENERATION", "Official words, 雪"),
    tiny.HUNYUAN: (hunyuan_prompts, "UNIFIED", "\nThe unified words\r\nof 雪\n"),
    "interleaved": (sensenova_prompts, "INTERLEAVED", "Mix words and images."),
}
FALLBACKS = {tiny.SENSENOVA: sensenova_prompts.STAND_IN, tiny.HUNYUAN: ""}


def sha256(text):
    return hashlib.sha256(text.encode()).hexdigest()


def source_code(pin, text):
    return f"raise SystemExit\n{pin.variable} = {text!r}\n".encode()


@pytest.fixture
def restart(monkeypatch):
    """Forgets what a process remembers of its downloads."""

    def forget():
        monkeypatch.setattr(pinned, "_texts", {})
        monkeypatch.setattr(pinned, "_failures", {})

    forget()
    return forget


@pytest.fixture(autouse=True)
def official(hub, monkeypatch, tmp_path, restart):
    """Pins and serves the stand-ins, with an empty cache."""
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    served = {}
    for key, (module, attribute, text) in PROMPTS.items():
        prompt = getattr(module, attribute)
        pin = replace(prompt.pin, sha256=sha256(text))
        monkeypatch.setattr(module, attribute, replace(prompt, pin=pin))
        served[key] = SimpleNamespace(text=text, pin=pin, path=urlsplit(pin.url).path)
        hub.files[served[key].path] = source_code(pin, text)
    yield served
    hub.reset()


def tokens(pipe, method="__call__", **options):
    """The ids that the model is given in a call."""
    with tiny.recorded(pipe.transformer.get_input_embeddings()) as ids:
        if method == "__call__":
            tiny.draw(pipe, **{"system_prompt": None, "num_inference_steps": 1, **options})
        else:
            getattr(pipe, method)("a red fox", max_new_tokens=1, **options)
    return [row.tolist() for row in ids]


def assert_uses(pipe, text, method="__call__"):
    assert tokens(pipe, method) == tokens(pipe, method, system_prompt=text)
    assert tokens(pipe, method) != tokens(pipe, method, system_prompt="Other words.")


def notices(pipe, text, method="__call__"):
    """The warnings about the system prompt in several calls that use `text`."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_uses(pipe, text, method)
    return [str(warning.message) for warning in caught if "system prompt" in str(warning.message)]


def test_every_address_is_the_mocks_in_a_subprocess_too(hub):
    prompts = hunyuan_prompts.UNIFIED, sensenova_prompts.GENERATION, sensenova_prompts.INTERLEAVED
    assert [prompt.pin.url.startswith(f"{hub.url}/") for prompt in prompts] == [True] * 3
    variable = pinned.GITHUB_ENDPOINT_VARIABLE
    program = f"import os; from huggingface_hub.constants import ENDPOINT; print(ENDPOINT, os.getenv({variable!r}))"
    assert tiny.run_python("-c", program).split() == [hub.url, f"{hub.url}/github"]


def test_it_is_downloaded_when_first_needed_and_then_cached(hub, name, official, restart):
    pipe = tiny.load(name, token="secret")
    assert hub.requests == []
    assert notices(pipe, official[name].text) == []
    restart()
    assert notices(tiny.load(name, local_files_only=True), official[name].text) == []
    assert hub.requests == [official[name].path]
    assert official[name].pin.commit in official[name].path
    assert hub.tokens == {None}


def test_interleaving_has_its_own_and_a_question_has_none(hub, sensenova, official):
    assert_uses(sensenova, "", "generate_text")
    assert_uses(sensenova, official["interleaved"].text, "generate_interleaved")
    assert hub.requests == [official["interleaved"].path]


@pytest.mark.parametrize(
    ("content", "reason"),
    [("other text", "SHA-256"), (b"<html>\xff", "SHA-256"), (b"#" * 2_000_000, "over 1,000,000"), (None, "status 404")],
    ids=["wrong hash", "not Python", "too long", "gone"],
)
def test_a_bad_download_warns_once_and_is_neither_kept_nor_repeated(hub, name, official, tmp_path, content, reason):
    prompt = official[name]
    del hub.files[prompt.path]
    if content:
        hub.files[prompt.path] = source_code(prompt.pin, content) if isinstance(content, str) else content
    (notice,) = notices(tiny.load(name), FALLBACKS[name])
    assert reason in notice and prompt.pin.url in notice
    with pytest.warns(UserWarning, match="is not available"):
        tokens(tiny.load(name))
    assert hub.requests == [prompt.path]
    assert list(tmp_path.rglob("*.txt")) == []


@pytest.mark.parametrize("listens", [False, True], ids=["refused", "silent"])
def test_no_network_costs_one_short_wait(monkeypatch, sensenova, listens):
    attempts, get = [], pinned._get
    monkeypatch.setattr(pinned, "_get", lambda url: attempts.append(url) or get(url))
    monkeypatch.setattr(pinned, "_DEADLINE_SECONDS", 0.2)
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if listens:
            server.listen()
        monkeypatch.setenv(pinned.GITHUB_ENDPOINT_VARIABLE, f"http://127.0.0.1:{server.getsockname()[1]}")
        (notice,) = notices(sensenova, sensenova_prompts.STAND_IN)
        assert len(notices(sensenova, "", "generate_interleaved")) == 1
    assert "the download failed" in notice
    assert len(attempts) == 1


def test_a_lookup_that_hangs_is_not_waited_for(monkeypatch, sensenova):
    monkeypatch.setattr(pinned, "_get", lambda _: time.sleep(3600))
    monkeypatch.setattr(pinned, "_DEADLINE_SECONDS", 0.05)
    (notice,) = notices(sensenova, sensenova_prompts.STAND_IN)
    assert "TimeoutError" in notice


@pytest.mark.parametrize("by_argument", [True, False])
def test_offline_it_says_once_how_to_get_it(hub, name, official, monkeypatch, by_argument):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", not by_argument)
    (notice,) = notices(tiny.load(name, local_files_only=by_argument), FALLBACKS[name])
    assert f"save {official[name].pin.url} as {official[name].pin.file_name}" in notice
    assert hub.requests == []


def test_a_damaged_copy_in_the_given_cache_is_replaced(official, tmp_path, restart):
    prompt, cache = official[tiny.SENSENOVA], tmp_path / "given"
    tokens(tiny.load(tiny.SENSENOVA, cache_dir=cache))
    (file,) = cache.rglob("*.txt")
    file.write_text("Tampered words.", encoding="utf-8")
    restart()
    assert_uses(tiny.load(tiny.SENSENOVA, cache_dir=cache), prompt.text)
    assert file.read_text(encoding="utf-8") == prompt.text


def test_a_cache_that_cannot_be_written_stops_nothing(hub, official, tmp_path):
    (tmp_path / "assets").touch()
    for _ in range(2):
        assert_uses(tiny.load(tiny.SENSENOVA), official[tiny.SENSENOVA].text)
    assert len(hub.requests) == 1


def test_nothing_is_downloaded_that_is_not_needed(hub, name, tmp_path):
    tokens(tiny.load(name), system_prompt="Mine.")
    tokens(tiny.load(name), prompt=[{"role": "system", "content": "Mine."}, {"role": "user", "content": "a fox"}])
    pipe = tiny.load(name, system_prompt="Mine.")
    assert_uses(pipe, "Mine.")
    pipe.save_pretrained(tmp_path / "saved")
    assert hub.requests == []


def test_models_without_a_system_prompt_neither_download_nor_warn(hub):
    builtin = UnifiedPipeline.from_pretrained()
    assert notices(builtin, "") == notices(builtin, "", "generate_interleaved") == []
    assert notices(tiny.load("hunyuan-image-3-base"), "") == []
    assert hub.requests == []


def test_the_file_in_a_checkpoints_folder_comes_first_and_is_never_run(hub, folder, name, official):
    (folder / official[name].pin.file_name).write_bytes(source_code(official[name].pin, "Tuned words."))
    assert_uses(tiny.load(folder), "Tuned words.")
    assert hub.requests == []


def test_sensenovas_installed_package_is_read_and_never_imported(hub, official, tmp_path, monkeypatch):
    inner = tmp_path / "sensenova_u1" / "models" / "neo_unify"
    inner.mkdir(parents=True)
    (tmp_path / "sensenova_u1" / "__init__.py").write_text("raise SystemExit", encoding="utf-8")
    (inner / "utils.py").write_bytes(source_code(official[tiny.SENSENOVA].pin, "Installed words."))
    monkeypatch.syspath_prepend(tmp_path)
    assert_uses(tiny.load(tiny.SENSENOVA), "Installed words.")
    assert hub.requests == []


@pytest.mark.parametrize("convert", [False, True])
def test_a_saved_pipeline_carries_its_prompts(hub, name, official, tmp_path, restart, monkeypatch, convert):
    if convert:
        assert main(["convert", str(tiny.CHECKPOINTS / name), str(tmp_path / "saved")]) == 0
    else:
        tiny.load(name).save_pretrained(tmp_path / "saved")
    hub.reset()
    restart()
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "empty"))
    pipe = (UnifiedPipeline if convert else DiffusionPipeline).from_pretrained(tmp_path / "saved")
    assert_uses(pipe, official[name].text)
    if name == tiny.SENSENOVA:
        assert_uses(pipe, official["interleaved"].text, "generate_interleaved")
    assert hub.requests == []


@pytest.mark.parametrize("loader", [UnifiedPipeline, DiffusionPipeline])
def test_a_pipeline_saved_without_a_prompt_keeps_its_stand_in_beside_a_full_cache(hub, loader, tmp_path):
    tiny.load(tiny.SENSENOVA).save_pretrained(tmp_path / "fills-the-cache")
    hub.requests.clear()
    pipe = loader.from_pretrained(KEPT / "pipeline-1-sensenova-u1")
    released = (
        "You make and edit pictures. Follow the request closely. In an edit, leave alone whatever the request does not "
        "mention. If you plan first, do so in plain words inside <think></think>."
    )
    assert len(notices(pipe, released)) == len(notices(pipe, "", "generate_interleaved")) == 1
    assert hub.requests == []


@no_official_prompt
def test_an_images_record_says_which_prompt_was_used(hub, name, folder, official, tmp_path, restart, monkeypatch):
    def used(*options):
        call = ["generate", "a fox", "-m", str(folder), "--size=32x32", "--steps=1", "--no-think", *options]
        assert main([*call, "-o", str(tmp_path / "out.png")]) == 0
        with Image.open(tmp_path / "out.png") as image:
            record = json.loads(image.info["diffusers-unified"])
            summary = json.loads(image.info["diffusers-unified-system-prompt"])
        assert record["format_version"] == summary["format_version"] == 1
        return summary["origin"], summary["sha256"], record["system_prompt"]

    assert used() == ("official", sha256(official[name].text), None)
    assert used("--system-prompt=Mine.") == ("given", sha256("Mine."), "Mine.")
    hub.reset()
    restart()
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "empty"))
    assert used() == ("stand-in" if name == tiny.SENSENOVA else "none", sha256(FALLBACKS[name]), FALLBACKS[name])
    Path(folder, official[name].pin.file_name).write_bytes(source_code(official[name].pin, "Tuned."))
    assert used() == ("checkpoint", sha256("Tuned."), None)
