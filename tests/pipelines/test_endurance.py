import ctypes
import gc
import random
import threading
from contextlib import suppress
from itertools import islice
from types import SimpleNamespace

import psutil
import pytest
import torch

from diffusers_unified import streaming_stats
from tests import tiny, tiny_flux
from tests.lora.test_adapters import keyed, random_pairs
from tests.marks import small_images
from tests.mixed_calls import mixed_calls
from tests.rank_tasks import is_flux, load
from tests.ranks import slow


def resources(pipe):
    pipe.unload_lora_weights()
    gc.collect()
    with suppress(AttributeError, OSError):
        ctypes.CDLL("libc.so.6").malloc_trim(0)  # what is freed but kept by malloc is no leak
    process, objects = psutil.Process(), gc.get_objects()
    tensors = [own for own in objects if type(own) in (torch.Tensor, torch.nn.Parameter) and own.is_cpu]
    return SimpleNamespace(
        threads=threading.active_count(),
        files=len(process.open_files()),
        tensors=len(tensors),
        objects=len(objects),
        rss=process.memory_info().rss,
    )


def soak(name, calls):
    """What a streamed pipeline holds after 50 calls and after all of them."""
    resident = tiny.load(name)
    if is_flux(resident):
        adapter = tiny_flux.lora(resident.transformer)
    else:
        adapter = keyed(dict(islice(random_pairs(resident).items(), 8)))
    budget = {"cpu": sum(weight.nbytes for weight in resident.transformer.parameters()) // 3}
    pipe = load(name, streamed=True) if is_flux(resident) else tiny.load(name, max_memory=budget)
    for number, call in enumerate(islice(mixed_calls(pipe, adapter, random.Random(0)), calls)):
        with suppress(KeyboardInterrupt):
            call()
        if number == 49:
            early = resources(pipe)
    late = resources(pipe)
    assert late.threads <= early.threads and late.files <= early.files
    assert late.tensors <= early.tensors + 20 and late.objects < early.objects + 1000  # the cache's contents vary
    if not is_flux(pipe):
        assert 0 < streaming_stats(pipe).peak_bytes <= budget["cpu"]
        assert torch.equal(tiny.draw(pipe), tiny.draw(tiny.load(name, max_memory=budget)))
    return early.rss, late.rss


@small_images
def test_200_mixed_calls_leave_nothing_behind():
    early, late = soak(tiny.SENSENOVA, 200)
    assert late < early + 32 * 2**20


@slow
@pytest.mark.parametrize("name", [*tiny.FAMILIES, "flux"])
def test_resident_memory_is_flat_over_500_mixed_calls(name, flux):
    """In a process of its own, as the bound on oneDNN's caches must be set before their first use."""
    script = "import sys; from tests.pipelines.test_endurance import soak; print(*soak(sys.argv[1], 500))"
    early, late = map(int, tiny.run_python("-c", script, flux if name == "flux" else name).split())
    print(f"{name}: {early / 1e6:.1f} MB after 50 calls, {late / 1e6:.1f} MB after 500")
    assert late < early + 6 * 2**20
