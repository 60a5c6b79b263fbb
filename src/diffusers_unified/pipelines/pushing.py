"""Upload a saved, converted or linked folder to the Hub."""

import glob
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from huggingface_hub import create_repo, hf_hub_download, list_repo_files, upload_folder
from huggingface_hub.errors import EntryNotFoundError

from ..checkpoints.writing import WORKSPACE, staged_file
from .card_text import CARD_FILE, LOCATION_PLACEHOLDER, is_users_card

_WEIGHT_SUFFIXES = (".safetensors", ".safetensors.index.json", "/link.json")


@dataclass(frozen=True)
class Destination:
    """A repository, and the arguments of diffusers' `push_to_hub`."""

    repo_id: str
    private: bool | None = None
    token: str | bool | None = None
    commit_message: str | None = None
    create_pr: bool | None = None
    subfolder: str | None = None

    def create(self) -> "Destination":
        """Before the card is written, which needs the whole id: a bare name gets its owner here."""
        created = create_repo(self.repo_id, token=self.token, private=self.private, exist_ok=True)
        return replace(self, repo_id=created.repo_id)

    def upload(self, folder: Path) -> str:
        """A card that someone wrote is never replaced by a generated one. Returns the commit's address."""
        ignored = [f"{WORKSPACE}*"]
        if is_users_card(folder / CARD_FILE):
            self._fill_in_location(folder / CARD_FILE)
        elif self.subfolder or self._has_users_card():
            ignored.append(CARD_FILE)
        return upload_folder(
            repo_id=self.repo_id,
            folder_path=folder,
            path_in_repo=self.subfolder,
            token=self.token,
            commit_message=self.commit_message,
            create_pr=self.create_pr,
            ignore_patterns=ignored,
            delete_patterns=self._outdated_weights(folder) or None,
        )

    def _fill_in_location(self, card: Path) -> None:
        text = card.read_bytes()
        if LOCATION_PLACEHOLDER.encode() in text:
            with staged_file(card) as staging:
                staging.write_bytes(text.replace(LOCATION_PLACEHOLDER.encode(), self.repo_id.encode()))

    def _has_users_card(self) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            try:
                return is_users_card(Path(hf_hub_download(self.repo_id, CARD_FILE, token=self.token, local_dir=folder)))
            except EntryNotFoundError:
                return False

    def _outdated_weights(self, folder: Path) -> list[str]:
        """An earlier push's index or link would be read in place of the new weights."""
        try:
            listed = list_repo_files(self.repo_id, token=self.token)
        except EntryNotFoundError:  # a repository without a commit
            return []
        prefix = f"{self.subfolder.strip('/')}/" if self.subfolder else ""
        outdated = []
        for name in listed:
            inside = name.removeprefix(prefix)
            file = folder / inside
            is_weights = name.endswith(_WEIGHT_SUFFIXES) and file.name.startswith(("model", "diffusion_", "link."))
            if name.startswith(prefix) and is_weights and (file.parent / "config.json").exists() and not file.exists():
                outdated.append(glob.escape(inside))
        return outdated
