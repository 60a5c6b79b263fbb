"""The page's controls. Text from a visitor or the model goes only into text boxes, or through `html.escape`."""

import html
from collections.abc import Iterator, Sequence
from typing import Any

import gradio as gr
from gradio.components import Component

from .jobs import Progress
from .studio import KEPT_SECONDS, Backend, Exchange, Form, without_tags

CSS = """
.gradio-container .app { max-width: 90rem; margin: 0 auto; }
#inputs .grid-wrap { padding-top: 2.2rem; }
#result img, #inputs img { width: 100%; height: 100%; object-fit: contain; }
#result .image-frame { width: 100%; height: 100%; }
#plan textarea { font-family: var(--font-mono); }
#transcript { min-height: 20rem; }
#transcript p { white-space: pre-wrap; overflow-wrap: anywhere; width: fit-content; max-width: 85%;
    margin: 0.5rem 0; padding: 0.5rem 0.8rem; border-radius: 0.8rem; background: var(--background-fill-secondary); }
#transcript .question { margin-left: auto; background: var(--color-accent-soft); }
#transcript .thought { font-style: italic; opacity: 0.7; }
"""
# `Backend` has its own queue, in which a waiting request can be stopped, so Gradio's lets every request through.
_EVENT: dict[str, Any] = {"concurrency_limit": None, "show_progress": "hidden", "api_visibility": "private"}


def build_page(backend: Backend) -> gr.Blocks:
    page = gr.Blocks(
        title="diffusers-unified", analytics_enabled=False, fill_width=True, delete_cache=(3600, KEPT_SECONDS)
    )
    with page:
        name = backend.family.name if backend.setup["model"] else "the built-in toy, which knows simple shapes"
        gr.HTML(f"<b style='font-size: 1.4em'>diffusers-unified</b> &ensp; Running {html.escape(name)}.")
        with gr.Row():
            with gr.Column(scale=1, min_width=340):
                fields = _shared_fields(backend)
            with gr.Column(scale=2):
                with gr.Tab("Draw and edit" if backend.supports_text else "Draw"):
                    _image_tab(backend, fields)
                if backend.supports_text:
                    with gr.Tab("Chat"):
                        _chat_tab(backend, fields)
                with gr.Tab("Memory plan") as tab:
                    plan = gr.Textbox(label="Where the weights are", lines=6, interactive=False, elem_id="plan")
                    tab.select(backend.memory_plan, None, plan, **_EVENT)

        def leave(request: gr.Request) -> None:
            backend.jobs.stop(str(request.session_hash))

        page.unload(leave)
    return page


def _shared_fields(backend: Backend) -> dict[str, Component]:
    """By their names in `Form`."""
    fields: dict[str, Component] = {}
    fields["images"] = gr.Gallery(
        label="Pictures to edit or ask about",
        type="filepath",
        file_types=["image"],
        sources=["upload", "clipboard"],
        interactive=True,
        allow_preview=False,
        object_fit="contain",
        height=215,
        fit_columns=False,
        buttons=[],
        visible=backend.supports_text,
        elem_id="inputs",
    )
    fields["think"] = gr.Checkbox(
        bool(backend.defaults.get("think")), label="Think first", visible=backend.supports_text
    )
    with gr.Group(visible=bool(backend.choices)):
        on = [label for label, choice in backend.choices.items() if choice.preloaded]
        fields["adapters"] = gr.CheckboxGroup(list(backend.choices), value=on, label="LoRA")
        fields["strength"] = gr.Slider(0, 2, 1, step=0.05, label="Strength")
    with gr.Row():
        for name, hint in {"size": "WxH", "steps": "auto", "guidance": "auto", "seed": "new"}.items():
            fields[name] = gr.Textbox(label=name.title(), placeholder=hint, max_lines=1, min_width=80)
    return fields


def _read_form(text: str | None, fields: dict[str, Component], values: dict[Component, Any]) -> Form:
    given = {name: values[field] for name, field in fields.items() if values[field] is not None}
    given["images"] = [file for file, _ in given.get("images", ())]
    return Form(text or "", **given)


def _status(progress: Progress) -> str:
    return "\n".join([progress.status, *(f"Warning: {note}" for note in progress.notes)])


def _stop_button(backend: Backend) -> None:
    def stop(request: gr.Request) -> None:
        backend.jobs.stop(str(request.session_hash))

    gr.Button("Stop", min_width=80).click(stop, **_EVENT)


def _image_tab(backend: Backend, fields: dict[str, Component]) -> None:
    prompt = gr.Textbox(label="Prompt", placeholder="What to draw, or how to change the pictures")
    with gr.Row():
        start = gr.Button("Draw", variant="primary", min_width=80)
        _stop_button(backend)
        reuse = gr.Button("Use as input", min_width=80, visible=backend.supports_text)
    with gr.Row():
        buttons: Any = ["download", "fullscreen"]
        result = gr.Image(label="Result", interactive=False, height=354, buttons=buttons, scale=3, elem_id="result")
        with gr.Column(scale=2, min_width=200):
            thought = gr.Textbox(
                label="Thought", interactive=False, lines=8, max_lines=8, visible=backend.supports_text
            )
            status = gr.Textbox(label="Status", interactive=False, lines=3, elem_id="draw-status")
    last_file = gr.State()

    def generate(values: dict[Component, Any], request: gr.Request) -> Iterator[tuple[object, ...]]:
        form = _read_form(values[prompt], fields, values)
        shown = object()
        for progress in backend.generate(str(request.session_hash), form):
            image = gr.skip() if progress.image is shown else progress.image
            shown = progress.image
            file = progress.image if progress.finished else None
            yield image, without_tags(progress.text), _status(progress), file

    def as_input(file: str | None) -> object:
        return [file] if file else gr.skip()

    outputs = [result, thought, status, last_file]
    gr.on([start.click, prompt.submit], generate, {prompt, *fields.values()}, outputs, **_EVENT)
    reuse.click(as_input, last_file, fields["images"], **_EVENT)


def _chat_tab(backend: Backend, fields: dict[str, Component]) -> None:
    transcript = gr.HTML(max_height=420, autoscroll=True, elem_id="transcript")
    question = gr.Textbox(label="Question", placeholder="Ask about the pictures, or anything else")
    with gr.Row():
        send = gr.Button("Send", variant="primary", min_width=80)
        _stop_button(backend)
        forget = gr.Button("New conversation", min_width=80)
    status = gr.Textbox(label="Status", interactive=False, elem_id="chat-status")
    exchanges = gr.State([])

    def chat(values: dict[Component, Any], request: gr.Request) -> Iterator[tuple[object, ...]]:
        past = values[exchanges]
        form = _read_form(values[question], fields, values)
        for progress, exchange in backend.chat(str(request.session_hash), form, past):
            # A question that failed stays in its box and out of the conversation.
            conversation = [*past, exchange]
            if progress.finished:
                yield _transcript(conversation), _status(progress), conversation, ""
            else:
                yield _transcript(conversation), _status(progress), gr.skip(), gr.skip()

    inputs = {question, exchanges, *fields.values()}
    gr.on([send.click, question.submit], chat, inputs, [transcript, status, exchanges, question], **_EVENT)
    forget.click(lambda: ("", "", []), None, [transcript, status, exchanges], **_EVENT)


def _transcript(exchanges: Sequence[Exchange]) -> str:
    paragraphs = []
    for exchange in exchanges:
        thought, answer = exchange.thought_and_answer
        attached = f"[{len(exchange.images)} picture(s)] " if exchange.images else ""
        texts = {"question": attached + exchange.question, "thought": thought, "answer": answer}
        paragraphs += [f'<p class="{kind}">{html.escape(text)}</p>' for kind, text in texts.items() if text]
    return "".join(paragraphs)
