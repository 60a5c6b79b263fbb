import json
import re
import shutil
import signal
import socket

import numpy as np
import pytest
import torch
from accelerate.state import AcceleratorState
from accelerate.tracking import GeneralTracker
from huggingface_hub import ModelCard
from PIL import Image
from safetensors.torch import load_file
from torch.optim.optimizer import register_optimizer_step_post_hook

from diffusers_unified.cli.main import main
from diffusers_unified.lora import writing
from diffusers_unified.pipelines.card_text import LOCATION_PLACEHOLDER
from diffusers_unified.training import loop, run
from diffusers_unified.training.folders import FolderReader
from diffusers_unified.training.run import Base, Reporting, train
from diffusers_unified.training.settings import OPTIMIZERS, TrainingSettings
from diffusers_unified.training.state import read_progress
from tests import tiny
from tests.marks import no_official_prompt, small_images, thumbnail_vae
from tests.training.test_folders import make

pytestmark = [small_images, no_official_prompt, thumbnail_vae]

QUICK = "--steps 4 --resolution 32 --rank 2 --learning-rate 0.01 --samples 0 --system-prompt Draw. --device cpu".split()  # noqa: SIM905
VARIED = ["--flip", "--caption-dropout", "0.3", "--schedule", "cosine", "--warmup", "1", "--save-every", "2"]
KEPT = tiny.CHECKPOINTS.parent / "formats" / "training-1"


@pytest.fixture(autouse=True)
def fresh_accelerator():
    yield
    AcceleratorState._reset_state(True)


def make_data(folder):
    pictures = {f"{index}.png": tiny.photo(40, 40 + 30 * (index % 2), index) for index in range(3)}
    return make(folder, {**pictures, "0.txt": "a red fox", "1.txt": "a dog", "2.txt": "a blue 猫"})


@pytest.fixture
def data(tmp_path):
    return make_data(tmp_path / "data")


def command(data, output, *options, name=tiny.SENSENOVA):
    model = ["-m", str(tiny.CHECKPOINTS / name), "--dtype", "float32"]
    return ["train", str(data), "-o", str(output), *model, *QUICK, *map(str, options)]


def adapter(folder):
    return load_file(folder / "adapter_model.safetensors")


def fail_at(monkeypatch, call, effect):
    calls, losses = [], loop.example_losses

    def counted(*arguments):
        calls.append(1)
        return effect(losses(*arguments)) if len(calls) == call else losses(*arguments)

    monkeypatch.setattr(loop, "example_losses", counted)


def interrupt(_):
    raise KeyboardInterrupt


def test_a_run_that_is_stopped_and_resumed_equals_an_unbroken_one(name, data, tmp_path, monkeypatch, capsys):
    options = [*VARIED, "--modules", "attention", "experts", "--batch-size", 2, "--resume"]
    assert (
        main(
            command(
                data, tmp_path / "whole", *options, "--sample-every", 3, "--samples", 1, "--sample-steps", 1, name=name
            )
        )
        == 0
    )
    assert "Found 3 images: 3 captioned, 0 skipped" in capsys.readouterr().err
    assert (tmp_path / "whole" / "samples" / "step-3.png").exists()
    with monkeypatch.context() as patch:
        fail_at(patch, 4, interrupt)
        assert main(command(data, data / "out", *options, name=name)) == 130
    assert read_progress(data / "out").step == 3
    assert main(command(data, data / "out", *options, name=name)) == 0
    torch.testing.assert_close(adapter(data / "out"), adapter(tmp_path / "whole"), atol=0, rtol=0)
    assert all(tensor.any() for key, tensor in adapter(data / "out").items() if "self_attn" in key)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_signal_saves_the_last_step_and_each_optimizer_resumes_exactly(
    optimizer, data, tmp_path, monkeypatch, capsys
):
    if optimizer == "prodigy":
        pytest.importorskip("prodigyopt")
    rate = 1 if optimizer == "prodigy" else 0.01
    options = ["--optimizer", optimizer, "--learning-rate", rate, "--modules", "o_proj_mot_gen", "--resume"]
    arguments = command(data, tmp_path / "out", *options)
    handler, used = signal.getsignal(signal.SIGTERM), set()

    def terminate(instance, *_):
        used.add(type(instance).__name__.lower())
        signal.raise_signal(signal.SIGTERM)

    with register_optimizer_step_post_hook(terminate):  # within an update, which is finished first
        assert main(arguments) == 143
    assert used == {optimizer} and read_progress(tmp_path / "out").step == 1
    with monkeypatch.context() as patch:
        fail_at(patch, 3, lambda _: signal.raise_signal(signal.SIGTERM))  # within a step, which is given up
        assert main(arguments) == 143
    assert re.search("Step 3 of 4 is saved in .*--resume", capsys.readouterr().err)
    assert main(arguments) == main(command(data, tmp_path / "whole", *options)) == 0
    torch.testing.assert_close(adapter(tmp_path / "out"), adapter(tmp_path / "whole"), atol=0, rtol=0)
    assert all(tensor.any() for tensor in adapter(tmp_path / "out").values())
    assert signal.getsignal(signal.SIGTERM) == handler


def test_a_signal_during_the_final_samples_says_how_to_go_on(data, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(run, "make_samples", lambda *_: signal.raise_signal(signal.SIGINT))
    assert main(command(data, tmp_path, "--steps", 1, "--modules", "o_proj_mot_gen")) == 130
    assert re.search("Step 1 of 1 is saved in .*--resume", capsys.readouterr().err)


def test_the_last_checkpoints_are_kept_and_each_resumes(data, tmp_path, sensenova):
    output, options = tmp_path / "out", ["--save-every", 1, "--keep-checkpoints", 2, "--resume"]
    assert main(command(data, output, *options, "--steps", 8, "--save-every", 8)) == 0
    make(output, {"checkpoint-8/notes.txt": "mine", "checkpoint-1/adapter_model.safetensors": "another's"})
    assert main(command(data, output, *options, "--steps", 11)) == 0
    kept = {folder.name: len(list(folder.iterdir())) for folder in output.glob("checkpoint-*")}
    assert kept == {"checkpoint-1": 1, "checkpoint-8": 1, "checkpoint-10": 4, "checkpoint-11": 4}
    sensenova.load_lora_weights(output / "checkpoint-10")
    branch = shutil.copytree(output / "checkpoint-10", tmp_path / "branch")
    assert main(command(data, branch, "--resume", "--steps", 11)) == 0
    for folder in (branch, output / "checkpoint-11"):
        torch.testing.assert_close(adapter(folder), adapter(output), atol=0, rtol=0)


def test_two_processes_equal_one_with_twice_the_batch_and_one_that_accumulates(data, tmp_path):
    options = [*VARIED, "--modules", "attention", "experts"]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    printed = tiny.run_python(*launch, "-m", "diffusers_unified", *command(data, tmp_path / "two", *options))
    assert printed == f"{tmp_path / 'two'}\n"
    for flag in ("--batch-size", "--accumulate"):
        assert main(command(data, tmp_path / flag, *options, flag, 2)) == 0
        torch.testing.assert_close(adapter(tmp_path / flag), adapter(tmp_path / "two"), atol=2e-4, rtol=0)


def test_the_card_is_pushed_and_its_snippet_reproduces_the_sample(data, tmp_path, hub):
    hub.publish("someone/base", tiny.CHECKPOINTS / tiny.SENSENOVA)
    options = ["-m", "someone/base", "--samples", 1, "--sample-steps", 2, "--trigger", "tok", "--alpha", 5]
    assert main(command(data, tmp_path / "out", *options, "--push-to-hub", "someone/style")) == 0
    files = hub.repositories["someone/style"]
    assert set(files) == {"README.md", "adapter_config.json", "adapter_model.safetensors", "samples/final-0.png"}
    assert not any(str(tmp_path).encode() in content for content in files.values())
    assert json.loads(files["adapter_config.json"])["lora_alpha"] == 5
    card = ModelCard(files["README.md"].decode())
    assert (card.data.base_model, card.data.instance_prompt) == ("someone/base", "tok")
    assert card.data.widget == [{"text": "tok, a red fox", "output": {"url": "samples/final-0.png"}}]
    names = {}
    exec(re.search(r"```python\n(.*?)```", card.text, re.DOTALL)[1], names)
    assert np.array_equal(names["result"], Image.open(tmp_path / "out" / "samples" / "final-0.png"))


def test_a_picture_adapter_leaves_text_alone_and_a_caption_adapter_does_not(data, tmp_path, monkeypatch):
    assert main(command(data, tmp_path / "draw")) == 0
    assert all("_mot_gen" in key for key in adapter(tmp_path / "draw"))
    monkeypatch.chdir(data)
    shutil.copy("0.png", "input-1.png")
    options = ["--question", "what is this?", "--caption", "a red circle", "--samples", "1", "--device", "cpu"]
    assert main(["train", str(data), "-o", str(tmp_path / "write"), "--steps", "2", *options]) == 0
    assert not any("_mot_gen" in key for key in adapter(tmp_path / "write"))
    card, names = (tmp_path / "write" / "README.md").read_text(encoding="utf-8"), {}
    exec(
        re.search(r"```python\n(.*?)```", card, re.DOTALL)[1].replace(
            LOCATION_PLACEHOLDER, (tmp_path / "write").as_posix()
        ),
        names,
    )
    assert isinstance(names["result"], str) and names["pipe"].get_active_adapters() == ["write"]


@pytest.mark.filterwarnings("ignore:The quantised weights do not all fit")
def test_editing_on_a_streamed_quantised_half_precision_base_with_a_tracker(data, tmp_path):
    class Tracker(GeneralTracker):
        name, requires_logging_directory, tracker, logged = "list", False, None, []

        def log(self, values, step):
            self.logged.append((step, values["loss"]))

    sources = make(tmp_path / "before", {f"{index}.jpg": tiny.photo() for index in range(3)})
    base = Base(str(tiny.CHECKPOINTS / tiny.HUNYUAN), "float16", "cpu", {"cpu": 400_000}, "int4")
    settings = TrainingSettings(steps=2, resolution=32, rank=2, system_prompt="")
    train(FolderReader(data, [sources]), tmp_path / "out", base, settings, Reporting(0, trackers=[Tracker()]), False)
    assert [step for step, loss in Tracker.logged if loss > 0] == [1, 2]
    assert {tensor.dtype for tensor in adapter(tmp_path / "out").values()} == {torch.float32}
    assert all(tensor.any() for key, tensor in adapter(tmp_path / "out").items() if "self_attn" in key)


def test_nan_and_a_full_disk_stop_the_run_and_lose_nothing(data, tmp_path, monkeypatch, capsys):
    arguments = command(data, tmp_path / "out", "--save-every", 2, "--resume")
    with monkeypatch.context() as patch:
        fail_at(patch, 3, lambda losses: losses * torch.nan)
        assert main(arguments) == 2 and "not finite at step 3" in capsys.readouterr().err
    before = {file: file.read_bytes() for file in (tmp_path / "out").iterdir()}

    def fill_the_disk(tensors, file, metadata):
        file.write_bytes(b"half")
        raise writing.SafetensorError("No space left on device")

    monkeypatch.setattr(writing, "save_file", fill_the_disk)
    assert main(arguments) == 2 and "disk space" in capsys.readouterr().err
    assert {file: file.read_bytes() for file in (tmp_path / "out").iterdir()} == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--modules", "nothing"], "nothing to train"),
        (["--modules", "lm_head"], "nothing would be learnt"),
        (["--learning-rate", "nan"], "--learning-rate"),
        (["--report-to", "absent"], "Install it"),
        (["--sample-prompt", "<image>"], "placeholder"),
        (["--sample-prompt", "a " * 270_000], "longer than the model's limit"),
        (["--sample-steps", 10_001], "--sample-steps"),
        (["--device", "gpu"], "not a device"),
        (["--batch-size", 10**9, "--resolution", 1024], "--resolution 1024 would fit"),
        (["--question", "what?", "--modules", "q_proj_mot_gen"], "nothing would be learnt"),
        (["--split", "test"], "no folder for the split"),
        (["--caption-column", "text"], "no column 'text'"),
        (["-o", "file/out"], "file is a file"),
        (["-o", "link"], "link is a broken link"),
        (["-o", "new/" + "x" * 300], "cannot be written"),
        (["-o", "blocked"], "samples is a file"),
        (["-o", "foreign", "--keep-checkpoints", 1], "already has checkpoint-5"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_mistakes_are_named_before_the_model_loads(data, tmp_path, capsys, monkeypatch, options, message):
    monkeypatch.setattr(run, "_load", lambda *_: pytest.fail("the model was loaded"))
    monkeypatch.chdir(make(tmp_path, {"file": "", "blocked/samples": "", "foreign/checkpoint-5/a.bin": ""}))
    (tmp_path / "link").symlink_to("nowhere")
    assert main(command(data, tmp_path / "out", *options)) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out" / "adapter_model.safetensors").exists()


def test_a_second_run_into_one_folder_is_refused_and_an_edited_card_stays(data, tmp_path, capsys):
    arguments, statuses = command(data, tmp_path / "out", "--steps", 1, "--resume"), []

    def start_another(*_):
        statuses.append(main(arguments))
        (tmp_path / "out" / "README.md").write_text("My own words.", encoding="utf-8")

    with register_optimizer_step_post_hook(start_another):
        assert main(arguments) == 0
    assert statuses == [2] and "Another process is writing to" in capsys.readouterr().err
    assert (tmp_path / "out" / "README.md").read_text(encoding="utf-8") == "My own words."
    assert not list((tmp_path / "out").glob(".partial*"))


def test_a_state_of_format_1_resumes_and_is_never_overwritten_by_mistake(data, tmp_path, capsys):
    output = shutil.copytree(KEPT, tmp_path / "out")
    other_base = ["--resume", "--modules", "o_proj_mot_gen", "-m", tiny.CHECKPOINTS / "sensenova-u1-dense"]
    for options, message in (
        ([], "--resume"),
        (["--resume", "--rank", 3], "rank 2, not 3"),
        (other_base, "base model"),
        (["--resume", "--modules", "o_proj_mot_gen", "--optimizer", "sgd"], "optimizer 'adamw', not 'sgd'"),
        (["--resume", "--modules", "o_proj_mot_gen", "--steps", 1], "past --steps 1"),
    ):
        assert main(command(data, output, *options)) == 2 and message in capsys.readouterr().err
    assert main(command(data, output, "--modules", "o_proj_mot_gen", "--resume")) == 0
    assert main(command(data, tmp_path / "whole", "--modules", "o_proj_mot_gen")) == 0
    torch.testing.assert_close(adapter(output), adapter(tmp_path / "whole"), atol=2e-4, rtol=0)


def test_a_state_of_format_2_resumes(data, tmp_path):
    output = shutil.copytree(KEPT.with_name("training-2"), tmp_path / "out")
    options = ["--modules", "o_proj_mot_gen", "--optimizer", "adafactor", "--resume"]
    assert read_progress(output).step == 2
    assert main(command(data, output, *options)) == main(command(data, tmp_path / "whole", *options)) == 0
    torch.testing.assert_close(adapter(output), adapter(tmp_path / "whole"), atol=2e-4, rtol=0)
