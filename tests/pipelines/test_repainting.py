"""Image to image and inpainting."""

import json
import random

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

from diffusers_unified.cli.main import main
from diffusers_unified.engine.image_input import to_tensor
from diffusers_unified.engine.masks import load_masks
from tests import tiny
from tests.marks import small_images, thumbnail_vae
from tests.tiny import assert_different, assert_same, draw, photo, recorded, seeded

pytestmark = [small_images, thumbnail_vae]

IMAGE = photo(64, 32)
RIGHT_HALF = np.tile(np.arange(64) >= 32, (32, 1))
MASK = Image.fromarray(RIGHT_HALF).convert("L")


@pytest.fixture(scope="module", params=tiny.FAMILIES)
def pipe(request):
    return tiny.load(request.param)


def clean_latents(pipe, image):
    pixels = to_tensor(image)[None] * 2 - 1
    if "vae" not in pipe.components:
        return pixels
    with torch.no_grad():
        latents = pipe.vae.encode(pixels).latent_dist.mode()
    return (latents - pipe.vae.config.shift_factor) * pipe.vae.config.scaling_factor


@pytest.mark.parametrize("scheduler", ["FlowMatchEulerDiscreteScheduler", "FlowMatchHeunDiscreteScheduler"])
def test_strength_runs_the_last_steps_from_the_noised_input(pipe, scheduler, monkeypatch):
    steps = []

    class Watched(getattr(diffusers, scheduler)):
        def step(self, model_output, timestep, sample, **options):
            steps.append((float(timestep), sample))
            return super().step(model_output, timestep, sample, **options)

    monkeypatch.setattr(pipe, "scheduler", Watched(shift=3.0))
    edit = draw(pipe, image=IMAGE, num_inference_steps=4)
    noise = steps[0][1]
    last_half = [timestep for timestep, _ in steps[2 * Watched.order :]]
    steps.clear()
    draw(pipe, image=IMAGE, num_inference_steps=4, strength=0.5)
    assert [timestep for timestep, _ in steps] == last_half
    assert_same(steps[0][1], 0.75 * noise + 0.25 * clean_latents(pipe, IMAGE))
    assert torch.equal(draw(pipe, image=IMAGE, num_inference_steps=4, strength=1), edit)


def test_white_is_repainted_to_fit_what_stays(pipe):
    edit = draw(pipe, image=IMAGE)
    found = draw(pipe, image=IMAGE, mask_image=MASK)
    assert torch.equal(found[0, ..., :32], to_tensor(IMAGE)[..., :32])
    assert_different(found[0, ..., 32:], to_tensor(IMAGE)[..., 32:])
    assert (found - edit)[..., 32:].abs().max() > 1e-5
    assert torch.equal(draw(pipe, image=IMAGE, mask_image=torch.ones(32, 64)), edit)

    latents = draw(pipe, image=IMAGE, mask_image=MASK, output_type="latent")
    assert_same(latents.chunk(2, dim=-1)[0], clean_latents(pipe, IMAGE).chunk(2, dim=-1)[0])


def test_grey_mixes_the_two(pipe):
    white = draw(pipe, image=IMAGE, mask_image=MASK)
    grey = draw(pipe, image=IMAGE, mask_image=RIGHT_HALF * 0.6)
    assert_same(grey, 0.6 * white + 0.4 * to_tensor(IMAGE))


@pytest.mark.parametrize("seed", range(4))
def test_outside_the_mask_the_image_is_the_inputs_at_any_size(pipe, seed):
    rng = random.Random(seed)
    image = photo(rng.randint(20, 70), rng.randint(20, 70), seed)
    mask = np.random.default_rng(seed).random((image.height, image.width)) < 0.3
    size = {"height": image.height, "width": rng.choice([image.width, None])}
    (found,) = draw(pipe, image=image, mask_image=mask, strength=rng.choice([0.5, None]), output_type="pil", **size)
    np.testing.assert_array_equal(np.asarray(found)[~mask], np.asarray(image)[~mask])
    assert (np.asarray(found)[mask] != np.asarray(image)[mask]).mean() > 0.9


def test_the_default_size_is_the_inputs_with_a_mask_and_has_its_shape_without(name):
    pipe = tiny.load(name)
    if name == tiny.SENSENOVA:
        pipe.register_to_config(image_size=32)
    options = {"image": photo(90, 23), "height": None, "width": None, "num_inference_steps": 1, "guidance_scale": 1}
    assert draw(pipe, mask_image=MASK, **options).shape[2:] == (23, 90)
    height, width = draw(pipe, strength=0.5, **options).shape[2:]
    assert width / height == pytest.approx(90 / 23, rel=0.05)


def on_transparent(colour):
    mask = Image.new("RGBA", MASK.size, colour)
    mask.putalpha(MASK)
    return mask


@pytest.mark.parametrize(
    "mask",
    [
        *(MASK.convert(mode) for mode in ("1", "P", "LA", "RGB", "RGBA", "I", "F")),
        on_transparent("white"),
        MASK.resize((16, 8), Image.Resampling.NEAREST),
        MASK.resize((256, 256), Image.Resampling.NEAREST),
        *(RIGHT_HALF.astype(dtype) for dtype in (bool, np.uint8, np.int64, np.float64)),
        np.asarray(MASK)[..., None],
        torch.tensor(RIGHT_HALF)[None],
        torch.tensor(RIGHT_HALF)[None, None].bfloat16(),
        [MASK],
    ],
    ids=lambda mask: getattr(mask, "mode", None) if isinstance(mask, Image.Image) else type(mask).__name__,
)
def test_masks_as_users_have_them(mask):
    (loaded,) = load_masks(mask, 1)
    np.testing.assert_array_equal(loaded.resize(MASK.size, Image.Resampling.BOX), MASK)


@pytest.mark.parametrize("edit", [True, False])
def test_each_item_of_a_batch_has_its_image_and_its_mask(pipe, edit):
    prompts = ["a fox", "a bird"]
    images = [IMAGE, photo(seed=1)]
    masks = torch.tensor(np.stack([RIGHT_HALF, ~RIGHT_HALF]))
    options = {"edit": edit, "strength": 0.5, "num_inference_steps": 4}
    singles = []
    for index in range(4):
        inputs = {"image": images[index // 2], "mask_image": masks[index // 2]}
        singles.append(draw(pipe, prompts[index // 2], generator=seeded(index), **inputs, **options))
    options |= {"mask_image": masks, "num_images_per_prompt": 2, "generator": [seeded(index) for index in range(4)]}
    given = [[image] for image in images] if edit else images
    assert_same(draw(pipe, prompts, image=given, **options), torch.cat(singles))


def test_without_an_edit_the_model_is_not_shown_the_image(pipe):
    assert torch.equal(draw(pipe, image=IMAGE, strength=1, edit=False), draw(pipe))
    assert_different(*(draw(pipe, image=photo(seed=seed), strength=0.5, edit=False) for seed in (0, 1)))


def test_the_base_model_repaints_without_editing():
    base = tiny.load("hunyuan-image-3-base")
    assert torch.equal(draw(base, image=IMAGE, strength=1), draw(base))
    assert torch.equal(draw(base, image=IMAGE, mask_image=MASK)[0, ..., :32], to_tensor(IMAGE)[..., :32])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strength": 0}, "no step"),
        ({"strength": 1.5}, "strength.*from 0 to 1"),
        ({"strength": 0.5, "image": None}, "Pass it as `image`"),
        ({"mask_image": MASK, "image": None}, "Pass it as `image`"),
        ({"mask_image": [MASK, MASK]}, "2 masks for 1 prompt"),
        ({"mask_image": on_transparent("red")}, "getchannel"),
        ({"mask_image": RIGHT_HALF * 255.0}, r"Scale it to \[0, 1\]"),
        ({"mask_image": MASK, "height": 0}, "height"),
        ({"edit": False}, "Also give `strength`"),
        ({"edit": False, "strength": 0.5, "image": [IMAGE, IMAGE]}, "edit=True"),
        ({"image": [[IMAGE], [IMAGE]]}, "2 lists for 1 prompt"),
        ({"strength": 0.5, "self_correct": True}, "[Ss]elf.correct"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mistakes_are_named_before_the_model_runs(pipe, options, message):
    with recorded(pipe.transformer) as passes, pytest.raises(ValueError, match=message):
        draw(pipe, **{"image": IMAGE, **options})
    assert not passes


def test_likely_mistakes_get_a_warning(pipe):
    with pytest.warns(UserWarning, match="no white"):
        assert torch.equal(draw(pipe, image=IMAGE, mask_image=torch.zeros(32, 64))[0], to_tensor(IMAGE))
    with pytest.warns(UserWarning, match="set it upright"):
        draw(pipe, image=IMAGE, mask_image=RIGHT_HALF.T)
    with pytest.warns(UserWarning, match="an image for each prompt"):
        draw(pipe, ["a", "b"], image=[IMAGE, IMAGE], strength=0.5)


@pytest.mark.filterwarnings("ignore:This toy model generates only square images")
def test_the_command_records_what_repeats_the_image(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    photo(70, 60).save("in.png")
    MASK.save("mask.png")
    flags = ["-i", "in.png", "--mask", "mask.png", "--strength", "0.5", "--no-edit", "--seed", "3"]
    assert main(["generate", "a red circle", *flags]) == 0
    with Image.open("out.png") as saved:
        record = json.loads(saved.info["diffusers-unified"])
        pixels = np.asarray(saved)
    np.testing.assert_array_equal(pixels[:, :35], np.asarray(photo(70, 60))[:, :35])
    call = {key: record[key] for key in ("prompt", "image", "mask_image", "strength", "edit")}
    np.testing.assert_array_equal(tiny.load(None)(**call, generator=seeded(3)).images[0], pixels)


def test_flux_names_the_pipelines_that_repaint_with_its_components(flux):
    pipe = tiny.load(flux)
    options = {"image": photo(32, 32), "height": 32, "width": 32, "num_inference_steps": 2, "output_type": "pt"}
    siblings = {"FluxImg2ImgPipeline": {"strength": 0.5}, "FluxInpaintPipeline": {"mask_image": MASK}}
    for sibling, arguments in siblings.items():
        with pytest.raises(ValueError, match=rf"diffusers.{sibling}\(\*\*pipe.components\)"):
            pipe("a red fox", **arguments)
        images = getattr(diffusers, sibling)(**pipe.components)("a red fox", **options, **arguments).images
        assert images.shape == (1, 3, 32, 32) and images.isfinite().all()
