"""How much room goes to read buffers."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from .available import free_bytes
from .budget import CPU
from .reading import BufferLayout, lands_in_place
from .units import Kind, Unit

_LARGEST_PIECE = 128 * 2**20
_SMALLEST_PIECE = 32 * 2**10
_MAX_PIECES = 64
_LARGEST_STAGING = 4 * 2**20
_SMALLEST_STAGING = 4096
# Dense slots, expert slots and reading threads, from the most overlap to none.
_DEPTHS = ((4, 8, 4), (3, 4, 3), (2, 2, 2), (1, 1, 1))
DIRECT_VARIABLE = "DIFFUSERS_UNIFIED_DIRECT_READS"


@dataclass(frozen=True)
class Buffers:
    layout: BufferLayout
    piece_limit: int
    slots: Mapping[Kind, int]
    slot_bytes: Mapping[Kind, int]  # the largest unit of each kind
    readers: int
    staging: int  # the bytes that one thread converts at a time
    staging_bytes: int  # of all threads

    @property
    def lane_bytes(self) -> int:
        return sum(self.slots[kind] * size for kind, size in self.slot_bytes.items())

    @property
    def nbytes(self) -> int:
        return self.lane_bytes + self.staging_bytes


def reads_directly(streamed_bytes: int, budget: int) -> bool:
    """Direct reads cost the cores little. The page cache is quicker still, but only if the files fit in it."""
    choice = os.environ.get(DIRECT_VARIABLE, "")
    if choice not in ("", "0", "1"):
        raise ValueError(f"{DIRECT_VARIABLE} is {choice!r}. Set it to 0 or 1, or unset it.")
    if choice:
        return choice == "1"
    return streamed_bytes + budget > free_bytes(CPU)


def choose_buffers(units: Sequence[Unit], room: int, layout: BufferLayout) -> Buffers:
    """The largest that leave most of `room` for keeping weights; else any that fit; else the smallest."""
    options = list(_options(units, layout))
    overlapping = [option for option in options if option.readers > 1]
    for allowed, candidates in ((room // 4, overlapping), (room // 2, overlapping), (room, options)):
        for option in candidates:
            if option.nbytes <= allowed:
                return option
    return min(options, key=lambda option: option.nbytes)


def _options(units: Sequence[Unit], layout: BufferLayout) -> Iterator[Buffers]:
    """Every way to size the buffers, from the largest to the smallest."""
    dense_sizes = _dense_slot_sizes([unit for unit in units if unit.kind is Kind.DENSE], layout)
    expert_size = max((layout.size(unit) for unit in units if unit.kind is Kind.EXPERT), default=0)
    converts = not all(lands_in_place(weight) for unit in units for weight in unit.weights)
    for dense_slots, expert_slots, readers in _DEPTHS:
        for limit, dense_size in dense_sizes.items():
            eighth = max(dense_size, expert_size) // 8
            eighth -= eighth % _SMALLEST_STAGING
            staging = min(max(eighth, _SMALLEST_STAGING), _LARGEST_STAGING)
            yield Buffers(
                layout=layout,
                piece_limit=limit,
                slots={Kind.DENSE: dense_slots, Kind.EXPERT: expert_slots},
                slot_bytes={Kind.DENSE: dense_size, Kind.EXPERT: expert_size},
                readers=readers,
                staging=staging,
                staging_bytes=(1 + readers * converts) * layout.span(staging),  # the calling thread reads rows
            )


def _dense_slot_sizes(dense: Sequence[Unit], layout: BufferLayout) -> dict[int, int]:
    """For each limit on a piece's size, from the largest down, the bytes of a slot that holds any piece."""
    one_of_each_shape = {(unit.weights[0].stored.shape, unit.nbytes, unit.output_axis): unit for unit in dense}
    largest = max((unit.nbytes for unit in dense), default=0)
    smallest_limit = max(_SMALLEST_PIECE, largest // _MAX_PIECES)
    limits = [_LARGEST_PIECE]
    while limits[-1] // 2 >= smallest_limit:
        limits.append(limits[-1] // 2)
    sizes = {}
    for limit in limits:
        first_pieces = [unit.pieces(limit)[0] for unit in one_of_each_shape.values()]
        sizes[limit] = max(map(layout.size, first_pieces), default=0)
    return sizes
