import json

import pytest

from diffusers_unified import HunyuanImage3Config, SenseNovaU1Config, SenseNovaU1Model
from diffusers_unified.checkpoints.settings import Settings
from diffusers_unified.loading.empty import empty_model
from tests import tiny


def published(name, section=None, **changes):
    values = json.loads((tiny.CHECKPOINTS / name / "config.json").read_text(encoding="utf-8"))
    (values[section] if section else values).update(changes)
    config_class = HunyuanImage3Config if name == tiny.HUNYUAN else SenseNovaU1Config
    return config_class.from_published(Settings(values, "config.json"))


@pytest.mark.parametrize(
    ("name", "section", "key", "value"),
    [
        (tiny.SENSENOVA, None, "fm_head_layers", 3),
        (tiny.SENSENOVA, None, "concat_time_token_num", 1),
        (tiny.SENSENOVA, "llm_config", "use_sliding_window", True),
        (tiny.SENSENOVA, "llm_config", "rope_scaling", {"type": "yarn"}),
        (tiny.SENSENOVA, "llm_config", "hidden_size", "48"),
        (tiny.SENSENOVA, "llm_config", "num_hidden_layers", None),
        (tiny.HUNYUAN, None, "hidden_act", "gelu"),
        (tiny.HUNYUAN, None, "moe_layer_num_skipped", 1),
        (tiny.HUNYUAN, None, "patch_size", 2),
        (tiny.HUNYUAN, None, "moe_topk", [4]),
        (tiny.HUNYUAN, None, "hidden_size", -1),
    ],
)
def test_unsupported_values_are_named(name, section, key, value):
    with pytest.raises(ValueError, match=f"config.json.*{key}"):
        published(name, section, **{key: value})


def test_dense_layers_are_of_the_understanding_pathway_only():
    changes = {"num_hidden_layers": 6, "decoder_sparse_step": 2, "mlp_only_layers": [3], "gen_num_experts": None}
    layers = empty_model(
        SenseNovaU1Model, published(tiny.SENSENOVA, "llm_config", **changes)
    ).language_model.model.layers
    assert [hasattr(layer.mlp, "experts") for layer in layers] == [False, True, False, False, False, True]
    assert [len(layer.mlp_mot_gen.experts) for layer in layers] == [8] * 6


def test_expert_sizes_may_differ_by_layer():
    config = published(tiny.HUNYUAN, moe_topk=[1, 2, 3])
    assert [(config.of_layer("moe_topk", i), config.of_layer("num_experts", i)) for i in (0, 2)] == [(1, 16), (3, 16)]


@pytest.mark.parametrize(("mode", "scale"), [("resolution", 8), ("dynamic", 8), ("dynamic_sqrt", 3), ("fixed", 1)])
def test_noise_scale(mode, scale):
    assert empty_model(SenseNovaU1Model, published(tiny.SENSENOVA, noise_scale_mode=mode)).noise_scale(12 * 81) == scale
