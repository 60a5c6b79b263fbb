"""Both families on several processes."""

import json
import sys
from functools import cache

import pytest
import torch
from PIL import Image

from diffusers_unified import ParallelConfig
from diffusers_unified.cli.main import main
from diffusers_unified.pipelines.registry import family_of
from tests import cases, rank_tasks, tiny
from tests.marks import small_images
from tests.ranks import SLOW_TESTS, Job, forks, free_port, on_ranks, slow

pytestmark = [forks, small_images]

LAYOUTS = [
    (2, {"tensor": 2}),
    (2, {"sequence": 2}),
    (2, {"guidance": 2}),
    (2, {"expert": 2}),
    (4, {"tensor": 2, "sequence": 2, "expert": 4}),
    (4, {"guidance": 2, "tensor": 2}),
]
MORE_LAYOUTS = [
    (2, {"tensor": 2, "expert": 2}),
    (2, {"sequence": 2, "expert": 2}),
    (4, {"tensor": 2, "expert": 2}),
    pytest.param(4, {"sequence": 2, "expert": 2}, marks=slow),
    pytest.param(4, {"sequence": 2, "guidance": 2}, marks=slow),
]


@cache
def cell_size(name):
    return family_of(tiny.load(name)).cell_size


def label(value):
    return "-".join(f"{mode}{degree}" for mode, degree in value.items()) if isinstance(value, dict) else None


# Each case takes one layout, in turn. With SLOW_TESTS=1 it takes all, which needs several minutes.
CROSSED = [
    (case, *layout)
    for number, case in enumerate(cases.NAMES, 1)
    for layout in (LAYOUTS if SLOW_TESTS else [LAYOUTS[number % len(LAYOUTS)]])
]


@pytest.mark.parametrize(("case", "size", "degrees"), CROSSED, ids=label)
@pytest.mark.filterwarnings("ignore:This call has .* so some are idle|This model has no experts")
def test_conformance_on_every_rank(case, size, degrees):
    tokens = on_ranks(size, rank_tasks.check_case, case, degrees)
    assert tokens == [tokens[0]] * size


@pytest.mark.parametrize(("size", "degrees"), MORE_LAYOUTS, ids=label)
def test_batches_whose_tokens_do_not_divide(name, size, degrees):
    cell = cell_size(name)
    call = {"prompt": ["a fox", "a long red dog"], "height": 3 * cell, "width": 5 * cell, "think": True}
    call |= {"max_new_tokens": 3, "do_sample": False, "guidance_interval": (0.1, 1), "num_inference_steps": 3}
    expected = rank_tasks.draw(name, **call)[0]
    for pictures, *_ in on_ranks(size, rank_tasks.draw, name, {"parallel_config": degrees}, **call):
        tiny.assert_same(pictures, expected)


@pytest.mark.parametrize("mode", ["tensor", "sequence", "guidance"])
@pytest.mark.filterwarnings("ignore:This call has .* so some are idle")
def test_more_ranks_than_kv_heads_or_branches(mode):
    name, call = "hunyuan-image-3-base", {"system_prompt": None}
    results = on_ranks(4, rank_tasks.draw, name, {"parallel_config": {mode: 4}}, **call)
    tiny.assert_same(results[-1][0], rank_tasks.draw(name, **call)[0])


@pytest.mark.parametrize("degrees", [{"tensor": 2, "sequence": 2, "expert": 4}, {"guidance": 4}], ids=label)
@pytest.mark.filterwarnings("ignore:This call has .* so some are idle")
def test_in_bfloat16(name, degrees):
    """Ranks that sent different dtypes would fail, or read each other's bytes wrongly."""
    loading = {"dtype": torch.bfloat16}
    results = on_ranks(4, rank_tasks.draw, name, loading | {"parallel_config": degrees})
    assert torch.equal(results[0][0], results[-1][0])
    assert (results[-1][0] - rank_tasks.draw(name, loading)[0]).abs().mean() < 0.02


def test_a_picture_with_fewer_tokens_than_ranks(sensenova):
    call = {"height": family_of(sensenova).cell_size, "width": family_of(sensenova).cell_size}
    results = on_ranks(4, rank_tasks.draw, tiny.SENSENOVA, {"parallel_config": {"sequence": 4, "expert": 4}}, **call)
    tiny.assert_same(results[-1][0], tiny.draw(sensenova, **call))


@pytest.mark.parametrize("mode", ["tensor", "guidance"])
def test_ranks_without_a_seed_make_the_same_draws(name, mode):
    (tokens, pictures), (other_tokens, other_pictures) = on_ranks(2, rank_tasks.unseeded, name, {mode: 2})
    assert tokens == other_tokens and torch.equal(pictures, other_pictures)


@pytest.mark.parametrize(("method", "threshold"), [("taylor", 0.05), ("first-block", 0.25)])
@pytest.mark.parametrize("mode", ["tensor", "sequence", "guidance"])
def test_ranks_skip_the_steps_that_one_process_skips(mode, method, threshold):
    call = {"prompt": ["a red circle", "a blue square"], "height": 64, "width": 64, "guidance_scale": 2.0}
    call |= {"step_cache": {"method": method, "threshold": threshold}, "num_inference_steps": 12, "system_prompt": None}
    expected, passes, _ = rank_tasks.draw(None, **call)
    assert 4 < passes < 12
    for pictures, *_ in on_ranks(2, rank_tasks.draw, None, {"parallel_config": {mode: 2}}, **call):
        tiny.assert_same(pictures, expected, 1e-3)


@slow
def test_divided_layers_compile_whole():
    name, loading = "sensenova-u1-dense", {"parallel_config": {"tensor": 2, "sequence": 2}}
    results = on_ranks(4, rank_tasks.draw, name, loading, prepare=rank_tasks.compile_blocks)
    tiny.assert_same(results[-1][0], tiny.draw(tiny.load(name)))


@pytest.mark.skipif(sys.platform != "linux", reason="counts the bytes of read calls")
def test_each_rank_holds_and_reads_at_most_60_percent(name, tmp_path):
    from benchmarks.checkpoints import copy_small_files, published_shapes

    # The small checkpoints are mostly embedders and VAE. With wider experts they are closer to the real ones.
    widths = {"llm_config": {"moe_intermediate_size": 2048, "gen_moe_intermediate_size": 2048}}
    copy_small_files(name, tmp_path, widths if name == tiny.SENSENOVA else {"moe_intermediate_size": [4096] * 3})
    shapes = published_shapes(tmp_path)
    tiny.save_file({n: torch.zeros(t.shape, dtype=t.dtype) for n, t in shapes.items()}, tmp_path / "model.safetensors")
    whole_held, whole_read = rank_tasks.held_and_read(tmp_path)
    for held, read in on_ranks(2, rank_tasks.held_and_read, tmp_path, parallel_config={"tensor": 2, "expert": 2}):
        assert 0.5 <= held / whole_held <= 0.6 and 0.5 <= read / whole_read <= 0.6


@pytest.mark.filterwarnings("ignore:This call has 1 guidance branch")
def test_all_ranks_follow_the_guidance_that_the_first_ones_callback_sets(name):
    expected = rank_tasks.inpaint_with_late_guidance(name, None)
    for found in on_ranks(2, rank_tasks.inpaint_with_late_guidance, name, {"guidance": 2}):
        tiny.assert_same(found, expected)


def test_one_rank_can_interrupt_all(name):
    assert on_ranks(2, rank_tasks.stop_on_the_last_rank, name, {"tensor": 2}) == [[0], [0]]


@pytest.mark.parametrize(("argument", "values"), [("prompt", ["a fox", "a dog"]), ("num_inference_steps", [2, 3])])
def test_different_calls_are_refused_on_every_rank(argument, values):
    with pytest.raises(ValueError, match="Rank 1 was given another"):
        on_ranks(2, rank_tasks.differ, tiny.SENSENOVA, {"guidance": 2}, argument, values)


@pytest.mark.parametrize("method", ["save_pretrained", "enable_model_cpu_offload"])
def test_what_needs_the_whole_model_is_refused(method, tmp_path):
    with pytest.raises(ValueError, match="on several ranks cannot"):
        on_ranks(2, rank_tasks.call_method, tiny.SENSENOVA, {"tensor": 2}, method, tmp_path)


@pytest.mark.parametrize(("hangs", "timeout"), [(False, 300), (True, 1)])
def test_a_lost_rank_stops_the_others(hangs, timeout):
    job = Job(2)
    try:
        config = ParallelConfig(tensor=2, timeout=timeout)
        survivor, lost = job.outcomes(rank_tasks.fail_on_the_last_rank, tiny.SENSENOVA, config, hangs)
    finally:
        job.close()
    assert isinstance(lost, EOFError) and "Another rank has stopped" in survivor
    assert ("Timed out" in survivor) == hangs


def test_only_the_first_rank_writes_the_picture(tmp_path):
    results = on_ranks(2, rank_tasks.command, tmp_path, "generate", "a red circle", "--parallel", "sequence=2")
    assert results == [(0, "out.png\n"), (0, "")] and not list((tmp_path / "1").iterdir())
    with Image.open(tmp_path / "0" / "out.png") as picture:
        seed = json.loads(picture.info["diffusers-unified"])["seed"]
        assert main(["generate", "a red circle", "--seed", str(seed), "-o", str(tmp_path / "alone.png")]) == 0
        with Image.open(tmp_path / "alone.png") as alone:
            assert max(abs(a - b) for a, b in zip(picture.tobytes(), alone.tobytes(), strict=True)) <= 1


@slow
def test_under_torchrun_itself(tmp_path):
    launch = "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()
    command = "generate", "a red circle", "--parallel", "timeout=600", "-o", tmp_path / "a.png"
    printed = tiny.run_python("-m", "torch.distributed.run", *launch, "-m", "diffusers_unified", *command)
    assert printed == f"{tmp_path / 'a.png'}\n"
    with Image.open(tmp_path / "a.png") as picture:
        assert json.loads(picture.info["diffusers-unified"])["parallel"] == {"tensor": 2, "timeout": 600}


def test_only_the_first_rank_reads_and_prints_a_chat(tmp_path):
    arguments = "chat", "-m", tiny.CHECKPOINTS / tiny.SENSENOVA, "--max-new-tokens", 4
    first, second = on_ranks(2, rank_tasks.command, tmp_path, *arguments, typed="a fox\na dog\n")
    assert first[0] == 0 and first[1].count("\n") >= 2 and second == (0, "")


@pytest.mark.parametrize("degrees", [{"sequence": 2}, {"tensor": 2}], ids=label)
def test_transformers_generate_gives_every_rank_the_same_tokens(name, degrees):
    first, second = on_ranks(2, rank_tasks.generate_tokens, name, {"parallel_config": degrees})
    assert first == second
    assert first[0] == rank_tasks.generate_tokens(name)[0]
