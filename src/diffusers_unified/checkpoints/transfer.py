"""Fill a new checkpoint from an old one, a tensor at a time, in a way that survives being killed."""

import json
import logging
import shutil
import zlib
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor
from tqdm.auto import tqdm

from .header import CheckpointError, StoredTensor, read_header
from .hub import Repository
from .shards import raw_bytes, write_tensor
from .writing import flush_file, staged_file

logger = logging.getLogger(__name__)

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
    """How many jobs are done, and a checksum of what they read and wrote, for as long as the `task` stays the same."""

    def __init__(self, folder: Path, task: object) -> None:
        self.file = folder / "progress.json"
        self.task = json.loads(json.dumps(task))  # as it will read back, with lists for tuples
        self.done: int | None = None
        self.checksum = 0
        with suppress(OSError, ValueError, KeyError, TypeError):
            recorded = json.loads(self.file.read_text(encoding="utf-8"))
            if recorded["task"] == self.task:
                self.done, self.checksum = int(recorded["done"]), int(recorded["checksum"])

    def record(self, done: int, checksum: int, written: Iterable[Path]) -> None:
        """The data reaches the disk first, so that a power cut leaves no record of what was lost."""
        for file in written:
            flush_file(file)
        with staged_file(self.file) as staging:
            staging.write_text(json.dumps({"task": self.task, "done": done, "checksum": checksum}), encoding="utf-8")
        self.done = done
        self.checksum = checksum

    def forget(self) -> None:
        self.file.unlink(missing_ok=True)
        self.done = None
        self.checksum = 0


class Shards:
    """The old checkpoint's files. Those that are not on this machine are fetched when needed and dropped after."""

    def __init__(
        self, source: Repository, root: Path, downloads: Path, remote: set[Path], changeable: Collection[Path]
    ) -> None:
        """`changeable` are the files that no commit on the Hub pins."""
        self.source = source
        self.root = root
        self.downloads = downloads
        self.remote = remote
        self.changeable = changeable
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


def verify_progress(jobs: Sequence[Transfer], shards: Shards, journal: Journal) -> None:
    """Read again what the finished jobs read and wrote. If any of it has changed, the journal is forgotten.

    Sizes and times do not tell: archives and container images give every file one fixed time.
    """
    finished = jobs[: journal.done or 0]
    checksum = 0
    total = sum(job.nbytes for job in finished)
    with tqdm(total=total, desc="Checking the finished part", unit="B", unit_scale=True, delay=1) as progress:
        for job in finished:
            checked = [source for source in job.sources if source.file in shards.changeable]
            for stored in (*checked, *job.places):
                checksum = zlib.crc32(raw_bytes(stored.read()), checksum)
            progress.update(job.nbytes)
    if checksum != journal.checksum:
        logger.warning("The checkpoint or the unfinished result has changed, so the conversion starts again.")
        journal.forget()


def run_transfers(jobs: Sequence[Transfer], shards: Shards, journal: Journal) -> None:
    """`jobs` are in reading order."""
    last_use = {}
    for index, job in enumerate(jobs):
        for source in job.sources:
            last_use[source.file] = index
    done = journal.done or 0
    checksum = journal.checksum
    written: set[Path] = set()
    unrecorded_bytes = 0
    total = sum(job.nbytes for job in jobs)
    initial = sum(job.nbytes for job in jobs[:done])
    with tqdm(total=total, initial=initial, desc="Converting", unit="B", unit_scale=True, delay=1) as progress:
        for index, job in enumerate(jobs[done:], start=done):
            checksum = _run(job, shards, checksum)
            written.update(place.file for place in job.places)
            unrecorded_bytes += job.nbytes
            finished = {source.file for source in job.sources if last_use[source.file] == index}
            if finished or unrecorded_bytes >= _BYTES_BETWEEN_RECORDS:
                journal.record(index + 1, checksum, written)
                written.clear()
                unrecorded_bytes = 0
            for file in finished:
                shards.drop(file)
            progress.update(job.nbytes)


def _run(job: Transfer, shards: Shards, checksum: int) -> int:
    """Returns the checksum, continued as `verify_progress` continues it."""
    tensors = [shards.read(source) for source in job.sources]
    for source, tensor in zip(job.sources, tensors, strict=True):
        if source.file in shards.changeable:
            checksum = zlib.crc32(raw_bytes(tensor), checksum)
    for place, tensor in zip(job.places, job.make(tensors), strict=True):
        values = tensor.to("cpu", place.dtype)
        write_tensor(place, values)
        checksum = zlib.crc32(raw_bytes(values), checksum)
    return checksum
