"""Counters of streaming."""

from dataclasses import dataclass


@dataclass
class StreamingStats:
    """Totals since loading. A hit or a miss is one use of an expert or of a dense layer's weights.

    Attributes:
        bytes_read: From the checkpoint, whether the system had them cached or not. Resident weights do not count.
        hits: Uses that found the weights in memory, on the device or on the host.
        misses: Uses that needed a read, which may have been started early enough to cost no time.
        seconds_waiting: The time that computing stood still for reads.
        peak_bytes: The most that weights have taken on the device that computes, read buffers included.

    Examples:
        >>> stats = streaming_stats(pipe)
        >>> print(f"Read {stats.bytes_read} bytes, and waited {stats.seconds_waiting:.1f} s for them.")
    """

    bytes_read: int = 0
    hits: int = 0
    misses: int = 0
    seconds_waiting: float = 0.0
    peak_bytes: int = 0
