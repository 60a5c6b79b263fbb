import io
import json
import re
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast

from builtin_model.checker import read_scene
from builtin_model.scenes import Scene, Shape, picture
from diffusers_unified import UnifiedPipeline
from diffusers_unified.checkpoints.header import StoredTensor
from diffusers_unified.cli import generate, language_model, options
from diffusers_unified.cli.main import build_parser
from diffusers_unified.cli.printing import Printer
from tests import cases, tiny
from tests.marks import no_official_prompt, small_images

pytestmark = small_images


def record(path):
    return json.loads(Image.open(path).info["diffusers-unified"])


def test_a_red_circle_in_a_fresh_process(tmp_path):
    assert tiny.run_python("-m", "diffusers_unified", "generate", "a red circle", cwd=tmp_path) == "out.png\n"
    (shape,) = read_scene(Image.open(tmp_path / "out.png")).shapes
    assert (shape.colour, shape.form) == ("red", "circle")


def test_verbose_names_the_placement_and_the_next_run_is_silent(run):
    model = tiny.CHECKPOINTS / tiny.HUNYUAN
    command = ["generate", "a fox", "-m", model, "--size", "64x32", "--steps", 1, "--no-think", "--system-prompt", ""]
    command += ["--device", "cpu", "--max-memory", 400_000, "-o", "fox.png"]
    placement = ["to compute on cpu", "Resident on cpu", "Streamed"]

    status, out, err = run(*command, "-v")
    assert (status, out) == (0, "fox.png\n")
    assert [err.count(words) for words in placement] == [1, 1, 1]

    status, out, err = run(*command)
    assert (status, out) == (0, "fox.png\n")
    assert [err.count(words) for words in placement] == [0, 0, 0]


def test_a_second_run_has_a_new_seed_and_keeps_the_first_picture(run):
    assert [run("generate", "a red circle", "--steps", 1)[1] for _ in range(2)] == ["out.png\n", "out-2.png\n"]
    assert record("out.png")["seed"] != record("out-2.png")["seed"]


@no_official_prompt
def test_the_record_makes_the_picture_again(run, name):
    prompt, model = '月亮 🦊 {"a"}\nsecond line', tiny.CHECKPOINTS / name
    flags = ["--size", "64x32", "--steps", 2, "--seed", 0, "--think", "--max-new-tokens", 3, "--dtype", "float32"]
    assert run("generate", prompt, "-m", model, "-o", "new/图.png", *flags)[:2] == (0, "new/图.png\n")
    made = record("new/图.png")
    assert (made["prompt"], made["format_version"]) == (prompt, 1)
    setup = {key: made.pop(key) for key in ("format_version", "version", "model", "dtype", "lora", "seed")}
    pipe = UnifiedPipeline.from_pretrained(setup["model"], dtype=setup["dtype"])
    np.testing.assert_array_equal(
        pipe(**made, generator=tiny.seeded(setup["seed"])).images[0], Image.open("new/图.png")
    )


@pytest.mark.filterwarnings("always:.* was made with this seed")
def test_editing_with_the_pictures_own_seed_gets_a_warning(run):
    run("generate", "a red circle", "--seed", 0, "--steps", 1, "-o", "a.png")
    warned = [run("generate", "make it blue", "-i", "a.png", "--seed", seed, "--steps", 1)[2] for seed in (0, 1)]
    assert ["warning: a.png was made with this seed" in text for text in warned] == [True, False]


@no_official_prompt
def test_adapters_stack_with_their_scales(run):
    common = ["a fox", "-m", tiny.CHECKPOINTS / "sensenova-u1-dense", "--size", "32x32", "--steps", 2, "--seed", 1]
    file = cases.CASES / "sensenova-u1-dense-lora" / "lora.safetensors"
    variants = [[], ["--lora", f"{file}:0"], ["--lora", file], ["--lora", f"{file}:0.5"] * 2]
    paths = [run("generate", *common, "--dtype", "float32", *flags)[1].strip() for flags in variants]
    plain, zero, whole, halves = (np.array(Image.open(path), dtype=int) for path in paths)
    assert np.abs(zero - plain).max() == 0
    assert np.abs(whole - halves).max() <= 1 < np.abs(whole - plain).max()


@pytest.mark.parametrize(
    ("text", "parsed"), [("a.safetensors:0", ("a.safetensors", 0)), (r"C:\a.safetensors", (r"C:\a.safetensors", 1))]
)
def test_the_scale_after_an_adapters_name(text, parsed):
    assert options.lora(text) == parsed


def test_chat(run, monkeypatch):
    picture(Scene((Shape("red", "square", "large", "left"),), "black")).save("a.png")
    assert run("chat", "-i", "a.png", "what is this?")[:2] == (
        0,
        "a large red square on the left on a black background\n",
    )
    monkeypatch.setattr("sys.stdin", io.StringIO("what colour is it?\n\nwhere is it?\n"))
    assert run("chat", "-i", "a.png")[:2] == (0, "red\non the left\n")


def test_an_answer_is_printed_as_it_was_decoded():
    words = Tokenizer(WordLevel({"git": 0, "add": 1, ".": 2}))
    stream = io.StringIO()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, clean_up_tokenization_spaces=True)
    printer = Printer(tokenizer, stream, keep_special=False)
    for tokens in ([0], [0, 1, 2]):  # the prompt, then the answer
        printer.put(torch.tensor(tokens))
    printer.end()
    assert stream.getvalue() == "git add .\n"


def test_a_language_models_answer_joins_the_conversation_as_it_was_decoded(monkeypatch):
    words = Tokenizer(WordLevel({"git": 0, "add": 1, ".": 2, "?": 3}, unk_token="?"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, clean_up_tokenization_spaces=True, chat_template="?")
    monkeypatch.setattr(language_model, "check_language_model", mock.Mock(return_value=tokenizer))
    monkeypatch.setattr(language_model, "load_language_model", mock.Mock(return_value=mock.Mock(device="cpu")))
    monkeypatch.setattr(language_model, "generate_reusing", mock.Mock(return_value=torch.tensor([[3, 0, 1, 2]])))
    answer = language_model.start_chat(None, build_parser().parse_args(["chat", "?"]))
    assert answer([{"role": "user", "content": "?"}]) == "git add ."


def test_chat_with_each_family(run, name):
    flags = ["--dtype", "float32", "--max-new-tokens", 6, "--system-prompt", "Answer."]
    pipe = tiny.load(name)
    expected = pipe.tokenizer.decode(tiny.ask(pipe).token_ids[0], skip_special_tokens=True)
    assert run("chat", "name a red dog", "-m", tiny.CHECKPOINTS / name, *flags)[:2] == (0, f"{expected}\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--size", "big"], "WIDTHxHEIGHT"),
        (["--size", "0x64"], "positive"),
        (["--steps", "0"], "positive"),
        (["--seed", "-1"], "--seed"),
        (["--guidance", "nan"], "guidance"),
        (["--colour"], "unrecognized arguments: --colour (see diffusers-unified generate --help)"),
        (["on", "black"], "on black. Put quotes around"),
        (["--max-memory", "8"], "as in 8GiB"),
        (["--max-memory", "1.5"], "as in 1.5GiB"),
        (["-i", "none.png"], "none.png"),
        (["-m", "./none"], "none"),
        (["-m", "nobody/nothing"], "nobody/nothing"),
        (["-o", "a.txt"], ".png"),
        (["--lora", "none.safetensors:0.5"], "none.safetensors"),
        (["--device", "tpu9"], "tpu9"),
        (["--device", "meta"], "meta"),
        (["-i", "~nobody-at-all.png"], "nobody"),
        (["-i", "http://127.0.0.1:1/my photo.png"], "my photo"),
    ],
)
def test_a_mistake_is_one_line_and_status_2(run, tmp_path, arguments, message):
    status, output, error = run("generate", "a red circle", *arguments)
    assert (status, output, error.count("\n")) == (2, "", 1)
    assert message in error
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("arguments", [("plan", "-m", "a/b"), ("convert", "--model", "a/b", "out")])
def test_a_command_without_the_model_flag_says_where_the_model_goes(run, arguments):
    status, _, error = run(*arguments)
    assert status == 2
    assert f"`{arguments[0]}` takes the model as its first argument" in error


@pytest.mark.parametrize(
    "mistake",
    [
        ["--device", "cuda:63"],
        ["--max-memory", "1KB"],
        ["--guidance", "nan"],
        ["--negative-prompt", "x"],
        ["--lora", "x.safetensors"],
    ],
)
@no_official_prompt
def test_mistakes_are_found_before_the_weights_are_downloaded(run, hub, mistake):
    hub.publish("maker/large", tiny.CHECKPOINTS / tiny.HUNYUAN)
    assert run("generate", "a fox", "-m", "maker/large", *mistake)[0] == 2
    assert not any(file.endswith(".safetensors") for file in hub.downloads)


@pytest.mark.parametrize("output", ["file/out.png", "x" * 300 + ".png"], ids=["under a file", "too long"])
@pytest.mark.parametrize("command", ["generate a -o", "check -o", "convert {model}", "search {model} sample -o"])
def test_an_output_that_cannot_be_written_is_found_before_the_model_loads(run, tmp_path, monkeypatch, command, output):
    monkeypatch.setattr(StoredTensor, "read", lambda _: pytest.fail("a weight was read"))
    monkeypatch.setattr("diffusers_unified.pipelines.loading.load", lambda *_, **__: pytest.fail("it was loaded"))
    (tmp_path / "file").touch()
    (tmp_path / "sample").write_text("a red fox " * 300, encoding="utf-8")
    arguments = [word.format(model=tiny.CHECKPOINTS / tiny.SENSENOVA) for word in command.split()]
    status, _, errors = run(*arguments, output)
    assert status == 2 and re.search("file is a file|cannot be written", errors), errors
    assert sorted(file.name for file in tmp_path.iterdir()) == ["file", "sample"]


def test_running_out_of_memory_is_one_line(run, monkeypatch):
    monkeypatch.setattr(UnifiedPipeline, "__call__", lambda *_, **__: torch.empty(2**60, dtype=torch.uint8))
    status, _, error = run("generate", "a red circle")
    assert (status, error.count("\n")) == (2, 1)
    assert "--max-memory" in error


def test_two_commands_without_an_output_keep_both_images(run, monkeypatch):
    def load_while_another_saves(*arguments, load=generate._load):
        Path("out.png").write_bytes(b"another command's")
        return load(*arguments)

    monkeypatch.setattr(generate, "_load", load_while_another_saves)
    assert run("generate", "a red circle", "--steps", 1)[:2] == (0, "out-2.png\n")
    assert Path("out.png").read_bytes() == b"another command's"
