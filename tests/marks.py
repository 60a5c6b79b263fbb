"""Each of our warnings is an error in the tests. These marks excuse the two that the small checkpoints cause."""

import pytest

# To be quick, a test generates images far smaller than its model's trained size.
small_images = pytest.mark.filterwarnings(r"ignore:\d+ x \d+ is far from the area:UserWarning")
# The publishers' system prompts are not ours to keep, so a call that passes none goes without.
no_official_prompt = pytest.mark.filterwarnings("ignore:The official .* is not available:UserWarning")
