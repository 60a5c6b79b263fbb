import json
import os
import shutil
import signal
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file, save_file

from diffusers_unified import QuantizationConfig
from diffusers_unified.checkpoints import transfer
from diffusers_unified.checkpoints.hub import Repository
from diffusers_unified.cli.main import main
from diffusers_unified.loading.options import LoadOptions
from diffusers_unified.tools.convert import convert_checkpoint
from tests import tiny
from tests.marks import no_official_prompt, small_images

pytestmark = [small_images, no_official_prompt]

INT4 = QuantizationConfig("int4")


def contents(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def convert(source, target, config=INT4):
    convert_checkpoint(Repository(source), target, LoadOptions.parse(quantization_config=config), "200KB")


class Killed(BaseException):
    pass


def die_at(monkeypatch, count, die):
    """Before the count-th change to the disk. Returns the list of the changes."""
    calls = []

    def counted(function):
        def call(*arguments, **options):
            calls.append(function.__name__)
            if len(calls) == count:
                die()
            return function(*arguments, **options)

        return call

    monkeypatch.setattr(transfer, "_BYTES_BETWEEN_RECORDS", 100_000)
    for owner, name in [(transfer, "write_tensor"), (shutil, "rmtree")] + [
        (Path, name) for name in ("rename", "replace", "write_text", "unlink")
    ]:
        monkeypatch.setattr(owner, name, counted(getattr(owner, name)))
    return calls


def throw():
    raise Killed


def test_converting_equals_loading_and_saving(name, tmp_path):
    convert(tiny.CHECKPOINTS / name, tmp_path / "made")
    pipe = tiny.UnifiedPipeline.from_pretrained(tiny.CHECKPOINTS / name, quantization_config=INT4)
    pipe.save_pretrained(tmp_path / "saved", max_shard_size="200KB")
    assert contents(tmp_path / "made") == contents(tmp_path / "saved")


def test_an_interruption_anywhere_leaves_nothing_wrong_and_the_rerun_is_identical(tmp_path, monkeypatch):
    source = tiny.CHECKPOINTS / tiny.SENSENOVA
    with monkeypatch.context() as patch:
        calls = die_at(patch, 0, throw)
        convert(source, tmp_path / "whole")
    expected, picture = contents(tmp_path / "whole"), tiny.draw(tiny.load(tmp_path / "whole"))
    first_record = calls.index("replace")
    points = [1, 30, first_record, first_record + 1, len(calls) // 2, *range(len(calls) - 10, len(calls) + 1)]
    for point in points:
        target = tmp_path / str(point)
        with monkeypatch.context() as patch, pytest.raises(Killed):
            die_at(patch, point, throw)
            convert(source, target)
        for folder in (target, target / ".partial" / "new"):
            with suppress(OSError, ValueError):
                assert tiny.draw(tiny.load(folder)).equal(picture)
        with monkeypatch.context() as patch:
            again = die_at(patch, 0, throw)
            convert(source, target)
        assert contents(target) == expected
        if point == len(calls) // 2:
            assert again.count("write_tensor") < 0.8 * calls.count("write_tensor")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_killed_process_and_a_rerun_with_other_options(tmp_path, monkeypatch):
    source = tiny.CHECKPOINTS / tiny.SENSENOVA
    if (child := os.fork()) == 0:
        try:
            tiny.torch.set_num_threads(1)  # a child has none of the parent's threads
            die_at(monkeypatch, 200, lambda: os.kill(os.getpid(), signal.SIGKILL))
            convert(source, tmp_path / "killed")
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    with pytest.raises(FileNotFoundError, match="did not finish"):
        tiny.load(tmp_path / "killed")
    shutil.copytree(tmp_path / "killed", tmp_path / "changed")
    for target, config in (("killed", INT4), ("changed", QuantizationConfig("int8"))):
        convert(source, tmp_path / target, config)
        convert(source, tmp_path / f"fresh-{target}", config)
        assert contents(tmp_path / target) == contents(tmp_path / f"fresh-{target}")


def change_weights(source, target):
    """Under the same size and time, as archives and container images give every file one fixed time."""
    file = min(source.glob("*.safetensors"))
    before = file.stat()
    save_file({name: -tensor for name, tensor in load_file(file).items()}, file, {"format": "pt"})
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert file.stat().st_size == before.st_size


def change_dtype(source, target):
    config = source / "config.json"
    config.write_text(config.read_text(encoding="utf-8").replace('"bfloat16"', '"float32"'), encoding="utf-8")


def free_the_disk(source, target):
    for file in target.rglob("*.safetensors"):
        file.unlink()


@pytest.mark.parametrize("change", [change_weights, change_dtype, free_the_disk])
def test_a_resumed_conversion_checks_what_it_resumes(change, tmp_path, monkeypatch):
    source, target = tiny.copy("sensenova-u1-dense", tmp_path / "source"), tmp_path / "resumed"
    with monkeypatch.context() as patch, pytest.raises(Killed):
        die_at(patch, 100, throw)
        convert(source, target, None)
    assert json.loads((target / ".partial" / "progress.json").read_text())["done"] > 20
    change(source, target)
    convert(source, target, None)
    convert(source, tmp_path / "fresh", None)
    assert contents(target) == contents(tmp_path / "fresh")


def test_a_checkpoint_that_changes_during_its_conversion_is_not_published(tmp_path, monkeypatch):
    source = tiny.copy("sensenova-u1-dense", tmp_path / "source")
    die_at(monkeypatch, 50, lambda: os.utime(min(source.glob("*.safetensors")), (0, 0)))
    with pytest.raises(OSError, match="changed during the conversion"):
        convert(source, tmp_path / "out", None)
    assert os.listdir(tmp_path / "out") == [".partial"]


def test_svdquant_resumes_with_the_same_calibration(tmp_path, monkeypatch):
    monkeypatch.setattr("diffusers_unified.pipelines.family._LARGEST_CALIBRATION_SIDE", 64)
    source, prompts = tiny.CHECKPOINTS / "sensenova-u1-dense", tmp_path / "prompts.txt"
    prompts.write_text("a red fox\r\n\r\na dog\r\n", encoding="utf-16")
    options = ["--quantize", "svdquant-int4", "--rank", "2", "--calibration-prompts", str(prompts)]
    assert main(["convert", str(source), str(tmp_path / "whole"), *options]) == 0
    with monkeypatch.context() as patch, pytest.raises(Killed):
        die_at(patch, 60, throw)
        main(["convert", str(source), str(tmp_path / "resumed"), *options])
    monkeypatch.setattr("diffusers_unified.pipelines.loading.calibrate", None)
    assert main(["convert", str(source), str(tmp_path / "resumed"), *options]) == 0
    assert contents(tmp_path / "resumed") == contents(tmp_path / "whole")


def test_from_the_hub_a_shard_is_fetched_once_and_dropped(hub, tmp_path, monkeypatch):
    tiny.UnifiedPipeline.from_pretrained(tiny.CHECKPOINTS / tiny.HUNYUAN).save_pretrained(
        tmp_path / "original", max_shard_size="100KB"
    )
    (tmp_path / "original" / "LICENSE").write_text("terms")
    hub.publish("owner/sharded", tmp_path / "original")
    held, write = [], transfer.write_tensor

    def counting_write(*arguments):
        held.append(len(list((tmp_path / "out" / ".partial" / "downloads").glob("*/*.safetensors"))))
        write(*arguments)

    monkeypatch.setattr(transfer, "write_tensor", counting_write)
    convert("owner/sharded", tmp_path / "out")
    shards = [name for name in hub.downloads if name.endswith(".safetensors")]
    assert max(held) == 1 and len(shards) == len(set(shards)) > 5
    assert not list(Repository("owner/sharded").open().rglob("*.safetensors"))
    assert "base_model: owner/sharded" in (tmp_path / "out" / "README.md").read_text(encoding="utf-8")
    assert (tmp_path / "out" / "LICENSE").read_text() == "terms"
    expected = tiny.draw(tiny.load(tiny.HUNYUAN, quantization_config=INT4))
    tiny.assert_same(tiny.draw(tiny.load(tmp_path / "out")), expected)


def test_mistakes_are_refused_before_anything_is_written(tmp_path, monkeypatch, capsys):
    arguments = ["convert", str(tiny.CHECKPOINTS / tiny.SENSENOVA), str(tmp_path / "out")]
    assert main([*arguments, "--rank", "4"]) == 2 and "--quantize" in capsys.readouterr().err
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    assert main([*arguments, "--quantize", "int4"]) == 2 and "GB are free" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
