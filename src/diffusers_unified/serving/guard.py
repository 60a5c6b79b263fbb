"""What is refused before a request's body is read."""

import secrets

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from .errors import ApiError, too_large
from .options import ServerOptions


class Guard:
    """A middleware, so that it covers every route, those that do not exist included."""

    def __init__(self, app: ASGIApp, options: ServerOptions) -> None:
        self.app = app
        self.options = options

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None if scope["path"] == "/health" else self._refusal(Headers(scope=scope))
        await (self.app if refusal is None else refusal.response)(scope, receive, send)

    def _refusal(self, headers: Headers) -> ApiError | None:
        api_key = self.options.api_key
        if api_key is not None:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not secrets.compare_digest(given.encode("latin-1"), api_key.encode()):
                message = "The API key is missing or wrong. Send it in the header `Authorization: Bearer KEY`."
                return ApiError(message, 401, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
        elif "origin" in headers:  # any page that the operator opens could otherwise post to the loopback address
            return ApiError("Requests from web pages need a key. Start the server with --api-key.", 403)
        if int(headers.get("content-length", 0)) > self.options.limits.body_bytes:
            return too_large(self.options.limits.body_bytes)
        return None
