import random
from itertools import pairwise

import pytest
import torch

from diffusers_unified import streaming_stats
from diffusers_unified.engine.step_cache import Moment, StepCacheSettings, TaylorCache
from diffusers_unified.parallel.group import NO_OTHERS
from diffusers_unified.pipelines.registry import family_of
from tests import rank_tasks, tiny, tiny_flux
from tests.marks import small_images, thumbnail_vae

pytestmark = [small_images, thumbnail_vae]

METHODS = ["taylor", "first-block"]


@pytest.fixture(params=[*tiny.FAMILIES, "flux"])
def checkpoint(request):
    return request.getfixturevalue("flux") if request.param == "flux" else request.param


def draw(pipe, prompt="a red fox", **options):
    return (tiny_flux if rank_tasks.is_flux(pipe) else tiny).draw(pipe, prompt, **{"num_inference_steps": 8, **options})


def run_cache(sigmas, function, threshold, most=6):
    """The predictions of a model that is a function of sigma, and the steps at which it ran."""
    cache, computed, predictions = TaylorCache(StepCacheSettings("taylor", threshold, most), NO_OTHERS), [], []
    for step, sigma in enumerate(sigmas):
        moment = Moment(sigma, step + 1 == len(sigmas))
        stale = cache.stale_images(["only"], 1, moment)
        if stale:
            computed.append(step)
        value = function(sigma)[None, None] if stale else None
        predictions.append(cache.complete(["only"], 1, moment, stale, value)[0, 0])
    return predictions, computed


@pytest.mark.parametrize("seed", range(20))
def test_a_parabola_is_never_missed_by_more_than_the_threshold(seed):
    rng, (a, b, c) = random.Random(seed), torch.randn(3, 50, generator=tiny.seeded(seed), dtype=torch.float64)
    sigmas, threshold, most = (
        sorted((rng.random() for _ in range(40)), reverse=True),
        rng.uniform(0.005, 0.1),
        rng.randint(1, 8),
    )

    def parabola(sigma):
        return a + b * sigma + c * sigma**2

    predictions, computed = run_cache(sigmas, parabola, threshold, most)
    assert computed[:3] == [0, 1, 2] and computed[-1] == 39 and len(computed) < 40
    assert max(after - before for before, after in pairwise(computed)) <= most + 1
    for step, (sigma, prediction) in enumerate(zip(sigmas, predictions, strict=True)):
        known = parabola(sigmas[max(own for own in computed if own <= step)])
        assert (prediction - parabola(sigma)).abs().sum() <= 1.001 * threshold * known.abs().sum()


def test_a_scheduler_that_repeats_a_noise_level():
    sigmas = [1.0, *(sigma for sigma in (0.8, 0.6, 0.4, 0.2) for _ in range(2))]
    predictions, _ = run_cache(sigmas, lambda sigma: torch.tensor([1 + sigma]), 0.05)
    tiny.assert_same(torch.cat(predictions), 1 + torch.tensor(sigmas))


@pytest.mark.parametrize("method", METHODS)
def test_it_is_exact_when_nothing_is_skipped_and_leaves_nothing_behind(checkpoint, method):
    pipe = tiny.load(checkpoint)
    exact = draw(pipe)
    pipe.enable_step_cache(method, threshold=0)
    assert torch.equal(draw(pipe), exact)
    pipe.enable_step_cache(method, threshold=1e-12)
    tiny.assert_same(draw(pipe), exact)
    pipe.enable_step_cache(method, threshold=100)
    tiny.assert_different(cached := draw(pipe), exact)
    with pytest.raises(ZeroDivisionError):
        draw(pipe, "a dog", callback_on_step_end=lambda _, step, *__: 1 / (4 - step) and {})
    assert torch.equal(draw(pipe), cached)
    pipe.disable_step_cache()
    assert torch.equal(draw(pipe), exact)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("checkpoint", [tiny.SENSENOVA, "flux"], indirect=True)
def test_each_item_of_a_batch_equals_its_own_call(checkpoint, method):
    threshold = 0.1 if method == "taylor" else 0.2 if checkpoint == tiny.SENSENOVA else 0.3
    pipe, prompts = tiny.load(checkpoint), ["a red fox", "dog", "two cats"]
    if rank_tasks.is_flux(pipe):
        shape, guided = (15, 16), {"negative_prompt": "blur", "true_cfg_scale": 2.0}
    else:
        shape, guided = (
            (family_of(pipe).latent_format[0], *(side // family_of(pipe).latent_format[1] for side in (32, 64))),
            {},
        )
    latents = torch.stack([scale * torch.randn(shape, generator=tiny.seeded()) for scale in (0.1, 1, 5)])
    pipe.enable_step_cache(method, threshold=threshold)
    with tiny.recorded(rank_tasks.last_block(pipe)) as passes:
        for_all = guided and guided | {"negative_prompt": ["blur"] * 3}
        batch = draw(pipe, prompts, latents=latents, num_inference_steps=16, **for_all)
    assert len({len(inputs) for inputs in passes[1:]}) > 1  # some steps ran only part of the batch
    for prompt, own, picture in zip(prompts, latents, batch, strict=True):
        tiny.assert_same(draw(pipe, prompt, latents=own[None], num_inference_steps=16, **guided)[0], picture, 1e-3)


def test_a_skipped_step_reads_no_streamed_weights(checkpoint):
    pipe, totals = rank_tasks.load(checkpoint, streamed=True), []
    pipe.enable_step_cache(threshold=100)
    draw(pipe, callback_on_step_end=lambda *_: totals.append(streaming_stats(pipe).bytes_read))
    assert [after > before for before, after in pairwise(totals)] == [1, 1, 0, 0, 0, 0, 1]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("offload", ["model_cpu", "sequential_cpu", "group"])
def test_flux_with_diffusers_own_offloading(flux, offload, method):
    pipe = tiny.load(flux)
    exact = draw(pipe, num_inference_steps=5)
    pipe.enable_step_cache(method, threshold=100)
    cached = draw(pipe, num_inference_steps=5)
    arguments = (torch.device("cpu"), torch.device("cpu"), "leaf_level") if offload == "group" else (None, "cpu")
    with tiny.cpu_as_accelerator():
        getattr(pipe, f"enable_{offload}_offload")(*arguments)
    for _ in range(2):
        assert torch.equal(draw(pipe, num_inference_steps=5), cached)
    pipe.disable_step_cache()
    assert torch.equal(draw(pipe, num_inference_steps=5), exact)


def test_the_default_on_the_built_in_model():
    pipe, call = tiny.load(None), {"num_inference_steps": 50, "output_type": "pt"}
    exact = pipe("a red circle", generator=tiny.seeded(), **call).images
    pipe.enable_step_cache()
    with tiny.recorded(pipe.transformer) as passes:
        cached = pipe("a red circle", generator=tiny.seeded(), **call).images
    assert len(passes) <= 15 and -10 * (cached - exact).square().mean().log10() >= 30


@pytest.mark.parametrize(
    "options", [{"method": "tea"}, {"threshold": -1}, {"threshold": "0.1"}, {"max_skipped_steps": 0}]
)
def test_bad_settings_are_refused(sensenova, options):
    with pytest.raises(ValueError, match=f"`{next(iter(options))}`"):
        sensenova.enable_step_cache(**options)
