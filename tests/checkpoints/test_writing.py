"""Every writer is stopped at every file operation, and leaves the old result or the new one."""

import builtins
import io
import json
import os
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoProcessor, Qwen3Config, Qwen3ForCausalLM

from diffusers_unified.checkpoints import writing
from diffusers_unified.checkpoints.hub import Repository
from diffusers_unified.checkpoints.writing import check_writable, finish_interrupted, staged_file, staged_folder
from diffusers_unified.cli.image_files import save_image
from diffusers_unified.loading.options import LoadOptions
from diffusers_unified.long_context.pattern_file import write_patterns
from diffusers_unified.lora.files import read_adapter
from diffusers_unified.pipelines.card_text import write_card
from diffusers_unified.pipelines.flux.pipeline import FluxPipeline
from diffusers_unified.tools.convert import convert_checkpoint
from diffusers_unified.tools.link import link_checkpoint
from diffusers_unified.training.state import Progress, save_state
from tests import tiny
from tests.marks import no_official_prompt

pytestmark = no_official_prompt

SOURCE = tiny.CHECKPOINTS / "sensenova-u1-dense"
SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
OPERATIONS = [(os, name) for name in ("open", "mkdir", "rename", "replace", "unlink", "rmdir", "chmod", "fsync")]


@contextmanager
def before_each_operation(action):
    """Calls `action` before each operation of this thread that may change the disk."""
    thread, is_acting = threading.current_thread(), []

    def watched(function):
        def call(*arguments, **options):
            mode = arguments[1] if len(arguments) > 1 else options.get("mode", "r")
            only_reads = function.__name__ == "open" and mode in ("r", "rb")
            if not only_reads and not is_acting and threading.current_thread() is thread:
                is_acting.append(True)
                try:
                    action()
                finally:
                    is_acting.clear()
            return function(*arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in [*OPERATIONS, (io, "open"), (builtins, "open")]:
            patch.setattr(owner, name, watched(getattr(owner, name)))
        yield


def contents(folder):
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def visible(files):
    return {name: data for name, data in files.items() if not name.startswith(".partial")}


def make(folder, files):
    folder.mkdir(exist_ok=True)
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def language_model(folder):
    torch.manual_seed(0)
    Qwen3ForCausalLM(Qwen3Config(vocab_size=64, num_hidden_layers=1, **SIZES)).save_pretrained(folder)
    shutil.copyfile(SOURCE / "vocab.json", folder / "vocab.json")
    return folder


@pytest.fixture(scope="module")
def writers(tmp_path_factory):
    """Each writes version 0 or 1 of its result into a folder. The two differ in every file that they can."""
    dtypes = torch.float16, torch.bfloat16
    pipes = [tiny.load(SOURCE, dtype=dtype, guidance_scale=2.0 + index) for index, dtype in enumerate(dtypes)]
    adapted, text_model = tiny.load(SOURCE), language_model(tmp_path_factory.mktemp("text"))
    layer = next(name for name, _ in adapted.transformer.named_modules() if name.endswith("o_proj"))
    outputs, inputs = adapted.transformer.get_submodule(layer).weight.shape
    for rank in (1, 2):
        pair = {"lora_A.weight": torch.ones(rank, inputs), "lora_B.weight": torch.ones(outputs, rank)}
        adapted.load_lora_weights({f"{layer}.{key}": value for key, value in pair.items()}, f"v{rank - 1}")
    processors = [AutoProcessor.from_pretrained(SOURCE, padding_side=side) for side in ("left", "right")]
    processors[1].chat_template += " "

    def state(folder, version):
        weights = {"weight": torch.nn.Parameter(torch.full((2,), float(version)))}
        save_state(folder, Progress(version, {}, "", {}), weights, torch.optim.SGD(weights.values()))

    def convert(source, **options):
        return lambda folder, version: convert_checkpoint(
            Repository(source), folder, LoadOptions.parse(dtypes[version], **options), ("30KB", "1MB")[version]
        )

    def layers(version):
        return {"transformer_lora_layers": {"a.lora_A.weight": torch.full((1, 2), float(version))}}

    config = Qwen3Config(**SIZES)
    return {
        "save": lambda folder, version: pipes[version].save_pretrained(folder, max_shard_size=("1MB", None)[version]),
        "convert": convert(SOURCE),
        "convert a language model": convert(text_model, quantization_config="int8"),
        "link": lambda folder, version: link_checkpoint(Repository(SOURCE), folder, LoadOptions.parse(dtypes[version])),
        "processor": lambda folder, version: processors[version].save_pretrained(folder),
        "adapter": lambda folder, version: adapted.save_lora_weights(folder, adapter_name=f"v{version}"),
        "adapter from tensors": lambda folder, version: adapted.save_lora_weights(folder, **layers(version)),
        "FLUX adapter": lambda folder, version: FluxPipeline.save_lora_weights(folder, **layers(version)),
        "training state": state,
        "image": lambda folder, version: save_image(tiny.photo(seed=version), folder / "out.png", {"seed": version}),
        "pattern file": lambda folder, version: write_patterns(folder / "patterns.json", config, [[{"a": version}]]),
        "card": lambda folder, version: write_card(f"Version {version}", folder / "README.md"),
    }


WRITERS = [
    *("save", "convert", "convert a language model", "link", "processor", "adapter", "adapter from tensors"),
    *("FLUX adapter", "training state", "image", "pattern file", "card"),
]


@pytest.mark.parametrize("writer", WRITERS)
def test_a_writer_that_is_killed_at_any_file_operation_leaves_the_old_result_or_the_new(writers, writer, tmp_path):
    """What is on the disk before an operation is what a kill there leaves, so one run shows every such state."""
    target = make(tmp_path / "target", {"notes.txt": b"mine"})
    writers[writer](target, 0)
    old, states = contents(target), {}

    def note_state():
        sizes = frozenset((file, file.stat().st_ino, file.stat().st_size) for file in target.rglob("*"))
        published = frozenset(file.stat().st_mtime_ns for file in map(target.joinpath, old) if file.exists())
        if (sizes, published) not in states:  # filling a hidden file in place changes nothing for a reader
            states[sizes, published] = contents(target)

    with before_each_operation(note_state):
        writers[writer](target, 1)
    new = contents(target)
    assert old != new == visible(new) and new["notes.txt"] == b"mine"

    outcomes = []
    for state in states.values():
        shown = visible(state).items()
        assert shown <= old.items() or shown <= new.items(), "Another program would find old files beside new ones."
        killed = make(tmp_path / "killed", state)
        if writer == "adapter":
            read_adapter(Repository(killed), None)
        else:
            Repository(killed).open()
        outcomes.append([old, new].index(visible(contents(killed))))
        shutil.rmtree(killed)
    assert outcomes == sorted(outcomes) and set(outcomes) == {0, 1}


def test_no_module_writes_past_the_mechanism():
    """A new writer belongs in the test above."""
    scratch_only = {"memory/speeds.py", "quantization/packing.py"}
    into_staging = {"checkpoints/shards.py", "loading/link.py"}
    package = tiny.ROOT / "src" / "diffusers_unified"
    for file in package.rglob("*.py"):
        code = re.sub(r">>> .*", "", file.read_text(encoding="utf-8"))
        writes = re.search(r"""write_text\(|write_bytes\(|save_file\(|copyfile\(|open\((\w+, )?"[wax]""", code)
        if writes and file.relative_to(package).as_posix() not in scratch_only | into_staging:
            assert re.search(r"staged_(file|folder)\(", code), file


OLD = {"index": b"0", "part/a": b"0", "part/stale": b"0", "part/mine": b"mine"}
NEW = {"index": b"1", "part/a": b"1", "other/b": b"1"}


def write_folder(target, files=NEW, **options):
    with staged_folder(target, "index", ["part/stale"], **options) as staging:
        make(staging, files)


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(28, "No space left on device")], ids=["Ctrl-C", "full"])
def test_an_error_at_any_file_operation_leaves_the_old_folder_or_the_new(tmp_path, error):
    new = NEW | {"part/mine": b"mine"}
    operations = []
    counted = make(tmp_path / "counted", OLD)
    with before_each_operation(lambda: operations.append(None)):
        write_folder(counted)
    for failing in range(len(operations)):
        target, count = make(tmp_path / str(failing), OLD), iter(range(10**6))

        def fail(count=count, failing=failing):
            if next(count) == failing:
                raise error

        try:
            with before_each_operation(fail):
                write_folder(target)
        except type(error):
            allowed = [OLD, new]
        else:
            allowed = [new]
        found = visible(contents(target))
        assert "index" not in found or found in allowed
        finish_interrupted(target)
        assert visible(contents(target)) in allowed
        write_folder(target)
        assert contents(target) == new


def test_writers_take_turns_and_leave_nothing_behind(tmp_path):
    def write(number):
        with staged_folder(tmp_path / "folder", "index") as staging:
            make(staging, dict.fromkeys(["index", "part/a", "part/b"], b"%d" % number))
        with staged_file(tmp_path / "file") as staging:
            staging.write_bytes(b"%d" % number)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(write, range(16)))
    assert len(set(contents(tmp_path / "folder").values())) == 1
    assert not list(tmp_path.rglob(".*"))


def test_a_second_conversion_into_a_folder_is_refused_and_the_first_goes_on(tmp_path):
    with staged_folder(tmp_path, "index", resumable=True) as staging:
        make(staging, NEW)
        with pytest.raises(BlockingIOError, match="Another process is writing to"):
            convert_checkpoint(Repository(SOURCE), tmp_path)
    assert contents(tmp_path) == NEW


def test_a_file_that_is_open_on_windows_delays_the_move_and_loses_nothing(tmp_path, monkeypatch):
    def unlink(path, real=os.unlink, **options):
        if os.fspath(path) == str(tmp_path / "part" / "a"):
            raise PermissionError(13, "The file is being used by another process")
        real(path, **options)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="Close the programs"):
        patch.setattr(os, "unlink", unlink)
        write_folder(make(tmp_path, OLD))
    finish_interrupted(tmp_path)
    assert contents(tmp_path) == NEW | {"part/mine": b"mine"}


def test_a_record_of_format_1_is_carried_out_but_never_outside_its_folder(tmp_path):
    def interrupted(name, **changes):
        record = json.dumps({"format_version": 1, "marker": "index", "outdated": ["stale"]} | changes).encode()
        return make(tmp_path / name, {"stale": b"0", ".partial/new/index": b"1", ".partial/commit.json": record})

    finish_interrupted(interrupted("kept"))
    assert contents(tmp_path / "kept") == {"index": b"1"}
    with pytest.raises(FileExistsError, match="leads out of"):
        finish_interrupted(interrupted("escaping", outdated=["../kept/index"]))
    with pytest.raises(ValueError, match="Upgrade"):
        finish_interrupted(interrupted("later", format_version=writing.FORMAT_VERSION + 1))
    assert contents(tmp_path / "kept") == {"index": b"1"}


@pytest.mark.skipif(os.name != "posix", reason="needs symbolic links and modes")
def test_a_linked_subfolder_is_not_written_through_and_files_get_the_usual_mode(tmp_path, writers):
    shared, target = make(tmp_path / "shared", {"a": b"0"}), make(tmp_path / "target", {"plain": b""})
    (target / "part").symlink_to(shared)
    with pytest.raises(FileExistsError, match="leads out of"), staged_folder(target, "index", ["part/*"]):
        pytest.fail("the work began")
    with pytest.raises(FileExistsError, match="leads out of"), staged_folder(target, "index") as staging:
        make(staging, NEW)
    assert contents(shared) == {"a": b"0"}
    writers["adapter"](target, 0)
    assert (target / "adapter_model.safetensors").stat().st_mode == (target / "plain").stat().st_mode


def test_a_path_is_checked_without_a_trace(tmp_path):
    check_writable(tmp_path / "new" / "folder" / "out.png")
    make(tmp_path, {"file": b""})
    mistakes = {"file/out.png": "file is a file", ".": "is a folder", "a" * 300: "cannot be written"}
    for name, message in mistakes.items():
        with pytest.raises(OSError, match=message):
            check_writable(tmp_path / name)
    assert os.listdir(tmp_path) == ["file"]


@pytest.mark.skipif(os.name != "posix", reason="needs a named pipe")
def test_a_pipe_is_not_replaced_by_a_file(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(FileExistsError, match="device or a pipe"):
        check_writable(pipe)
    with pytest.raises(FileExistsError, match="device or a pipe"):
        write_card("Text", pipe)
    assert pipe.is_fifo()


@pytest.mark.parametrize("way", ["save", "convert"])
def test_saving_over_a_folder_of_the_first_release_keeps_the_users_files(way, tmp_path):
    source = make(tiny.copy(SOURCE.name, tmp_path / "source"), {"LICENSE": b"The publisher's."})
    target = shutil.copytree(tiny.CHECKPOINTS.parent / "formats" / "pipeline-1-sensenova-u1", tmp_path / "target")
    mine = dict.fromkeys(["LICENSE", "transformer/notes.txt", "transformer/model-old.safetensors"], b"mine")
    make(target, mine)
    with pytest.warns(UserWarning, match="LICENSE is not the model's"):
        if way == "save":
            tiny.load(source, dtype=None).save_pretrained(target, max_shard_size="1MB")
        else:
            convert_checkpoint(Repository(source), target, shard_size="1MB")
    found = contents(target)
    assert mine.items() <= found.items() and b"The publisher's." in found.values()
    assert "transformer/model.safetensors" not in found
    torch.testing.assert_close(tiny.load(target).transformer.state_dict(), tiny.load(source).transformer.state_dict())


def test_converting_a_language_model_copies_only_named_kinds_and_replaces_only_its_own(tmp_path):
    private = dict.fromkeys(["hf_token.txt", "token_usage.csv", "vocab.private", "my.model", "LICENSE.key"], b"private")
    source = make(language_model(tmp_path / "source"), private | {"LICENSE-2.0.txt": b"terms"})
    int8, int4 = (LoadOptions.parse(quantization_config=name) for name in ("int8", "int4"))
    convert_checkpoint(Repository(source), tmp_path / "out", int8)
    assert sorted(contents(tmp_path / "out")) == [
        *("LICENSE-2.0.txt", "README.md", "config.json", "generation_config.json", "model.safetensors", "vocab.json")
    ]
    backup = shutil.copy(tmp_path / "out" / "model.safetensors", tmp_path / "out" / "model-int8.safetensors")
    convert_checkpoint(Repository(source), tmp_path / "out", int4)
    assert load_file(backup)

    make(tmp_path / "project", {"vocab.json": b"mine"})
    with pytest.raises(ValueError, match=r"vocab\.json, which would be lost"):
        convert_checkpoint(Repository(source), tmp_path / "project", int8)
    assert contents(tmp_path / "project") == {"vocab.json": b"mine"}
