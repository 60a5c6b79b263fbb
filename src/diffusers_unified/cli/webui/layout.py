"""The page's controls, and the events behind them.

All that a visitor has made is kept by the `Backend`. A button only changes that state, and one stream, `follow`, shows
it. So a page that is loaded again, even in the middle of an image, looks as the one before it did.
"""

import asyncio
import html
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

import gradio as gr
from gradio.components import Component
from gradio.events import Dependency

from ...engine.params import Task
from ...pipelines.model_card import is_toy
from . import views
from .forms import Form
from .studio import Backend
from .visitors import Tab, Visitor

COOKIE = "diffusers-unified-visitor"
CSS = files(__package__).joinpath("page.css").read_text(encoding="utf-8")
THEME = gr.themes.Default(primary_hue="indigo", font=[gr.themes.LocalFont("IBM Plex Sans"), "sans-serif"]).set(
    body_text_color_subdued="*neutral_500",
    button_large_text_weight="400",
    button_medium_text_weight="400",
    checkbox_border_color="*neutral_400",
    checkbox_border_color_dark="*neutral_400",
    input_placeholder_color="*neutral_500",
    input_placeholder_color_dark="*neutral_400",
)
_SCRIPT = files(__package__).joinpath("page.js").read_text(encoding="utf-8")

_EXAMPLES = {
    Tab.IMAGE: [
        "A red fox in fresh snow, at dawn",
        'A poster for a jazz night that says "Blue Hour"',
        "水墨画，山间的小村庄",
    ],
    Tab.CHAT: ["Describe this image.", "What does the text in it say?", "Show how to fold a paper boat."],
}
_TOY_EXAMPLES = {
    Tab.IMAGE: ["a red circle", "a blue square above a pink cross", "a small green triangle on a black background"],
    Tab.CHAT: ["what is this?", "how many shapes are there?", "where is it?"],
}
_TOY_INTRODUCTION = "A toy model is running. It knows only one or two coloured shapes, at 64 x 64 pixels."
_TOY_INTERLEAVING = "The toy model can do this at the start of a conversation: draw a green square and describe it."

_REFRESH_SECONDS = 0.15
_KEEP_ALIVE_SECONDS = 2
_UPLOAD_SECONDS = 600  # after which Gradio deletes a file whose page went away before it could hand it over
_QUIET: dict[str, Any] = {"show_progress": "hidden", "api_visibility": "private"}
# Presses are handled in order, and none is dropped. Each is quick, as the model has a queue of its own.
_PRESS = _QUIET | {"trigger_mode": "multiple", "concurrency_id": "presses", "concurrency_limit": 1}
_STAMP = "(_, ...values) => [Date.now(), ...values]"
_REFRESH = "() => { document.dispatchEvent(new Event('pressed')) }"

Fields = dict[str, Component]  # by their names in `Form`


@dataclass
class _TabControls:
    fields: Fields
    start: gr.Button
    stop: gr.Button
    upload: gr.UploadButton


def build_page(backend: Backend) -> gr.Blocks:
    page = gr.Blocks(
        title="diffusers-unified",
        analytics_enabled=False,
        fill_width=True,
        delete_cache=(_UPLOAD_SECONDS, _UPLOAD_SECONDS),
    )
    with page:
        _Page(backend, page)
    return page


class _Page:
    def __init__(self, backend: Backend, page: gr.Blocks) -> None:
        self.backend = backend
        self.family = backend.caller.family
        self.examples = _TOY_EXAMPLES if is_toy(backend.pipeline) else _EXAMPLES
        self.input_tabs = [Tab.IMAGE] if backend.caller.is_unified else []
        self.views: dict[gr.HTML, Callable[[Visitor], str]] = {}
        self.controls: dict[Tab, _TabControls] = {}
        self.clock = gr.Number(visible=False)  # `_STAMP` puts the time of a press in its place

        introduction = _TOY_INTRODUCTION if is_toy(backend.pipeline) else f"Running {self.family.name}."
        self.header = gr.HTML(
            f"<h1>diffusers-unified</h1><p>{html.escape(introduction)}</p>", js_on_load=_SCRIPT, elem_id="header"
        )
        with gr.Row():
            with gr.Column(scale=4, elem_id="main"), gr.Tabs() as self.tabs:
                with gr.Tab("Generate and edit" if self.input_tabs else "Generate", id=Tab.IMAGE.value):
                    self._image_tab()
                if self.family.supports(Task.TEXT):
                    self.input_tabs.append(Tab.CHAT)
                    with gr.Tab("Chat", id=Tab.CHAT.value):
                        self._chat_tab()
                with gr.Tab("Memory plan") as tab:
                    plan = gr.Textbox(label="Where the weights are", lines=6, interactive=False, elem_id="plan")
                    tab.select(backend.memory_plan, None, plan, **_QUIET)
            with gr.Column(scale=1, min_width=230):
                settings = self._settings()
        for controls in self.controls.values():
            controls.fields |= settings
        self._connect(page)

    # The controls

    def _image_tab(self) -> None:
        with gr.Row():
            with gr.Column(min_width=300):
                hint = "What to generate, or what to change" if self.input_tabs else "What to generate"
                prompt = gr.Textbox(label="Prompt", placeholder=hint, max_lines=6, elem_id="prompt")
                with gr.Row():
                    start = gr.Button("Generate", variant="primary", scale=2, min_width=80)
                    stop = gr.Button("Stop", min_width=80)
                self._status(Tab.IMAGE)
                upload = self._inputs(Tab.IMAGE)
                gr.Examples(self.examples[Tab.IMAGE], prompt, api_visibility="private", elem_id="examples")
            with gr.Column(min_width=300):
                self._view("result", partial(views.result, input_tabs=self.input_tabs))
        self._view("history", views.history)
        self.controls[Tab.IMAGE] = _TabControls({"text": prompt}, start, stop, upload)

    def _chat_tab(self) -> None:
        queue = self.backend.queue
        self._view("transcript", lambda visitor: views.transcript(visitor.panels[Tab.CHAT], queue))
        question = gr.Textbox(label="Question", max_lines=6)
        with gr.Row():
            send = gr.Button("Send", variant="primary", scale=2, min_width=70)
            stop = gr.Button("Stop", min_width=70)
            forget = gr.Button("New conversation", min_width=170)
        self._status(Tab.CHAT)
        upload = self._inputs(Tab.CHAT)
        can_interleave = self.family.supports(Task.INTERLEAVED)
        hint = _TOY_INTERLEAVING if is_toy(self.backend.pipeline) else None
        interleave = gr.Checkbox(label="Answer with text and images", info=hint, visible=can_interleave)
        gr.Examples(self.examples[Tab.CHAT], question, api_visibility="private")
        self.controls[Tab.CHAT] = _TabControls({"text": question, "interleave": interleave}, send, stop, upload)

        def new_conversation(request: gr.Request, pressed: float) -> None:
            self.backend.new_conversation(_secret(request), pressed)

        _then_refresh(forget.click(new_conversation, self.clock, js=_STAMP, **_PRESS))

    def _status(self, tab: Tab) -> None:
        self._view(f"{tab.value}-status", lambda visitor: views.status(visitor.panels[tab], tab, self.backend.queue))

    def _inputs(self, tab: Tab) -> gr.UploadButton:
        self._view(f"{tab.value}-inputs", partial(views.inputs, tab=tab))
        with gr.Row(visible=tab in self.input_tabs, elem_classes="adding"):
            upload = gr.UploadButton("Add images", file_count="multiple", size="md", min_width=80)
            gr.Button("Paste", size="md", min_width=80, elem_classes="paste")  # `page.js` gives it its work
        return upload

    def _settings(self) -> Fields:
        fields: Fields = {}
        thinks = bool(self.family.defaults.get("think"))
        fields["think"] = gr.Checkbox(thinks, label="Think first", visible=self.backend.caller.is_unified)
        with gr.Row(elem_id="numbers"):
            for name, hint in {"size": "WxH", "steps": "auto", "guidance": "auto", "seed": "new"}.items():
                fields[name] = gr.Textbox(label=name.title(), placeholder=hint, max_lines=1, min_width=0)
        choices = self.backend.choices
        with gr.Group(visible=bool(choices)):
            ticked = [label for label, choice in choices.items() if choice.preloaded]
            fields["adapters"] = gr.CheckboxGroup(list(choices), value=ticked, label="LoRA")
            fields["strength"] = gr.Slider(0, 2, 1, step=0.05, label="Strength")
        return fields

    def _view(self, name: str, render: Callable[[Visitor], str]) -> None:
        view = gr.HTML(render(Visitor()), js_on_load=None, apply_default_css=False, elem_id=name, elem_classes="view")
        self.views[view] = render

    # The events

    def _connect(self, page: gr.Blocks) -> None:
        fields: list[Component] = []
        for tab, controls in self.controls.items():
            self._connect_tab(tab, controls)
            fields += [field for field in controls.fields.values() if field not in fields]
        _then_refresh(self.header.click(self._act, None, [self.tabs, *fields], **_PRESS))
        # A press while it runs starts it once more afterwards, so only one stream writes to the views at a time.
        triggers = [page.load, self.header.focus]
        gr.on(triggers, self._follow, None, [*self.views], trigger_mode="always_last", concurrency_limit=None, **_QUIET)

        draft = gr.BrowserState(storage_key="diffusers-unified-fields")
        gr.on([field.change for field in fields], None, fields, draft, js="(...values) => [values]", **_QUIET)
        page.load(None, [draft, *fields], fields, js="(draft, ...values) => draft ?? values", **_QUIET)

    def _connect_tab(self, tab: Tab, controls: _TabControls) -> None:
        text = controls.fields["text"]

        def start(request: gr.Request, pressed: float, *values: Any) -> object:
            form = _read_form(dict(zip(controls.fields, values, strict=True)))
            if tab is Tab.IMAGE:
                self.backend.generate(_secret(request), form, pressed)
            elif self.backend.ask(_secret(request), form, pressed):
                return ""
            return gr.skip()

        def stop(request: gr.Request, pressed: float) -> None:
            self.backend.stop(_secret(request), tab, pressed)

        def upload(request: gr.Request, uploads: Sequence[str] | None) -> None:
            self.backend.upload(_secret(request), tab, [Path(file) for file in uploads or ()])

        inputs = [self.clock, *controls.fields.values()]
        _then_refresh(gr.on([controls.start.click, text.submit], start, inputs, text, js=_STAMP, **_PRESS))
        _then_refresh(controls.stop.click(stop, self.clock, js=_STAMP, **_PRESS))
        # Apart from the presses, as a large photograph takes seconds to read.
        _then_refresh(controls.upload.upload(upload, controls.upload, **_PRESS | {"concurrency_id": "uploads"}))

    def _act(self, request: gr.Request, event: gr.EventData) -> object:
        """A button of the views, or a stroke of the brush."""
        backend = self.backend
        secret = _secret(request)
        tab = Tab(event.tab)
        match event.action:
            case "select":
                backend.select(secret, event.id)
            case "remove" | "delete":
                backend.remove(secret, event.id)
            case "again":
                backend.generate_again(secret, event.id, float(event.pressed))
            case "restore":
                if form := backend.restore(secret, tab, event.id):
                    return {field: getattr(form, name) for name, field in self.controls[tab].fields.items()}
            case "use-as-input":
                backend.use_as_input(secret, tab, event.id)
                changes: dict[object, object] = {self.tabs: gr.Tabs(selected=tab.value)}
                if tab is Tab.IMAGE:
                    changes[self.controls[tab].fields["seed"]] = ""  # the image's own seed would ruin the edit
                return changes
            case "remove-input":
                backend.remove_input(secret, tab, event.id)
            case "brush":
                backend.toggle_brush(secret)
            case "paint":
                backend.paint(secret, event.width, event.points)
            case "undo":
                backend.undo_stroke(secret)
        return gr.skip()

    async def _follow(self, request: gr.Request) -> AsyncIterator[object]:
        """Sends the views as they change, until the visitor has nothing left in the queue."""
        secret = _secret(request)
        shown: dict[gr.HTML, str] = {}
        last_sent = 0.0
        while True:
            visitor = self.backend.visitors.get(secret)
            is_busy = visitor.is_busy  # read first, so that the last views are those of the end
            rendered = {view: render(visitor) for view, render in self.views.items()}
            changed = {view: content for view, content in rendered.items() if content != shown.get(view)}
            # Gradio finds that a page has gone only when there is something to send to it.
            if changed or time.monotonic() > last_sent + _KEEP_ALIVE_SECONDS:
                yield changed or gr.skip()
                shown = rendered
                last_sent = time.monotonic()
            if not is_busy:
                return
            await asyncio.sleep(_REFRESH_SECONDS)


def _then_refresh(event: Dependency) -> None:
    event.then(None, js=_REFRESH, trigger_mode="multiple", **_QUIET)


def _read_form(values: Mapping[str, Any]) -> Form:
    given = {name: value for name, value in values.items() if value is not None}
    given.setdefault("text", "")
    return Form(**given)


def _secret(request: gr.Request) -> str:
    secret = dict(request.cookies).get(COOKIE)
    if not secret:
        raise gr.Error("The page keeps your history by a cookie. Allow it, and reload.", print_exception=False)
    return secret
