"""The page in a real browser, on the built-in model. Each test is a new visitor of one server."""

import io
import json
import os
import re
import shutil
import signal
import socket
import tempfile
import threading
import urllib.error
import urllib.parse
import urllib.request
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from builtin_model.checker import read_scene
from builtin_model.scenes import Scene, Shape, picture
from diffusers_unified import UnifiedPipeline
from diffusers_unified.cli import app as app_command
from diffusers_unified.cli.main import main
from diffusers_unified.cli.webui.jobs import QueuedJob
from diffusers_unified.cli.webui.picker import list_choices
from diffusers_unified.cli.webui.studio import Backend
from tests import tiny
from tests.ranks import free_port

if find_spec("gradio") is None:
    pytest.skip("the app extra is not installed", allow_module_level=True)
playwright = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")
expect = playwright.expect
BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = pytest.mark.skipif(BROWSER is None, reason="no chromium on PATH")

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
PATIENCE = 30_000  # ms: a busy machine may hold everything up
DESKTOP = {"width": 1200, "height": 860}
PHONE = {"width": 360, "height": 640}
MARKUP = '<img src=x onerror="window.ran=1"><b>bold</b> **star** [link](x) {{value}} ${1+1} &amp;'


def scrambling_adapter(pipe, file):
    tensors, generator = {}, tiny.seeded()
    for name, layer in pipe.transformer.named_modules():
        if name.endswith("o_proj_mot_gen"):
            tensors[f"{name}.lora_A.weight"] = torch.randn(2, layer.in_features, generator=generator)
            tensors[f"{name}.lora_B.weight"] = torch.randn(layer.out_features, 2, generator=generator)
    save_file(tensors, file)


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    """The server runs in this process, so that a test can hold the model's steps."""
    folder = tmp_path_factory.mktemp("app")
    with mock.patch.dict(os.environ):
        app_command._set_environment(str(folder / "gradio"), "127.0.0.1")
        from diffusers_unified.cli.webui.server import serve

        pipe = UnifiedPipeline.from_pretrained()
        scrambling_adapter(pipe, folder / "my-style.safetensors")
        backend = Backend(pipe, list_choices([], folder), None, None, folder)
        with serve(backend, "127.0.0.1", free_port()) as url:
            yield SimpleNamespace(url=url, backend=backend, folder=folder)
        backend.queue.close()


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=PATIENCE)
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=BROWSER, args=QUIET, timeout=PATIENCE)
        yield browser
        browser.close()


@pytest.fixture
def visit(browser):
    """Opens a page as a new visitor. Afterwards, none may have tried another host or run a visitor's markup."""
    pages, strays = [], []

    def visit(url, viewport=DESKTOP, **options):
        page = browser.new_context(viewport=viewport, reduced_motion="reduce", **options).new_page()
        page.set_default_timeout(PATIENCE)
        page.on("console", lambda line: "Content Security" in line.text and strays.append(line.text))
        pages.append(page)
        page.goto(url)
        expect(page.locator("#result .frame")).to_be_visible()
        return page

    yield visit
    for page in pages:
        strays += filter(None, [page.evaluate("window.ran")])
        page.context.close()
    assert strays == []


@pytest.fixture
def page(visit, app):
    return visit(app.url)


@pytest.fixture
def hold(monkeypatch):
    """`hold(status)` makes the model stand still whenever it has reported that status, until the event is set."""
    gates, report = {}, QueuedJob.report

    def held_report(job, **changes):
        report(job, **changes)
        if gate := gates.get(changes.get("status")):
            gate.wait()

    def hold(status):
        gates[status] = threading.Event()
        return gates[status]

    monkeypatch.setattr(QueuedJob, "report", held_report)
    yield hold
    for gate in gates.values():
        gate.set()


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def field(page, label):
    return page.get_by_label(label, exact=True)


def statuses(page):
    return page.locator("#image-status .state")


def cards(page):
    return page.locator("#history .card")


def start(page, prompt, seed=""):
    field(page, "Seed").fill(str(seed))
    field(page, "Prompt").fill(prompt)
    button(page, "Generate").click()


def result(page):
    return Image.open(
        io.BytesIO(page.request.get(page.get_by_alt_text("Result").evaluate("image => image.src")).body())
    )


def generate(page, prompt, seed):
    count = cards(page).count()
    start(page, prompt, seed)
    expect(cards(page)).to_have_count(count + 1)
    expect(page.locator("#result .hint")).to_contain_text(f"Seed {seed},")
    return result(page)


def shapes(image):
    return sorted((shape.colour, shape.form) for shape in read_scene(image).shapes)


def open_chat(page):
    page.get_by_role("tab", name="Chat").click()


def ask(page, question):
    field(page, "Question").fill(question)
    button(page, "Send").click()
    expect(field(page, "Question")).to_have_value("")


def upload(page, *files):
    with page.expect_file_chooser() as chooser:
        button(page, "Add images").click()
    chooser.value.set_files(files)


def shape_file(path, colour="pink"):
    picture(Scene((Shape(colour, "triangle", "large", "left"),), "black")).save(path)
    return path


def expect_shown(images, count):
    expect(images).to_have_count(count)
    for image in images.all():
        expect(image).to_be_in_viewport(ratio=1)
        expect(image).to_have_js_property("naturalWidth", 64)


def cut_connections(url):
    for entry in psutil.Process().net_connections():
        if entry.raddr and entry.laddr.port == urllib.parse.urlsplit(url).port:
            with suppress(OSError), socket.socket(fileno=os.dup(entry.fd)) as connection:  # it may have just closed
                connection.shutdown(socket.SHUT_RDWR)


def test_the_history_has_each_image_to_download_edit_or_make_again(page, tmp_path):
    prompts = ["a red circle above a yellow square on a black background", "a green cross", "a blue diamond"]
    first, _, _ = [generate(page, prompt, seed) for seed, prompt in enumerate(prompts)]
    assert shapes(first) == [("red", "circle"), ("yellow", "square")]
    expect(cards(page)).to_have_text([f"{prompts[seed]}Seed {seed}" for seed in (2, 1, 0)])

    cards(page).last.click()
    expect(page.locator("#result .prompt")).to_have_text(prompts[0])
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    assert download.value.suggested_filename == "seed-0.png"
    assert main(["generate", "--from", str(download.value.path()), "-o", str(tmp_path / "again.png")]) == 0
    with Image.open(download.value.path()) as saved, Image.open(tmp_path / "again.png") as again:
        assert saved.tobytes() == again.tobytes() == first.tobytes()

    page.get_by_role("button", name="Use settings").click()
    expect(field(page, "Seed")).to_have_value("0")
    button(page, "Generate").click()
    expect(cards(page)).to_have_count(4)
    assert result(page).tobytes() == first.tobytes()

    button(page, "Edit").click()
    expect_shown(page.locator("#image-inputs img"), 1)
    expect(field(page, "Seed")).to_have_value("")
    assert shapes(generate(page, "make the circle cyan", 3)) == [("cyan", "circle"), ("yellow", "square")]
    if target := os.environ.get("PAGE_SCREENSHOT"):
        page.screenshot(path=target)

    page.get_by_role("button", name="Generate again").click()
    expect(cards(page)).to_have_count(6)
    expect(cards(page).first).to_have_text(re.compile(r"make the circle cyanSeed (?!3$)"))

    page.once("dialog", lambda question: question.accept())
    button(page, "Delete").click()
    expect(cards(page).first).to_have_text("make the circle cyanSeed 3")


@pytest.mark.skipif(os.name != "posix", reason="needs the sockets' file descriptors")
def test_a_reload_or_a_lost_connection_loses_nothing(page, app, hold):
    generate(page, "a red circle", 1)
    button(page, "Ask about it").click()
    expect_shown(page.locator("#chat-inputs img"), 1)
    ask(page, "what colour is it?")
    expect(page.locator("#transcript .answer")).to_have_text(["red"])
    page.get_by_role("tab", name="Generate and edit").click()
    step = hold("Step 2 of 8")
    start(page, "a green cross", 2)
    expect(statuses(page)).to_have_text(["Step 2 of 8"])

    page.reload()
    expect(statuses(page)).to_have_text(["Step 2 of 8"])
    expect(cards(page)).to_have_count(1)
    expect(field(page, "Prompt")).to_have_value("a green cross")

    page.context.set_offline(True)
    cut_connections(app.url)  # going offline leaves the open ones alone
    expect(page.get_by_text("Connection to the server was lost").first).to_be_visible()
    step.set()
    with page.expect_navigation():
        page.context.set_offline(False)
    expect(cards(page)).to_have_text(["a green crossSeed 2", "a red circleSeed 1"])
    open_chat(page)
    expect(page.locator("#transcript p")).to_have_text(["what colour is it?", "red"])
    expect_shown(page.locator("#transcript img"), 1)


def test_the_result_stays_after_a_request_that_fails_or_is_stopped(page, app, hold):
    earlier = generate(page, "a red circle", 1)
    with mock.patch.object(app.backend.caller.previewer, "render", side_effect=MemoryError):  # after the first step
        start(page, "a green cross")
        expect(statuses(page)).to_have_text([re.compile("Error: Out of memory")])
    assert result(page).tobytes() == earlier.tobytes()

    field(page, "Think first").check()
    step = hold("Step 2 of 8")
    button(page, "Generate").click()
    expect(statuses(page)).to_have_text(["Step 2 of 8"])
    expect_shown(page.get_by_alt_text("Preview"), 1)
    expect(page.locator("#result .thought")).to_contain_text("green cross")
    button(page, "Stop").click()
    expect(statuses(page)).to_have_text(["Stopping"])
    step.set()
    expect(statuses(page)).to_have_text(["Stopped"])
    assert result(page).tobytes() == earlier.tobytes()


def test_stop_followed_at_once_by_generate_with_slow_steps(page, hold):
    step = hold("Step 2 of 8")
    start(page, "a red circle")
    expect(statuses(page)).to_have_text(["Step 2 of 8"])
    field(page, "Prompt").fill("a green cross")

    # At its worst: the Stop is slow on its way, and arrives after the Generate.
    delayed = []
    page.route("**/queue/join*", lambda route: delayed.append(route), times=1)
    with page.expect_request("**/queue/join*"):
        button(page, "Stop").click()
    button(page, "Generate").click()
    expect(statuses(page)).to_have_text(["Step 2 of 8", "Waiting, 1 ahead"])
    delayed[0].continue_()
    expect(statuses(page)).to_have_text(["Stopping", "Waiting, 1 ahead"])
    step.set()
    expect(statuses(page)).to_have_text(["Stopped", re.compile("Done")])
    expect(cards(page)).to_have_count(1)
    assert shapes(result(page)) == [("green", "cross")]


def test_requests_wait_in_a_visible_queue_and_a_double_click_counts_once(page, hold):
    step = hold("Step 1 of 8")
    button(page, "a red circle").click()  # an example
    expect(field(page, "Prompt")).to_have_value("a red circle")
    button(page, "Generate").dblclick()
    for count, prompt in enumerate(["a green cross", "a blue diamond"], 1):
        expect(statuses(page)).to_have_count(count)
        start(page, prompt)
    expect(statuses(page)).to_have_text(["Step 1 of 8", "Waiting, 1 ahead", "Waiting, 2 ahead"])
    button(page, "Cancel").nth(1).click()
    expect(page.locator("#image-status .caption")).to_have_text(["a red circle", "a blue diamond"])
    step.set()
    expect(cards(page).locator(".caption")).to_have_text(["a blue diamond", "a red circle"])


def test_a_new_conversation_stays_empty_when_the_old_answer_was_on_its_way(page, hold, tmp_path):
    open_chat(page)
    answer = hold("Answering")
    ask(page, "what is this?")
    expect(page.locator("#transcript .state")).to_have_text("Answering")
    button(page, "New conversation").click()
    expect(page.locator("#transcript .question")).to_have_count(0)
    answer.set()

    upload(page, shape_file(tmp_path / "图 1.png"))
    expect_shown(page.locator("#chat-inputs img"), 1)
    ask(page, "what colour is it?")  # the model takes it up only when it has left the old question
    expect(page.locator("#transcript p")).to_have_text(["what colour is it?", "pink"])


def test_on_a_phone_prompt_button_and_progress_are_in_view_together(visit, app, hold):
    page = visit(app.url, PHONE, is_mobile=True, has_touch=True, permissions=["clipboard-read", "clipboard-write"])
    hold("Step 2 of 8")
    start(page, "a red circle")
    expect(statuses(page)).to_have_text(["Step 2 of 8"])
    page.evaluate("scrollTo(0, 0)")
    for control in (field(page, "Prompt"), button(page, "Generate"), statuses(page), button(page, "Paste")):
        expect(control).to_be_in_viewport(ratio=1)
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]

    page.evaluate("""async () => {
        const canvas = new OffscreenCanvas(64, 64);
        canvas.getContext("2d").fillRect(0, 0, 9, 9);
        await navigator.clipboard.write([new ClipboardItem({"image/png": await canvas.convertToBlob()})]);
    }""")
    button(page, "Paste").click()
    expect(page.locator("#image-inputs img")).to_have_attribute("alt", "pasted.png")


def test_three_input_images_are_all_shown_and_so_are_those_of_the_chat(page, tmp_path):
    files = [shape_file(tmp_path / f"{colour}.png", colour) for colour in ("red", "green", "blue")]
    upload(page, *files)
    expect_shown(page.locator("#image-inputs img"), 3)
    button(page, "Remove green.png").click()
    expect(page.locator("#image-inputs img").last).to_have_attribute("alt", "blue.png")
    expect(page.locator("#image-inputs img")).to_have_count(2)

    open_chat(page)
    upload(page, *files)
    expect_shown(page.locator("#chat-inputs img"), 3)
    ask(page, "what is this?")
    expect_shown(page.locator("#transcript img"), 3)
    expect(page.locator("#chat-inputs img")).to_have_count(0)


def test_a_broken_upload_gets_one_line_with_its_name(page, app, tmp_path):
    (tmp_path / "holiday.png").write_bytes(b"not an image")
    upload(page, tmp_path / "holiday.png", shape_file(tmp_path / "good.png"))
    error = page.locator("#image-status .error")
    expect(error).to_have_text(re.compile(r"^Error: holiday\.png cannot be read as an image[^/\\\n]{0,120}$"))
    expect_shown(page.locator("#image-inputs img"), 1)
    assert not list(app.folder.rglob("holiday*"))


def test_the_brush_changes_only_what_it_paints(page):
    before = generate(page, "a red circle on the left and a blue square on the right", 1)
    button(page, "Edit").click()
    button(page, "Brush").click()
    page.locator(".brush-width").fill("40")
    canvas = page.locator("svg.canvas")
    canvas.scroll_into_view_if_needed()
    box = canvas.locator("image").bounding_box()
    for count, across in enumerate((0.72, 0.85, 0.2), 1):
        page.mouse.move(box["x"] + across * box["width"], box["y"] + 0.25 * box["height"])
        page.mouse.down()
        page.mouse.move(box["x"] + across * box["width"], box["y"] + 0.75 * box["height"], steps=2)
        page.mouse.up()
        expect(canvas.locator("polyline.kept")).to_have_count(count)
    button(page, "Undo").click()
    expect(canvas.locator("polyline")).to_have_count(2)

    after = generate(page, "make the square green", 2)
    assert shapes(after) == [("green", "square"), ("red", "circle")]
    np.testing.assert_array_equal(np.array(after)[:, :32], np.array(before)[:, :32])


def test_the_brushs_controls_are_in_sight_on_a_laptop(visit, app):
    page = visit(app.url, {"width": 1280, "height": 720})
    generate(page, "a red circle", 1)
    button(page, "Edit").click()
    button(page, "Brush").click()
    expect(button(page, "Undo")).to_be_visible()
    page.evaluate("scrollTo(0, 0)")
    expect(button(page, "Undo")).to_be_in_viewport(ratio=1)


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_a_placeholder_is_as_readable_as_a_hint(visit, app, scheme):
    page = visit(app.url, color_scheme=scheme)
    placeholder = field(page, "Steps").evaluate("box => getComputedStyle(box, '::placeholder').color")
    expect(page.locator("#header p")).to_have_css("color", placeholder)


def test_answers_have_images_and_text_stays_text(page):
    open_chat(page)
    field(page, "Answer with text and images").check()
    ask(page, "draw a green square and describe it")
    link = page.locator("#transcript").get_by_role("link", name="Download")
    image = Image.open(io.BytesIO(page.request.get(link.evaluate("link => link.href")).body()))
    assert shapes(image) == [("green", "square")]
    expect(page.locator("#transcript figure + .answer")).to_contain_text("green square")

    field(page, "Answer with text and images").uncheck()
    ask(page, MARKUP)
    expect(page.locator("#transcript .question").last).to_have_text(MARKUP)
    expect(page.locator("#transcript .warning").first).to_contain_text("outside the vocabulary")

    page.get_by_role("tab", name="Generate and edit").click()
    field(page, "my-style").check()
    generate(page, MARKUP, 1)
    assert json.loads(result(page).info["diffusers-unified"])["lora"] == [["my-style", 1]]
    expect(page.locator("#image-status .warning")).to_contain_text("outside the vocabulary")
    for text in ("#image-status .caption", "#result .prompt", "#history .caption"):
        expect(page.locator(text)).to_have_text(MARKUP)
    start(page, "a red circle", seed=MARKUP)
    expect(page.locator("#image-status .error")).to_contain_text("Error: Seed: '<img src=x")

    page.get_by_role("tab", name="Memory plan").click()
    expect(field(page, "Where the weights are")).to_have_value(re.compile("MiB"))


def test_one_visitor_has_nothing_of_another(visit, app, hold):
    first, second = visit(app.url), visit(app.url)
    generate(first, "a red circle", 1)
    address = first.get_by_alt_text("Result").evaluate("image => image.src")
    assert (first.request.get(address).status, second.request.get(address).status) == (200, 404)

    step = hold("Step 1 of 8")
    start(first, "a green cross")
    expect(statuses(first)).to_have_text(["Step 1 of 8"])
    start(second, "a blue diamond")
    expect(statuses(second)).to_have_text(["Waiting, 1 ahead"])
    button(second, "Stop").click()
    expect(statuses(second)).to_have_text(["Stopped"])
    step.set()
    expect(cards(first)).to_have_count(2)
    assert cards(second).count() == 0


@pytest.mark.skipif(os.name != "posix", reason="needs SIGHUP")
def test_uploads_are_removed_when_the_terminal_closes(visit, monkeypatch, tmp_path):
    """The real command. test_app_environment.py has the other signals."""
    (temporary := tmp_path / "temporary").mkdir()
    port, wait_for = free_port(), app_command._wait_for

    def use_and_hang_up(signals):
        page = visit(f"http://127.0.0.1:{port}/")
        upload(page, shape_file(tmp_path / "private.png"))
        expect_shown(page.locator("#image-inputs img"), 1)
        assert list(temporary.rglob("private.png"))
        assert signal.getsignal(signal.SIGHUP) != signal.SIG_DFL  # or the next line would end pytest
        signal.raise_signal(signal.SIGHUP)
        wait_for(signals)

    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    monkeypatch.setattr(app_command, "_wait_for", use_and_hang_up)
    inherited = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # pytest may run under nohup
    try:
        with mock.patch.dict(os.environ):
            assert main(["app", "--port", str(port)]) == 130
    finally:
        signal.signal(signal.SIGHUP, inherited)
    assert [path for path in temporary.rglob("*") if "diffusers-unified" in str(path.relative_to(temporary))] == []


def test_it_listens_on_localhost_and_has_no_other_connection(app):
    connections = psutil.Process().net_connections()
    addresses = {address.ip for entry in connections for address in (entry.laddr, entry.raddr) if address}
    assert addresses == {"127.0.0.1"}


def test_urls_other_names_and_other_files_are_refused(app, hub):
    def refusal(path, body=None, **headers):
        request = urllib.request.Request(app.url + path, body and json.dumps(body).encode(), headers)
        with pytest.raises(urllib.error.HTTPError, match="403") as caught:
            urllib.request.urlopen(request)
        return caught.value.read().decode()

    file = {"path": f"{hub.url}/a.png", "meta": {"_type": "gradio.FileData"}}
    assert "not fetched" in refusal("gradio_api/queue/join", {"data": [[file]], "fn_index": 1})
    assert "not fetched" in refusal(f"gradio_api/file={hub.url}/a.png")
    assert "at most" in refusal("gradio_api/queue/join", {"data": ["a" * 10**7]})
    assert "localhost" in refusal("", Host="elsewhere.test")
    assert "own requests" in refusal(f"gradio_api/file={Path(__file__).as_posix()}")
