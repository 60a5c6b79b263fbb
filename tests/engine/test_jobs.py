"""Jobs compose: any mix of them advances in shared passes, and each gives what it gives alone."""

import gc
import random
import threading
import weakref
from collections import Counter
from dataclasses import replace

import pytest
import torch

from diffusers_unified.engine import events
from diffusers_unified.engine.job import run_step
from diffusers_unified.engine.params import GenerationParams, Task
from diffusers_unified.layers.forward_batch import Stage
from diffusers_unified.memory.reading import Reader
from diffusers_unified.pipelines.registry import family_of
from tests import cases, tiny
from tests.marks import small_images, thumbnail_vae
from tests.tiny import assert_different, assert_same, photo, seeded

pytestmark = [small_images, thumbnail_vae]

PROMPTS = ("a red fox", "a cold bird at night", "a tree in the rain", "name a dog")


def image(seed=0, **options):
    usual = {"prompt": "a red fox", "height": 32, "width": 64, "num_inference_steps": 3, "think": False}
    return {**usual, "system_prompt": "Draw.", "output_type": "pt", "seed": seed, **options}


def text(seed=0, **options):
    usual = {"task": Task.TEXT, "prompt": "name a red dog", "system_prompt": "Answer.", "max_new_tokens": 5}
    return {**usual, "seed": seed, **options}


def create(pipe, call):
    arguments = dict(call)
    return family_of(pipe).create_job(GenerationParams(generator=seeded(arguments.pop("seed")), **arguments))


def alone(pipe, call):
    """Through the public methods."""
    arguments = dict(call)
    method = pipe.generate_text if arguments.pop("task", None) is Task.TEXT else pipe
    return method(generator=seeded(arguments.pop("seed")), **arguments.pop("sampling", {}), **arguments)


def run_together(jobs, starts):
    """Each job joins at its step. Returns the events of each step."""
    history = []
    while not all(job.finished for job in jobs):
        history.append(run_step([job for job, start in zip(jobs, starts, strict=True) if start <= len(history)]))
    return history


def assert_same_output(output, expected):
    assert output.token_ids == expected.token_ids
    assert len(output.images) == len(expected.images)
    for found, wanted in zip(output.images, expected.images, strict=True):
        assert_same(found, wanted)


def random_call(rng):
    common = {"seed": rng.randrange(100), "prompt": rng.choice(PROMPTS)}
    if rng.random() < 0.3:
        return text(**common, max_new_tokens=rng.randint(1, 7), sampling={"temperature": rng.choice([0.0, 1.0])})
    options = {
        "height": rng.choice([32, 64]),
        "width": rng.choice([32, 64, 96]),
        "num_inference_steps": rng.randint(1, 6),
        "guidance_scale": rng.choice([1.0, 2.0, 4.0]),
        "num_images_per_prompt": rng.choice([1, 1, 2]),
    }
    if rng.random() < 0.3:
        options.update(think=True, max_new_tokens=rng.randint(1, 3))
    return image(**common, **options)


@pytest.mark.parametrize(("seed", "step_cache"), [(0, None), (1, None), (2, "taylor"), (3, "first-block")])
def test_a_job_among_others_equals_its_solo_run(pipe, seed, step_cache):
    rng = random.Random(seed)
    if step_cache:
        pipe.enable_step_cache(step_cache, threshold=10)
    calls = [random_call(rng) for _ in range(5)] + [image(num_inference_steps=7), text()]
    jobs = [create(pipe, call) for call in calls]
    with tiny.recorded(pipe.transformer) as shared_passes:
        run_together(jobs, [rng.randrange(4) for _ in jobs])
    with tiny.recorded(pipe.transformer) as solo_passes:
        for job, call in zip(jobs, calls, strict=True):
            assert_same_output(job.result(), alone(pipe, call))
    assert len(shared_passes) < len(solo_passes)
    assert sum(map(len, shared_passes)) == sum(map(len, solo_passes))


def test_edits_and_questions_about_images_compose_too(hunyuan):
    calls = [image(image=photo(), guidance_scale=2.0), text(image=photo(seed=1)), image(seed=1)]
    jobs = [create(hunyuan, call) for call in calls]
    run_together(jobs, [1, 0, 0])
    for job, call in zip(jobs, calls, strict=True):
        assert_same_output(job.result(), alone(hunyuan, call))


def test_an_interleaved_answer_keeps_its_conformance_beside_other_jobs():
    pipe = tiny.load("sensenova-u1-conv")
    pipe.register_to_config(min_edit_pixels=512**2, max_input_pixels=2048**2)
    name = "sensenova-u1-conv-interleaved"
    case, tensors = cases.read(name)
    arguments = {**case["arguments"], "image": [cases.CASES / name / file for file in case["arguments"]["image"]]}
    params = GenerationParams(task=Task.INTERLEAVED, latents=tensors["latents"], output_type="pt", **arguments)
    jobs = [family_of(pipe).create_job(params), create(pipe, image(num_inference_steps=30)), create(pipe, text())]
    run_together(jobs, [0, 0, 2])
    assert jobs[0].result().token_ids == case["expect"]["token_ids"]
    assert_same(jobs[0].result().images, tensors["images"].float(), atol=case["atol"])


def test_a_step_takes_one_pass_for_each_stage(pipe):
    stages = []
    pipe.transformer.register_forward_pre_hook(lambda _, __, kw: stages.append(kw["batch"].stage), with_kwargs=True)
    calls = [image(), image(width=32, guidance_scale=1.0), text(), text(prompt="a cold bird at night")]
    jobs = [create(pipe, call) for call in calls]
    run_step(jobs)
    assert stages == [Stage.TEXT]
    reported = run_step(jobs)
    assert stages[1:] == [Stage.TEXT, Stage.DENOISING]
    assert Counter(type(event) for _, event in reported) == {events.TokenDecoded: 2, events.StepEnded: 2}


@pytest.mark.parametrize("kind", ["images", "texts"])
def test_a_streamed_weight_is_read_once_a_pass(name, kind, monkeypatch):
    """With nothing cached, so that every use of a weight is a read."""
    pipe = tiny.load(name, device_map="disk")
    if kind == "images":
        calls = [image(), image(width=32, guidance_scale=1.0), image(prompt="a tree", height=64, num_inference_steps=5)]
    else:
        calls = [text(prompt=prompt) for prompt in PROMPTS]
    jobs = [create(pipe, call) for call in calls]
    run_step(jobs[:1])
    run_step(jobs)

    reads, fill = Counter(), Reader.fill
    monkeypatch.setattr(Reader, "fill", lambda reader, unit, buffer: reads.update([unit]) or fill(reader, unit, buffer))
    reported = run_step(jobs)
    assert {job for job, _ in reported} == set(jobs)
    shared = {unit: count for unit, count in reads.items() if unit.layer or "lm_head" in unit.module}
    assert {unit.layer for unit in shared} >= {unit.layer for unit in reads if unit.layer} != set()
    assert any("lm_head" in unit.module for unit in shared) == (kind == "texts")
    assert set(shared.values()) == {1}


def test_a_failing_job_leaves_the_others_unharmed(pipe):
    def fail(*_):
        raise OSError("the client has gone")

    calls = [image(callback_on_step_end=fail), image(seed=1), image(seed=2)]
    jobs = [create(pipe, call) for call in calls]
    run_together(jobs, [0, 0, 0])
    with pytest.raises(OSError, match="has gone"):
        jobs[0].result()
    for job, call in zip(jobs[1:], calls[1:], strict=True):
        assert_same_output(job.result(), alone(pipe, call))


def test_a_callback_interrupts_only_its_own_job(pipe):
    def stop(pipeline, *_):
        pipeline._interrupt = True

    jobs = [create(pipe, image(callback_on_step_end=stop)), create(pipe, image())]
    history = run_together(jobs, [0, 0])
    steps = Counter(job for reported in history for job, event in reported if isinstance(event, events.StepEnded))
    assert [steps[job] for job in jobs] == [1, 3]
    assert_different(jobs[0].result().images, jobs[1].result().images)


def test_another_thread_can_still_interrupt_a_call(pipe):
    steps = []

    def interrupt_from_outside(_, step, *__):
        steps.append(step)
        thread = threading.Thread(target=setattr, args=(pipe, "_interrupt", True))
        thread.start()
        thread.join()

    tiny.draw(pipe, num_inference_steps=4, callback_on_step_end=interrupt_from_outside)
    assert steps == [0]
    assert pipe.interrupt
    tiny.draw(pipe)
    assert not pipe.interrupt


def test_a_call_leaves_nothing_on_the_pipeline_or_the_model(pipe):
    def attributes():
        owners = [pipe, pipe.scheduler, *pipe.transformer.modules()]
        return [{name: id(value) for name, value in vars(owner).items()} for owner in owners]

    before, during = attributes(), []
    tiny.call(pipe, think=True, max_new_tokens=2, callback_on_step_end=lambda *_: during.append(attributes()))
    assert [*during, attributes()] == [before] * 3


def test_a_closed_job_frees_its_caches_at_once_and_has_no_result(pipe):
    job = create(pipe, image())
    caches = []

    def note_cache(_, __, kwargs):
        caches.append(weakref.ref(kwargs["batch"].attention.segments[0].cache))

    pipe.transformer.register_forward_pre_hook(note_cache, with_kwargs=True)
    gc.disable()
    try:
        run_step([job])
        run_step([job])
        assert caches[0]() is not None
        job.close()
        assert caches[0]() is None
    finally:
        gc.enable()
    assert run_step([job]) == []
    with pytest.raises(RuntimeError, match="no result"):
        job.result()


def test_jobs_of_different_models_do_not_share_a_pass(sensenova, hunyuan, flux):
    flux_pipe = tiny.load(flux)
    flux_params = GenerationParams(prompt="a red fox", height=32, width=32, num_inference_steps=2, output_type="pt")
    flux_job = family_of(flux_pipe).create_job(replace(flux_params, generator=seeded()))
    jobs = [create(sensenova, image()), create(hunyuan, image()), flux_job]
    run_together(jobs, [0, 0, 1])
    for job, pipe in zip(jobs, (sensenova, hunyuan), strict=False):
        assert_same_output(job.result(), alone(pipe, image()))
    assert torch.equal(
        flux_job.result().images, flux_pipe(**replace(flux_params, generator=seeded()).as_keywords()).images
    )


@pytest.mark.parametrize("error", [StopIteration("enough"), KeyboardInterrupt(), RuntimeError("enough")], ids=repr)
def test_a_callbacks_error_reaches_the_caller_as_it_was_raised(sensenova, error):
    def stop(*_):
        raise error

    with pytest.raises(type(error)) as caught:
        alone(sensenova, image(callback_on_step_end=stop))
    assert caught.value is error


def test_the_end_of_a_thought_is_reported_before_the_next_pass(pipe):
    job = create(pipe, image(think=True, max_new_tokens=2))
    history = [[type(event) for _, event in reported] for reported in run_together([job], [0])]
    assert [events.TextEnded] in history
