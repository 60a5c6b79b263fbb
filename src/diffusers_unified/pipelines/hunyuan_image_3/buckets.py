"""The sizes that HunyuanImage-3.0 was trained on. The token <img_ratio_N> names the Nth."""

from collections.abc import Sequence

from ...engine.sizes import Size

_LATER_BUCKETS = (Size(1024, 768), Size(1280, 720), Size(768, 1024), Size(720, 1280))


def list_buckets(base: int, with_later: bool) -> list[Size]:
    step = base // 16
    tall = [Size(base + n * step, max(base - n * step, base // 2)) for n in range(1, 17)]
    wide = [Size(width, height) for height, width in reversed(tall)]
    buckets = [*wide, Size(base, base), *tall]
    if with_later:
        buckets += _LATER_BUCKETS
    return buckets


def nearest_bucket(buckets: Sequence[Size], size: Size) -> int:
    """The index of the one whose aspect ratio is nearest."""
    aspect = size.height / size.width
    distances = [abs(bucket.height / bucket.width - aspect) for bucket in buckets]
    return distances.index(min(distances))
