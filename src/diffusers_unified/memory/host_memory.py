"""Page-aligned host memory that goes back to the system when it is dropped, which malloc does not promise.

It lies in huge pages where the system has them. A direct read must lock each page that it fills, and a disk takes
only so many pages in one request, so reads into huge pages are faster.
"""

import mmap
import sys
import weakref
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

_HUGE_PAGE = 2 * 2**20
_HAS_HUGE_PAGES = hasattr(mmap, "MADV_HUGEPAGE")
_SHARING_SIZES = range(_HUGE_PAGE // 4, 8 * _HUGE_PAGE)  # smaller ones are not worth a huge page of slack
_ARENA_BYTES = 32 * _HUGE_PAGE


def host_bytes(size: int) -> Tensor:
    if size < _HUGE_PAGE or not _HAS_HUGE_PAGES:
        return _as_tensor(np.frombuffer(_map(size), np.uint8))
    memory, start = _map_huge_pages(size)
    return _as_tensor(np.frombuffer(memory, np.uint8, size, start))


class HostArena:
    """Lays buffers end to end, so that those of about a huge page's size, such as small experts, share huge pages.

    No address is used twice, and a mapping lasts until its last buffer is dropped. The kernel takes back a part of a
    huge page when it needs memory.
    """

    def __init__(self) -> None:
        self._memory: mmap.mmap | None = None
        self._unused = range(0)

    def take(self, size: int) -> Tensor:
        if size not in _SHARING_SIZES or not _HAS_HUGE_PAGES:
            return host_bytes(size)
        span = size + -size % mmap.PAGESIZE
        if self._memory is None or span > len(self._unused):
            if self._memory is not None and self._unused:
                _give_back(self._memory, self._unused)
            self._memory, start = _map_huge_pages(_ARENA_BYTES)
            self._unused = range(start, start + _ARENA_BYTES)
        taken = self._unused[:span]
        self._unused = self._unused[span:]
        array = np.frombuffer(self._memory, np.uint8, size, taken.start)
        weakref.finalize(array, _give_back, self._memory, taken).atexit = False  # the array outlives every view
        return _as_tensor(array)


def _map(size: int) -> mmap.mmap:
    # A private mapping is not shared with a forked child. Windows has no fork, and would commit it twice.
    return mmap.mmap(-1, size, access=mmap.ACCESS_DEFAULT if sys.platform == "win32" else mmap.ACCESS_COPY)


def _map_huge_pages(size: int) -> tuple[mmap.mmap, int]:
    """The mapping, and the offset in it at which `size` bytes start on a huge page."""
    memory = _map(size + _HUGE_PAGE)
    start = -np.frombuffer(memory, np.uint8).ctypes.data % _HUGE_PAGE
    with suppress(OSError):  # from a kernel without huge pages
        memory.madvise(mmap.MADV_NOHUGEPAGE)  # so that the margins take no memory
        memory.madvise(mmap.MADV_HUGEPAGE, start, size - size % _HUGE_PAGE)
    return memory, start


def _give_back(memory: mmap.mmap, offsets: range) -> None:
    with suppress(OSError):
        memory.madvise(mmap.MADV_NOHUGEPAGE, offsets.start, len(offsets))  # or the kernel would fill the gap again
    with suppress(OSError):  # locked memory stays until the whole mapping is dropped
        memory.madvise(mmap.MADV_DONTNEED, offsets.start, len(offsets))


def _as_tensor(array: np.ndarray) -> Tensor:
    with torch.inference_mode(False):
        return torch.from_numpy(array)
