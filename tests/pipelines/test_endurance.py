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
from tests import tiny
from tests.lora.test_adapters import keyed, random_pairs
from tests.marks import small_images
from tests.ranks import slow


def interrupt(*_):
    raise KeyboardInterrupt


def mixed_calls(pipe, adapter, rng):
    def draw(**options):
        size = {"height": 32 * rng.randint(1, 2), "width": 32 * rng.randint(1, 2)}
        tiny.draw(pipe, "a red fox " * rng.randint(1, 4), num_inference_steps=1, **size, **options)

    def interrupt_inside_a_layer():
        layers = [module for name, module in pipe.transformer.named_modules() if name.endswith(".self_attn")]
        with rng.choice(layers).register_forward_pre_hook(interrupt):
            draw()

    def switch_adapter():
        pipe.unload_lora_weights() if pipe.get_list_adapters() else pipe.load_lora_weights(adapter)
        draw()

    calls = [
        draw,
        switch_adapter,
        interrupt_inside_a_layer,
        lambda: draw(image=tiny.photo(rng.randint(20, 60), rng.randint(20, 60))),
        lambda: draw(callback_on_step_end=interrupt),
        lambda: tiny.ask(pipe, max_new_tokens=2),
        lambda: tiny.ask(pipe, streamer=SimpleNamespace(put=interrupt, end=lambda: None)),
    ]
    while True:
        yield from rng.sample(calls, len(calls))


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


@pytest.mark.parametrize("name", [tiny.SENSENOVA, pytest.param(tiny.HUNYUAN, marks=slow)])
@small_images
def test_200_mixed_calls_leave_nothing_behind(name):
    resident = tiny.load(name)
    adapter = keyed(dict(islice(random_pairs(resident).items(), 8)))
    budget = {"cpu": sum(weight.nbytes for weight in resident.transformer.parameters()) // 3}
    pipe = tiny.load(name, max_memory=budget)
    for number, call in enumerate(islice(mixed_calls(pipe, adapter, random.Random(0)), 200)):
        with suppress(KeyboardInterrupt):
            call()
        if number == 49:
            early = resources(pipe)
    late = resources(pipe)
    assert late.threads <= early.threads and late.files <= early.files
    assert late.tensors <= early.tensors + 20 and late.objects < early.objects + 1000  # the cache's contents vary
    assert late.rss < early.rss + 32 * 2**20
    assert 0 < streaming_stats(pipe).peak_bytes <= budget["cpu"]
    assert torch.equal(tiny.draw(pipe), tiny.draw(tiny.load(name, max_memory=budget)))
