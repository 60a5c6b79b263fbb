"""Serve the page, tell its visitors apart, and keep both the server and the browser from contacting any other host."""

import ipaddress
import json
import re
import secrets
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from starlette.datastructures import MutableHeaders
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import FileResponse, PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .layout import COOKIE, CSS, THEME, build_page
from .studio import Backend

MAX_UPLOAD_BYTES = 100_000_000
MAX_REQUEST_BYTES = 10_000_000
_POLICY = b"default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:"
_POSTED_TO = re.compile(r"/gradio_api/(upload|queue/join|run/predict)")
_IMAGE_PATH = re.compile(r"/images/(\w+)/(file|thumbnail)")
_SECRET = re.compile(r"[0-9a-f]{32}")
_COOKIE_SECONDS = 365 * 24 * 3600
_SESSIONS = 200  # Gradio keeps one for each load of the page. Ours hold nothing that would be missed.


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
            theme=THEME,
            css=CSS,
            app_kwargs={"middleware": [Middleware(RequestGuard, private=private), Middleware(VisitorGate, backend)]},
            state_session_capacity=_SESSIONS,
            quiet=True,
            prevent_thread_lock=True,
        )
        yield url
    finally:
        backend.queue.stop_all()
        page.close(verbose=False)


class VisitorGate:
    """Gives each browser a secret in a cookie, and serves an image only to the one that it belongs to."""

    def __init__(self, app: ASGIApp, backend: Backend) -> None:
        self.app = app
        self.backend = backend

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        secret = Request(scope).cookies.get(COOKIE, "")
        if wanted := _IMAGE_PATH.fullmatch(scope["path"]):
            return await self._image(secret, *wanted.groups())(scope, receive, send)
        if not _SECRET.fullmatch(secret):
            secret = secrets.token_hex(16)

        async def send_with_cookie(message: Message) -> None:
            if message["type"] == "http.response.start":
                cookie = f"{COOKIE}={secret}; Max-Age={_COOKIE_SECONDS}; Path=/; HttpOnly; SameSite=Lax"
                MutableHeaders(scope=message).append("set-cookie", cookie)
            await send(message)

        await self.app(scope, receive, send_with_cookie if scope["path"] == "/" else send)

    def _image(self, secret: str, image_id: str, kind: str) -> Response:
        image = self.backend.find_image(secret, image_id)
        if image is None or (kind == "file" and image.is_upload):
            return PlainTextResponse("That image is not in your history.", 404)
        headers = {"cache-control": "private, max-age=3600"}
        if kind == "thumbnail":
            return FileResponse(image.thumbnail, headers=headers, media_type="image/webp")
        return FileResponse(image.file, headers=headers, filename=image.file.name, content_disposition_type="inline")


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
            return "URLs are not fetched. Upload the image."
        is_foreign_post = request.method == "POST" and not _POSTED_TO.fullmatch(path)
        if is_foreign_post or path.startswith("/gradio_api/file"):  # that would give anyone's upload to anyone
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
        return "URLs are not fetched. Upload the image."
    return None


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
