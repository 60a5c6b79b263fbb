"""The benchmarks' reports and their handling of failures. No test looks at a timing."""

import gzip
import json
import math
import os
import re
import sys
from pathlib import Path

import pytest

from benchmarks import __main__ as all_benchmarks
from benchmarks.checkpoints import copy_small_files, published_shapes
from benchmarks.gpu.command import run
from benchmarks.gpu.report import SECTIONS
from benchmarks.gpu.runner import Job
from benchmarks.gpu.sizes import FULL, SMALL
from benchmarks.small import LABEL
from tests import tiny


def tables(report):
    """The rows of each section's table, as dicts."""
    found = {}
    for section in report.split("\n## ")[1:]:
        lines = [line[2:-2].split(" | ") for line in section.splitlines() if line.startswith("| ")]
        found[section.splitlines()[0]] = [dict(zip(lines[0], cells, strict=True)) for cells in lines[1:]]
    return found


def number(cell):
    return float(re.match(r"[\d.]+(e[+-]\d+)?", cell)[0])


@pytest.mark.skipif(sys.platform != "linux", reason="it reads with O_DIRECT")
def test_the_gpu_benchmark_reports_every_section_on_the_cpu(tmp_path):
    output = tmp_path / "report.md"
    tiny.run_python("-m", "benchmarks.gpu", "--device", "cpu", "--small", "--folder", tmp_path, "-o", output)
    report = output.read_text(encoding="utf-8")
    assert list(tmp_path.iterdir()) == [output]
    assert LABEL in report and "Failed" not in report
    found, names = tables(report), [model.name for model in SMALL.models]
    assert all(found[section] for section in SECTIONS)

    def column(section, name):
        return [row[name] for row in found[section]]

    assert column("A step beside its bare products", "Model") == names
    assert column("Streaming", "From") == ["host", "host", "disk", "disk"]
    assert {"int8", "int4", "svdquant-int4"} <= set(column("Quantised kernels", "Format"))
    assert all(0 < number(error) < 0.01 for error in column("Integer matmuls", "Error"))
    assert column("Experts on the CPU", "Model") == names
    assert column("Sparse attention", "Pattern") == ["a-shape", "vertical-slash", "block-sparse"]
    assert column("The planner", "Figure") == ["Step", "Token", "Peak memory"] * 3 * len(names)

    assert re.search(r"(?s)## Warnings and log.*int4 matmul", report)
    weights = {row["Model"]: number(row["Weights"]) for row in found["Models"]}
    assert all(0 < number(row["Moved a step"]) < weights[row["Model"]] for row in found["Streaming"])
    assert all(0 < number(share) < 50 for share in column("Sparse attention", "Share of the keys"))
    for row in found["Quantised kernels"]:
        assert 0 < number(row["Error"]) < (0.15 if "activations" in row["Format"] else 0.01)
    for row in found["The planner"]:
        assert 0 < number(row["Measured"]) < math.inf and 0 < number(row["Forecast"]) < math.inf


def test_a_job_that_fails_dies_or_hangs_costs_only_its_own_rows(tmp_path):
    def job(label, function, argument, limit=60):
        return Job("Streaming", label, function, (argument,), limit)

    jobs = [
        job("before", "builtins:iter", [{"Row": "first"}]),
        job("raises", "builtins:int", "not a number"),
        job("dies", "os:_exit", 7),
        job("hangs", "time:sleep", 600, limit=1),
        job("after", "builtins:iter", [{"Row": "second"}]),
    ]
    assert run(jobs, tmp_path / "report.md", small=False, time_limit=300) == 1
    report = (tmp_path / "report.md").read_text(encoding="utf-8")
    assert tables(report)["Streaming"] == [{"Row": "first"}, {"Row": "second"}]
    assert "2 of 5 jobs succeeded" in report and LABEL not in report
    for label, reason in {"raises": "ValueError", "dies": "exit code 7", "hangs": "ran out of time"}.items():
        assert re.search(rf"Failed: {label}\*\*\s*```[^`]*{reason}", report)


def test_the_runs_time_limit_stops_one_job_and_names_the_rest(tmp_path):
    jobs = [Job("Streaming", label, "time:sleep", (600,), 600) for label in ("first", "second")]
    assert run(jobs, tmp_path / "report.md", small=False, time_limit=0.5) == 1
    assert re.search(r"(?s)first.*ran out of time.*second.*not started", (tmp_path / "report.md").read_text("utf-8"))


@pytest.mark.skipif("PUBLISHED_CONFIGS" not in os.environ, reason="needs the publishers' tensor lists")
@pytest.mark.parametrize(
    ("model", "release"),
    list(zip(FULL.models, ["SenseNova-U1.5-8B-MoT", "SenseNova-U1-A3B-MoT", "HunyuanImage-3.0-Instruct"], strict=True)),
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_gpu_benchmarks_layers_have_the_real_shapes(model, release, tmp_path):
    listed = Path(os.environ["PUBLISHED_CONFIGS"], release, "tensors.json.gz")
    real = {name: shape for name, (_, shape) in json.loads(gzip.decompress(listed.read_bytes())).items()}
    copy_small_files(model.template, tmp_path, model.config)
    ours = {name: list(tensor.shape) for name, tensor in published_shapes(tmp_path).items()}
    compared = re.compile(r"(language_model\.)?model\.layers\.[01]\.|fm_modules|patch_embed|final_layer")
    assert {name: ours[name] for name in filter(compared.match, ours)} == {
        name: real[name] for name in filter(compared.match, real)
    }
    assert sum(map(math.prod, ours.values())) * 2 < 11e9  # leaves room on a 24 GB card


@pytest.mark.parametrize("small", [False, True])
def test_the_summary_names_what_ran_what_failed_and_what_was_skipped(small, monkeypatch, capsys, tmp_path):
    calls = []

    def call(arguments, **_):
        calls.append(arguments[2:])
        return arguments[2] == "benchmarks.quantized_toy"

    monkeypatch.setattr(all_benchmarks.subprocess, "call", call)
    monkeypatch.setattr(all_benchmarks, "DEFAULT_FOLDER", tmp_path)
    monkeypatch.setattr(sys, "argv", ["benchmarks", "quantization", *["--small"] * small])
    assert all_benchmarks.main()
    printed = capsys.readouterr().out
    assert [(arguments[0], "--small" in arguments) for arguments in calls] == [
        ("benchmarks.quantized_toy", small),
        ("benchmarks.native_matmul", small),
        ("benchmarks.quantized_decoding", small),
        ("benchmarks.wide_decoding", small),
    ]
    assert printed.count("skipped, as it needs --book") == 3
    assert "FAILED: benchmarks.quantized_toy" in printed and "without --llama-cpp" in printed
    assert (LABEL in printed) == small
