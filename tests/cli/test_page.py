"""The real command in a real browser, on the built-in model."""

import io
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import urllib.error
import urllib.request
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from builtin_model.checker import read_scene
from builtin_model.scenes import Scene, Shape, picture
from diffusers_unified import UnifiedPipeline
from tests import tiny

if find_spec("gradio") is None:
    pytest.skip("the app extra is not installed", allow_module_level=True)
playwright = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")
expect = playwright.expect
BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = pytest.mark.skipif(BROWSER is None, reason="no chromium on PATH")

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
PATIENCE = 400_000  # ms: a busy machine may hold everything up
MARKUP = '<img src=x onerror="window.ran=1"><b>bold</b> **star** [link](x) {{value}} ${1+1} &amp;'


def scrambling_adapter(file):
    layers = UnifiedPipeline.from_pretrained().transformer.named_modules()
    tensors, generator = {}, tiny.seeded()
    for name, layer in (entry for entry in layers if entry[0].endswith("o_proj_mot_gen")):
        tensors[f"{name}.lora_A.weight"] = torch.randn(2, layer.in_features, generator=generator)
        tensors[f"{name}.lora_B.weight"] = torch.randn(layer.out_features, 2, generator=generator)
    save_file(tensors, file)


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    """The address and the process."""
    folder = tmp_path_factory.mktemp("app")
    scrambling_adapter(folder / "my-style.safetensors")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["app", "--port", str(port), "--lora-folder", str(folder), "--max-memory", "6MiB"]
    process = subprocess.Popen(
        [sys.executable, "-m", "diffusers_unified", *command],
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"TMPDIR": str(folder)},
    )
    try:
        url = process.stdout.readline().strip()
        assert url == f"http://127.0.0.1:{port}/"
        yield url, psutil.Process(process.pid)
        if os.name == "posix":
            assert list(folder.glob("diffusers-unified-*"))
            process.terminate()
            assert process.wait(PATIENCE / 1000) == 130
            assert not list(folder.glob("diffusers-unified-*"))
    finally:
        process.kill()
        process.communicate()


@pytest.fixture(scope="module")
def page(app):
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=BROWSER, args=QUIET, timeout=PATIENCE)
        page = browser.new_page(viewport={"width": 1120, "height": 668}, reduced_motion="reduce")
        page.set_default_timeout(PATIENCE)
        expect.set_options(timeout=PATIENCE)
        page.requested = []
        page.on("request", lambda request: page.requested.append(request.url))
        page.on("console", lambda line: "Content Security" in line.text and page.requested.append(line.text))
        page.goto(app[0])
        yield page
        browser.close()


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def status(page, tab):
    return page.locator(f"#{tab}-status textarea")


def result(page):
    """Once it is there: previews are not PNG."""
    expect(page.locator("#result img")).to_have_attribute("src", re.compile(r"\.png$"))
    return Image.open(io.BytesIO(page.request.get(page.locator("#result img").get_attribute("src")).body()))


def draw(page, prompt, seed):
    page.get_by_label("Seed").fill(str(seed))
    page.get_by_label("Prompt").fill(prompt)
    press(page, "Draw")
    expect(status(page, "draw")).to_have_value(re.compile(rf"Done .* seed {seed}\b"))
    expect(page.locator("#result img")).to_have_attribute("src", re.compile(f"seed-{seed}-"))
    return result(page)


def shapes(image):
    return [(shape.colour, shape.form) for shape in read_scene(image).shapes]


def ask(page, question):
    page.get_by_label("Question").fill(question)
    press(page, "Send")
    expect(page.get_by_label("Question")).to_have_value("")


def test_draw_stop_edit_and_chat(page, app):
    prompt = "a red circle above a yellow square on a black background"
    drawn = draw(page, prompt, 1)
    assert sorted(shapes(drawn)) == [("red", "circle"), ("yellow", "square")]
    assert json.loads(drawn.info["diffusers-unified"])["prompt"] == prompt

    # The thought and a preview show while a long picture is drawn, and it can be stopped.
    page.get_by_label("Think first").check()
    page.get_by_label("Steps").fill("1000")
    page.get_by_label("Prompt").fill("a green cross")
    press(page, "Draw")
    expect(status(page, "draw")).to_have_value(re.compile(r"Step \d+ of 1000"))
    expect(page.get_by_label("Thought")).to_have_value(re.compile("green cross"))
    expect(page.locator("#result img")).to_have_attribute("src", re.compile(r"\.webp$"))
    press(page, "Stop")
    expect(status(page, "draw")).to_have_value(re.compile("Stopped|Done"))
    assert status(page, "draw").input_value() == "Stopped"
    page.get_by_label("Steps").fill("")
    page.get_by_label("Think first").uncheck()

    page.get_by_label("my-style").check()
    assert draw(page, prompt, 2).tobytes() != drawn.tobytes()
    page.get_by_label("my-style").uncheck()
    assert draw(page, prompt, 1).tobytes() == drawn.tobytes()

    press(page, "Use as input")
    expect(page.locator("#inputs img")).to_have_count(1)
    page.get_by_label("Think first").check()
    assert sorted(shapes(draw(page, "make the circle cyan", 3))) == [("cyan", "circle"), ("yellow", "square")]
    if target := os.environ.get("PAGE_SCREENSHOT"):
        page.screenshot(path=target)

    page.get_by_label("Think first").uncheck()
    page.get_by_role("tab", name="Chat").click()
    ask(page, "what colour is the circle?")
    expect(page.locator("#transcript .answer")).to_have_text(["red"])

    page.get_by_role("tab", name="Memory plan").click()
    expect(page.get_by_label("Where the weights are")).to_have_value(re.compile(r"Streamed .*MiB[\s\S]*Read so far"))
    assert [url for url in page.requested if not url.startswith((app[0], "data:", "blob:"))] == []


def test_an_uploaded_picture_and_markup_in_a_question(page, tmp_path):
    page.reload()
    picture(Scene((Shape("pink", "triangle", "large", "left"),), "black")).save(tmp_path / "图 1.png")
    page.locator("#inputs input[type=file]").set_input_files(tmp_path / "图 1.png")
    expect(page.locator("#inputs img")).to_have_count(1)
    page.get_by_role("tab", name="Chat").click()
    ask(page, "what colour is it?")
    ask(page, "where is it?")
    expect(page.locator("#transcript .answer")).to_have_text(["pink", "on the left"])

    ask(page, MARKUP)
    expect(page.locator("#transcript .question")).to_have_count(3)
    assert page.locator("#transcript .question").last.inner_text() == MARKUP
    assert page.locator("#transcript p *").count() == 0
    assert "outside the vocabulary" in status(page, "chat").input_value()

    page.get_by_label("Seed").fill(MARKUP)
    page.get_by_label("Question").fill("hello")
    press(page, "Send")
    expect(status(page, "chat")).to_have_value(re.compile("Error: Seed: '<img src=x"))
    assert page.evaluate("window.ran") is None
    press(page, "New conversation")
    expect(page.locator("#transcript p")).to_have_count(0)


def test_it_listens_on_localhost_and_has_no_other_connection(app):
    connections = app[1].net_connections()
    assert {own.laddr.ip for own in connections} | {own.raddr.ip for own in connections if own.raddr} == {"127.0.0.1"}


def test_urls_other_names_and_other_files_are_refused(app, hub):
    def refusal(path, body=None, **headers):
        request = urllib.request.Request(app[0] + path, body and json.dumps(body).encode(), headers)
        with pytest.raises(urllib.error.HTTPError, match="403") as caught:
            urllib.request.urlopen(request)
        return caught.value.read().decode()

    file = {"path": f"{hub.url}/a.png", "meta": {"_type": "gradio.FileData"}}
    assert "not fetched" in refusal("gradio_api/queue/join", {"data": [[{"image": file}]], "fn_index": 1})
    assert "not fetched" in refusal(f"gradio_api/file={hub.url}/a.png")
    assert "at most" in refusal("gradio_api/queue/join", {"data": ["a" * 10**7]})
    assert "localhost" in refusal("", Host="elsewhere.test")
    assert "not allowed" in refusal(f"gradio_api/file={Path(__file__).as_posix()}")
