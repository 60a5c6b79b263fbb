"""Whatever other threads, jobs and forks do meanwhile, a call gives what it gives alone."""

import gc
import os
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch

from diffusers_unified.engine.job import run_step
from diffusers_unified.engine.params import GenerationParams
from diffusers_unified.lora import access
from diffusers_unified.pipelines.registry import family_of
from tests import rank_tasks, tiny, tiny_flux
from tests.engine.test_jobs import alone, assert_same_output, create, image, run_together, text
from tests.lora.test_adapters import keyed, random_pairs
from tests.marks import small_images
from tests.ranks import forks, on_ranks
from tests.tiny import assert_different, assert_same

pytestmark = small_images
every_family = pytest.mark.parametrize("name", [*tiny.FAMILIES, "flux"])


@pytest.fixture
def styled(name, request):
    """With the adapters "ink" and "oil"."""
    pipe = tiny.load(request.getfixturevalue("flux") if name == "flux" else name)
    for adapter_name, tensors in [("ink", adapter(pipe, 0)), ("oil", adapter(pipe, 1))]:
        pipe.load_lora_weights(tensors, adapter_name)
    pipe.set_adapters("ink")
    return pipe


def adapter(pipe, seed):
    if rank_tasks.is_flux(pipe):
        return tiny_flux.lora(pipe.transformer, seed=seed) | tiny_flux.lora(pipe.text_encoder, "text_encoder.", seed)
    return keyed(random_pairs(pipe, seed, endings=("o_proj", "o_proj_mot_gen")))


def draw(pipe, **options):
    return (tiny_flux if rank_tasks.is_flux(pipe) else tiny).draw(pipe, output_type="latent", **options)


def draw_during(pipe, other, **options):
    """Another thread starts `other` after the first step. Returns both results."""
    started = []

    def start(*_):
        if not started:
            started.append(pool.submit(other))
            wait(started, timeout=0.1)

    with ThreadPoolExecutor(1) as pool:
        return draw(pipe, callback_on_step_end=start, **options), started[0].result()


@every_family
@pytest.mark.filterwarnings("ignore:Adapter wax was active|Already unmerged")
def test_a_call_keeps_the_adapters_that_it_began_with(styled, monkeypatch):
    monkeypatch.setattr(access, "RESERVED_SECONDS", 0)
    third = adapter(tiny.load(styled.name_or_path), 2)
    changes = [
        lambda: styled.set_adapters("oil"),
        styled.disable_lora,
        styled.enable_lora,
        lambda: styled.load_lora_weights(third, "wax"),
        lambda: styled.set_adapters(["ink", "wax"]),
        lambda: styled.delete_adapters("wax"),
        lambda: styled.fuse_lora(lora_scale=2.0),
        styled.unfuse_lora,
        styled.unload_lora_weights,
    ]
    before = draw(styled)
    for change in changes:
        assert_same(draw_during(styled, change)[0], before)
        before, earlier = draw(styled), before
        if change != styled.unfuse_lora:  # diffusers keeps the scale that FLUX.1's adapter was fused at
            assert_different(before, earlier)


@every_family
def test_threads_that_each_set_an_adapter_and_call_get_their_own(styled, monkeypatch):
    monkeypatch.setattr(access, "RESERVED_SECONDS", 60)  # however busy the machine is

    def request(adapter_name):
        styled.set_adapters(adapter_name)
        return draw(styled, num_inference_steps=1)

    right = {adapter_name: request(adapter_name) for adapter_name in ("ink", "oil")}
    assert_different(*right.values())
    wanted = ["ink", "oil", "oil"] * 5
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(request, wanted)), [right[adapter_name] for adapter_name in wanted])


def test_a_change_that_no_call_follows_holds_other_threads_up_only_briefly(sensenova, monkeypatch):
    monkeypatch.setattr(access, "RESERVED_SECONDS", 0.05)
    sensenova.load_lora_weights(adapter(sensenova, 0), "ink")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(sensenova.delete_adapters, "ink").result(timeout=60)
    assert sensenova.get_active_adapters() == []


@every_family
def test_jobs_with_different_adapters_share_run_step(styled):
    choices = [{"oil": 1.0}, {}, None, {"ink": 0.5, "oil": -1.0}, {"oil": 1.0}]
    usual = {"prompt": "a red fox", "height": 32, "width": 32, "num_inference_steps": 2, "output_type": "latent"}
    if not rank_tasks.is_flux(styled):
        usual |= {"think": False, "system_prompt": "Draw."}
    family = family_of(styled)
    jobs = [family.create_job(GenerationParams(**usual, generator=tiny.seeded(), adapters=one)) for one in choices]
    with tiny.recorded(styled.transformer) as passes:
        run_together(jobs, [0, 1, 0, 2, 0])
    assert rank_tasks.is_flux(styled) or len(passes) == 4 * 3
    assert styled.get_active_adapters() == ["ink"]
    for job, choice in zip(jobs, choices, strict=True):
        strengths = {"ink": 1.0} if choice is None else choice or {"ink": 0.0}
        styled.set_adapters(list(strengths), list(strengths.values()))
        assert_same(job.result().images, styled(**usual, generator=tiny.seeded()).images)
    with pytest.raises(ValueError, match="No adapter is named 'wax'"):
        family.create_job(GenerationParams(**usual, adapters={"wax": 1.0}))


def test_a_job_gets_the_defaults_of_its_own_few_step_adapter(sensenova, monkeypatch):
    usual = sensenova.config.num_inference_steps
    monkeypatch.setattr(sensenova, "_adapter_defaults_for", lambda _: {"num_inference_steps": 8, "guidance_scale": 1})
    with pytest.warns(UserWarning, match="few-step"):
        sensenova.load_lora_weights(adapter(sensenova, 0), "fast")

    def steps(adapters):
        return create(sensenova, image(num_inference_steps=None, adapters=adapters)).denoiser.call.num_timesteps

    assert (steps(None), steps({}), steps({"fast": 1})) == (8, usual, 8)
    sensenova.disable_lora()
    assert (steps(None), steps({}), steps({"fast": 1})) == (usual, usual, 8)


def test_a_job_holds_changes_off_between_its_steps_until_it_is_dropped(sensenova):
    job = create(sensenova, image())
    run_step([job])
    with ThreadPoolExecutor(1) as pool:
        change = pool.submit(sensenova.unload_lora_weights)
        assert not wait([change], timeout=0.1).done
        del job
        gc.collect()
        change.result(timeout=60)


def test_a_pass_that_fails_harms_only_the_job_that_fails_alone(sensenova):
    def run_out_of_memory(_, __, options):
        if len(options["batch"].hidden) > 100:
            raise torch.OutOfMemoryError("too many tokens")

    calls = [text(), text(prompt="a red fox " * 50), image()]
    jobs = [create(sensenova, call) for call in calls]
    sensenova.transformer.register_forward_pre_hook(run_out_of_memory, with_kwargs=True)
    run_together(jobs, [0, 0, 0])
    with pytest.raises(torch.OutOfMemoryError):
        jobs[1].result()
    for index in (0, 2):
        assert_same_output(jobs[index].result(), alone(sensenova, calls[index]))


@pytest.mark.parametrize("name", [tiny.SENSENOVA])
def test_a_callback_may_change_the_adapters_but_two_at_once_are_told_why_not(styled):
    assert_different(draw(styled), draw(styled, callback_on_step_end=lambda *_: styled.set_adapters("oil")))
    both_running = threading.Barrier(2, timeout=60)

    def change(_, step, *__):
        if step == 0:
            both_running.wait()
            styled.set_adapters("ink")

    with ThreadPoolExecutor(2) as pool:
        calls = [pool.submit(draw, styled, callback_on_step_end=change) for _ in range(2)]
    (error,) = filter(None, (call.exception() for call in calls))
    assert "one at a time" in str(error)


@pytest.mark.parametrize("step_cache", [None, "taylor", "first-block"])
def test_threads_on_flux(flux, step_cache):
    pipe = tiny.load(flux)
    if step_cache:
        pipe.enable_step_cache(step_cache, threshold=10)

    def other():
        return draw(pipe, prompt="a blue hat", num_inference_steps=7)

    assert_same(draw_during(pipe, other, num_inference_steps=5), (draw(pipe, num_inference_steps=5), other()))


def test_threads_on_a_model_that_is_cast_layerwise(sensenova):
    """The first thread stops inside a layer whose weight it has widened, which the second would narrow again."""
    sensenova.transformer.enable_layerwise_casting()
    right, others = draw(sensenova), []

    class StopsInside(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            if function is torch.nn.functional.linear and arguments[1] is weight and not others:
                others.append(pool.submit(draw, sensenova))
                wait(others, timeout=0.3)
            return function(*arguments, **options or {})

    weight = sensenova.transformer.language_model.model.layers[0].self_attn.q_proj.weight
    with ThreadPoolExecutor(1) as pool, StopsInside():
        found = draw(sensenova)
    assert_same((found, others[0].result()), (right, right))


def fork_during_a_call(name, loading, first_call):
    """In a process of its own. What the child says: "same", "different" or its error."""
    pipe = tiny.load(name, **loading)
    pipe.load_lora_weights(adapter(pipe, 0))
    right, inside, forked = draw(pipe), threading.Event(), threading.Event()

    def linger(*_):
        if threading.current_thread() is not threading.main_thread():
            inside.set()
            forked.wait(60)

    rank_tasks.last_block(pipe).register_forward_pre_hook(linger)
    reading, writing = os.pipe()
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(draw, pipe, **first_call)
        inside.wait(60)
        if os.fork() == 0:
            try:
                os.write(writing, b"same" if torch.allclose(draw(pipe), right, atol=1e-4) else b"different")
            except RuntimeError as error:
                os.write(writing, str(error).encode())
            finally:
                os._exit(0)
        forked.set()
        os.wait()
    os.close(writing)
    assert_same(call.result(), draw(pipe, **first_call))
    with open(reading, encoding="utf-8") as said:
        return said.read()


@forks
@pytest.mark.parametrize("device", ["cpu", "disk"])
def test_a_fork_during_a_call_works(device):
    scaled = {"attention_kwargs": {"scale": 0.5}}
    assert on_ranks(1, fork_during_a_call, tiny.SENSENOVA, {"device_map": device}, scaled) == ["same"]


@forks
def test_a_fork_during_a_call_of_flux_says_why_not(flux):
    assert "'spawn'" in on_ranks(1, fork_during_a_call, flux, {}, {})[0]


def fork_after_a_call():
    pipe = tiny.load(tiny.SENSENOVA)
    torch.set_num_threads(2)
    right = draw(pipe, height=256, width=256, num_inference_steps=1)
    if os.fork() == 0:
        try:
            os._exit(torch.allclose(draw(pipe, height=256, width=256, num_inference_steps=1), right, atol=1e-4))
        finally:
            os._exit(0)
    torch.set_num_threads(1)
    return os.waitstatus_to_exitcode(os.wait()[1]) == 1


@forks
def test_a_child_does_not_wait_for_openmps_workers():
    assert on_ranks(1, fork_after_a_call) == [True]
