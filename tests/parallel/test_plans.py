"""What needs no second process."""

import random

import pytest
import torch
from safetensors.torch import save_file

from diffusers_unified import ParallelConfig
from diffusers_unified.checkpoints.excerpt import excerpt
from diffusers_unified.checkpoints.header import read_header
from diffusers_unified.cli.main import main
from diffusers_unified.layers.sharding_plan import HeadGroups, Rowwise, ShardingPlan, local_heads
from diffusers_unified.memory.budget import Budget, parse_max_memory
from diffusers_unified.memory.reading import BufferLayout, Reader
from diffusers_unified.parallel import devices
from diffusers_unified.parallel.config import mesh_shape
from tests import tiny
from tests.marks import no_official_prompt, small_images


@pytest.mark.parametrize("seed", range(25))
def test_an_excerpt_reads_what_indexing_gives(seed, tmp_path):
    rng, whole = random.Random(seed), torch.randn(12, 9, 2, generator=tiny.seeded(seed))
    save_file({"before": torch.zeros(3), "whole": whole}, tmp_path / "file")
    axis = rng.randrange(2)
    bounds = sorted(rng.sample(range(whole.shape[axis] + 1), 2 * rng.randint(1, 3)))
    spans = [range(start, stop) for start, stop in zip(bounds[::2], bounds[1::2], strict=True)]
    part = excerpt(read_header(tmp_path / "file")["whole"], axis, spans)
    expected = whole.index_select(axis, torch.tensor([index for span in spans for index in span]))
    assert torch.equal(part.read(), expected)
    start = rng.randrange(len(expected))
    reader = Reader([part.file], BufferLayout(direct=rng.random() < 0.5), 4 * rng.randint(1, 20))
    assert torch.equal(
        reader.copy(part.rows(start, len(expected)), torch.empty_like(expected[start:])), expected[start:]
    )


@pytest.mark.parametrize("seed", range(25))
def test_the_ranks_inputs_cover_each_channel_once(seed):
    rng = random.Random(seed)
    cut, ranks = Rowwise(tuple(rng.randint(1, 4) for _ in range(rng.randint(1, 3)))), rng.randint(1, 8)
    size = sum(cut.parts) * rng.randint(1, 30)
    assert sorted(i for rank in range(ranks) for span in cut.spans(size, rank, ranks) for i in span) == [*range(size)]


@pytest.mark.parametrize(("heads", "kv_heads"), [(32, 8), (32, 4), (6, 2), (12, 3), (24, 24), (4, 1)])
def test_under_any_accepted_degrees_each_query_head_meets_its_own_key(heads, kv_heads):
    plan, per_group = ShardingPlan(heads, kv_heads, {}, ()), heads // kv_heads
    rows = [
        row
        for g in range(kv_heads)
        for row in [*(("q", g * per_group + i) for i in range(per_group)), ("k", g), ("v", g)]
    ]
    for tensor, sequence in ((t, s) for t in range(1, 9) for s in range(1, 9) if plan._allows(t, s)):
        seen = []
        for rank in range(tensor):
            own = [rows[i] for span in HeadGroups(heads, kv_heads).spans(len(rows), rank, tensor) for i in span]
            queries, keys = ([head for kind, head in own if kind == wanted] for wanted in "qk")
            for inner in range(sequence):
                q, k = ([part[i] for i in local_heads(len(part), inner, sequence)] for part in (queries, keys))
                assert [head // per_group for head in q] == [head for head in k for _ in range(len(q) // len(k))]
                seen += q
        assert seen == [*range(heads)]


@pytest.mark.parametrize("degrees", [{"tensor": 5}, {"sequence": 5}, {"tensor": 4, "sequence": 4}])
def test_a_degree_that_does_not_divide_the_heads_is_refused_before_loading(folder, degrees):
    for file in folder.glob("*.safetensors"):
        file.unlink()
    with pytest.raises(ValueError, match=r"do not divide this model's \d attention heads"):
        tiny.load(folder, parallel_config=ParallelConfig(**degrees))


@no_official_prompt
@small_images
def test_the_number_of_processes(name, capsys):
    assert mesh_shape(ParallelConfig(tensor=2, expert=2), 2)["expert"] == 1
    assert mesh_shape(ParallelConfig(tensor=2, expert=2), 4)["expert"] == 2
    with pytest.raises(ValueError, match="takes 4 process"):
        mesh_shape(ParallelConfig(guidance=2, expert=2), 2)
    assert main(["generate", "a fox", "-m", str(tiny.CHECKPOINTS / name), "--parallel", "tensor=2"]) == 2
    assert "torchrun --nproc-per-node 2" in capsys.readouterr().err
    assert torch.equal(tiny.draw(tiny.load(name, parallel_config=ParallelConfig())), tiny.draw(tiny.load(name)))


def test_bad_arguments_are_refused():
    for options in ({"tensor": 0}, {"expert": 2.0}, {"guidance": True}, {"timeout": 0}):
        with pytest.raises(ValueError, match=f"`{next(iter(options))}`"):
            ParallelConfig(**options)
    with pytest.raises(TypeError, match=r"Give a .*ParallelConfig"):
        tiny.load(tiny.SENSENOVA, parallel_config={"pipeline": 2})
    with pytest.raises(ValueError, match="each rank has one device"):
        tiny.load(tiny.SENSENOVA, parallel_config={}, device_map={"": "cpu"})


def test_each_rank_takes_its_own_gpu_and_its_share_of_the_host(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 4)
    monkeypatch.setattr(devices.Budget, "free", lambda reserve, own: devices.Budget({own: 80 - reserve}, 400))
    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    gpu, cpu = torch.device("cuda:3"), torch.device("cpu")
    assert [devices.rank_device(given) for given in (None, "auto", "cuda", "cpu")] == [gpu, gpu, gpu, cpu]
    assert devices.rank_device("auto", {cpu: 5}) == cpu
    for automatic in (False, True):
        assert devices.rank_budget(gpu, None, automatic, 10) == Budget({gpu: 70}, host=100)
    assert devices.rank_budget(gpu, parse_max_memory({0: 1, 3: 20, "cpu": 30}), False, 10) == Budget({gpu: 20}, host=30)
    monkeypatch.setenv("LOCAL_RANK", "4")
    with pytest.raises(ValueError, match="Lower --nproc-per-node"):
        devices.rank_device("auto")
