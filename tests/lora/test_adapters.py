import json

import pytest
import torch
from safetensors.torch import save_file

from tests import tiny
from tests.marks import small_images
from tests.tiny import ask, assert_different, assert_same, draw

pytestmark = small_images

RANK = 2


def random_pairs(pipe, seed=0, endings=("o_proj_mot_gen", "mlp_mot_gen.experts.1.down_proj", "fm_head.2")):
    """{module: (down, up)}"""
    if hasattr(pipe, "vae"):
        endings = ("qkv_proj", "experts.1.down_proj", "final_layer.model.1.2")
    generator, pairs = tiny.seeded(seed), {}
    for module, layer in pipe.transformer.named_modules():
        if module.endswith(endings):
            outputs, *inputs = layer.weight.shape
            shapes = (RANK, *inputs), (outputs, RANK, *[1] * (len(inputs) - 1))
            pairs[module] = tuple(0.1 * torch.randn(shape, generator=generator) for shape in shapes)
    return pairs


def keyed(pairs, pattern="{module}.lora_{side}.weight", sides="AB"):
    return {
        pattern.format(module=module, flat=module.replace(".", "_"), side=side): tensor
        for module, pair in pairs.items()
        for side, tensor in zip(sides, pair, strict=True)
    }


def merged(name, *scaled_pairs):
    """The picture from weights that had the updates added by hand."""
    pipe = tiny.load(name)
    for pairs, scale in scaled_pairs:
        for module, (down, up) in pairs.items():
            weight = pipe.transformer.get_submodule(module).weight
            weight.data += scale * (up.flatten(1) @ down.flatten(1)).view_as(weight)
    return draw(pipe)


@pytest.mark.parametrize(
    ("pattern", "sides"),
    [
        ("{module}.lora_{side}.weight", "AB"),
        ("base_model.model.{module}.lora_{side}.default.weight", "AB"),
        ("transformer.{module}.lora_{side}.weight", "AB"),
        ("diffusion_model.{module}.lora_{side}.weight", ("down", "up")),
        ("lora_unet_{flat}.lora_{side}.weight", ("down", "up")),
    ],
)
def test_key_dialects(pipe, name, pattern, sides):
    pairs, plain = random_pairs(pipe), draw(pipe)
    pipe.load_lora_weights(keyed(pairs, pattern, sides))
    assert_same(draw(pipe), merged(name, (pairs, 1)))
    assert_different(draw(pipe), plain)


def test_alpha_and_rank_for_each_module(pipe, name):
    (first, (down, up)), *rest = random_pairs(pipe).items()
    narrow = {first: (down[:1], up[:, :1])}
    pipe.load_lora_weights({**keyed(narrow | dict(rest)), f"{first}.alpha": torch.tensor(3)})
    assert_same(draw(pipe), merged(name, (narrow, 3), (dict(rest), 1)))


@pytest.mark.parametrize(("file", "rslora", "scale"), [("adapter_model", False, 2), ("style", True, 4 / RANK**0.5)])
def test_a_peft_folder_from_the_hub(pipe, name, tmp_path, hub, file, rslora, scale):
    pairs = random_pairs(pipe)
    save_file(keyed(pairs, "base_model.model.{module}.lora_{side}.weight"), tmp_path / f"{file}.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"lora_alpha": 4, "use_rslora": rslora}), encoding="utf-8")
    hub.publish("someone/style", tmp_path)
    pipe.load_lora_weights("someone/style", cache_dir=tmp_path / "cache")
    assert pipe.get_active_adapters() == ["style"]
    assert_same(draw(pipe), merged(name, (pairs, scale)))


def test_stack_rescale_delete_unload(pipe, name, tmp_path):
    speed, style, plain, modules = random_pairs(pipe, 1), random_pairs(pipe, 2), draw(pipe), repr(pipe.transformer)
    style.popitem()
    save_file(keyed(style), tmp_path / "style-V1.0.safetensors")
    pipe.load_lora_weights(keyed(speed), adapter_name="speed")
    pipe.load_lora_weights(tmp_path / "style-V1.0.safetensors")
    assert pipe.get_list_adapters() == {"transformer": ["speed", "style-V1_0"]}
    assert_same(draw(pipe), merged(name, (speed, 1), (style, 1)))
    pipe.set_adapters(["speed", "style-V1_0"], [0, -0.5])
    assert_same(draw(pipe), merged(name, (style, -0.5)))
    pipe.set_adapters("speed", {"transformer": 0.25})
    assert_same(draw(pipe), merged(name, (speed, 0.25)))
    pipe.delete_adapters("speed")
    assert torch.equal(draw(pipe), plain)
    pipe.unload_lora_weights()
    assert repr(pipe.transformer) == modules
    assert torch.equal(draw(pipe), plain)


@pytest.mark.parametrize("offload_first", [False, True])
def test_with_offloading(pipe, name, offload_first):
    pairs, plain = random_pairs(pipe), draw(pipe)
    steps = [lambda: pipe.load_lora_weights(keyed(pairs)), lambda: pipe.enable_sequential_cpu_offload(device="cpu")]
    for step in reversed(steps) if offload_first else steps:
        step()
    assert_same(draw(pipe), merged(name, (pairs, 1)))
    pipe.unload_lora_weights()
    assert_same(draw(pipe), plain)


def test_an_adapter_on_the_generation_pathway_leaves_text_alone(sensenova):
    before = ask(sensenova).token_ids
    sensenova.load_lora_weights(keyed(random_pairs(sensenova)), "loud")
    sensenova.set_adapters("loud", 100)
    assert ask(sensenova).token_ids == before


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda t: t.update({"blocks.0.to_q.lora_A.weight": torch.zeros(2, 2)}), r"1 key\(s\) that match no layer"),
        (lambda t: t.update({"bundle_emb.fox.t5": torch.zeros(2, 2)}), r"1 tensor\(s\) of an unknown kind \(bundle"),
        (lambda t: t.update({next(iter(t)): torch.zeros(RANK, 7)}), "another shape"),
        (lambda t: t.popitem(), "part of a pair"),
        (lambda t: t.clear(), "nothing in it"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused_whole(pipe, damage, message):
    tensors, modules = keyed(random_pairs(pipe)), repr(pipe.transformer)
    damage(tensors)
    with pytest.raises(ValueError, match=message):
        pipe.load_lora_weights(tensors)
    assert repr(pipe.transformer) == modules


def test_mistakes_are_named(sensenova, tmp_path):
    tensors = keyed(random_pairs(sensenova))
    sensenova.load_lora_weights(tensors, "one")
    (tmp_path / "a.bin").write_bytes(b"x")
    mistakes = {
        "taken": lambda: sensenova.load_lora_weights(tensors, "one"),
        "dot": lambda: sensenova.load_lora_weights(tensors, "v1.0"),
        "No adapter is named 'two'": lambda: sensenova.set_adapters("two"),
        "one for each": lambda: sensenova.set_adapters(["one"], [1, 2]),
        "pickle": lambda: sensenova.load_lora_weights(tmp_path / "a.bin"),
        "unload_lora_weights": lambda: sensenova.save_pretrained(tmp_path / "saved"),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(ValueError, match=message):
            mistake()


def test_an_adapter_saved_in_a_newer_format_is_refused(sensenova, tmp_path):
    sensenova.load_lora_weights(keyed(random_pairs(sensenova)))
    sensenova.save_lora_weights(tmp_path)
    sensenova.load_lora_weights(tmp_path)
    file = tmp_path / "adapter_model.safetensors"
    file.write_bytes(file.read_bytes().replace(b'_format_version":"1"', b'_format_version":"3"'))
    with pytest.raises(ValueError, match=r"format '3'.*Upgrade"):
        sensenova.load_lora_weights(tmp_path)
