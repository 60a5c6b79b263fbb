"""Find a single file of weights, and list its tensors. Its kind comes from its first bytes, never from its name."""

import os
import re
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

from huggingface_hub import hf_hub_download

from .encoded import FileTensors
from .folder import Tensors
from .header import CheckpointError, opened, read_header, read_metadata
from .hub import Repository
from .marks import UnsupportedFile, group_by_marks

SUPPORTED_FORMATS = "Use a file in bfloat16, fp8, int8, W4A8, or GGUF of Q2_K to Q8_0."
_SUFFIXES = (".safetensors", ".gguf")
_GGUF_MAGIC = b"GGUF"
_FOREIGN_OPENINGS = {
    rb"PK\x03\x04|\x80[\x02-\x05]": "is a zip archive or a pickle, which can run code when it is opened",
    rb"(?i)\s*<(!doctype|html)": "is a web page, not the weights",
}
_HUB_URL = re.compile(r"https://(?:huggingface|hf)\.co/([^/]+/[^/]+)/(?:blob|resolve)/([^/]+)/([^?]+)(?:\?.*)?")
_HUB_PATH = re.compile(r"(\w[\w.-]*/\w[\w.-]*)/(.+)")


def names_a_file(name: str) -> bool:
    """Whether a model's name is that of a single file, rather than of a folder or a repository."""
    path = Path(os.path.expanduser(name))
    return path.is_file() or (not path.exists() and name.partition("?")[0].endswith(_SUFFIXES))


def find_file(name: str | os.PathLike[str], hub: Repository) -> Path:
    """A local file, or one that is downloaded from its Hub address or from "owner/repository/file"."""
    path = Path(os.path.expanduser(name))
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give a file in it, or open it with from_pretrained.")
    if path.exists():
        return path.absolute()
    text = os.fspath(name)
    if url := _HUB_URL.fullmatch(text):
        hub_id, revision, file = map(unquote, url.groups())
    elif (short := _HUB_PATH.fullmatch(text)) and not Path(path.parts[0]).exists():
        hub_id, revision, file = short[1], "main", short[2]
    else:
        raise FileNotFoundError(f"{text} does not exist. Give a path, or owner/repository/file for one on the Hub.")
    options = {option: getattr(hub, option) for option in ("cache_dir", "local_files_only", "force_download")}
    return Path(replace(hub, name=hub_id).ask_hub(hf_hub_download, file, revision=revision, **options))


def read_single_file(file: Path) -> FileTensors:
    """From its header and its marks alone."""
    try:
        if _is_gguf(file):
            return _read_gguf(file)
        return group_by_marks(read_header(file), read_metadata(file))
    except CheckpointError as error:
        raise CheckpointError(f"{file} {error}. Download it again.") from None
    except UnsupportedFile as error:
        raise ValueError(f"{file} {error}. {SUPPORTED_FORMATS}") from None


def read_any_header(file: Path) -> Tensors:
    """`read_header` for a file of either kind."""
    if _is_gguf(file):
        return {name: tensor.stored for name, tensor in _read_gguf(file).items()}
    return read_header(file)


def _is_gguf(file: Path) -> bool:
    with opened(file) as stream:
        opening = stream.read(64)
    if opening[8:9] != b"{":  # a safetensors file starts with a length, which may look like anything
        for pattern, description in _FOREIGN_OPENINGS.items():
            if re.match(pattern, opening):
                raise UnsupportedFile(description)
    return opening.startswith(_GGUF_MAGIC)


def _read_gguf(file: Path) -> FileTensors:
    from .gguf_file import read_gguf  # only those who have such a file wait for the package's import

    return read_gguf(file)
