"""The sizes that HunyuanImage-3.0 was trained on. The token <img_ratio_N> names the Nth."""

from collections.abc import Sequence

from ...engine.sizes import Size

_LATER_BUCKETS = (Size(1024, 768), Size(1280, 720), Size(768, 1024), Size(720, 1280))


def list_buckets(base: int, with_later: bool) -> list[Size]:
    step = base // 16
    tall = [Size(base + n * step, max(base - n * step, base // 2)) for n in range(1, 17)]
    wide = [Size(width, height) for height, width in reversed(tall)]
    return [*wide, Size(base, base), *tall, *(_LATER_BUCKETS if with_later else ())]


def nearest_bucket(buckets: Sequence[Size], size: Size) -> int:
    return min(range(len(buckets)), key=lambda n: abs(buckets[n].height / buckets[n].width - size.height / size.width))
