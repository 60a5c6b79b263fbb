"""Every cell of the table in docs/features.md."""

import re
from functools import cache
from itertools import combinations, product

import pytest
import torch

from diffusers_unified import QuantizationConfig
from diffusers_unified.quantization.layers import quantized_layers
from tests import rank_tasks, tiny, tiny_flux
from tests.marks import small_images
from tests.ranks import forks, on_ranks

pytestmark = small_images

FAMILIES = (*tiny.FAMILIES, "flux")
FEATURES, MODES = ("streamed", "quantised", "LoRA", "step cache"), ("tensor", "sequence", "guidance", "expert")
PAGE = (tiny.ROOT / "docs" / "features.md").read_text(encoding="utf-8")
TABLE = {(row[0], row[1]): row[2:] for row in re.findall(r"\| (.+?) \+ (.+?) \| (\w+) \| (\w+) \| (\w+) \|", PAGE)}
INT4 = QuantizationConfig("int4", group_size=32)
STEPS = 5


@cache
def adapter(checkpoint):
    return tiny_flux.lora(tiny.load(checkpoint).transformer)


def options(features):
    """The cache skips the fourth step."""
    return {"num_inference_steps": STEPS, "step_cache": {"threshold": 100} if "step cache" in features else None}


@cache
def expected(checkpoint, features):
    """Quantisation and the adapter are written into the weights of a plain model."""

    def rewrite(pipe):
        if "quantised" in features:
            for name, layer in quantized_layers(tiny.load(checkpoint, quantization_config=INT4).transformer).items():
                pipe.transformer.get_submodule(name).weight.data = layer.format.matrix(layer.parts)
        for key, down in adapter(checkpoint).items() if "LoRA" in features else ():
            if match := re.fullmatch(r"transformer\.(.*)\.lora_A.weight", key):
                pipe.transformer.get_submodule(match[1]).weight.data += (
                    adapter(checkpoint)[key.replace("_A", "_B")] @ down
                )

    return rank_tasks.draw(checkpoint, prepare=rewrite, **options(features))[0]


def test_the_table_has_every_pair():
    assert set(TABLE) == {*combinations(FEATURES, 2), *product(FEATURES, MODES)}


@forks
@pytest.mark.parametrize("pair", TABLE, ids="+".join)
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.filterwarnings("ignore:The quantised weights do not all fit")
def test_pair(family, pair, flux):
    checkpoint, mode = flux if family == "flux" else family, pair[1] if pair[1] in MODES else None
    loading = {"streamed": "streamed" in pair, "quantization_config": INT4 if "quantised" in pair else None}
    loading["parallel_config"] = mode and {mode: 2}
    arguments = checkpoint, loading, adapter(checkpoint) if "LoRA" in pair else None

    def run():
        if mode:
            return on_ranks(2, rank_tasks.draw, *arguments, **options(pair))
        return [rank_tasks.draw(*arguments, **options(pair))]

    if TABLE[pair][FAMILIES.index(family)] != "yes":
        with pytest.raises(ValueError, match="Use tensor or sequence"):
            run()
        return
    altering = frozenset(pair) & {"quantised", "LoRA", "step cache"}
    for pictures, passes, streamed_bytes in run():
        tiny.assert_same(pictures, expected(checkpoint, altering), 2e-4)
        assert passes == STEPS - ("step cache" in pair) + (family != "flux")  # and one for the prefix
        assert (streamed_bytes > 0) == ("streamed" in pair)
    for feature in altering:
        assert not torch.allclose(pictures, expected(checkpoint, altering - {feature}), atol=2e-4, rtol=0)
