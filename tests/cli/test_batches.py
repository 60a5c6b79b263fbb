"""`generate --prompts`, `-n` and `--from`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from diffusers_unified.checkpoints.writing import locked
from diffusers_unified.cli import batch
from diffusers_unified.cli.image_files import save_image
from diffusers_unified.cli.prompt_files import read_prompts
from diffusers_unified.models.sensenova_u1.model import SenseNovaU1Model
from diffusers_unified.pipelines import room
from tests import rank_tasks, tiny
from tests.cli.test_commands import record
from tests.marks import small_images
from tests.ranks import forks, on_ranks

pytestmark = small_images
QUICK = ["-m", tiny.CHECKPOINTS / "sensenova-u1-dense", "--dtype", "float32", "--system-prompt", "Draw."]
QUICK += ["--size", "32x32", "--steps", 2]
RECORD_1 = tiny.ROOT / "tests" / "data" / "formats" / "record-1.png"


def assert_same_image(first, second):
    assert np.abs(np.array(Image.open(first), dtype=int) - np.array(Image.open(second))).max() <= 1


def write(name, text, encoding="utf-8"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(text.encode(encoding))
    return name


@pytest.fixture
def passes(monkeypatch):
    lengths, forward = [], SenseNovaU1Model.forward_batch
    monkeypatch.setattr(
        SenseNovaU1Model,
        "forward_batch",
        lambda model, batch: lengths.append(len(batch.hidden)) or forward(model, batch),
    )
    return lengths


def test_a_batch_shares_passes_and_each_image_can_be_made_again_alone(run, passes):
    rows = [{"prompt": "a red fox"}, {"prompt": "a cold dog", "seed": 9, "size": "64x32", "guidance": 2}]
    file = write("animals.jsonl", "\n".join(map(json.dumps, rows)))
    status, out, err = run("generate", "--prompts", file, "-n", 2, "--seed", 5, *QUICK)
    paths = [Path("animals-images", f"000{prompt}-{copy}.png") for prompt in (1, 2) for copy in (1, 2)]
    assert (status, out.split(), len(passes)) == (0, list(map(str, paths)), 3) and "4/4" in err
    assert sorted(Path("animals-images").iterdir()) == paths
    assert [(record(path)["seed"], record(path)["width"]) for path in paths] == [(5, 32), (6, 32), (9, 64), (10, 64)]

    assert run("generate", "--from", paths[3])[:2] == (0, "out.png\n")
    assert_same_image("out.png", paths[3])
    assert record("out.png") == record(paths[3])


def test_a_batch_goes_on_where_it_stopped_and_checks_what_is_there(run, monkeypatch):
    command = ["generate", "--prompts", write("a.txt", "a fox\na dog\na hat\n"), "-o", "out", *QUICK]
    save = batch.save_with_record

    def save_or_stop(image, path, *more):
        if path.name == "0002-1.png":
            raise KeyboardInterrupt
        save(image, path, *more)

    with monkeypatch.context() as patch:
        patch.setattr(batch, "save_with_record", save_or_stop)
        assert run(*command)[0] == 130
    first = Path("out/0001-1.png").read_bytes()
    status, out, err = run(*command)
    assert (status, [Path(line).name for line in out.split()]) == (0, ["0002-1.png", "0003-1.png"])
    assert "1 of 3 images are in out already" in err and Path("out/0001-1.png").read_bytes() == first

    write("a.txt", "a fox\na bird\n")
    assert "0002-1.png was made with prompt 'a dog', not 'a bird'" in run(*command)[2]
    with locked(Path("out/.partial-run"), Path("out"), wait=False):
        assert "Another process is writing to out" in run(*command)[2]


def test_images_that_do_not_fit_together_run_in_turn_and_a_failure_spares_the_rest(run, passes, monkeypatch):
    monkeypatch.setattr(batch, "room_for_jobs", lambda *_: 0)
    forward = SenseNovaU1Model.forward_batch

    def forward_if_short(model, batch):
        if len(batch.hidden) > 200:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return forward(model, batch)

    monkeypatch.setattr(SenseNovaU1Model, "forward_batch", forward_if_short)
    status, out, err = run("generate", "--prompts", write("a.txt", "a fox\n" + "a " * 200 + "\na hat"), *QUICK)
    assert (status, len(out.split()), len(passes)) == (2, 2, 6)
    assert "error: a.txt, line 2: Out of memory" in err and "1 of 3 images failed" in err
    assert err.count("There is memory for 1 image(s) at a time") == 1


def test_the_room_for_a_batch_leaves_out_what_the_caches_have_yet_to_take(monkeypatch):
    monkeypatch.setattr(room, "free_bytes", lambda _: 2**30)
    pipe = tiny.load("sensenova-u1-dense", max_memory={"cpu": "300KB"})
    pipe.enable_prefix_cache(2**20)
    assert 0 < 2**30 - 2**20 - room.room_for_jobs(pipe) <= 300_000


def test_images_share_their_steps_after_thoughts_of_different_lengths(run, passes):
    rows = [{"prompt": "a fox", "think": True, "max_new_tokens": tokens} for tokens in (1, 5)]
    assert run("generate", "--prompts", write("a.jsonl", "\n".join(map(json.dumps, rows))), *QUICK)[0] == 0
    assert passes[-2:] == [2 * 2 * 16] * 2  # each step has both images, with two branches of 16 tokens


def test_flux_makes_a_batch_too(run, flux):
    assert run("generate", "a fox", "-n", 2, "-m", flux, "--size", "16x16", "--steps", 1)[0] == 0
    assert run("generate", "--from", "a-fox-images/0001-2.png")[0] == 0
    assert_same_image("out.png", "a-fox-images/0001-2.png")


@forks
def test_a_batch_on_two_ranks_is_written_once(run, tmp_path):
    command = ["generate", "a fox", "-n", 2, "-o", tmp_path / "ranks", "--device", "cpu", *QUICK]
    first, second = on_ranks(2, rank_tasks.command, tmp_path, *command)
    assert (first[0], len(first[1].split()), second[:2]) == (0, 2, (0, ""))
    run("generate", "--from", "ranks/0001-2.png")
    assert_same_image("out.png", "ranks/0001-2.png")


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("a.txt", "\r\n  a fox, #1 \r\n\r\n月亮\r\n", "utf-16"),
        ("a.txt", '{"prompt": "a fox, #1"}\n{"prompt": "月亮"}', "utf-8-sig"),
        ("a.JSONL", '{"Prompt": "a fox, #1", "seed": null}\n\n{"prompt": "月亮", "steps": ""}\n', "utf-8"),
        ("a.csv", 'prompt;seed\n"a fox, #1";\n月亮;\n', "utf-8"),
        ("a.txt", "```text\n\x1b[1ma\xa0fox, #1\x1b[0m\n月亮\n```\n", "utf-8"),
        ("a.txt", '```json\n{"prompt": "a\xa0fox, #1\\u0000"}\n{"prompt": "月亮"}\n```', "utf-8"),
        ("a.txt", "Prompt\tSeed\r\na fox, #1\t\r\n月亮\t\r\n", "utf-16"),
        ("a.csv", ',prompt\n0,"a fox, #1"\n1,月亮\n', "utf-8"),
    ],
)
def test_a_file_gives_the_same_prompts_however_it_is_saved(tmp_path, name, text, encoding):
    entries = read_prompts(str(write(tmp_path / name, text, encoding)))
    assert [entry.flags for entry in entries] == [{"prompt": "a fox, #1"}, {"prompt": "月亮"}]


def test_a_rows_settings_are_read_as_flags(tmp_path):
    row = {"prompt": "a", "Steps": 8.0, "seed": "3", "width": 32, "height": 64, "think": "FALSE", "image": "b.png"}
    (entry,) = read_prompts(str(write(tmp_path / "a.jsonl", json.dumps(row))))
    image = [str(tmp_path / "b.png")]
    assert entry.flags == {"prompt": "a", "steps": 8, "seed": 3, "size": (32, 64), "think": False, "image": image}


def test_a_spreadsheets_cells_are_read_as_flags(tmp_path):
    (entry,) = read_prompts(str(write(tmp_path / "a.csv", "prompt,seed,think\ncafe\u0301,7.0,Recaption")))
    assert entry.flags == {"prompt": "caf\xe9", "seed": 7, "think": "recaption"}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "a fox,7", "no header.*prompt,seed"),
        ("a.csv", "prompt,seed\na fox,9007199254740992.0", "not a whole number"),
        ("a.jsonl", '{"prompt": "a", "seed": 1, "seed": 2}', "line 1 has two values for 'seed'"),
        ("a.jsonl", '{"prompt": "a", "Prompt": "b"}', "two values for 'prompt'"),
        ("a.rtf", "{\\rtf1\\ansi a fox}", "Save it as plain text"),
    ],
)
def test_a_file_that_would_be_misread_is_refused(tmp_path, name, text, message):
    with pytest.raises(ValueError, match=message):
        read_prompts(str(write(tmp_path / name, text)))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": "a", "stpes": 2}', "line 2 has the unknown key 'stpes'"),
        ('{"prompt": "a", "steps": 2.5}', "line 2, steps: '2.5' is not a positive whole number"),
        ('{"prompt": "a", "steps": 2, "num_inference_steps": 3}', "under two names"),
        ('{"prompt": "a", "width": 32}', "both the width and the height"),
        ('{"seed": 1}', "line 2 has no prompt"),
        ('{"prompt": "a"', "line 2 is not valid JSON"),
        ('{"prompt": "a", "image": "gone.png"}', "line 2: The image gone.png does not exist"),
    ],
)
def test_a_bad_row_is_named_before_anything_is_made(run, line, message):
    status, _, err = run("generate", "--prompts", write("a.jsonl", '{"prompt": "a"}\n' + line), *QUICK)
    assert status == 2 and message in err and not Path("a-images").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "The prompt is missing"),
        (["a", "--prompts", "a.txt"], "both a prompt and --prompts"),
        (["a", "-n", 2, "-o", "a.png"], "Give a folder"),
        (["--prompts", "gone.txt"], "is not a file"),
        (["--from", "gone.png"], "does not exist"),
        (["--from", __file__], "has no record"),
    ],
)
def test_flags_that_do_not_go_together(run, flags, message):
    status, _, err = run("generate", *flags)
    assert status == 2 and message in err


def test_a_record_of_the_last_release_is_used_and_flags_replace_its_values(run):
    assert run("generate", "--from", RECORD_1, "--steps", 1)[0] == 0
    made, old = record("out.png"), record(RECORD_1)
    assert made["num_inference_steps"] == 1
    assert [made[key] for key in ("prompt", "seed", "guidance_scale")] == [old["prompt"], 7, old["guidance_scale"]]


def test_an_edit_is_made_again_from_the_image_in_this_folder(run):
    shutil.copy(RECORD_1, "input.png")
    run("generate", "a blue circle", "-i", "input.png", "--strength", 0.5, "--no-edit", "--steps", 2, "-o", "edit.png")
    assert run("generate", "--from", "edit.png")[0] == 0
    assert record("out.png") == record("edit.png")
    assert_same_image("out.png", "edit.png")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": "stranger/model"}, "add: --model=stranger/model"),
        ({"transformer": "stranger/model/file.safetensors"}, "add: --transformer="),
        ({"lora": [["stranger/style; rm x", 0.5]]}, "add: '--lora=stranger/style; rm x:0.5'"),
        ({"image": [str(RECORD_1)]}, "--image="),
        ({"image": ["{hub}/image.png"]}, "--image=http"),
        ({"mask_image": "../mask.png"}, "--mask=../mask.png"),
        ({"prompt": [{"role": "user", "content": [{"type": "image", "url": "{hub}/a.png"}]}]}, "is not a text"),
        ({"lora": "style"}, "not a list of adapters"),
        ({"output": "important.png"}, "unknown key 'output'"),
        ({"dtype": "pickle"}, "pickle"),
        ({"width": 60_000, "height": 60_000}, "over the limit"),
        ({"format_version": 2}, "Upgrade"),
    ],
)
def test_a_strangers_record_fetches_nothing_and_reads_no_file_of_its_choosing(run, hub, change, message):
    change = json.loads(json.dumps(change).replace("{hub}", hub.url))
    save_image(tiny.photo(), Path("found.png"), record(RECORD_1) | change)
    status, _, err = run("generate", "--from", "found.png")
    assert status == 2 and message in err
    assert not hub.requests and not Path("out.png").exists()
