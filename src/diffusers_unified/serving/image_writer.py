"""The images of an answer."""

import io
from base64 import b64encode
from dataclasses import dataclass

from PIL import Image


@dataclass(frozen=True)
class ImageWriter:
    format: str
    quality: int  # of JPEG and WebP

    def base64(self, image: Image.Image) -> str:
        file = io.BytesIO()
        image.save(file, self.format, quality=self.quality, compress_level=1)  # PNG's usual level takes seconds
        return b64encode(file.getbuffer()).decode("ascii")

    def chat_part(self, image: Image.Image) -> dict[str, object]:
        return {"type": "image_url", "image_url": {"url": f"data:image/{self.format};base64,{self.base64(image)}"}}
