"""The publishers' system prompts, which a pipeline downloads when it first needs one that its checkpoint lacks."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ..checkpoints.hub import Repository
from ..checkpoints.pinned import DownloadError, PinnedText, fetch_pinned, text_sha256
from ..engine.arguments import warn


@dataclass(frozen=True)
class OfficialPrompt:
    setting: str  # the pipeline's argument that holds it
    title: str
    pin: PinnedText
    fallback: str = ""

    def origin_of(self, text: str) -> str:
        """What a pipeline's default text is, for an image's record."""
        if text_sha256(text) == self.pin.sha256:
            return "official"
        if not text:
            return "none"
        return "stand-in" if text == self.fallback else "checkpoint"


@dataclass(frozen=True)
class UsedSystemPrompt:
    origin: str  # "given", or one of `OfficialPrompt.origin_of`
    text: str


@dataclass
class PromptFinder:
    """Only a publisher's checkpoint has `downloads`. A saved pipeline keeps to what it was saved with."""

    downloads: Mapping[str, OfficialPrompt] = field(default_factory=dict)  # by setting
    source: Repository = field(default_factory=lambda: Repository(""))  # for its cache and offline mode
    _results: dict[str, str | None] = field(default_factory=dict)

    def find(self, prompt: OfficialPrompt) -> str | None:
        """The official text, or None after a warning that is given once."""
        if prompt.setting not in self._results:
            self._results[prompt.setting] = self._fetch(prompt)
        return self._results[prompt.setting]

    def text_or_fallback(self, prompt: OfficialPrompt) -> str:
        text = self.find(prompt)
        return prompt.fallback if text is None else text

    def _fetch(self, prompt: OfficialPrompt) -> str | None:
        pin = prompt.pin
        if prompt.setting in self.downloads:
            try:
                return fetch_pinned(pin, self.source.cache_dir, self.source.local_files_only)
            except DownloadError as error:
                reason = str(error)
            remedy = f"Run once with a connection, save {pin.url} as {pin.file_name} in the checkpoint's folder"
        else:
            reason = "this pipeline does not carry it"
            remedy = f"Load the publisher's checkpoint, with the publisher's {pin.file_name} in its folder if need be"
        instead = "a short one of ours" if prompt.fallback else "none"
        warn(
            f"The official {prompt.title} is not available ({reason}), so {instead} is used; the effect on quality is "
            f"not known. {remedy}, or pass the text as system_prompt."
        )
        return None
