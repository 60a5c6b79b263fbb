import json
import random

import pytest
import torch

from diffusers_unified import streaming_stats
from diffusers_unified.checkpoints.hub import Repository
from diffusers_unified.cli.main import main
from diffusers_unified.engine.sizes import Size
from diffusers_unified.loading.loader import plan_weights
from diffusers_unified.loading.options import LoadOptions
from diffusers_unified.memory import available
from diffusers_unified.memory.budget import CPU, Budget, parse_bytes
from diffusers_unified.memory.device_map import as_device_map
from diffusers_unified.memory.placement import _modules_elsewhere
from diffusers_unified.memory.plan import minimum_bytes, plan_from_budget, total_bytes
from diffusers_unified.tools.plan import describe_plan, read_outline
from tests import tiny
from tests.marks import no_official_prompt, small_images

GPU, SECOND_GPU = torch.device("cuda:0"), torch.device("cuda:1")


def subject(name, size=None, max_memory=None):
    return read_outline(Repository(tiny.CHECKPOINTS / name), LoadOptions.parse("float32", max_memory=max_memory), size)


@pytest.mark.parametrize("name", tiny.ALL)
def test_any_budget_from_the_minimum_up_is_kept_and_covers_every_weight(name):
    units, rng = subject(name).units, random.Random(0)
    least, whole = minimum_bytes(units, CPU), total_bytes(units)
    for allowed in [least, whole - 1, whole, *(int(least * (whole / least) ** rng.random()) for _ in range(20))]:
        for device in (CPU, GPU):
            plan = plan_from_budget(units, Budget({device: allowed}))
            cache = plan.host_cache if device == CPU else plan.device_cache
            assert plan.resident_bytes(device) + plan.buffers.nbytes + cache <= allowed
            assert total_bytes([*plan.resident, *plan.streamed]) == whole
            assert bool(plan.streamed) == (allowed < whole)
            slots = plan.buffers.slots
            sizes = {kind: [plan.buffers.layout.size(u) for u in plan.streamed if u.kind is kind] for kind in slots}
            assert sum(slots[kind] * max(sizes[kind], default=0) for kind in slots) == plan.buffers.lane_bytes


def test_a_second_gpu_takes_whole_layers_from_the_end():
    units = subject(tiny.HUNYUAN).units
    plan = plan_from_budget(units, Budget({GPU: 500_000, SECOND_GPU: 700_000}, host=10**9))
    assert list(_modules_elsewhere(plan)) == ["transformer.model.layers.2", "transformer.model.layers.1"]
    assert 0 < plan.resident_bytes(SECOND_GPU) <= 700_000
    places = as_device_map(plan)
    assert (places["transformer.model.layers.2"], places["transformer.model.layers.0"]) == (1, "cpu")


def test_cpu_in_a_map_with_a_gpu_means_the_hosts_cache():
    options = LoadOptions.parse(device_map={"": 0, "transformer.model.layers.1": "cpu", "vae": "disk"})
    plan = plan_weights(subject(tiny.HUNYUAN).units, options, activation_bytes=0)
    assert {unit.layer for unit in plan.on_host} == {"transformer.model.layers.1"}
    assert plan.host_cache == sum(map(plan.buffers.layout.size, plan.on_host))


@small_images
def test_the_forecast_of_a_steps_reads(name):
    pipe, totals = tiny.load(name, max_memory={"cpu": 500_000}), []
    report = describe_plan(subject(name, Size(128, 128), {"cpu": 500_000}))
    options = {"height": 128, "width": 128, "num_inference_steps": 4}
    tiny.draw(pipe, callback_on_step_end=lambda *_: totals.append(streaming_stats(pipe).bytes_read), **options)
    assert totals[-1] - totals[-2] == pytest.approx(report["step"]["disk_bytes"], rel=0.15)
    assert report["device_map"] == pipe.hf_device_map


@pytest.mark.parametrize("saved", [False, True])
@no_official_prompt
def test_a_hub_id_is_planned_without_downloading_weights(hub, name, saved, tmp_path, capsys):
    folder = tmp_path if saved else tiny.CHECKPOINTS / name
    if saved:
        tiny.load(name).save_pretrained(folder)
    hub.publish(f"maker/planned-{saved}-{name}", folder)
    reports = []
    for model in (f"maker/planned-{saved}-{name}", str(folder)):
        assert main(["plan", model, "--max-memory", "cpu=500KB", "--json"]) == 0
        reports.append(json.loads(capsys.readouterr().out))
    remote, local = reports
    assert not any(file.endswith(".safetensors") for file in hub.downloads)
    assert all(remote[key] == local[key] for key in ("weight_bytes", "minimum_bytes", "device_map"))
    assert remote["step"]["disk_bytes"] == local["step"]["disk_bytes"] > 0
    assert remote["step"]["seconds"] > 0


def test_the_command_says_what_would_help_or_how_much_is_needed(capsys):
    model = str(tiny.CHECKPOINTS / tiny.HUNYUAN)
    assert main(["plan", model, "--max-memory", "63=300KB,cpu=200KB", "--size", "128x256"]) == 0
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("on cuda:63", "of experts", "to the GPU", "128 x 256", "more memory"))
    assert main(["plan", model, "--max-memory", "1KB"]) == 2
    assert "needs at least" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "size"), [(5, 5), ("900MB", 9e8), ("1.5 GiB", 1.5 * 2**30), ("24g", 24e9), (2e9, 2e9), ("0", 0)]
)
def test_amounts_of_memory(text, size):
    assert parse_bytes(text) == size


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "5000", "a/memory.stat": "anon 1000\nfile 3000"}),
        ("4:memory:/a\n1:cpu:/", {"memory/a/memory.limit_in_bytes": "5000", "memory/a/memory.stat": "total_rss 1000"}),
    ],
)
def test_a_containers_limit_is_the_free_memory(tmp_path, monkeypatch, membership, files):
    for file, text in {"own": membership, **files}.items():
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).write_text(text, encoding="utf-8")
    monkeypatch.setattr(available, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(available, "_PROCESS_CGROUPS", tmp_path / "own")
    assert available.free_bytes(CPU) == 4000


def test_a_busy_first_gpu_does_not_compute(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    monkeypatch.setattr("diffusers_unified.memory.budget.free_bytes", {GPU: 10, SECOND_GPU: 1000, CPU: 100}.get)
    assert Budget.free(100) == Budget({SECOND_GPU: 800}, host=70)
