"""The output folder of a run: whether it can be used, its saves, and the checkpoints that are kept."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from diffusers import DiffusionPipeline

from ..checkpoints.writing import WORKSPACE, check_writable, locked
from ..lora.writing import PEFT_CONFIG, PEFT_WEIGHTS
from ..pipelines.card_text import CARD_FILE, is_users_card
from .loop import Trainer
from .state import STATE_FILE

_PREFIX = "checkpoint-"
_CHECKPOINT_FILES = (PEFT_WEIGHTS, PEFT_CONFIG, STATE_FILE)  # the state marks it as ours, so it goes last


class Saver:
    def __init__(self, trainer: Trainer, pipeline: DiffusionPipeline, output: Path) -> None:
        self.trainer = trainer
        self.pipeline = pipeline
        self.output = output
        self.saved_step = trainer.step

    def save(self) -> None:
        with self.trainer.signals.deferred():
            self._write()

    @contextmanager
    def saving_on_stop(self) -> Iterator[None]:
        with self.trainer.signals.installed():
            try:
                yield
            except KeyboardInterrupt:
                if self.trainer.accelerator.is_main_process:
                    self._save_after_stop()
                raise

    def _save_after_stop(self) -> None:
        step = self.trainer.step
        if step == 0:
            print("Stopped before the first step had finished, so there is nothing to save.", file=sys.stderr)
            return
        if step != self.saved_step:
            self._write()  # further signals are ignored
        print(
            f"Stopped. Step {step} of {self.trainer.settings.steps} is saved in {self.output}. "
            "To go on, run the same command with --resume.",
            file=sys.stderr,
        )

    def _write(self) -> None:
        keep = self.trainer.settings.keep_checkpoints
        # The checkpoint comes first: a run that is killed in between goes back a save, and writes it again.
        folders = [checkpoint_folder(self.output, self.trainer.step), self.output] if keep else [self.output]
        for folder in folders:
            self.trainer.save(folder)
            self.pipeline.save_lora_weights(folder)
        self.saved_step = self.trainer.step
        if keep:
            remove_old_checkpoints(self.output, keep)


def check_output(output: Path) -> None:
    """Fail now where the first save would. Nothing is left behind."""
    for name in (*_CHECKPOINT_FILES, CARD_FILE, "samples/final.png", ".cache/entry"):
        check_writable(output / name)


def claim_output(output: Path) -> AbstractContextManager[None]:
    """For the whole run: a second one would replace this one's saves with its own."""
    return locked(output / f"{WORKSPACE}-run", output, wait=False)


def checkpoint_folder(output: Path, step: int) -> Path:
    return output / f"{_PREFIX}{step}"


def list_checkpoints(output: Path) -> list[Path]:
    """Whatever is named as one, oldest first."""
    found = [path for path in output.glob(f"{_PREFIX}*") if path.name.removeprefix(_PREFIX).isdecimal()]
    return sorted(found, key=lambda path: int(path.name.removeprefix(_PREFIX)))


def remove_old_checkpoints(output: Path, keep: int) -> None:
    """Only the files that a run wrote are removed."""
    ours = [path for path in list_checkpoints(output) if (path / STATE_FILE).is_file() and not path.is_symlink()]
    for folder in ours[:-keep]:
        if not is_users_card(folder / CARD_FILE):
            (folder / CARD_FILE).unlink(missing_ok=True)
        for name in _CHECKPOINT_FILES:
            (folder / name).unlink(missing_ok=True)
        with suppress(OSError):  # the user has put something there
            folder.rmdir()
