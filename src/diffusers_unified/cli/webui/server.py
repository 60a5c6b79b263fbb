"""Serve the page, and keep both the server and the browser from contacting any other host."""

import ipaddress
import json
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import gradio as gr
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .layout import CSS, build_page
from .studio import Backend

MAX_UPLOAD_BYTES = 100_000_000
MAX_REQUEST_BYTES = 10_000_000
_POLICY = b"default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:"
_POSTED_TO = re.compile(r"/gradio_api/(upload|queue/join|cancel)")


@contextmanager
def serve(backend: Backend, host: str, port: int) -> Iterator[str]:
    """Yields the page's address. The caller clears Gradio's environment variables, as not all can be overridden."""
    private = _is_loopback(host)
    if not private:
        warnings.warn(f"There is no login: whoever can reach {host} can use the model.", stacklevel=1)
    page = build_page(backend).queue(api_open=False)
    try:
        _, url, _ = page.launch(
            server_name=f"[{host}]" if ":" in host else host,
            server_port=port,
            share=False,
            ssr_mode=False,
            mcp_server=False,
            run_history=False,
            enable_monitoring=False,
            footer_links=[],
            max_file_size=MAX_UPLOAD_BYTES,
            theme=gr.themes.Default(primary_hue="indigo", font=[gr.themes.LocalFont("IBM Plex Sans"), "sans-serif"]),
            css=CSS,
            app_kwargs={"middleware": [Middleware(RequestGuard, private=private)]},
            quiet=True,
            prevent_thread_lock=True,
        )
        yield url
    finally:
        backend.jobs.close()
        page.close(verbose=False)


class RequestGuard:
    """Gradio downloads any URL that a request gives in place of a file, and has no switch for that."""

    def __init__(self, app: ASGIApp, private: bool) -> None:
        self.app = app
        self.private = private

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        request = Request(scope, receive)
        unread: list[Message] = []
        refusal = self._check_address(request)
        if not refusal and request.method == "POST" and not scope["path"].endswith("/upload"):
            body = bytearray()
            async for chunk in request.stream():
                body += chunk[: MAX_REQUEST_BYTES + 1 - len(body)]
            refusal = _check_body(bytes(body))
            unread.append({"type": "http.request", "body": bytes(body)})
        if refusal:
            return await PlainTextResponse(refusal, 403)(scope, receive, send)

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), (b"content-security-policy", _POLICY)]
            await send(message)

        await self.app(scope, replay, send_with_policy)

    def _check_address(self, request: Request) -> str | None:
        path = request.scope["path"]
        # Another site can point its own name at 127.0.0.1, which would make this page count as that site's.
        if self.private and not _is_loopback(request.url.hostname or ""):
            return "This page answers only as localhost. Start it with --host to reach it by another name."
        if re.search(r"https?:", path, re.IGNORECASE):
            return "URLs are not fetched. Upload the picture."
        if request.method == "POST" and not _POSTED_TO.fullmatch(path):
            return "Only the page's own requests are served."
        return None


def _check_body(body: bytes) -> str | None:
    if len(body) > MAX_REQUEST_BYTES:
        return f"A request may have at most {MAX_REQUEST_BYTES:,} bytes."
    files: list[object] = []
    try:
        json.loads(body, object_hook=lambda entry: files.append(entry.get("path")))
    except (ValueError, RecursionError):
        return "The request is not JSON."
    if any("://" in str(file) for file in files):
        return "URLs are not fetched. Upload the picture."
    return None


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
