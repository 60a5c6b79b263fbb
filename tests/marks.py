"""Marks for tests on the small checkpoints. Each of our warnings is an error in the tests, unless one is excused."""

import pytest

# To be quick, a test generates images far smaller than its model's trained size.
small_images = pytest.mark.filterwarnings(r"ignore:\d+ x \d+ is far from the area:UserWarning")
# The publishers' system prompts are not ours to keep, so a call that passes none goes without.
no_official_prompt = pytest.mark.filterwarnings("ignore:The official .* is not available:UserWarning")
# See tests/thumbnail_vae.py. In a file that has the first mark, a test with the second gets the VAE as it is.
thumbnail_vae = pytest.mark.usefixtures("thumbnail_vae")
whole_vae = pytest.mark.whole_vae
