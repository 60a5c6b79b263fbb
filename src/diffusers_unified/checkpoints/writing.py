"""How every file and folder is written, so that an interruption leaves the old result or the new one, whole.

A writer locks a hidden workspace on the target's disk, and writes the new files there. They are then renamed into
place, so nothing is copied. One rename is atomic. Several are not, so a record first commits the folder to its new
files, and whoever next reads or writes the folder finishes the renames if their writer could not.
"""

import hashlib
import json
import logging
import os
import shutil
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from .settings import Settings

logger = logging.getLogger(__name__)

WORKSPACE = ".partial"
FORMAT_VERSION = 1  # of the record
_NEW = "new"
_LOCK = "lock"
_RECORD = "commit.json"
_POLL_SECONDS = 0.05
_POLLS_BEFORE_NOTICE = 40
_MOST_RETRIES = 100
_LARGEST_COMPARED = 2**20


@contextmanager
def staged_file(target: Path) -> Iterator[Path]:
    """A path of the same name to write to. That file takes the place of `target` if all goes well."""
    _check_replaceable(target)
    with _workspace(_workspace_of_file(target), target) as new:
        staging = new / target.name
        yield staging
        _flush(staging, _usual_mode(new))
        staging.replace(target)
        _flush_folder(target.parent)


@contextmanager
def staged_folder(target: Path, marker: str, replaces: Sequence[str] = (), resumable: bool = False) -> Iterator[Path]:
    """A folder to write into. Its files move into `target` if all goes well, and the other files of `target` stay.

    Args:
        target: Nobody else writes to it during the block, so that is the place to check what it holds.
        marker: The file without which no loader opens the folder. It is taken away first and put back last.
        replaces: Glob patterns for the files of an earlier result that must go even if no new file has their name.
        resumable: For hours of work. What an interrupted writer left in the folder, and beside it, is still there,
            and a second writer is refused. Otherwise the folder starts empty, and a second writer waits its turn.
    """
    with _workspace(target / WORKSPACE, target, resumable) as new:
        for pattern in replaces:  # before the work, as far as the names are known
            _check_place(target, pattern)
        yield new
        _commit(new, target, marker, replaces)


def finish_interrupted(folder: Path) -> None:
    """Call this before reading a folder that `staged_folder` may have written. Any other folder is not touched."""
    if os.path.exists(folder / WORKSPACE / _RECORD):
        with _workspace(folder / WORKSPACE, folder):
            logger.info("The last save into %s is now complete.", folder)


def check_writable(file: Path) -> None:
    """Fail now where `staged_file` would fail later. Nothing is left behind."""
    _check_replaceable(file)
    with _workspace(_workspace_of_file(file), file) as new, _explained(file):
        (new / file.name).touch()


@contextmanager
def locked(workspace: Path, target: Path, wait: bool) -> Iterator[None]:
    """Hold the lock in the folder `workspace`, which guards `target`. The system frees it if the process dies.

    The lock's file goes afterwards, and so do the folders that were made for it, if they are empty.
    """
    missing = [folder for folder in workspace.parents if not os.path.lexists(folder)]
    try:
        with ExitStack() as stack:
            with _explained(target):
                stack.callback(_acquire(workspace, target, wait).release)
            stack.callback(_remove_lock_file, workspace)  # while it is held, or the next holder's might go
            yield
    finally:
        for folder in (workspace, *missing):
            with suppress(OSError):
                folder.rmdir()


def flush_file(file: Path) -> None:
    """Wait until its data is on the disk."""
    with file.open("r+b") as stream:
        os.fsync(stream.fileno())


def check_disk_space(folder: Path, needed: int, purpose: str) -> None:
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    free = shutil.disk_usage(existing).free
    if free < needed:
        raise OSError(
            f"{purpose} needs {needed / 1e9:.1f} GB, but only {free / 1e9:.1f} GB are free at {existing}. "
            "Free some space, or choose another disk."
        )


def _check_replaceable(file: Path) -> None:
    if os.path.isdir(file):
        raise IsADirectoryError(f"{file} is a folder, where a file is to be written. Choose another path.")
    if os.path.exists(file) and not file.is_file():  # the rename would put a file in the place of /dev/null
        raise FileExistsError(f"{file} is a device or a pipe, which cannot be written to. Give the path of a file.")


def _workspace_of_file(file: Path) -> Path:
    """Always the same, so that the next write clears away what a killed one left."""
    digest = hashlib.sha256(os.fsencode(file.name)).hexdigest()
    return file.with_name(f"{WORKSPACE}-{digest[:8]}")


@contextmanager
def _workspace(workspace: Path, target: Path, resumable: bool = False) -> Iterator[Path]:
    """The folder for the new files, under the lock."""
    new = workspace / _NEW
    if os.path.islink(workspace) or os.path.islink(new):  # clearing it would delete what lies elsewhere
        raise FileExistsError(f"{workspace} is or holds a link, where {target} is prepared. Remove it.")
    with locked(workspace, target, wait=not resumable):
        if (workspace / _RECORD).exists():
            _move_in(new, target)
            _clear(workspace)
        elif not resumable:
            _clear(workspace)
        new.mkdir(exist_ok=True)
        try:
            yield new
        except BaseException:
            is_needed = (workspace / _RECORD).exists() or (resumable and any(new.iterdir()))
            if not is_needed:
                _clear(workspace)
            raise
        _clear(workspace)


@contextmanager
def _explained(target: Path) -> Iterator[None]:
    """The system's error would name the workspace, which the user never gave."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        existing = next(path for path in (target, *target.absolute().parents) if os.path.lexists(path))
        is_in_the_way = existing != target or isinstance(error, NotADirectoryError | FileExistsError)
        if is_in_the_way and not existing.is_dir():
            kind = "a file" if existing.exists() else "a broken link"
            raise NotADirectoryError(f"{existing} is {kind}. Give a folder.") from None
        raise type(error)(f"{target} cannot be written ({error.strerror}). Choose another path.") from None


def _acquire(workspace: Path, target: Path, wait: bool) -> BaseFileLock:
    lock = FileLock(workspace / _LOCK, blocking=False)
    polls = 0
    retries = 0
    while True:
        try:
            workspace.mkdir(parents=True, exist_ok=True)
            lock.acquire()
            return lock
        except Timeout:
            if not wait:
                raise BlockingIOError(
                    f"Another process is writing to {target}. Wait for it, stop it, or choose another folder."
                ) from None
            polls += 1
            if polls == _POLLS_BEFORE_NOTICE:
                logger.warning("Waiting for another process that is writing to %s.", target)
            time.sleep(_POLL_SECONDS)
        except (FileNotFoundError, FileExistsError):  # the last holder may be removing the workspace just now
            retries += 1
            if retries == _MOST_RETRIES:
                raise


def _remove_lock_file(workspace: Path) -> None:
    with suppress(OSError):  # on Windows, the release removes it
        (workspace / _LOCK).unlink()


def _commit(new: Path, target: Path, marker: str, replaces: Iterable[str]) -> None:
    names = _files_in(new)
    earlier: set[str] = set()
    for pattern in replaces:
        earlier.update(file.relative_to(target).as_posix() for file in target.glob(pattern))
    outdated = sorted(earlier.difference(names))
    for name in (*names, *outdated):
        _check_place(target, name)
    mode = _usual_mode(new)
    for name in names:
        _flush(new / name, mode)

    changed = [name for name in names if not _is_small_and_same(new / name, target / name)]
    if len(changed) == 1 and not outdated:  # an adapter during training: other programs never find it missing
        _move(new, target, changed)
    elif changed or outdated:
        record = {"format_version": FORMAT_VERSION, "marker": marker, "outdated": outdated}
        _flush_folders_of(new, names)
        with staged_file(new.with_name(_RECORD)) as staging:
            staging.write_text(json.dumps(record), encoding="utf-8")
        _move_in(new, target)


def _move_in(new: Path, target: Path) -> None:
    """Carry out the record. It may be repeated from any point, and `target` never holds old files beside new ones."""
    file = new.with_name(_RECORD)
    record = Settings.read(file)
    if record.size("format_version") > FORMAT_VERSION:
        raise ValueError(f"A later release was interrupted as it saved into {target}. Upgrade diffusers-unified.")
    record.check_type("outdated", list[str])
    marker = record.get("marker", str)
    names = sorted(_files_in(new), key=lambda name: name == marker)
    leaving = [*reversed(names), *record.get("outdated", list)]
    for name in leaving:
        _check_place(target, name)
    try:
        for name in leaving:
            (target / name).unlink(missing_ok=True)
        _flush_folders_of(target, leaving)
        _move(new, target, names[:-1])
        _move(new, target, names[-1:])  # the marker, once the others are on the disk
        file.unlink()
    except OSError as error:
        raise OSError(
            f"The new files of {target} are complete, but cannot be moved into place ({error}). Close the programs "
            "that have the old ones open. The next load or save of the folder finishes the move."
        ) from error


def _move(new: Path, target: Path, names: list[str]) -> None:
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (new / name).replace(target / name)
    _flush_folders_of(target, names)


def _files_in(folder: Path) -> list[str]:
    return sorted(file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())


def _check_place(target: Path, name: str) -> None:
    """A linked subfolder may be shared with another model, and no file can be renamed to another disk."""
    place = target / name
    is_mounted = place.parent.is_dir() and place.parent.stat().st_dev != target.stat().st_dev
    if is_mounted or not place.parent.resolve().is_relative_to(target.resolve()):
        raise FileExistsError(f"{place.parent} leads out of {target}, so nothing is saved there. Choose a new folder.")
    if place.is_dir():
        raise IsADirectoryError(f"{place} is a folder, where a file is to be written. Choose a new folder.")
    if place.parent.is_file():
        raise NotADirectoryError(f"{place.parent} is a file, where a folder is to be made. Choose a new folder.")


def _is_small_and_same(new: Path, old: Path) -> bool:
    if not old.is_file() or not old.stat().st_size == new.stat().st_size <= _LARGEST_COMPARED:
        return False
    return old.read_bytes() == new.read_bytes()


def _clear(workspace: Path) -> None:
    for entry in workspace.iterdir():
        if entry.is_dir() and not entry.is_symlink():
            shutil.rmtree(entry)
        elif entry.name != _LOCK and not entry.name.startswith("."):  # NFS hides the last holder's lock for a moment
            entry.unlink()


def _usual_mode(new_folder: Path) -> int:
    """What the umask gives a file. safetensors makes files that only their owner can read."""
    return new_folder.stat().st_mode & 0o666


def _flush(file: Path, mode: int) -> None:
    with suppress(OSError):  # FAT and some network file systems have no modes
        file.chmod(mode)
    flush_file(file)


def _flush_folders_of(root: Path, names: Iterable[str]) -> None:
    for folder in {root, *((root / name).parent for name in names)}:
        _flush_folder(folder)


def _flush_folder(folder: Path) -> None:
    """So that a power cut cannot undo a rename and keep a later one."""
    with suppress(OSError):  # Windows and some network file systems cannot
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
