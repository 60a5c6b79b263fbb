"""Server-sent events."""

import asyncio
import json
from collections.abc import AsyncIterator, Mapping

from fastapi.sse import KEEPALIVE_COMMENT, EventSourceResponse, format_sse_event

from .errors import ApiError, disconnected
from .metrics import Metrics
from .updates import Heartbeat

Events = AsyncIterator[Mapping[str, object] | Heartbeat]


def event_stream(events: Events, metrics: Metrics) -> EventSourceResponse:
    # The second header keeps nginx from holding the events back.
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return EventSourceResponse(_encode(events, metrics), headers=headers)


async def _encode(events: Events, metrics: Metrics) -> AsyncIterator[bytes]:
    try:
        async for event in events:
            yield KEEPALIVE_COMMENT if isinstance(event, Heartbeat) else format_sse_event(data_str=json.dumps(event))
    except ApiError as error:  # the status has been sent
        metrics.failures.labels(error.status).inc()
        yield format_sse_event(data_str=json.dumps(error.body))
    except asyncio.CancelledError:
        metrics.failures.labels(disconnected().status).inc()
        raise
    yield format_sse_event(data_str="[DONE]")
