"""Download a text constant from a publisher's Python file, check its hash, and cache it. The file is never run."""

import hashlib
import os
import threading
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from huggingface_hub import constants, get_session, hf_hub_url, is_offline_mode

from ..forking import ForkSafeLock
from .constants import parse_text_constant
from .writing import staged_file

GITHUB_ENDPOINT_VARIABLE = "DIFFUSERS_UNIFIED_GITHUB_ENDPOINT"  # for a mirror, as HF_ENDPOINT is for the Hub
_GITHUB_ENDPOINT = "https://raw.githubusercontent.com"
_DEADLINE_SECONDS = 5.0
_MAX_FILE_BYTES = 1_000_000

_lock = ForkSafeLock()
_texts: dict[str, str] = {}  # by hash, so that a cache that cannot be written does not cost a second download
_failures: dict[str, str] = {}  # the reason for each address or host that is not tried again in this process


class DownloadError(OSError):
    """A pinned text is not cached and cannot be downloaded. The message says why."""


@dataclass(frozen=True, kw_only=True)
class PinnedText:
    """A string constant in one file of one commit. The hash is the string's, as copies differ in the code around it."""

    host: Literal["github", "hub"]
    repository: str
    commit: str
    path: str
    variable: str
    sha256: str

    @property
    def url(self) -> str:
        if self.host == "hub":
            return hf_hub_url(self.repository, self.path, revision=self.commit)
        endpoint = os.environ.get(GITHUB_ENDPOINT_VARIABLE) or _GITHUB_ENDPOINT
        return f"{endpoint.rstrip('/')}/{self.repository}/{self.commit}/{self.path}"

    @property
    def file_name(self) -> str:
        return self.path.rpartition("/")[2]


def text_sha256(text: str) -> str:
    return hashlib.sha256(text.encode("utf-8", "surrogatepass")).hexdigest()


def fetch_pinned(pin: PinnedText, cache_dir: str | os.PathLike[str] | None, local_files_only: bool) -> str:
    """The text, from the cache if it is there. Raises `DownloadError` otherwise, within a few seconds."""
    with _lock:
        cached = _read_cached(pin, cache_dir)
        if cached is not None:
            return cached
        if pin.sha256 not in _texts:
            if local_files_only or is_offline_mode():
                raise DownloadError("it is not cached, and downloads are turned off")
            _texts[pin.sha256] = _download_once(pin)
        text = _texts[pin.sha256]
        with suppress(OSError), staged_file(_cache_file(pin, cache_dir)) as staging:
            staging.write_bytes(text.encode("utf-8"))
        return text


def _cache_file(pin: PinnedText, cache_dir: str | os.PathLike[str] | None) -> Path:
    assets = Path(cache_dir or constants.HF_ASSETS_CACHE).expanduser()
    return assets / "diffusers_unified" / "system_prompts" / f"{pin.sha256}.txt"


def _read_cached(pin: PinnedText, cache_dir: str | os.PathLike[str] | None) -> str | None:
    try:
        text = _cache_file(pin, cache_dir).read_bytes().decode("utf-8")
    except (OSError, ValueError):
        return None
    return text if text_sha256(text) == pin.sha256 else None


def _download_once(pin: PinnedText) -> str:
    reason = _failures.get(pin.url) or _failures.get(pin.host)
    if reason:
        raise DownloadError(reason)
    try:
        text = parse_text_constant(_get_within_deadline(pin.url), pin.variable)
        if text is None or text_sha256(text) != pin.sha256:
            raise DownloadError(f"the downloaded file has no {pin.variable} with the expected SHA-256")
    except DownloadError as error:
        _failures[pin.url] = str(error)
        raise
    except Exception as error:  # the Hub's HTTP library changes between versions, and has errors of its own
        _failures[pin.host] = f"the download failed with {type(error).__name__}"
        raise DownloadError(_failures[pin.host]) from error
    return text


def _get_within_deadline(url: str) -> bytes:
    """In a thread, because a client's timeout covers neither the name lookup nor a server that trickles."""
    result: Future[bytes] = Future()

    def get() -> None:
        try:
            result.set_result(_get(url))
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=get, daemon=True).start()
    return result.result(_DEADLINE_SECONDS)


def _get(url: str) -> bytes:
    """One attempt, with no token. `hf_hub_download` would retry for a minute or more."""
    with get_session().stream("GET", url, timeout=_DEADLINE_SECONDS, follow_redirects=True) as response:
        if response.status_code != 200:
            raise DownloadError(f"the server answered with status {response.status_code}")
        content = b""
        for chunk in response.iter_bytes():
            content += chunk
            if len(content) > _MAX_FILE_BYTES:
                raise DownloadError(f"the downloaded file is over {_MAX_FILE_BYTES:,} bytes")
        return content
