import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from diffusers_unified.training.batches import ExampleStream, check_records
from diffusers_unified.training.folders import FolderReader
from diffusers_unified.training.images import read_mask
from diffusers_unified.training.loss import objective_of
from diffusers_unified.training.settings import TrainingSettings
from tests.marks import small_images
from tests.tiny import photo
from tests.training.test_folders import make
from tests.training.test_loss import loss_of

pytestmark = small_images


def corner(width, height):
    """White in the top left quarter."""
    mask = Image.new("L", (width, height))
    mask.paste(255, (0, 0, width // 2, height // 2))
    return mask


def test_a_mask_weights_the_error_under_it(pipe, monkeypatch):
    objective, seen = type(objective_of(pipe)), []
    errors = objective.errors
    monkeypatch.setattr(objective, "errors", lambda *arguments: seen.append(errors(*arguments)) or seen[-1])
    example = {"prompt": "a red fox", "target_image": photo(64, 32)}
    plain = loss_of(pipe, [example])
    squares = seen[0][0].square()
    rows, columns = squares.shape[1] // 2, squares.shape[2] // 2
    under = squares[:, :rows, :columns].sum() / squares.numel()
    for mask, expected in (
        (corner(64, 32), under),
        (torch.tensor(np.array(corner(128, 64))) / 255, under),
        (ImageOps.invert(corner(64, 32)).convert("RGB"), plain - under),
        (Image.new("L", (2, 1), 51), plain / 5),
        (Image.new("1", (64, 32), 1), plain),
    ):
        torch.testing.assert_close(loss_of(pipe, [{**example, "mask": mask}]), expected)
    batch = [{**example, "mask": corner(64, 32)}, example]
    torch.testing.assert_close(loss_of(pipe, batch), (under + loss_of(pipe, [example], 1)) / 2)
    with pytest.raises(ValueError, match="'mask' is 32 x 32, but its image is 64 x 32"):
        loss_of(pipe, [{**example, "mask": corner(32, 32)}])
    with pytest.raises(ValueError, match="Leave it out"):
        loss_of(pipe, [{"prompt": "hi", "target_text": "ho", "mask": corner(32, 32)}])


@pytest.mark.parametrize("alpha_mask", [False, True])
def test_a_mask_follows_its_images_crop_and_flip(pipe, tmp_path, alpha_mask):
    mask = photo(15, 10).convert("L").resize((150, 100))
    if alpha_mask:  # black over white shows the mask inverted
        make(tmp_path, {"a.png": Image.merge("LA", [Image.new("L", mask.size), mask])})
    else:
        make(tmp_path, {"a.png": ImageOps.invert(mask), "a-masklabel.png": mask})
    records = FolderReader(tmp_path, default_caption="fox", alpha_mask=alpha_mask).read().records
    settings = TrainingSettings(resolution=64, flip=True, unmasked_weight=0.4)
    examples = [ExampleStream(records, objective_of(pipe), settings)[number][0] for number in range(6)]
    assert len({example.mask.tobytes() for example in examples}) == 2
    for example in examples:
        expected = np.maximum(255 - np.array(example.target_image, int)[..., 0], 102)
        assert np.abs(np.array(example.mask) - expected).max() <= 2


def test_masks_as_editors_save_them(tmp_path):
    mask = corner(8, 8)
    white = Image.new("L", mask.size, 255)
    deep = Image.fromarray(np.array(mask, np.uint16) * 257)
    forms = [
        mask.convert("1"),
        mask.convert("P"),
        mask.convert("RGBA"),
        Image.merge("RGBA", [white] * 3 + [mask]),
        deep,
    ]
    for form in forms:
        form.save(tmp_path / "mask.png")
        assert read_mask(tmp_path / "mask.png").tobytes() == mask.tobytes(), form.mode


def test_a_bad_mask_is_named_before_training(sensenova, tmp_path):
    def check(files, **options):
        reader = FolderReader(make(tmp_path, files), default_caption="fox", **options)
        check_records(sensenova, reader.read().records, "")

    with pytest.warns(UserWarning, match="no image has transparency"):
        check({"a.png": photo(40, 20)}, alpha_mask=True)
    with pytest.raises(ValueError, match=r"a-masklabel\.png is 20 x 40, but its image is 40 x 20"):
        check({"a-masklabel.png": corner(20, 40)})
    with pytest.warns(UserWarning, match=r"a-masklabel\.png\) are black"):
        check({"a-masklabel.png": Image.new("L", (40, 20), 1)})
    found = FolderReader(tmp_path, default_caption="fox", question="What?").read()
    assert found.records[0].mask is None and "masks of examples with an answer are not used" in str(found)
