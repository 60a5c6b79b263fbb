"""A call that cannot fit is refused at once, and the work grows in proportion to the prompts and the adapters."""

import cProfile
import pstats
import re
from types import SimpleNamespace

import psutil
import pytest
import torch
from PIL import Image, ImageFile

from diffusers_unified.engine import admission
from diffusers_unified.engine.job import run_step
from diffusers_unified.engine.params import GenerationParams
from diffusers_unified.pipelines.calling import run_alone
from diffusers_unified.pipelines.registry import family_of
from tests import rank_tasks, tiny
from tests.engine.test_jobs import create, image, text
from tests.engine.test_threads import adapter, draw, every_family
from tests.marks import small_images
from tests.peak_memory import peak_bytes

pytestmark = small_images


@pytest.fixture
def any_pipe(name, request):
    return tiny.load(request.getfixturevalue("flux") if name == "flux" else name)


@pytest.fixture
def memory(monkeypatch):
    """Sets how much is free, and how much swap space."""

    def set_free(free, swap=0):
        monkeypatch.setattr(admission, "free_bytes", lambda _: free)
        monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(free=swap))
        monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=swap, available=free))

    return set_free


def job_for(pipe, side, count=1, **options):
    usual = {"prompt": "a red fox", "height": side, "width": side, "num_inference_steps": 1, "output_type": "pt"}
    if rank_tasks.is_flux(pipe):
        usual["sampling"] = {"max_sequence_length": 8}
    else:
        usual |= {"think": False, "system_prompt": "Draw.", "guidance_scale": 2}
    return family_of(pipe).create_job(GenerationParams(**usual | options, num_images_per_prompt=count))


@every_family
def test_the_real_peak_lies_between_the_least_and_the_expected(any_pipe, name):
    side, count = {tiny.SENSENOVA: (128, 2), tiny.HUNYUAN: (64, 2), "flux": (64, 2)}[name]
    job = job_for(any_pipe, side, count)
    peak = peak_bytes(lambda: run_alone(any_pipe, job))
    assert 0 < job.footprint.least <= peak <= job.activation_bytes() < 4 * peak


@every_family
def test_a_batch_or_a_size_beyond_memory_is_refused_with_what_would_fit(any_pipe, memory):
    memory(2**29)
    with pytest.raises(ValueError, match="MiB free"):
        draw(any_pipe, height=1024, width=1024, num_images_per_prompt=10_000)
    with pytest.raises(ValueError, match="MiB free") as refusal:
        job_for(any_pipe, 128, 10_000)
    count = int(re.search(r"About (\d+) image\(s\) of 128 x 128", str(refusal.value))[1])
    assert 2**28 < job_for(any_pipe, 128, count).activation_bytes() <= 2**29

    with pytest.raises(ValueError, match="One image of about") as refusal:
        job_for(any_pipe, 8192)
    side = int(re.search(r"about (\d+) x", str(refusal.value))[1])
    assert 2**27 < job_for(any_pipe, side).activation_bytes() <= 2**29


def test_input_images_beyond_memory_are_refused_before_one_is_decoded(sensenova, memory, tmp_path, monkeypatch):
    Image.new("1", (4096, 2048)).save(file := tmp_path / "photo.png")
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("an image was decoded"))
    memory(2**29)
    with pytest.raises(ValueError, match=r"40 input images take .* About 8 would fit"):
        job_for(sensenova, 32, prompt=["make it blue"] * 40, image=[[file]] * 40)


def test_too_many_texts_are_refused(sensenova, memory):
    memory(2**26)
    prompts = [f"{number} " + "a fox " * 500 for number in range(300)]
    with pytest.raises(ValueError, match=r"About \d+ of these prompts would fit at a time"):
        create(sensenova, text(prompt=prompts))


def test_what_might_run_is_not_refused(sensenova, memory):
    footprint = job_for(sensenova, 2048).footprint
    for free, swap in [(footprint.least, 0), (footprint.least // 2, footprint.least)]:
        memory(free, swap)
        with pytest.warns(UserWarning, match="may run out of memory on cpu. One image of about"):
            job_for(sensenova, 2048)


def test_what_running_jobs_hold_counts_as_room_for_a_later_one(sensenova, memory):
    memory(1000)
    running = create(sensenova, image())
    run_step([running])
    assert admission.activation_room(sensenova.transformer, torch.device("cpu")) == 1000 + running.activation_bytes()
    running.close()
    assert admission.activation_room(sensenova.transformer, torch.device("cpu")) == 1000


def test_the_estimate_of_a_prompts_tokens_counts_its_images(pipe):
    job = create(pipe, text(image=tiny.photo(), max_new_tokens=1))
    (_, started), *_ = run_step([job])
    assert started.prompt_tokens / 2 < job.prompt_tokens < 2 * started.prompt_tokens
    job.close()


def function_calls(work):
    profile = cProfile.Profile()
    profile.runcall(work)
    return pstats.Stats(profile).total_calls


def test_ten_times_the_prompts_are_at_most_ten_times_the_work(sensenova):
    def work(count):
        prompts = [f"a red fox {number:04}" for number in range(count)]
        return function_calls(lambda: tiny.ask(sensenova, prompts, max_new_tokens=1))

    work(1)
    few, some, many = work(1), work(10), work(100)
    assert many - some < 11 * (some - few)


@pytest.mark.parametrize("name", [tiny.SENSENOVA, "flux"])
def test_the_tenth_adapter_is_no_more_work_than_the_second(any_pipe):
    tensors = dict(list(adapter(any_pipe, 0).items())[:16])
    loads = [function_calls(lambda: any_pipe.load_lora_weights(tensors)) for _ in range(10)]
    assert loads[-1] < 1.05 * loads[1]
    assert function_calls(any_pipe.unload_lora_weights) < 5 * loads[1]
