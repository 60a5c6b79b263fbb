"""Fill a new checkpoint from an old one, a tensor at a time, in a way that survives being killed."""

import json
import os
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor
from tqdm.auto import tqdm

from .header import CheckpointError, StoredTensor, read_header
from .hub import Repository
from .writing import write_tensor

_BYTES_BETWEEN_RECORDS = 2**28


@dataclass(frozen=True)
class Transfer:
    sources: tuple[StoredTensor, ...]
    places: Sequence[StoredTensor]
    make: Callable[[list[Tensor]], Sequence[Tensor]] = list  # a tensor for each place

    @property
    def nbytes(self) -> int:
        return sum(place.nbytes for place in self.places)


class Journal:
    """How many jobs are done, for as long as the `task` stays the same."""

    def __init__(self, folder: Path, task: object) -> None:
        self.file = folder / "progress.json"
        self.task = json.loads(json.dumps(task))  # as it will read back, with lists for tuples
        try:
            recorded = json.loads(self.file.read_text(encoding="utf-8"))
            self.done: int | None = int(recorded["done"]) if recorded["task"] == self.task else None
        except (OSError, ValueError, KeyError, TypeError):
            self.done = None

    def record(self, done: int, written: set[Path]) -> None:
        """The data reaches the disk first, so that a power cut leaves no record of what was lost."""
        for file in written:
            with file.open("r+b") as stream:
                os.fsync(stream.fileno())
        written.clear()
        staging = self.file.with_suffix(".partial")
        staging.write_text(json.dumps({"task": self.task, "done": done}), encoding="utf-8")
        staging.replace(self.file)
        self.done = done


class Shards:
    """The old checkpoint's files. Those that are not on this machine are fetched when needed and dropped after."""

    def __init__(self, source: Repository, root: Path, downloads: Path, remote: set[Path]) -> None:
        self.source = source
        self.root = root
        self.downloads = downloads
        self.remote = remote
        self._fetched: dict[Path, tuple[Path, int]] = {}  # where each is, and where its data starts

    def read(self, stored: StoredTensor) -> Tensor:
        if stored.file not in self.remote:
            return stored.read()
        if stored.file not in self._fetched:
            file = self.source.fetch_file(self.root, stored.file, self.downloads)
            try:
                header = read_header(file)
            except CheckpointError as error:
                shutil.rmtree(self.downloads)
                raise CheckpointError(f"The download of {file.name} {error}. Run the command again.") from None
            data_start = min(tensor.offset for tensor in header.values())
            self._fetched[stored.file] = file, data_start
        file, data_start = self._fetched[stored.file]
        return replace(stored, file=file, offset=data_start + stored.offset).read()

    def drop(self, file: Path) -> None:
        if file in self._fetched:
            download, _ = self._fetched.pop(file)
            download.unlink()


def in_reading_order(jobs: Sequence[Transfer]) -> list[Transfer]:
    def last_source(job: Transfer) -> tuple[Path, int]:
        return max((source.file, source.offset) for source in job.sources)

    return sorted(jobs, key=last_source)


def run_transfers(jobs: Sequence[Transfer], shards: Shards, journal: Journal) -> None:
    """`jobs` are in reading order."""
    last_use = {}
    for index, job in enumerate(jobs):
        for source in job.sources:
            last_use[source.file] = index
    done = journal.done or 0
    written: set[Path] = set()
    unrecorded_bytes = 0
    total = sum(job.nbytes for job in jobs)
    initial = sum(job.nbytes for job in jobs[:done])
    with tqdm(total=total, initial=initial, desc="Converting", unit="B", unit_scale=True, delay=1) as progress:
        for index, job in enumerate(jobs[done:], start=done):
            _run(job, shards)
            written.update(place.file for place in job.places)
            unrecorded_bytes += job.nbytes
            finished = {source.file for source in job.sources if last_use[source.file] == index}
            if finished or unrecorded_bytes >= _BYTES_BETWEEN_RECORDS:
                journal.record(index + 1, written)
                unrecorded_bytes = 0
            for file in finished:
                shards.drop(file)
            progress.update(job.nbytes)


def _run(job: Transfer, shards: Shards) -> None:
    tensors = job.make([shards.read(source) for source in job.sources])
    for place, tensor in zip(job.places, tensors, strict=True):
        write_tensor(place, tensor)
