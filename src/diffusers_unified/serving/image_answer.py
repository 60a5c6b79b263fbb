"""The answer of the image routes, as a stream or whole."""

import time

from PIL import Image

from .event_stream import Events
from .image_request import EditRequest, GenerationRequest
from .service import Accepted, Service
from .updates import Finished, Heartbeat, PartialImage


class ImageAnswer:
    def __init__(self, service: Service, request: GenerationRequest, accepted: Accepted) -> None:
        self.service = service
        self.request = request
        self.accepted = accepted

    async def whole(self) -> dict[str, object]:
        (finished,) = [update async for update in self.service.follow(self.accepted) if isinstance(update, Finished)]
        data = []
        for index, image in enumerate(finished.images):
            revised_prompt = _recaption(_thought(finished, index))
            data.append({"b64_json": await self._encode(image), "revised_prompt": revised_prompt})
        self.service.record_success(self.accepted)
        answer = {"created": int(time.time()), "data": data, "cot_output": _thought(finished, 0)}
        return answer | self._description(finished.images[0])

    async def events(self) -> Events:
        partial_index = 0
        async for update in self.service.follow(self.accepted):
            if isinstance(update, Heartbeat):
                yield update
            elif isinstance(update, PartialImage):
                yield {**await self._event("partial_image", update.image), "partial_image_index": partial_index}
                partial_index += 1
            elif isinstance(update, Finished):
                for index, image in enumerate(update.images):
                    yield {**await self._event("completed", image), "cot_output": _thought(update, index)}
        self.service.record_success(self.accepted)

    async def _event(self, kind: str, image: Image.Image) -> dict[str, object]:
        route = "image_edit" if isinstance(self.request, EditRequest) else "image_generation"
        event = {"type": f"{route}.{kind}", "created_at": int(time.time()), "b64_json": await self._encode(image)}
        return event | self._description(image)

    async def _encode(self, image: Image.Image) -> str:
        return await self.service.in_worker(self.request.writer.base64, image)

    def _description(self, image: Image.Image) -> dict[str, object]:
        return {
            **self.request.as_served(self.service.backend),
            "output_format": self.request.output_format,
            "size": f"{image.width}x{image.height}",
            "warnings": self.accepted.warnings,
        }


def _thought(finished: Finished, index: int) -> str | None:
    """The images share one, unless thoughts are sampled."""
    if not finished.texts:
        return None
    return finished.texts[index % len(finished.texts)] or None


def _recaption(thought: str | None) -> str | None:
    """HunyuanImage-3.0 ends its thought by writing the prompt anew."""
    if thought is None or not thought.endswith("</recaption>"):
        return None
    return thought.removesuffix("</recaption>").rpartition("<recaption>")[2]
