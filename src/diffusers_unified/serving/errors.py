"""Errors in OpenAI's shape."""

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from fastapi.responses import JSONResponse
from pydantic import ValidationError

logger = logging.getLogger(__name__)

# OpenAI's client tries twice more after a 429 or a 5xx, unless it is told not to.
_NO_RETRY = {"x-should-retry": "false"}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_FIELD_BY_FLAG = {"steps": "num_inference_steps", "guidance": "guidance_scale"}  # the command line's names


class ApiError(Exception):
    def __init__(
        self,
        message: str,
        status: int = 400,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code
        self.headers = headers

    @property
    def body(self) -> dict[str, object]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    @property
    def response(self) -> JSONResponse:
        return JSONResponse(self.body, self.status, self.headers)


def over_limit(found: str, limit: int, param: str, flag: str) -> ApiError:
    message = f"{found}, over this server's limit of {limit:,}. Ask for less, or start the server with a higher {flag}."
    return ApiError(message, param=param, code="limit_exceeded")


def too_large(limit: int) -> ApiError:
    message = f"The request is over this server's limit of {limit:,} bytes. Send less, or raise its --max-body-size."
    return ApiError(message, 413, code="request_too_large")


def queue_full() -> ApiError:
    return ApiError("The queue is full. Try again shortly.", 429, code="queue_full", headers={"Retry-After": "1"})


def unavailable() -> ApiError:
    return ApiError("The server is stopping. Try another copy, or again later.", 503, code="unavailable")


def disconnected() -> ApiError:
    return ApiError("The client has closed the connection.", 499, code="cancelled")


def internal_error() -> ApiError:
    return ApiError("The request failed. The server's log has the cause.", 500, code="internal_error")


@contextmanager
def refusing() -> Iterator[None]:
    """Around the checks of a request, whose errors are the client's mistakes."""
    try:
        yield
    except ValidationError as error:
        raise _invalid_field(error) from None
    except (ValueError, TypeError, NotImplementedError) as error:
        raise ApiError(str(error)) from None


def _invalid_field(error: ValidationError) -> ApiError:
    problem = error.errors(include_input=False)[0]
    param = ".".join(map(str, problem["loc"]))[:200]
    if problem["type"] == "extra_forbidden":
        advice = f"Send it as `{_FIELD_BY_FLAG[param]}`." if param in _FIELD_BY_FLAG else "Remove it."
        return ApiError(f"This server has no use for `{param}`. {advice}", param=param, code="unknown_parameter")
    reason = problem["msg"].removeprefix("Value error, ").removesuffix(".")
    return ApiError(f"`{param}`: {reason}." if param else f"{reason}.", param=param or None)


def is_out_of_memory(error: Exception) -> bool:
    """torch has no one class for it."""
    ran_out = isinstance(error, RuntimeError) and re.search("out of memory|can't allocate memory", str(error))
    return bool(ran_out) or isinstance(error, MemoryError)


def failure(error: Exception) -> ApiError:
    """What the client learns of a job's error. It holds no traceback, and so none of the job's tensors."""
    if isinstance(error, ValueError):
        return ApiError(str(error))
    logger.error("A request failed.", exc_info=error)
    if is_out_of_memory(error):
        message = "The server ran out of memory. Ask for fewer or smaller images, or send a shorter prompt."
        return ApiError(message, 500, code="out_of_memory", headers=_NO_RETRY)
    if isinstance(error, FloatingPointError):
        return ApiError(str(error), 500, code="not_finite", headers=_NO_RETRY)
    return internal_error()
