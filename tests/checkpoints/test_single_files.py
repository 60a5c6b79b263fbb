"""`from_single_file`, and a file as a command's model."""

import json
import shutil

import gguf
import pytest
import torch
from diffusers import DiffusionPipeline
from safetensors.torch import load_file, save_file

from diffusers_unified import HunyuanImage3Pipeline, UnifiedPipeline, streaming_stats, training_loss
from diffusers_unified.cli.main import main
from diffusers_unified.engine.params import GenerationParams, Task
from diffusers_unified.memory.buffers import DIRECT_VARIABLE
from diffusers_unified.pipelines.registry import family_of
from diffusers_unified.quantization.embedding import QuantizedEmbedding
from diffusers_unified.quantization.layers import quantized_layers
from tests import single_files, tiny
from tests.marks import no_official_prompt, small_images
from tests.single_files import CASES, GGUF, INT8, W4A8, check, file_of, load, mark, published_tensors, rotated
from tests.tiny import ask, assert_different, assert_same, draw

pytestmark = [small_images, no_official_prompt]

DENSE = "sensenova-u1-conv"
LAYER = "language_model.model.layers.0.self_attn.q_proj_mot_gen"
STREAMED = {"device_map": {"": "disk"}}


@pytest.fixture(scope="module")
def configs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("configs")
    return {case: single_files.copy_config(case, folder / case) for case in CASES}


def config_only(name, target):
    return shutil.copytree(tiny.CHECKPOINTS / name, target, ignore=shutil.ignore_patterns("*.safetensors"))


def with_weights(name, weights):
    """The publisher's checkpoint, with some weights replaced by hand."""
    pipe = tiny.load(name)
    assert not pipe.transformer.load_state_dict(weights, strict=False).unexpected_keys
    return pipe


@pytest.mark.parametrize("case", CASES)
def test_a_case_holds_resident_and_at_half_the_files_size(case, configs, monkeypatch):
    monkeypatch.setenv(DIRECT_VARIABLE, "1")  # as for a real file, and unaligned tensors then land unaligned
    size = file_of(case).stat().st_size
    resident = load(file_of(case), configs[case])
    check(case, resident)
    packed = [part for layer in quantized_layers(resident.transformer).values() for part in layer.parts.values()]
    assert size / 4 < sum(part.nbytes for part in packed) < size
    streamed = load(file_of(case), configs[case], max_memory={"cpu": size // 2})
    check(case, streamed)
    assert streaming_stats(streamed).bytes_read


def test_an_embedding_stays_packed_and_the_dtype_is_the_one_asked_for(configs):
    pipe = load(file_of(INT8), configs[INT8], dtype=torch.bfloat16)
    table = pipe.transformer.get_input_embeddings()
    assert isinstance(table, QuantizedEmbedding) and table.weight.dtype == torch.int8
    assert pipe.transformer.dtype == table(torch.tensor([1])).dtype == torch.bfloat16
    with pytest.raises(ValueError, match="quantised weights cannot be cast layerwise"):
        pipe.transformer.enable_layerwise_casting()
    assert_same(draw(pipe).mean(), draw(load(file_of(INT8), configs[INT8])).mean(), atol=0.03)


@pytest.mark.parametrize("case", [W4A8, INT8])
def test_converted_and_saved_folders_stay_packed(case, configs, tmp_path):
    original = load(file_of(case), configs[case], **STREAMED)
    original.save_pretrained(tmp_path / "saved")
    options = ["--config", str(configs[case]), "--dtype", "float32"]
    assert main(["convert", str(file_of(case)), str(tmp_path / "converted"), *options]) == 0
    weights = [load_file(tmp_path / name / "transformer" / "model.safetensors") for name in ("saved", "converted")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    saved = tiny.load(tmp_path / "saved")
    assert quantized_layers(saved.transformer).keys() == quantized_layers(original.transformer).keys()
    pipe = DiffusionPipeline.from_pretrained(tmp_path / "converted", dtype=torch.float32)
    assert_same(draw(pipe), draw(original))
    assert ask(pipe, do_sample=False).token_ids == ask(original, do_sample=False).token_ids


def test_the_record_of_format_1_still_opens_and_a_later_one_is_refused(configs, tmp_path):
    load(file_of(GGUF), configs[GGUF]).save_pretrained(tmp_path)
    kept = json.loads((tiny.CHECKPOINTS.parent / "formats" / "repack-1.json").read_text(encoding="utf-8"))
    tiny.edit_json(tmp_path / "transformer" / "config.json", lambda config: config.update(repack=kept))
    check(GGUF, tiny.load(tmp_path))
    tiny.edit_json(tmp_path / "transformer" / "config.json", lambda config: config["repack"].update(format_version=2))
    with pytest.raises(ValueError, match="Upgrade"):
        tiny.load(tmp_path)


@pytest.mark.parametrize("options", [{}, STREAMED], ids=["resident", "streamed"])
def test_an_adapter_gives_what_it_gives_on_the_unpacked_weights(configs, tmp_path, options):
    packed = load(file_of(INT8), configs[INT8])
    weights = packed.transformer.state_dict()
    for name, layer in packed.transformer.named_modules():
        if hasattr(layer, "format"):
            weights[f"{name}.weight"] = layer.format.matrix(dict(layer.named_parameters()))
            del weights[f"{name}.weight_scale"]
    save_file(weights, tmp_path / "plain")
    outputs, inputs = weights[f"{LAYER}.weight"].shape
    adapter = {
        f"{LAYER}.lora_A.weight": torch.randn(2, inputs, generator=tiny.seeded()),
        f"{LAYER}.lora_B.weight": torch.randn(outputs, 2, generator=tiny.seeded()),
    }
    pipes = [load(file_of(INT8), configs[INT8], **options), load(tmp_path / "plain", configs[INT8])]
    gradients = []
    for pipe in pipes:
        pipe.load_lora_weights(adapter)
        down = next(weight for name, weight in pipe.transformer.named_parameters() if "lora_A" in name)
        torch.manual_seed(0)
        example = {"prompt": "a fox", "target_image": torch.rand(3, 32, 32)}
        down.requires_grad_()
        training_loss(pipe, example, system_prompt="").backward()
        gradients.append(down.grad)
    assert (gradients[0] - gradients[1]).norm() < 1e-3 * gradients[1].norm()
    pipes[0].fuse_lora()
    assert_same(draw(pipes[0]), draw(pipes[1]))
    assert_different(draw(pipes[0]), draw(packed))


def as_fp8(weight, dtype=torch.float8_e4m3fn, per_row=False):
    scale = (weight.abs().amax(1, keepdim=True) if per_row else weight.abs().max()).float() / 400
    codes = (weight / scale).to(dtype)
    return codes, scale, codes.float() * scale


def as_int8(weight, size):
    turned = rotated(weight, size)
    scale = turned.abs().amax(1, keepdim=True) / 127
    codes = (turned / scale).round().to(torch.int8)
    return codes, scale, rotated(codes * scale, size)


def encoded_layer(kind, weight):
    """The layer's tensors by the end of their names, the file's metadata, and the weight that they stand for."""
    if "int8" in kind:
        codes, scale, unpacked = as_int8(weight, 16)
    else:
        dtype = torch.float8_e5m2 if kind == "e5m2 bits" else torch.float8_e4m3fn
        codes, scale, unpacked = as_fp8(weight, dtype, per_row=kind == "sensenova fp8")
    tensors = {"weight": codes, "weight_scale": scale}
    metadata = {}
    if kind == "e5m2 bits":
        tensors |= {"weight": codes.view(torch.uint8), "comfy_quant": mark(format="float8_e5m2")}
    elif kind == "old fp8":
        tensors = {"weight": codes, "scale_weight": scale, "scale_input": torch.tensor(3.0)}
    elif kind == "cast fp8":
        tensors = {"weight": weight.to(torch.float8_e4m3fn)}
        unpacked = tensors["weight"].float()
    elif kind == "int8 params":
        tensors["comfy_quant"] = mark(format="int8_tensorwise", params={"convrot": True, "convrot_groupsize": 16})
    elif kind == "int8 metadata":
        tensors["comfy_quant"] = mark(format="int8_tensorwise")  # the metadata overrides it
        settings = {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 16}
        metadata = {"_quantization_metadata": json.dumps({"layers": {LAYER: settings}})}
    else:
        format, settings = ("fp8", {}) if kind == "sensenova fp8" else ("int8-convrot", {"group_size": 16})
        record = {"schema": "sensenova-w8a8-v2", "format": format, "layers": {LAYER: settings}}
        metadata = {"quantization": json.dumps(record)}
    return tensors, metadata, unpacked


@pytest.mark.parametrize(
    ("kind", "prefix"),
    [
        ("e5m2 bits", "diffusion_model."),
        ("old fp8", "model.diffusion_model."),
        ("cast fp8", ""),
        ("int8 params", ""),
        ("int8 metadata", "model.diffusion_model."),
        ("sensenova fp8", ""),
        ("sensenova int8", ""),
    ],
)
def test_every_kind_of_mark(kind, prefix, tmp_path):
    tensors = published_tensors(DENSE)
    layer, metadata, unpacked = encoded_layer(kind, tensors[f"{LAYER}.weight"])
    tensors |= {f"{LAYER}.{leaf}": tensor for leaf, tensor in layer.items()}
    if kind == "old fp8":
        tensors["scaled_fp8"] = torch.zeros(2, dtype=torch.float8_e4m3fn)
    save_file({prefix + name: tensor for name, tensor in tensors.items()}, tmp_path / "named.gguf", metadata)
    pipe = load(tmp_path / "named.gguf", tiny.CHECKPOINTS / DENSE)
    (packed,) = quantized_layers(pipe.transformer).values()
    torch.testing.assert_close(packed(torch.eye(packed.in_features)).T, unpacked)


@pytest.mark.parametrize("name", tiny.FAMILIES)
def test_a_gguf_file_may_quantise_any_tensor(name, tmp_path):
    """Convolutions, norms and routers too, as rows of one block where theirs are no whole number of blocks."""
    kind = gguf.GGMLQuantizationType.Q8_0
    tensors = published_tensors(name)
    shapes = {}
    unpacked = {}
    for key, tensor in tensors.items():
        if tensor.numel() % 32 == 0 and not key.startswith(("vae.", "vision_model.")):
            blocks = gguf.quantize(tensor.float().numpy().reshape(-1, 32), kind)
            shapes[key] = list(tensor.shape)
            unpacked[key] = torch.from_numpy(gguf.dequantize(blocks, kind)).view(tensor.shape)
            tensors[key] = blocks, kind

    def add_shapes(writer):
        for key, shape in shapes.items():
            writer.add_array(f"comfy.gguf.orig_shape.{key}", shape)

    file = single_files.write_gguf(tmp_path / "model.safetensors", tensors, add_shapes)
    config = config_only(name, tmp_path / "config")
    expected = draw(with_weights(name, unpacked))
    for options in ({}, STREAMED):
        assert_same(draw(load(file, config, **options)), expected)


@pytest.fixture(scope="module")
def comfy_files(tmp_path_factory):
    """HunyuanImage-3.0 in bfloat16, as a main file with stacked experts and its three companions."""
    folder = tmp_path_factory.mktemp("comfy")
    tensors = published_tensors(tiny.HUNYUAN)
    for name, starts in {"vae": "vae.", "vision": "vision_model.", "head": ("lm_head.", "model.ln_f.")}.items():
        taken = {key.removeprefix("vae."): tensors.pop(key) for key in list(tensors) if key.startswith(starts)}
        save_file(taken, folder / name)
    for first in [key for key in tensors if ".experts.0." in key]:
        keys = [first.replace("experts.0.", f"experts.{expert}.") for expert in range(64)]
        stack = first.replace("experts.0.", "experts_").replace("gate_and_up", "gate_up")
        tensors[stack] = torch.stack([tensors.pop(key) for key in keys if key in tensors])
    save_file(tensors, folder / "main")
    config_only(tiny.HUNYUAN, folder / "config")
    return folder


def test_companion_files_in_any_order(comfy_files, hunyuan):
    pipe = load([comfy_files / name for name in ("vae", "main", "head", "vision")], comfy_files / "config")
    for component in ("transformer", "vae", "image_encoder"):
        found, expected = (getattr(each, component).state_dict() for each in (pipe, hunyuan))
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    with pytest.raises(FileNotFoundError, match=r"has no vae.*companion file"):
        load([comfy_files / "main", comfy_files / "vision"], comfy_files / "config")
    shutil.copy(comfy_files / "head", comfy_files / "second-head")
    with pytest.warns(UserWarning, match="second-head is not used"):
        load([comfy_files / name for name in ("main", "head", "second-head")], tiny.CHECKPOINTS / tiny.HUNYUAN)


def test_a_saved_pipeline_can_be_the_config(comfy_files, hunyuan, tmp_path):
    hunyuan.save_pretrained(tmp_path, max_shard_size="100KB")
    pipe = load(comfy_files / "main", tmp_path)
    assert_same(draw(pipe), draw(hunyuan))
    assert ask(pipe, do_sample=False).token_ids == ask(hunyuan, do_sample=False).token_ids


def test_without_a_text_head_it_generates_images_and_says_why_it_cannot_decode(comfy_files, hunyuan, tmp_path):
    opened = load([comfy_files / name for name in ("main", "vae", "vision")], comfy_files / "config")
    opened.save_pretrained(tmp_path)
    for pipe in (opened, tiny.load(tmp_path)):
        assert_same(draw(pipe, think=None), draw(hunyuan))
        for decode in (ask, lambda pipe: draw(pipe, think=True)):
            with pytest.raises(ValueError, match="without the text head"):
                decode(pipe)
    (spec,) = family_of(opened).create_job(GenerationParams(task=Task.IMAGE, prompt="a fox")).specs
    assert spec.size == (opened.config.image_size, opened.config.image_size)


def test_the_default_config_is_the_publishers_and_only_the_missing_parts_are_fetched(hub, configs, tmp_path):
    folder = shutil.copytree(configs[W4A8], tmp_path / "published")
    borrowed = sorted(file.name for file in folder.glob("*.safetensors"))
    for shard in json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"].values():
        (folder / shard).touch()
    hub.publish("tencent/HunyuanImage-3.0-Instruct", folder)
    hub.publish("someone/repack", file_of(W4A8).parent)
    options = {"cache_dir": tmp_path / "cache"}
    with pytest.warns(UserWarning, match="the base model has the same tensors"):
        pipe = load("someone/repack/model.safetensors", None, **options)
    text = single_files.read_case(W4A8)["text"]
    assert pipe.generate_text(**text["arguments"]).token_ids == text["token_ids"]
    assert sorted(name for name in hub.downloads if name.endswith(".safetensors")) == [*borrowed, "model.safetensors"]
    address = "https://huggingface.co/someone/repack/blob/main/model.safetensors"
    offline = load(address, "tencent/HunyuanImage-3.0-Instruct", local_files_only=True, **options)
    torch.testing.assert_close(offline.vae.state_dict(), pipe.vae.state_dict())


@pytest.mark.parametrize(
    ("name", "hub_id"),
    [
        ("sensenova-u1-dense", "sensenova/SenseNova-U1-8B-MoT"),
        ("sensenova-u1-moe", "sensenova/SenseNova-U1-A3B-MoT"),
        ("sensenova-u1-conv", "sensenova/SenseNova-U1.6-8B-MoT"),
        ("hunyuan-image-3-distil", "tencent/HunyuanImage-3.0-Instruct-Distil"),
    ],
)
def test_the_release_is_told_from_the_tensors_and_a_whole_file_fetches_no_weights(name, hub_id, hub, tmp_path):
    save_file(published_tensors(name), tmp_path / "file")
    with pytest.raises(OSError, match=f"needs a config.*{hub_id}"):
        load(tmp_path / "file", None, cache_dir=tmp_path / "cache")
    hub.publish(hub_id, tiny.CHECKPOINTS / name)
    assert load(tmp_path / "file", None, cache_dir=tmp_path / "cache").config.base_model == hub_id
    assert not any(file.endswith(".safetensors") for file in hub.downloads)


def test_the_commands_take_a_file(configs, comfy_files, tmp_path, capsys):
    model = [str(file_of(GGUF)), "--config", str(configs[GGUF])]
    assert main(["plan", *model, "--json", "--max-memory", "600KB"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["quantized"] and plan["weight_bytes"] < 1.1 * file_of(GGUF).stat().st_size
    assert main(["check", *model, "--size", "32x32", "--steps", "1"]) == 0
    assert main(["convert", *model, str(tmp_path / "link"), "--link"]) == 2
    assert "model.gguf is not. Remove --link" in capsys.readouterr().err
    (tmp_path / "data").mkdir()
    tiny.photo(32, 32).save(tmp_path / "data" / "a.png")
    training = [
        "--caption",
        "a fox",
        "--steps",
        "1",
        "--samples",
        "0",
        "--resolution",
        "32",
        "-o",
        str(tmp_path / "run"),
    ]
    assert main(["train", str(tmp_path / "data"), "-m", *model, *training]) == 0

    companions = [f"--companion={comfy_files / name}" for name in ("vae", "vision")]
    model = ["-m", str(comfy_files / "main"), "--config", str(comfy_files / "config"), *companions]
    assert main(["generate", "a fox", *model, "--size", "32x32", "--steps", "1", "-o", str(tmp_path / "a.png")]) == 0
    assert main(["chat", "hello", *model]) == 2
    assert "without the text head" in capsys.readouterr().err
    assert main(["plan", str(configs[GGUF]), "--config", "other"]) == 2
    assert "go with a model that is a single file" in capsys.readouterr().err


def test_a_plain_file_can_be_quantised_as_it_is_loaded(comfy_files):
    pipe = load(comfy_files / "main", tiny.CHECKPOINTS / tiny.HUNYUAN, quantization_config="int8")
    assert_same(draw(pipe), draw(tiny.load(tiny.HUNYUAN, quantization_config="int8")))


MARKED = "model.diffusion_model.layers.0.mlp.down_proj"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"comfy_quant": mark(format="nvfp4")}, "format 'nvfp4', which is not supported"),
        ({"comfy_quant": None}, "no mark that says whether it is rotated"),
        ({"comfy_quant": torch.ones(3, dtype=torch.uint8)}, "damaged mark"),
        ({"comfy_quant": mark(format="int8_tensorwise", convrot=True, convrot_groupsize=128)}, "not a power of 4"),
        ({"comfy_quant": mark(format="float8_e4m3fn")}, "its weight is int8"),
        ({"weight_scale": None}, "has no weight_scale"),
        ({"weight_scale": torch.ones(64, 2)}, "its weight_scale is float32 of"),
        ({"weight_correction": torch.ones(1)}, "weight_correction"),
        ({"weight": None, "weight_scale": None, "comfy_quant": None}, "1 missing"),
        ({"other": torch.ones(1)}, "1 unexpected"),
    ],
)
def test_a_bad_layer_is_named(changes, message, configs, tmp_path):
    tensors = load_file(file_of(INT8)) | {f"{MARKED}.{leaf}": tensor for leaf, tensor in changes.items()}
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, tmp_path / "file")
    with pytest.raises((OSError, ValueError), match=message) as caught:
        load(tmp_path / "file", configs[INT8])
    assert "down_proj" in str(caught.value) and str(tmp_path / "file") in str(caught.value)


def test_a_cut_or_foreign_file_gets_one_line_with_the_cause(configs, tmp_path, capsys):
    file = tmp_path / "model.safetensors"

    def refusal():
        assert main(["generate", "a fox", "-m", str(file), "--config", str(configs[INT8])]) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert str(file) in line
        return line

    assert "does not exist" in refusal()
    for case in (INT8, GGUF):
        for size in (0, 6, 500, -1000):
            file.write_bytes(file_of(case).read_bytes()[:size])
            assert "is truncated" in refusal()
    openings = {b"PK\3\4": "pickle", b"<!DOCTYPE html>": "web page", b"version https://git-lfs": "Git LFS pointer"}
    for opening, cause in openings.items():
        file.write_bytes(opening + bytes(100))
        assert cause in refusal()
    for key, cause in {"double_blocks.0.weight": "does not hold", "a.lora_A.weight": "is an adapter"}.items():
        save_file({key: torch.ones(1)}, file)
        assert cause in refusal()
    single_files.write_gguf(file, {"blk.0.attn_q.weight": torch.ones(2)})
    assert "llama.cpp's names" in refusal()
    shutil.copy(file_of(W4A8), file)
    assert "holds HunyuanImage-3.0, but" in refusal()


def test_arguments_that_do_not_go_together(configs, tmp_path):
    save_file({"text_model.weight": torch.ones(1)}, tmp_path / "clip")
    with pytest.raises(ValueError, match=r"clip do not match.*1 unexpected \(text_model"):
        load([file_of(INT8), tmp_path / "clip"], configs[INT8])
    with pytest.raises(ValueError, match="each hold a whole model"):
        load([file_of(INT8), file_of(GGUF)], configs[INT8])
    with pytest.raises(ValueError, match="do not match its config"):
        load(file_of(INT8), tiny.CHECKPOINTS / tiny.SENSENOVA)
    with pytest.raises(ValueError, match="already quantised"):
        load(file_of(INT8), configs[INT8], quantization_config="int4")
    with pytest.raises(ValueError, match="Load it with UnifiedPipeline"):
        HunyuanImage3Pipeline.from_single_file(file_of(INT8), config=configs[INT8])
    with pytest.raises(ValueError, match="from_single_file"):
        UnifiedPipeline.from_pretrained(file_of(INT8))
    with pytest.raises(TypeError, match="Give the path of a file"):
        load([], configs[INT8])
