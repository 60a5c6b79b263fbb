"""The page's controls. Text from a visitor or the model goes only into text boxes, or through `html.escape`."""

import html
from collections.abc import Iterator, Sequence
from typing import Any

import gradio as gr

from .jobs import Progress
from .studio import KEPT_SECONDS, Exchange, Form, Studio, without_tags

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
# `Studio` has its own queue, in which a waiting request can be stopped, so Gradio's lets every request through.
_EVENT: dict[str, Any] = {"concurrency_limit": None, "show_progress": "hidden", "api_visibility": "private"}


def build_page(studio: Studio) -> gr.Blocks:
    page = gr.Blocks(
        title="diffusers-unified", analytics_enabled=False, fill_width=True, delete_cache=(3600, KEPT_SECONDS)
    )
    with page:
        name = studio.family.name if studio.setup["model"] else "the built-in toy, which knows simple shapes"
        gr.HTML(f"<b style='font-size: 1.4em'>diffusers-unified</b> &ensp; Running {html.escape(name)}.")
        with gr.Row():
            with gr.Column(scale=1, min_width=340):
                fields = _shared_fields(studio)
            with gr.Column(scale=2):
                with gr.Tab("Draw and edit" if studio.writes else "Draw"):
                    _drawing_tab(studio, fields)
                if studio.writes:
                    with gr.Tab("Chat"):
                        _chat_tab(studio, fields)
                with gr.Tab("Memory plan") as tab:
                    plan = gr.Textbox(label="Where the weights are", lines=6, interactive=False, elem_id="plan")
                    tab.select(studio.memory_plan, None, plan, **_EVENT)

        def leave(request: gr.Request) -> None:
            studio.jobs.stop(str(request.session_hash))

        page.unload(leave)
    return page


def _shared_fields(studio: Studio) -> dict[str, Any]:
    """By their names in `Form`."""
    fields: dict[str, Any] = {}
    fields["pictures"] = gr.Gallery(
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
        visible=studio.writes,
        elem_id="inputs",
    )
    fields["think"] = gr.Checkbox(bool(studio.defaults.get("think")), label="Think first", visible=studio.writes)
    with gr.Group(visible=bool(studio.choices)):
        on = [label for label, choice in studio.choices.items() if choice.preloaded]
        fields["adapters"] = gr.CheckboxGroup(list(studio.choices), value=on, label="LoRA")
        fields["strength"] = gr.Slider(0, 2, 1, step=0.05, label="Strength")
    with gr.Row():
        for name, hint in {"size": "WxH", "steps": "auto", "guidance": "auto", "seed": "new"}.items():
            fields[name] = gr.Textbox(label=name.title(), placeholder=hint, max_lines=1, min_width=80)
    return fields


def _read_form(text: str | None, fields: dict[str, Any], values: dict[Any, Any]) -> Form:
    given = {name: values[field] for name, field in fields.items() if values[field] is not None}
    given["pictures"] = [file for file, _ in given.get("pictures", ())]
    return Form(text or "", **given)


def _status(progress: Progress) -> str:
    return "\n".join([progress.status, *(f"Warning: {note}" for note in progress.notes)])


def _stop_button(studio: Studio) -> None:
    def stop(request: gr.Request) -> None:
        studio.jobs.stop(str(request.session_hash))

    gr.Button("Stop", min_width=80).click(stop, **_EVENT)


def _drawing_tab(studio: Studio, fields: dict[str, Any]) -> None:
    prompt = gr.Textbox(label="Prompt", placeholder="What to draw, or how to change the pictures")
    with gr.Row():
        start = gr.Button("Draw", variant="primary", min_width=80)
        _stop_button(studio)
        reuse = gr.Button("Use as input", min_width=80, visible=studio.writes)
    with gr.Row():
        buttons: Any = ["download", "fullscreen"]
        result = gr.Image(label="Result", interactive=False, height=354, buttons=buttons, scale=3, elem_id="result")
        with gr.Column(scale=2, min_width=200):
            thought = gr.Textbox(label="Thought", interactive=False, lines=8, max_lines=8, visible=studio.writes)
            status = gr.Textbox(label="Status", interactive=False, lines=3, elem_id="draw-status")
    last_file = gr.State()

    def draw(values: dict[Any, Any], request: gr.Request) -> Iterator[tuple[Any, ...]]:
        shown: Any = object()
        for progress in studio.draw(str(request.session_hash), _read_form(values[prompt], fields, values)):
            picture, shown = gr.skip() if progress.picture is shown else progress.picture, progress.picture
            file = progress.picture if progress.finished else None
            yield picture, without_tags(progress.text), _status(progress), file

    def as_input(file: str | None) -> Any:
        return [file] if file else gr.skip()

    outputs = [result, thought, status, last_file]
    gr.on([start.click, prompt.submit], draw, {prompt, *fields.values()}, outputs, **_EVENT)
    reuse.click(as_input, last_file, fields["pictures"], **_EVENT)


def _chat_tab(studio: Studio, fields: dict[str, Any]) -> None:
    transcript = gr.HTML(max_height=420, autoscroll=True, elem_id="transcript")
    question = gr.Textbox(label="Question", placeholder="Ask about the pictures, or anything else")
    with gr.Row():
        send = gr.Button("Send", variant="primary", min_width=80)
        _stop_button(studio)
        forget = gr.Button("New conversation", min_width=80)
    status = gr.Textbox(label="Status", interactive=False, elem_id="chat-status")
    exchanges = gr.State([])

    def chat(values: dict[Any, Any], request: gr.Request) -> Iterator[tuple[Any, ...]]:
        past, form = values[exchanges], _read_form(values[question], fields, values)
        for progress, exchange in studio.chat(str(request.session_hash), form, past):
            # A question that failed stays in its box and out of the conversation.
            whole = [*past, exchange]
            done = (whole, "") if progress.finished else (gr.skip(), gr.skip())
            yield _transcript(whole), _status(progress), *done

    inputs = {question, exchanges, *fields.values()}
    gr.on([send.click, question.submit], chat, inputs, [transcript, status, exchanges, question], **_EVENT)
    forget.click(lambda: ("", "", []), None, [transcript, status, exchanges], **_EVENT)


def _transcript(exchanges: Sequence[Exchange]) -> str:
    paragraphs = []
    for exchange in exchanges:
        thought, answer = exchange.thought_and_answer
        attached = f"[{len(exchange.pictures)} picture(s)] " if exchange.pictures else ""
        texts = {"question": attached + exchange.question, "thought": thought, "answer": answer}
        paragraphs += [f'<p class="{kind}">{html.escape(text)}</p>' for kind, text in texts.items() if text]
    return "".join(paragraphs)
