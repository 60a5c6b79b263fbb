"""The answer of /v1/chat/completions, as a stream or whole."""

import time
import uuid
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

from PIL import Image

from ..engine.conversation import PLACEHOLDER
from ..engine.events import TextStarted, TokenDecoded
from ..engine.params import Task
from .answer_text import CONTENT, REASONING, AnswerText, Piece
from .chat_request import ChatRequest
from .event_stream import Events
from .service import Accepted, Service
from .updates import Finished, Heartbeat, InlineImage


class _Delta(NamedTuple):
    choice: int
    field: str
    value: str | list[dict[str, object]]


class ChatAnswer:
    def __init__(self, service: Service, request: ChatRequest, accepted: Accepted) -> None:
        self.service = service
        self.request = request
        self.accepted = accepted
        self.params = accepted.ticket.params
        self.choices = range(request.n if self.params.task is Task.TEXT else 1)
        self.texts: list[AnswerText] = []
        self.prompt_tokens = accepted.prompt_tokens
        self.cached_tokens = 0
        self.envelope = {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "created": int(time.time()),
            **request.as_served(service.backend),
        }

    async def whole(self) -> dict[str, object]:
        messages: list[dict[str, Any]] = [{"role": "assistant", CONTENT: ""} for _ in self.choices]
        async for delta in self._deltas():
            if isinstance(delta, _Delta):
                message = messages[delta.choice]
                message[delta.field] = message[delta.field] + delta.value if delta.field in message else delta.value
        answer = {**self.envelope, "object": "chat.completion", "usage": self._usage()}
        if self.params.task is Task.IMAGE:  # where vLLM-Omni's clients look
            messages[0][CONTENT] = messages[0]["images"]
            answer["metrics"] = {"think_text": messages[0].get(REASONING)}
        choices = []
        for index, message in enumerate(messages):
            choices.append({"index": index, "message": message, "finish_reason": self._finish_reason(index)})
        return {**answer, "choices": choices, "warnings": self.accepted.warnings}

    async def chunks(self) -> Events:
        for index in self.choices:
            yield {**self._chunk(index, {"role": "assistant", CONTENT: ""}), "warnings": self.accepted.warnings}
        async for delta in self._deltas():
            yield delta if isinstance(delta, Heartbeat) else self._chunk(delta.choice, {delta.field: delta.value})
        for index in self.choices:
            yield self._chunk(index, {}, self._finish_reason(index))
        if self.request.stream_options.include_usage:
            yield {**self._chunk(0, {}), "choices": [], "usage": self._usage()}

    async def _deltas(self) -> AsyncIterator[_Delta | Heartbeat]:
        async for update in self.service.follow(self.accepted):
            if isinstance(update, Heartbeat):
                yield update
            elif isinstance(update, TextStarted):
                self._start_texts(update)
            elif isinstance(update, TokenDecoded):
                pieces = self.texts[update.text_index].add(update.token_id)
                if update.text_index in self.choices:  # several images may each have a thought; the first is shown
                    for delta in _as_deltas(update.text_index, pieces):
                        yield delta
                if all(text.has_stopped for text in self.texts):
                    break
            elif isinstance(update, InlineImage):
                for delta in _as_deltas(0, [*self.texts[0].flush(), (CONTENT, PLACEHOLDER)]):
                    yield delta
                yield await self._image_delta(update.image)
            elif isinstance(update, Finished):
                for index, text in zip(self.choices, self.texts, strict=False):
                    for delta in _as_deltas(index, text.flush()):
                        yield delta
                for image in update.images if self.params.task is Task.IMAGE else ():
                    yield await self._image_delta(image)
        self.service.record_success(self.accepted)

    def _start_texts(self, started: TextStarted) -> None:
        self.prompt_tokens = started.prompt_tokens
        self.cached_tokens = started.reused_tokens
        is_thought = self.params.task is Task.IMAGE
        for _ in range(len(self.texts), self.accepted.ticket.job.text_count):
            self.texts.append(AnswerText(self.service.vocabulary, started.prompt_ids, self.request.stop, is_thought))

    async def _image_delta(self, image: Image.Image) -> _Delta:
        return _Delta(0, "images", [await self.service.in_worker(self.request.writer.chat_part, image)])

    def _chunk(self, index: int, delta: dict[str, object], finish_reason: str | None = None) -> dict[str, object]:
        choice = {"index": index, "delta": delta, "finish_reason": finish_reason}
        return {**self.envelope, "object": "chat.completion.chunk", "choices": [choice]}

    def _finish_reason(self, index: int) -> str:
        if self.params.task is Task.IMAGE or self.texts[index].has_stopped:
            return "stop"
        count = self.texts[index].token_count
        context_length = self.service.backend.context_length
        fills_context = context_length is not None and self.prompt_tokens + count >= context_length
        return "length" if fills_context or count >= (self.params.max_new_tokens or 0) else "stop"

    def _usage(self) -> dict[str, object]:
        completion_tokens = sum(text.token_count for text in self.texts)
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": self.prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        }


def _as_deltas(choice: int, pieces: list[Piece]) -> list[_Delta]:
    return [_Delta(choice, field, text) for field, text in pieces]
