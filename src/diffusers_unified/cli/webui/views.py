"""A visitor's state as HTML. Text from a visitor or the model goes only through `escape`.

A button's `data-action` names what `layout.py` does when it is pressed.
"""

from collections.abc import Sequence
from html import escape

from .calls import split_reply
from .forms import Inputs
from .jobs import JobQueue, QueuedJob
from .storage import StoredImage
from .visitors import Panel, Tab, Visitor

_CAPTION_CHARACTERS = 120
_INPUT_LABELS = {Tab.IMAGE: "Edit", Tab.CHAT: "Ask about it"}


def status(panel: Panel, tab: Tab, queue: JobQueue) -> str:
    """The notices, and for images a row for each request in the queue. Those of the chat are in its transcript."""
    rows = [_message(notice) for notice in panel.notices]
    for job in panel.recent if tab is Tab.IMAGE else ():
        cancel = "" if job.ended else _button("✕", "remove", tab, job.id, label="Cancel")
        rows.append(
            f'<div class="job"><div class="line"><span class="caption">{_caption(job)}</span>{cancel}</div>'
            f"{_progress(job, queue)}{_warnings(job.progress.warnings)}</div>"
        )
    return f'<div role="status">{"".join(rows)}</div>'


def inputs(visitor: Visitor, tab: Tab) -> str:
    given = visitor.panels[tab].inputs
    if not given.images:
        return ""
    tiles = ""
    for image in given.images:
        remove = _button("✕", "remove-input", tab, image.id, label=f"Remove {image.file.name}")
        tiles += f'<div class="tile">{_thumbnail(image)}{remove}</div>'
    if tab is Tab.CHAT:
        return f'<div class="tiles">{tiles}</div><p class="hint">These go with your next question.</p>'
    if visitor.brushing:
        return f'<div class="tiles">{tiles}</div>{_brush(given)}'
    hint = '<p class="hint">The prompt edits these images. Remove them to generate from text.</p>'
    return f'<div class="tiles">{tiles}{_button("Brush", "brush", tab)}</div>{hint}'


def result(visitor: Visitor, input_tabs: Sequence[Tab]) -> str:
    """An earlier image stays until the one being generated has a preview."""
    running = next((job for job in visitor.panels[Tab.IMAGE].jobs if not job.ended), None)
    thought = ""
    if running and not visitor.selected and not running.progress.succeeded:
        progress = running.progress
        thought = _thought(progress.texts)
        if progress.previews:
            return f'<div class="frame">{_preview(progress.previews[-1])}</div><p class="hint">Preview</p>{thought}'
    job = visitor.shown
    if job is None:
        return f'<p class="frame">Your image will appear here.</p>{thought}'
    (image,) = job.progress.images
    buttons = [
        _download(image),
        *(_button(_INPUT_LABELS[tab], "use-as-input", tab, image.id) for tab in input_tabs),
        _button("Generate again", "again", Tab.IMAGE, job.id, label="Generate again with a new seed"),
        _button("Use settings", "restore", Tab.IMAGE, job.id, label="Use settings: fill in its prompt and seed"),
        _button("Delete", "delete", Tab.IMAGE, job.id),
    ]
    return (
        f'<a class="frame" href="{_url(image)}" target="_blank"><img alt="Result" src="{_url(image)}">'
        f'</a><p class="prompt">{escape(job.form.text)}</p>'
        f'<p class="hint">Seed {job.settings.seed}, {image.width} x {image.height}</p>'
        f'<div class="actions">{"".join(buttons)}</div>{thought or _thought(job.progress.texts)}'
    )


def history(visitor: Visitor) -> str:
    cards = ""
    shown = visitor.shown
    for job in reversed(visitor.panels[Tab.IMAGE].history):
        cards += (
            f'<button class="card" data-action="select" data-tab="{Tab.IMAGE.value}" data-id="{job.id}"'
            f' aria-current="{str(job is shown).lower()}" title="{_caption(job)}">'
            f'{_thumbnail(job.progress.images[0])}<span class="caption">{_caption(job)}</span>'
            f'<span class="hint">Seed {job.settings.seed}</span></button>'
        )
    hint = '<p class="hint">It lasts until the app ends, so download what you want to keep.</p>'
    return cards and f'<h3>History</h3>{hint}<div class="cards">{cards}</div>'


def transcript(panel: Panel, queue: JobQueue) -> str:
    blocks = []
    warned: set[str] = set()  # a warning about an earlier question comes again with each later one
    for job in panel.jobs:
        if job.inputs.images:
            blocks.append(f'<div class="tiles attached">{"".join(map(_thumbnail, job.inputs.images))}</div>')
        blocks.append(f'<p class="question">{escape(job.form.text)}</p>')
        blocks += _reply(job)
        warnings = job.progress.warnings
        blocks.append(_warnings([warning for warning in warnings if warning not in warned]))
        warned.update(warnings)
        if job.progress.succeeded:
            continue
        blocks.append(_progress(job, queue))
        if job.ended:
            blocks.append(_button("Edit the question", "restore", Tab.CHAT, job.id))
    return "".join(blocks) or '<p class="hint">Ask about an image, or about anything else.</p>'


def _reply(job: QueuedJob) -> list[str]:
    progress = job.progress
    blocks = []
    for is_thought, part in split_reply(progress.texts):
        if isinstance(part, str):
            blocks.append(f'<p class="{"thought" if is_thought else "answer"}">{escape(part)}</p>')
        elif part < len(progress.images):
            image = progress.images[part]
            actions = _download(image) + _button("Edit", "use-as-input", Tab.IMAGE, image.id)
            blocks.append(f'<figure>{_thumbnail(image)}<div class="actions">{actions}</div></figure>')
        elif part < len(progress.previews):
            blocks.append(f"<figure>{_preview(progress.previews[part])}</figure>")
    return blocks


def _thought(texts: Sequence[str]) -> str:
    parts = [str(part) for _, part in split_reply(texts)]
    return f'<p class="thought">{escape(" ".join(parts))}</p>' if parts else ""


def _brush(given: Inputs) -> str:
    image = given.images[0]
    lines = ""
    for stroke in given.strokes:
        points = " ".join(f"{x:.1f},{y:.1f}" for x, y in (stroke.points[0], *stroke.points))  # one point is a dot
        lines += f'<polyline class="kept" stroke-width="{stroke.width:.1f}" points="{points}"/>'
    return (
        '<p class="hint">Paint over the part to change. The rest of the first image stays as it is.</p>'
        '<div class="actions">'
        '<label>Width <input class="brush-width" type="range" min="1" max="40" value="15"></label>'
        f"{_button('Undo', 'undo', Tab.IMAGE)}{_button('Remove mask', 'brush', Tab.IMAGE)}</div>"
        f'<svg class="canvas" viewBox="0 0 {image.width} {image.height}" aria-label="Mask">'
        f'<image href="{_url(image, "thumbnail")}" width="{image.width}" height="{image.height}"/>'
        f'<g class="strokes">{lines}</g></svg>'
    )


def _progress(job: QueuedJob, queue: JobQueue) -> str:
    fraction = job.progress.fraction
    bar = "" if fraction is None else f'<progress value="{fraction:.3f}"></progress>'
    return f'<div class="line state">{_message(queue.status(job))}{bar}</div>'


def _warnings(warnings: Sequence[str]) -> str:
    return "".join(_message(f"Warning: {warning}") for warning in warnings)


def _message(text: str) -> str:
    kind = {"Error": "error", "Warning": "warning"}.get(text.partition(":")[0], "note")
    return f'<p class="{kind}">{escape(text)}</p>'


def _caption(job: QueuedJob) -> str:
    text = job.form.text
    return escape(text if len(text) <= _CAPTION_CHARACTERS else f"{text[:_CAPTION_CHARACTERS]}…")


def _button(text: str, action: str, tab: Tab, target: str = "", label: str = "") -> str:
    attributes = f'data-action="{action}" data-tab="{tab.value}" data-id="{target}"'
    if label:
        attributes += f' title="{escape(label)}" aria-label="{escape(label)}"'
    return f'<button class="small" {attributes}>{text}</button>'


def _download(image: StoredImage) -> str:
    return f'<a class="small" href="{_url(image)}" download="{escape(image.file.name)}">Download</a>'


def _preview(url: str) -> str:
    return f'<img alt="Preview" src="{url}">'


def _thumbnail(image: StoredImage) -> str:
    name = escape(image.file.name)
    return f'<img src="{_url(image, "thumbnail")}" alt="{name}" title="{name}" loading="lazy">'


def _url(image: StoredImage, kind: str = "file") -> str:
    return f"images/{image.id}/{kind}"
