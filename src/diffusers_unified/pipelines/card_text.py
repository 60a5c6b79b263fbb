"""What all model cards share: quoting users' text, the licence, and telling a generated card from an edited one."""

import hashlib
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from huggingface_hub import metadata_load

from ..checkpoints.location import is_hub_id
from ..checkpoints.writing import staged_file

CARD_FILE = "README.md"
LOCATION_PLACEHOLDER = "THIS_FOLDER_OR_REPOSITORY"
_LICENCE_KEYS = ("license", "license_name", "license_link")
_STAMP = "\n<!-- Written by diffusers-unified, which replaces it unless it has been edited. {digest} -->\n"
_STAMP_LENGTH = len(_STAMP.format(digest="0" * 16))
_LARGEST_CARD = 10**6


def python_literal(value: str | list[str]) -> str:
    """Python source that cannot end a Markdown code block."""
    return json.dumps(value, ensure_ascii=False).replace("`", "\\x60")


def code_span(text: str) -> str:
    """Markdown that shows the text as it is, on one line."""
    longest_run = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * (longest_run + 1)
    padding = " " if longest_run else ""
    return f"{fence}{padding}{' '.join(text.splitlines())}{padding}{fence}"


def hub_id_or_none(name: str | None) -> str | None:
    """The Hub refuses a card whose base model is anything else, and a local path is private."""
    return name if name and is_hub_id(name) else None


def hub_link(hub_id: str) -> str:
    return f"[{code_span(hub_id)}](https://huggingface.co/{hub_id})"


def stated_licence(folder: Path | None, base_model: str | None) -> dict[str, str]:
    """The licence in the metadata of a checkpoint's own card. Empty if it states none."""
    if folder is None or not (folder / CARD_FILE).is_file() or (folder / CARD_FILE).stat().st_size > _LARGEST_CARD:
        return {}
    metadata: Mapping[str, object] = {}
    with suppress(Exception):  # the YAML parser has errors of its own, and a broken card states nothing
        metadata = metadata_load(folder / CARD_FILE) or {}
    licence = {key: value for key in _LICENCE_KEYS if isinstance(value := metadata.get(key), str)}
    link = licence.get("license_link")
    if link and base_model and "://" not in link:  # a file of that repository, which an adapter's does not have
        licence["license_link"] = f"https://huggingface.co/{base_model}/blob/main/{link}"
    return licence if "license" in licence else {}


def licence_sentence(licence: Mapping[str, str]) -> str:
    name = code_span(licence.get("license_name", licence["license"]))
    return f"The base model's card states the licence {name}. Check that card for its terms."


def write_card(text: str, file: Path) -> None:
    with staged_file(file) as staging:
        staging.write_text(text + _stamp(text), encoding="utf-8")


def is_users_card(file: Path) -> bool:
    """Whether the file has text that we did not write. The Hub starts a repository with a card of metadata alone."""
    if not file.exists():
        return False
    text = file.read_text(encoding="utf-8", errors="replace")
    if re.fullmatch(r"(---\n(license.*\n)*---)?\s*", text):
        return False
    return not text.endswith(_stamp(text[:-_STAMP_LENGTH]))


def _stamp(text: str) -> str:
    return _STAMP.format(digest=hashlib.sha256(text.encode()).hexdigest()[:16])
