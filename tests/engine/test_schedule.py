"""Every flow scheduler reaches a clean image."""

import diffusers
import pytest
import torch

from diffusers_unified.engine.schedule import Schedule
from tests import tiny

FLOW = {"use_flow_sigmas": True, "prediction_type": "flow_prediction"}
SCHEDULERS = [
    ("FlowMatchEulerDiscreteScheduler", {"stochastic_sampling": True}),
    ("FlowMatchEulerDiscreteScheduler", {"use_karras_sigmas": True}),
    ("FlowMatchHeunDiscreteScheduler", {}),
    ("FlowMatchLCMScheduler", {}),
    ("FlowMapEulerDiscreteScheduler", {}),
    ("LTXEulerAncestralRFScheduler", {}),
    ("UniPCMultistepScheduler", FLOW),
    ("UniPCMultistepScheduler", FLOW | {"use_karras_sigmas": True}),
    ("UniPCMultistepScheduler", FLOW | {"final_sigmas_type": "sigma_min"}),
    ("DPMSolverMultistepScheduler", FLOW),
    ("DPMSolverMultistepScheduler", FLOW | {"use_exponential_sigmas": True}),
    ("DPMSolverMultistepScheduler", FLOW | {"algorithm_type": "sde-dpmsolver++"}),
    ("DPMSolverSinglestepScheduler", FLOW | {"lower_order_final": True}),
    ("DEISMultistepScheduler", FLOW),
    ("SASolverScheduler", FLOW),
]


def swapped(name, options):
    return getattr(diffusers, name).from_config(diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0).config, **options)


@pytest.fixture(params=SCHEDULERS, ids=lambda entry: "-".join([entry[0], *(entry[1].keys() - FLOW.keys())]))
def scheduler(request):
    return swapped(*request.param)


@pytest.fixture(scope="module")
def toy():
    pipe = tiny.load(None)
    return pipe, pipe("a red circle", generator=tiny.seeded(), output_type="pt").images


def test_the_toy_gets_a_clean_image(toy, scheduler):
    pipe, expected = toy
    pipe.scheduler = scheduler
    found = pipe("a red circle", generator=tiny.seeded(), output_type="pt").images
    assert (found - expected).abs().mean() < 0.005


@pytest.mark.parametrize(("steps", "strength"), [(1, 1), (7, 1), (7, 0.5), ([0.9, 0.6, 0.5, 0.1], 1)], ids=str)
def test_the_latents_have_the_stated_noise_at_every_step(scheduler, steps, strength):
    """With the exact velocity of a flow to one image, from noise that is not of unit size."""
    schedule = Schedule(scheduler, steps, None, strength)
    generator = tiny.seeded()
    stepper = schedule.start([generator], noise_scale=4)
    clean = torch.full((1, 1, 64, 64), 0.5)
    latents = torch.lerp(clean, 4 * torch.randn(clean.shape, generator=generator), schedule.sigmas[0])
    for sigma, timestep in zip(schedule.sigmas, schedule.timesteps, strict=False):
        assert float(latents.std()) == pytest.approx(4 * sigma, rel=0.1)
        latents = stepper.step((latents - clean) / sigma, timestep, latents)
    tiny.assert_same(latents, clean)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("DPMSolverMultistepInverseScheduler", FLOW, "from an image to noise"),
        ("HeliosScheduler", {}, "video"),
        ("FlowMatchLCMScheduler", {"scale_factors": [2]}, "scale_factors"),
        ("DPMSolverMultistepScheduler", FLOW | {"use_lu_lambdas": True}, "use_lu_lambdas"),
    ],
)
def test_a_scheduler_for_another_kind_of_model_is_refused(name, options, message):
    with pytest.raises(ValueError, match=message):
        Schedule(swapped(name, options), 4, None)
