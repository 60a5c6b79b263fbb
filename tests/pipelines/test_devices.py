"""Precision, devices, and what a call leaves behind."""

import gc
import threading
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests import tiny
from tests.marks import small_images, thumbnail_vae, whole_vae
from tests.tiny import ask, assert_same, call, draw, photo

pytestmark = [small_images, thumbnail_vae]


def everything(pipe):
    norm = None if hasattr(pipe, "vae") else "channel"
    edit = call(pipe, image=photo(), think=True, max_new_tokens=3, guidance_norm=norm, top_k=5, timestep_shift=2)
    return edit.images, edit.token_ids, ask(pipe, repetition_penalty=1.2).token_ids


@pytest.mark.parametrize("name", tiny.ALL)
@pytest.mark.filterwarnings("ignore:The base model was trained for")
def test_no_tensor_is_made_on_the_default_device(name):
    expected = everything(tiny.load(name))
    with torch.device("meta"):
        images, *tokens = everything(tiny.load(name))
    assert torch.equal(images, expected[0])
    assert tokens == list(expected[1:])


@pytest.mark.parametrize(("dtype", "bound"), [(torch.bfloat16, 0.03), (torch.float16, 0.005)])
@whole_vae
def test_half_precision_stays_near_float32(name, dtype, bound):
    half = tiny.load(name, dtype=dtype)
    assert half.transformer.dtype == dtype
    assert 0 < (draw(half, image=photo()) - draw(tiny.load(name), image=photo())).abs().mean() < bound
    assert ask(half).token_ids[0]


def test_hunyuans_routers_and_by_default_its_vae_stay_in_float32():
    pipe = tiny.load(tiny.HUNYUAN, dtype=None)
    router = pipe.transformer.model.layers[0].mlp.gate.wg.weight
    assert (pipe.transformer.dtype, router.dtype, pipe.vae.dtype) == (torch.bfloat16, torch.float32, torch.float32)


def test_the_model_meets_no_float64(pipe):
    class NoFloat64(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), options=None):
            output = operation(*arguments, **options or {})
            dtypes.add(getattr(output, "dtype", None))
            return output

    dtypes = set()
    with NoFloat64():
        everything(pipe)
    assert torch.float32 in dtypes
    assert torch.float64 not in dtypes


def test_nan_raises(pipe):
    pipe.transformer.get_input_embeddings().weight.data.fill_(torch.nan)
    for method in (draw, ask):
        with pytest.raises(FloatingPointError, match="NaN"):
            method(pipe)


def test_nan_from_the_vae_raises(hunyuan):
    hunyuan.vae.decoder.conv_out.bias.data.fill_(torch.nan)
    with pytest.raises(FloatingPointError, match="in the image"):
        draw(hunyuan)


def test_earlier_and_interrupted_calls_leave_no_trace(pipe, name):
    def control_c(*_):
        raise KeyboardInterrupt

    def stop(pipeline, *_):
        pipeline._interrupt = True

    config = dict(pipe.config)
    everything(pipe)
    with pytest.raises(KeyboardInterrupt):
        draw(pipe, "other", height=64, width=32, callback_on_step_end=control_c)
    with tiny.recorded(pipe.transformer) as passes:
        draw(pipe, num_inference_steps=9, callback_on_step_end=stop)
    assert len(passes) == 2
    assert torch.equal(draw(pipe), draw(tiny.load(name)))
    assert dict(pipe.config) == config


def test_memory_is_flat_and_deleting_frees_everything(name):
    def live_tensors():
        gc.collect()
        return sum(type(thing) is torch.Tensor for thing in gc.get_objects())

    def resources():
        return threading.active_count(), tiny.open_files()

    draw(tiny.load(name))  # tqdm starts a thread of its own, once
    before, pipe = resources(), tiny.load(name)
    draw(pipe)
    settled = live_tensors()
    for _ in range(20):
        draw(pipe, num_inference_steps=1)
    assert live_tensors() <= settled
    weight = weakref.ref(pipe.transformer.get_input_embeddings().weight)
    del pipe
    assert weight() is None
    assert resources() == before


@pytest.mark.parametrize(
    "offload",
    [
        lambda pipe: pipe.enable_model_cpu_offload(device="cpu"),
        lambda pipe: pipe.enable_sequential_cpu_offload(device="cpu"),
        lambda pipe: pipe.enable_group_offload(torch.device("cpu"), offload_type="leaf_level"),
        lambda pipe: pipe.enable_group_offload(torch.device("cpu"), offload_type="block_level", num_blocks_per_group=1),
    ],
    ids=["model", "sequential", "leaves", "blocks"],
)
def test_diffusers_offloading(pipe, offload):
    expected = everything(pipe)
    with tiny.cpu_as_accelerator():
        offload(pipe)
    for _ in range(2):
        images, *tokens = everything(pipe)
        assert_same(images, expected[0])
        assert tokens == list(expected[1:])
