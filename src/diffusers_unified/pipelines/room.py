"""The memory that a pipeline's jobs may take together."""

from diffusers import DiffusionPipeline

from ..engine.admission import ALWAYS_FITS
from ..memory.available import free_bytes, shares_host_memory
from ..memory.forecast import weight_bytes_at_peak
from ..memory.streaming import stores_of
from .state import execution_device, state_of


def room_for_jobs(pipeline: DiffusionPipeline) -> int:
    """What will still be free once the caches of weights and of prefixes have filled up. Ask before any job runs."""
    device = execution_device(pipeline)
    room = free_bytes(device)
    for store in stores_of(pipeline):
        room -= max(0, weight_bytes_at_peak(store.plan) - store.stats.peak_bytes)
    prefix_cache = state_of(pipeline).prefix_cache
    if prefix_cache is not None and shares_host_memory(device):
        room -= prefix_cache.max_bytes
    return max(room, ALWAYS_FITS)
