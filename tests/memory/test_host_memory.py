"""Buffers that share huge pages stay apart, and their memory goes back when the last view is dropped."""

import mmap
import random
import sys

import psutil
import pytest

from diffusers_unified.memory.host_memory import HostArena

MIB = 2**20


def test_buffers_keep_their_bytes_while_their_neighbours_come_and_go():
    rng, arena, views = random.Random(0), HostArena(), {}
    for mark in range(1, 120):
        size = rng.choice([100, MIB // 2, MIB + 1, 3 * MIB + 8192, 9 * MIB - 5])
        buffer = arena.take(size).fill_(mark)
        assert (len(buffer), buffer.data_ptr() % mmap.PAGESIZE) == (size, 0)
        views[mark] = buffer[:]
        if len(views) > 6:
            del views[rng.choice(list(views))]
        assert all(view.min() == view.max() == own for own, view in views.items())


@pytest.mark.skipif(sys.platform != "linux", reason="needs huge pages")
def test_a_dropped_buffer_gives_its_memory_back_though_its_neighbours_stay():
    arena = HostArena()
    buffers = [arena.take(3 * MIB).fill_(1) for _ in range(40)]
    before = psutil.Process().memory_info().rss
    del buffers[::2]
    assert before - psutil.Process().memory_info().rss > 55 * MIB
