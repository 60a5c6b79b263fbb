"""Every timing here is injected."""

import json
import os
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch

from diffusers_unified.cli.main import main
from diffusers_unified.layers import experts, kernel_choice
from diffusers_unified.layers.kernel_choice import TIMING_VARIABLE, Candidate, Operation, choose, with_timing
from diffusers_unified.long_context import sparse
from diffusers_unified.memory import budget
from diffusers_unified.quantization import formats, kernels
from diffusers_unified.quantization.formats import Int4, Int8
from diffusers_unified.quantization.integer_matmul import INTEGER_VARIABLE
from tests import tiny
from tests.marks import no_official_prompt

CPU, GPU = torch.device("cpu"), torch.device("cuda:0")
PLAIN, FUSED = Candidate("plain", lambda: torch.ones(3)), Candidate("fused", lambda: torch.ones(3))
INTEGERS = "Triton in integers"
FEW, _, MANY = kernels.ROW_RANGES
needs_vector_code = pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="no vector kernel"
)


@pytest.fixture(autouse=True)
def among_torchs_kernels(use_kernel):
    use_kernel("none")


def forget_choices():
    kernels.choose_matmul.cache_clear()
    experts.choose_experts_kernel.cache_clear()
    sparse.choose_sparse_kernel.cache_clear()


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """A candidate takes `seconds[name]`, or else one second. `timed` lists those that were timed."""
    clock = SimpleNamespace(seconds={}, timed=[])

    def time(trial, candidate, device):
        clock.timed.append(candidate.name)
        return clock.seconds.get(candidate.name, 1.0)

    monkeypatch.setattr(kernel_choice, "_time", time)
    monkeypatch.delenv(TIMING_VARIABLE, raising=False)
    forget_choices()
    yield clock
    forget_choices()


@pytest.fixture
def gpu(monkeypatch):
    """Every kernel passes its self-test on it."""

    def gpu(capability, triton=True, platform="linux"):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        monkeypatch.setattr(kernel_choice, "find_spec", lambda _: triton or None)
        monkeypatch.setattr(kernel_choice, "sys", SimpleNamespace(platform=platform))
        for module in (kernels, experts, sparse):
            monkeypatch.setattr(module, "_make_trial", lambda *_: lambda kernel: torch.ones(1))

    return gpu


def operation(device, *candidates):
    return Operation("work", device, torch.bfloat16, [*candidates, PLAIN], PLAIN, lambda _: lambda kernel: kernel())


@pytest.mark.parametrize(("seconds", "expected"), [(0.5, "fused"), (1.1, "fused"), (1.3, "plain")])
def test_a_gpu_takes_the_clearly_faster_kernel_and_logs_it(clock, seconds, expected, caplog):
    clock.seconds["fused"] = seconds
    with caplog.at_level("INFO", kernel_choice.__name__):
        choice = choose(operation(GPU, FUSED))
    assert (choice.name, choice.seconds) == (expected, {"fused": seconds, "plain": 1.0})
    assert f"on cuda:0: {expected} (timed: fused " in caplog.text


@pytest.mark.parametrize("cause", ["CPU", "ranks", "deterministic", TIMING_VARIABLE])
def test_no_timing_decides_where_results_must_repeat(clock, cause, monkeypatch):
    clock.seconds["fused"] = 9.0
    if cause == "ranks":
        monkeypatch.setenv(TIMING_VARIABLE, "1")
        monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    elif cause == "deterministic":
        monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    elif cause == TIMING_VARIABLE:
        monkeypatch.setenv(TIMING_VARIABLE, "0")
    choice = choose(operation(CPU if cause == "CPU" else GPU, FUSED))
    assert (choice.name, clock.timed) == ("fused", [])
    assert cause in choice.reason
    reported = with_timing(choice)
    assert reported.name == "fused"
    assert f"{TIMING_VARIABLE}=1 takes the faster one" in reported.reason


def test_a_bad_setting_is_refused(monkeypatch):
    monkeypatch.setenv(TIMING_VARIABLE, "yes")
    with pytest.raises(ValueError, match="Set it to 0 or 1"):
        choose(operation(CPU, FUSED))


def test_a_wrong_or_failing_kernel_is_never_timed_or_taken(clock):
    wrong, nan = Candidate("wrong", lambda: torch.zeros(3)), Candidate("nan", lambda: torch.full((3,), torch.nan))
    with pytest.warns(UserWarning, match="broken failed on cuda:0: division by zero"):
        choice = choose(operation(GPU, wrong, nan, Candidate("broken", lambda: 1 / 0)))
    assert (choice.name, clock.timed) == ("plain", [])
    assert "wrong gave a wrong result; nan gave a wrong result; broken failed" in choice.reason


def test_without_memory_for_a_timing_the_rule_decides(monkeypatch):
    def run_out(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(kernel_choice, "_time", run_out)
    choice = choose(operation(GPU, FUSED))
    assert choice.name == "fused"
    assert "too little memory" in choice.reason


def test_few_and_many_rows_are_each_timed_once(clock, gpu):
    def is_fused(rows):
        inputs = SimpleNamespace(shape=(rows, 64), device=GPU, dtype=torch.bfloat16)
        return kernels.fused_kernel(4, inputs, formats._int4_sample) is not None

    gpu((8, 0))
    clock.seconds["Triton"] = 0.1
    assert is_fused(1)
    clock.seconds["Triton"] = 5.0
    assert [is_fused(rows) for rows in (16, 65, 9000, 2, 0)] == [True, False, False, True, False]
    assert clock.timed == ["Triton", "unpacking"] * 2 + [INTEGERS]


@pytest.mark.parametrize(
    ("seconds", "setting", "timing", "capability", "chosen"),
    [
        (0.5, "", "", 8, True),
        (0.9, "", "", 8, False),
        (0.5, "0", "", 8, False),
        (0.5, "", "0", 8, False),
        (9.0, "1", "0", 8, True),
        (0.5, "1", "", 7, False),
    ],
)
def test_many_rows_are_multiplied_in_integers_if_that_is_clearly_faster_or_wanted(
    clock, gpu, seconds, setting, timing, capability, chosen, monkeypatch
):
    gpu((capability, 5))
    clock.seconds[INTEGERS] = seconds
    monkeypatch.setenv(INTEGER_VARIABLE, setting)
    monkeypatch.setenv(TIMING_VARIABLE, timing)
    for rows, expected in ((65, chosen), (64, False)):
        inputs = SimpleNamespace(is_cuda=True, shape=(rows, 64), device=GPU, dtype=torch.bfloat16)
        assert Int8.multiplies_in_integers(inputs) == expected
    assert (Int4.choose_kernel(MANY, GPU, torch.bfloat16).name == INTEGERS) == chosen


@pytest.mark.parametrize(("capability", "for_many"), [((7, 5), "unpacking"), ((8, 0), "Triton")])
def test_the_rule_gives_many_rows_to_triton_only_with_tensor_cores(gpu, capability, for_many, monkeypatch):
    gpu(capability)
    monkeypatch.setenv(TIMING_VARIABLE, "0")
    assert [Int4.choose_kernel(rows, GPU, torch.float16).name for rows in (FEW, MANY)] == ["Triton", for_many]


def test_windows_without_triton_says_so(gpu):
    gpu((8, 9), triton=False, platform="win32")
    choices = [Int4.choose_kernel(MANY, GPU, torch.bfloat16), sparse.choose_sparse_kernel(GPU, torch.bfloat16)]
    assert [choice.name for choice in choices] == ["unpacking", "gathering tiles"]
    assert all("Triton is not installed, as torch for Windows" in choice.reason for choice in choices)


@pytest.mark.parametrize(
    ("major", "seconds", "grouped"), [(8, 0.1, False), (9, 0.1, True), (10, 0.1, True), (12, 0.1, False), (9, 3, False)]
)
def test_experts_are_grouped_on_capability_9_and_10_if_that_is_faster(clock, gpu, major, seconds, grouped):
    gpu((major, 0))
    clock.seconds["grouped matmul"] = seconds
    assert experts.has_grouped_matmul(SimpleNamespace(is_cuda=True, device=GPU, dtype=torch.bfloat16)) == grouped


@pytest.mark.parametrize(
    ("capability", "seconds", "triton"), [((8, 0), 0.1, True), ((8, 0), 3, False), ((7, 5), 0.1, False)]
)
def test_sparse_attention_runs_the_chosen_kernel(clock, gpu, capability, seconds, triton, monkeypatch):
    gpu(capability)
    clock.seconds["Triton"] = seconds
    monkeypatch.setattr(sparse, "_triton", lambda *_: "Triton")
    monkeypatch.setattr(sparse.tiled, "attend_groups", lambda *_: ["tiled"])
    states = SimpleNamespace(is_cuda=True, device=GPU, dtype=torch.bfloat16, shape=(9, 64))
    assert next(sparse.attend_selected([(states, states, states, None)], 1.0)) == ("Triton" if triton else "tiled")


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_the_experts_trial_runs_both_ways_and_leaves_the_random_state(mode, monkeypatch):
    calls, grouped_linear = [], experts._grouped_linear
    monkeypatch.setattr(experts, "_grouped_obstacle", lambda *_: None)
    monkeypatch.setattr(experts, "_grouped_linear", lambda *a, **k: calls.append(1) or grouped_linear(*a, **k))
    state = torch.get_rng_state()
    with mode():
        assert experts.choose_experts_kernel(CPU, torch.bfloat16).kernel is True
    assert len(calls) == 3
    assert torch.equal(state, torch.get_rng_state())


INTERPRETED = """
import torch
from diffusers_unified.long_context import sparse
from diffusers_unified.quantization import formats, kernels
cpu = torch.device("cpu")
sparse.triton_obstacle, torch.cuda.get_device_capability = lambda *_: None, lambda _: (8, 0)
on_a_gpu = kernels._fused_candidates
kernels.triton_obstacle = sparse.triton_obstacle
kernels._fused_candidates = lambda bits, _, dtype: on_a_gpu(bits, torch.device("cuda"), dtype)
choices = [format.choose_kernel(min(kernels.ROW_RANGES), cpu, torch.float16) for format in (formats.Int8, formats.Int4)]
print(*(choice.name for choice in [*choices, sparse.choose_sparse_kernel(cpu, torch.float16)]))
"""


@pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")
def test_the_triton_kernels_pass_their_self_tests_under_the_interpreter():
    assert tiny.run_python("-c", INTERPRETED, env=os.environ | {"TRITON_INTERPRET": "1"}).split() == ["Triton"] * 3


@needs_vector_code
@pytest.mark.parametrize("format", [Int8(64, 64), Int4(64, 64, 64)], ids=repr)
def test_a_cpu_follows_its_timing_only_when_asked(clock, format, monkeypatch):
    parts, inputs = format.pack(torch.randn(64, 64)), torch.randn(2, 64).bfloat16()
    clock.seconds["unpacking"] = 0.1
    assert format.choose_kernel(FEW, CPU, torch.bfloat16).name.startswith("torch's kernel")
    forget_choices()
    monkeypatch.setenv(TIMING_VARIABLE, "1")
    assert torch.equal(format.multiply(inputs, parts), format.multiply_unpacked(inputs, parts))
    assert format.choose_kernel(FEW, CPU, torch.bfloat16).name == "unpacking"


@needs_vector_code
@no_official_prompt
def test_plan_and_check_say_what_was_chosen_and_why(clock, tmp_path, capsys):
    clock.seconds["unpacking"] = 0.1
    tiny.load(tiny.HUNYUAN, quantization_config="int4").save_pretrained(tmp_path)
    for command in (["plan"], ["check", "--size", "32x32", "--steps", "1"]):
        assert main([*command, str(tmp_path), "--dtype", "bfloat16", "--max-memory", "cpu=1GB"]) == 0
        printed = capsys.readouterr().out
        assert "int4 matmul of up to 16 rows: torch's kernel" in printed
        assert "int4 matmul of over 64 rows: unpacking (by fixed rule" in printed
        assert f"unpacking 100 ms; {TIMING_VARIABLE}=1 takes the faster one" in printed
        assert "experts: one expert at a time (quantised experts cannot be grouped)" in printed
        assert "a few tokens: torch (text is decoded several times more slowly" in printed


def test_a_plan_for_an_absent_gpu_chooses_nothing_and_names_the_hosts_cap(clock, capsys, monkeypatch):
    monkeypatch.setattr(budget, "sys", SimpleNamespace(platform="win32"))
    command = ["plan", str(tiny.CHECKPOINTS / tiny.HUNYUAN), "--quantize", "int8", "--max-memory", "63=300KB,cpu=1MB"]
    assert main([*command, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    expected = {"operation": "int8 matmul of up to 16 rows", "kernel": None, "seconds": {}}
    assert report["kernels"][0] == expected | {"reason": "cuda:63 is not here to be timed"}
    assert not clock.timed
    assert main(command) == 0
    assert "40% of the free memory, because Windows" in capsys.readouterr().out


@pytest.mark.parametrize(("dtype", "rows"), [(torch.float32, 2), (torch.bfloat16, 100), (torch.bfloat16, 2)])
def test_a_first_choice_can_be_made_while_compiling(dtype, rows):
    format = Int4(64, 64, 64)
    parts, inputs = format.pack(torch.randn(64, 64)), torch.randn(rows, 64, dtype=dtype)
    torch.compiler.reset()
    unpacks = (dtype, rows) != (torch.bfloat16, 2)
    compiled = torch.compile(lambda inputs: format.multiply(inputs, parts), backend="eager", fullgraph=unpacks)
    torch.testing.assert_close(compiled(inputs), format.multiply(inputs, parts), atol=0.1, rtol=0.02)
