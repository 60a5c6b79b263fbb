import json
import re
import shutil

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from diffusers_unified.cli.main import main
from diffusers_unified.models.flux import nunchaku_layers
from diffusers_unified.quantization.integer_matmul import round_inputs
from tests import rank_tasks, tiny, tiny_flux
from tests.flux import nunchaku_truth as truth
from tests.ranks import forks, on_ranks

PACKED = tiny.CHECKPOINTS.parent / "nunchaku"


@pytest.fixture(scope="module", params=["int4", "nvfp4"])
def release(request, tmp_path_factory):
    """The precision, a folder with the same weights in plain layers, and the whole Nunchaku file."""
    precision, folder = request.param, tmp_path_factory.mktemp("nunchaku")
    pipe, plain = tiny_flux.build(head_size=32, layers=1), truth.plain_weights(precision)
    others = {name: own for name, own in pipe.transformer.state_dict().items() if name not in plain}
    pipe.transformer.load_state_dict(others | plain)
    pipe.save_pretrained(folder / "plain")
    tensors = {name: own for name, own in load_file(PACKED / "int4.safetensors").items() if ".norm" in name}
    tensors |= load_file(PACKED / f"{precision}.safetensors")
    save_file(tensors | {name.replace(".attn.", "."): own for name, own in others.items()}, folder / "svdq.safetensors")
    return precision, folder / "plain", folder / "svdq.safetensors"


def changed(file, folder, change):
    save_file(change(load_file(file)), folder / "changed.safetensors")
    return folder / "changed.safetensors"


def test_every_layer_unpacks_to_exactly_what_was_packed(release):
    precision, folder, file = release
    model = tiny.load(folder, transformer=file).transformer
    for name, (_, _, targets) in truth.LINEARS.items():
        part = "_mlp" if name == truth.SINGLE + "mlp_fc2" else ""
        layers = [model.get_submodule(f"{name.rpartition('.')[0]}.{target}").unpack(part) for target in targets]
        packed = truth.linear(name, precision)
        shifted = precision == "int4" and name.endswith("fc2")
        for term in ("residual", "up") if shifted else ("residual", "up", "bias"):
            assert torch.equal(torch.cat([layer[term] for layer in layers]), packed[term]), (name, term)
        for layer in layers:
            assert torch.equal(layer["smooth"], packed["smooth"])
            assert torch.equal(layer["down"] * layer["smooth"], packed["down"])
    for name in truth.MODULATIONS:
        for term, unpacked in model.get_submodule(name).unpack().items():
            assert torch.equal(unpacked, truth.modulation(name)[term]), (name, term)


@pytest.mark.parametrize("streamed", [False, True])
def test_the_picture_is_that_of_diffusers_with_the_same_weights(release, streamed):
    precision, folder, file = release
    stock = tiny_flux.stock(folder)
    lora, atol = tiny_flux.lora(stock.transformer), 2e-3 if precision == "int4" else 1e-4  # shifted biases are rounded
    pipe = rank_tasks.load(folder, streamed, transformer=file)
    tiny.assert_same(tiny_flux.draw(pipe), tiny_flux.draw(stock), atol)
    for own in (pipe, stock):
        own.load_lora_weights(lora)
    tiny.assert_same(tiny_flux.draw(pipe), tiny_flux.draw(stock), atol)


@torch.no_grad()
def test_int4_layers_hand_their_codes_to_the_integer_kernel(release, monkeypatch):
    def reference(rows, codes, scales):
        calls.append(codes.dtype)
        return round_inputs(rows) @ (codes * scales.repeat_interleave(64, dim=1)).T

    precision, folder, file = release
    model, calls = tiny.load(folder, transformer=file).transformer, []
    layer = model.single_transformer_blocks[0].proj_out
    inputs = torch.randn(2, 5, layer.in_features)
    expected = layer(inputs)
    monkeypatch.setattr(nunchaku_layers, "integer_matmul", reference)
    monkeypatch.setattr(nunchaku_layers.Int8, "multiplies_in_integers", lambda _: True)
    assert (layer(inputs) - expected).norm() < 0.01 * expected.norm()
    assert calls == ([torch.int8] * 2 if precision == "int4" else [])


def test_the_weights_stay_packed_and_the_originals_are_not_needed(release, tmp_path):
    _, folder, file = release
    bare = shutil.copytree(folder, tmp_path / "bare", ignore=shutil.ignore_patterns("diffusion_pytorch*"))
    shutil.copytree(folder / "vae", bare / "vae", dirs_exist_ok=True)
    pipe = tiny.load(bare, transformer=file, dtype=torch.bfloat16)
    assert sum(weight.nbytes for weight in pipe.transformer.parameters()) < file.stat().st_size
    tiny.assert_same(tiny_flux.draw(pipe).float(), tiny_flux.draw(tiny.load(folder, dtype=torch.bfloat16)).float(), 0.1)


def test_the_newer_names_are_read(release, tmp_path):
    _, folder, file = release

    def rename(tensors):
        return {
            re.sub(r"\.lora_", ".proj_", name).replace(".smooth", ".smooth_factor"): t for name, t in tensors.items()
        }

    pictures = [tiny_flux.draw(tiny.load(folder, transformer=own)) for own in (file, changed(file, tmp_path, rename))]
    assert torch.equal(*pictures)


@forks
def test_sequence_parallel_works_and_tensor_parallel_is_refused(release):
    _, folder, file = release
    results = on_ranks(2, rank_tasks.draw, folder, {"transformer": file, "parallel_config": {"sequence": 2}})
    tiny.assert_same(results[1][0], tiny_flux.draw(tiny.load(folder, transformer=file)))
    with pytest.raises(ValueError, match="Use sequence parallel"):
        on_ranks(2, rank_tasks.draw, folder, {"transformer": file, "parallel_config": {"tensor": 2}})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda own: {name: t for name, t in own.items() if "qweight" not in name}, "not a Nunchaku FLUX.1 file"),
        (lambda own: {name: t for name, t in own.items() if "mlp_fc1.smooth" not in name}, "lacks .*mlp_fc1.smooth"),
        (lambda own: own | {truth.DOUBLE + "out_proj.bias": torch.zeros(3)}, r"out_proj.bias is \(3,\)"),
        (lambda own: own | {"extra.weight": torch.zeros(3)}, "1 unexpected"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(release, tmp_path, change, message):
    _, folder, file = release
    with pytest.raises(ValueError, match=message):
        tiny.load(folder, transformer=changed(file, tmp_path, change))


def test_the_command_line(release, tmp_path):
    _, folder, file = release
    call = "generate", "a red fox", "-m", folder, "--transformer", file, "--size", "20x12", "--steps", 1, "--seed", 0
    assert main([*map(str, call), "-o", str(tmp_path / "a.png")]) == 0
    options = {"num_inference_steps": 1, "max_sequence_length": 512, "output_type": "pil"}
    with Image.open(tmp_path / "a.png") as picture:
        assert picture.tobytes() == tiny_flux.draw(tiny.load(folder, transformer=file), **options)[0].tobytes()
        assert json.loads(picture.info["diffusers-unified"])["transformer"] == str(file)


def test_other_mistakes_are_named(release, tmp_path):
    _, folder, file = release
    with pytest.raises(FileNotFoundError, match="is not a file"):
        tiny.load(folder, transformer=tmp_path / "absent.safetensors")
    with pytest.raises(ValueError, match="replaces the transformer of FLUX"):
        tiny.load(tiny.SENSENOVA, transformer=file)
    with pytest.raises(ValueError, match="no plain layers"):
        tiny.load(folder, transformer=file, quantization_config="int8")
    with pytest.raises(ValueError, match="Keep that file"):
        tiny.load(folder, transformer=file).save_pretrained(tmp_path)
