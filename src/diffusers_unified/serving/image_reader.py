"""A request's images. The pipeline would open any path or address, so it is given only decoded images."""

import io
from base64 import b64decode
from contextlib import closing
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from pathlib import Path
from urllib.parse import SplitResult, urlsplit, urlunsplit
from urllib.request import url2pathname

from PIL import Image

from ..engine.image_input import open_image
from .errors import ApiError, over_limit, too_large
from .options import ServerOptions

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")  # OpenAI's; Pillow's other decoders are less tried on hostile input
_FETCH_SECONDS = 10


class ImageReader:
    """For one request, whose images share the limits on bytes and pixels."""

    def __init__(self, options: ServerOptions) -> None:
        self.options = options
        self.pixels = 0
        self._bytes_left = options.limits.body_bytes

    def read(self, source: str | bytes, param: str) -> Image.Image:
        """`source` is a URL, or a file's content."""
        content = source if isinstance(source, bytes) else self._read_url(source, param)
        self._bytes_left -= len(content)
        if self._bytes_left < 0:
            raise too_large(self.options.limits.body_bytes)
        limit = self.options.limits.input_pixels
        try:
            image = Image.open(io.BytesIO(content), formats=_FORMATS)
        except Image.DecompressionBombError:
            raise over_limit("An image has far too many pixels", limit, param, "--max-input-pixels") from None
        except (OSError, ValueError):
            raise ApiError(f"`{param}` is not an image in PNG, JPEG, WebP or GIF.", param=param) from None
        self.pixels += image.width * image.height  # known from the header, before any pixel is decoded
        if self.pixels > limit:
            raise over_limit(f"The input images have {self.pixels:,} pixels", limit, param, "--max-input-pixels")
        return open_image(image, f"`{param}`")

    def _read_url(self, url: str, param: str) -> bytes:
        if url.startswith("data:"):
            return b64decode(url.partition(",")[2])
        parts = urlsplit(url)
        if parts.scheme == "file" and not parts.netloc:
            return self._read_file(Path(url2pathname(parts.path)), param)
        if parts.scheme in ("http", "https") and parts.netloc.lower() in self.options.image_hosts:
            return self._fetch(parts, param)
        raise _not_allowed(param)

    def _read_file(self, path: Path, param: str) -> bytes:
        folders = [folder.resolve() for folder in self.options.image_folders]
        try:
            if not any(path.resolve().is_relative_to(folder) for folder in folders):
                raise _not_allowed(param)
            with path.open("rb") as file:
                return file.read(self._bytes_left + 1)
        except OSError as error:
            raise ApiError(f"The file of `{param}` cannot be read: {error.strerror}.", param=param) from None

    def _fetch(self, url: SplitResult, param: str) -> bytes:
        """A redirect is not followed, as it could lead to any host."""
        connect = HTTPSConnection if url.scheme == "https" else HTTPConnection
        try:
            with closing(connect(url.netloc, timeout=_FETCH_SECONDS)) as connection:
                connection.request("GET", urlunsplit(("", "", url.path or "/", url.query, "")))
                response = connection.getresponse()
                if response.status != 200:
                    raise HTTPException(f"its host answered {response.status}")
                return response.read(self._bytes_left + 1)
        except (OSError, HTTPException) as error:
            raise ApiError(f"`{param}` cannot be fetched: {error}.", param=param) from None


def _not_allowed(param: str) -> ApiError:
    return ApiError(
        f"Send `{param}` as a data: URL. This server reads no file and fetches no URL, except where its "
        "--allow-image-folder and --allow-image-host say so.",
        param=param,
        code="url_not_allowed",
    )
