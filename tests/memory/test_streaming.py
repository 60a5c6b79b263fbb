"""Streamed pipelines."""

import copy
import re
import shutil
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from diffusers import DiffusionPipeline

from diffusers_unified import UnifiedPipeline, streaming_stats
from diffusers_unified.checkpoints.hub import Repository
from diffusers_unified.layers.experts import Experts
from diffusers_unified.loading.options import LoadOptions
from diffusers_unified.memory import budget as budget_module
from diffusers_unified.memory import host_memory
from diffusers_unified.memory.buffers import DIRECT_VARIABLE
from diffusers_unified.memory.expert_feed import ExpertFeed
from diffusers_unified.memory.reading import Reader
from diffusers_unified.memory.store import WeightStore
from diffusers_unified.memory.streaming import stores_of
from diffusers_unified.memory.tier import Tier
from diffusers_unified.pipelines.loading import BUILTIN_MODEL
from diffusers_unified.tools.plan import describe_plan, read_outline
from tests import cases, tiny
from tests.lora.test_adapters import keyed, merged, random_pairs
from tests.marks import no_official_prompt, small_images, thumbnail_vae, whole_vae
from tests.peak_memory import peak_bytes
from tests.ranks import slow
from tests.tiny import ask, assert_same, call, draw, photo

pytestmark = [small_images, thumbnail_vae]


def size_on_disk(name):
    return sum(file.stat().st_size for file in (tiny.CHECKPOINTS / name).glob("*.safetensors"))


def streamed(name, budget=400_000, **options):
    return tiny.load(name, device_map="auto", max_memory={"cpu": budget}, **options)


def minimum(name):
    with pytest.raises(ValueError, match=r"at least \d+ bytes") as caught:
        streamed(name, 1000)
    return int(re.search(r"at least (\d+)", str(caught.value))[1])


def everything(pipe):
    edit = call(pipe, image=photo(), think=True, max_new_tokens=3)
    return edit.images, torch.tensor(edit.token_ids), torch.tensor(ask(pipe, "a cold bird at night").token_ids)


@pytest.fixture
def reads(monkeypatch):
    """The units whose reads are started."""
    started, start = [], WeightStore._start_read

    def spy(store, unit, lane):
        started.append(unit)
        start(store, unit, lane)

    monkeypatch.setattr(WeightStore, "_start_read", spy)
    return started


@pytest.mark.parametrize("fraction", [pytest.param(2, marks=slow), 4])
@pytest.mark.parametrize("case", cases.NAMES)
@whole_vae
def test_conformance_in_a_fraction_of_the_checkpoints_size(case, fraction):
    name = cases.read(case)[0]["checkpoint"]
    budget = size_on_disk(name) // fraction
    pipe = UnifiedPipeline.from_pretrained(
        tiny.CHECKPOINTS / name, dtype="float32", device_map="auto", max_memory={"cpu": budget}
    )
    cases.check(case, pipe)
    assert 0 < streaming_stats(pipe).peak_bytes <= budget


@pytest.mark.parametrize("direct", ["0", "1"])
@pytest.mark.parametrize("dtype", [pytest.param(torch.float32, marks=slow), torch.bfloat16])
def test_results_depend_neither_on_the_budget_nor_on_the_cache(name, dtype, direct, monkeypatch):
    monkeypatch.setenv(DIRECT_VARIABLE, direct)
    expected = draw(tiny.load(name, dtype=dtype))
    for budget in (300_000, 900_000, 2_000_000):
        pipe = streamed(name, budget, dtype=dtype)
        cold = draw(pipe)
        ask(pipe)
        assert torch.equal(draw(pipe), cold)
        assert_same(cold, expected, atol=1e-5 if dtype == torch.float32 else 0.02)


def test_the_stated_minimum_is_exact(name):
    least = minimum(name)
    pipe = streamed(name, least)
    assert_same(everything(pipe), everything(tiny.load(name)))
    assert streaming_stats(pipe).peak_bytes <= least
    with pytest.raises(ValueError, match=f"at least {least} bytes"):
        streamed(name, least - 1)


def test_the_budget_holds_while_loading_and_between_calls(name):
    loaded = []
    assert peak_bytes(lambda: loaded.append(streamed(name))) <= 400_000
    everything(loaded[0])
    models = [part for part in loaded[0].components.values() if isinstance(part, torch.nn.Module)]
    resident = sum(weight.nbytes for model in models for weight in model.parameters() if not weight.is_meta)
    (store,) = stores_of(loaded[0])
    assert resident == store.plan.resident_bytes(torch.device("cpu"))
    assert resident + store._host_pool.allocated <= streaming_stats(loaded[0]).peak_bytes <= 400_000


def test_a_guided_batch_reads_each_weight_once_a_step_and_keeps_a_fixed_share(name, reads):
    pipe, steps = streamed(name, 700_000), []

    def after_step(*_):
        steps.append(Counter(reads))
        reads.clear()

    draw(pipe, ["a fox", "a tree"], height=64, width=128, num_inference_steps=5, callback_on_step_end=after_step)
    assert all(set(step.values()) == {1} for step in steps[1:])
    (store,) = stores_of(pipe)
    kept = set(store._host.kept)
    assert kept
    assert not kept & set(steps[-2]) & set(steps[-1])


@pytest.mark.parametrize("guesses", [False, True])
def test_a_decoded_token_reads_only_its_routed_experts_and_a_guess_a_layer(name, guesses, reads, monkeypatch):
    if not guesses:
        monkeypatch.setattr(ExpertFeed, "guess", lambda *_: ())
    pipe, passes = streamed(name, minimum(name) + 150_000), []
    pipe.transformer.register_forward_pre_hook(lambda *_: passes.append((len(reads), set())))
    for path, layer in pipe.transformer.named_modules(prefix="transformer"):
        if isinstance(layer, Experts):
            layer.register_forward_pre_hook(
                lambda _, a, path=path: passes[-1][1].update(f"{path}.{e}" for e in a[1].flatten().tolist())
            )
    ask(pipe, "a cold bird at night", max_new_tokens=4)
    ends = [start for start, _ in passes[2:]] + [len(reads)]
    for (start, routed), end in zip(passes[1:], ends, strict=True):
        experts = [unit.module for unit in reads[start:end] if ".experts." in unit.module]
        assert 0 < len(experts) == len(set(experts))
        assert len(set(experts) - routed) <= (2 if guesses else 0)


@pytest.mark.filterwarnings("ignore:The quantised weights do not all fit")
@pytest.mark.parametrize("quantization", [None, "int8"])
def test_experts_together_have_the_tensors_of_their_state_dict(quantization, tmp_path):
    layer, options = "model.layers.1.mlp.experts", {"quantization_config": quantization}
    whole = tiny.load(tiny.HUNYUAN, **options).transformer.get_submodule(layer)
    device_map = {"": "cpu", layer: "disk", f"{layer}.2": "cpu"}
    pipe = tiny.load(tiny.HUNYUAN, device_map=device_map, offload_folder=tmp_path, **options)
    for experts in (whole, pipe.transformer.get_submodule(layer)):
        given = []
        for group in experts.store.fetch_together(experts, [3, 2, 0]):
            for index, tensors in group:
                torch.testing.assert_close(list(tensors), list(whole[index].state_dict().values()), rtol=0, atol=0)
                given.append(index)
        assert sorted(given) == [0, 2, 3]


def test_sensenova_holds_one_pathway_at_a_time():
    pipe = streamed("sensenova-u1-dense", 700_000)
    (store,) = stores_of(pipe)

    def share_of_text():
        return sum(unit.nbytes for unit in store._host.kept if unit.stage == "text") / store.plan.host_cache

    ask(pipe)
    assert share_of_text() > 0.7
    draw(pipe)
    assert share_of_text() < 0.1


def test_the_vae_and_the_tower_are_not_kept():
    pipe = streamed(tiny.HUNYUAN, 3_000_000)
    everything(pipe)
    assert pipe.hf_device_map["vae"] == pipe.hf_device_map["image_encoder"] == "disk"
    assert all(unit.module.startswith("transformer") for store in stores_of(pipe) for unit in store._host.kept)


def test_the_counters(name, monkeypatch):
    assert streaming_stats(tiny.load(name)).bytes_read == 0
    pipe, sizes, read = streamed(name, 700_000), [], Reader._read
    monkeypatch.setattr(Reader, "_read", lambda *arguments: sizes.append(arguments[3]) or read(*arguments))
    ask(pipe, "a cold bird at night")
    stores_of(pipe)[0]._threads.shutdown()
    stats = streaming_stats(pipe)
    assert stats.bytes_read == sum(sizes)
    assert min(stats.hits, stats.misses, stats.seconds_waiting) > 0


def test_an_explicit_map(name):
    layers = "model.layers" if name == tiny.HUNYUAN else "language_model.model.layers"
    pipe = tiny.load(name, device_map={"": "cpu", f"{layers}.0": "disk", f"{layers}.1.mlp.experts.2": "disk"})
    assert_same(everything(pipe), everything(tiny.load(name)))
    on_disk = [module for module, place in pipe.transformer.hf_device_map.items() if place == "disk"]
    assert all(module.startswith((f"{layers}.0", f"{layers}.1.mlp.experts.2")) for module in on_disk)
    assert pipe.hf_device_map[f"transformer.{layers}.1.mlp.experts.2"] == "disk"
    assert streaming_stats(pipe).hits == 0 < streaming_stats(pipe).misses
    assert tiny.load(name, device_map=pipe.hf_device_map).hf_device_map == pipe.hf_device_map


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device_map": {"": "cpu", "layers.9": "disk"}}, r"1 name\(s\) of no module.*layers.9"),
        ({"device_map": {"transformer.lm_head": "disk"}}, "without a place"),
        ({"max_memory": {"cpu": "lots"}}, "24GiB"),
        ({"max_memory": "1GB"}, "dict"),
        ({"max_memory": {"gpu": "1GB"}}, "not a device"),
        ({"max_memory": {63: "1GB"}}, "cannot be used"),
    ],
)
def test_bad_placements(name, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tiny.load(name, **options)


def test_auto_goes_by_free_memory_and_leaves_room_for_activations(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)
    assert UnifiedPipeline.from_pretrained(device_map="auto").hf_device_map == {"": "cpu"}
    monkeypatch.setattr(budget_module, "free_bytes", lambda _: 12_000_000)
    with pytest.warns(UserWarning, match="left for activations"):
        pipe = UnifiedPipeline.from_pretrained(device_map="auto")
    assert "disk" in pipe.hf_device_map.values()
    with pytest.warns(UserWarning, match="left for activations"):
        planned = describe_plan(read_outline(Repository(BUILTIN_MODEL), LoadOptions()))
    assert planned["device_map"] == pipe.hf_device_map


def test_a_model_that_is_too_large_to_load_whole_says_how_to_run_it(name, monkeypatch):
    monkeypatch.setattr("diffusers_unified.loading.loader.free_bytes", lambda _: 1000)
    with pytest.raises(ValueError, match=r"need .* MiB.*device_map='auto'"):
        tiny.load(name)


@no_official_prompt
def test_saving_a_streamed_pipeline_and_streaming_it_through_the_standard_loader(name, tmp_path):
    streamed(name).save_pretrained(tmp_path / "saved")
    pipe = DiffusionPipeline.from_pretrained(tmp_path / "saved", max_memory={"cpu": "600KB"})
    assert_same(everything(pipe), everything(tiny.load(name)))
    assert 0 < streaming_stats(pipe).peak_bytes <= 600_000
    with pytest.raises(ValueError, match="streams its weights from"):
        pipe.save_pretrained(tmp_path / "saved")
    with pytest.raises(ValueError, match="at least"):
        DiffusionPipeline.from_pretrained(tmp_path / "saved", max_memory={"cpu": 1000})


def test_what_needs_all_weights_is_refused(name, tmp_path):
    pipe = streamed(name)
    assert pipe.to("cpu").device == torch.device("cpu")
    for action in (
        lambda: pipe.to(torch.float16),
        pipe.transformer.half,
        pipe.transformer.state_dict,
        lambda: pipe.transformer.save_pretrained(tmp_path),
        lambda: copy.deepcopy(pipe.transformer),
        lambda: pipe.enable_model_cpu_offload(device="cpu"),
        lambda: pipe.enable_sequential_cpu_offload(device="cpu"),
        lambda: pipe.enable_group_offload(torch.device("cpu")),
    ):
        with pytest.raises(ValueError, match="stream"):
            action()
    assert_same(draw(pipe), draw(tiny.load(name)))


def test_adapters_stay_resident_beside_streamed_weights(name):
    pipe = streamed(name)
    plain, pairs = draw(pipe), random_pairs(pipe)
    pipe.load_lora_weights(keyed(pairs))
    assert_same(draw(pipe), merged(name, (pairs, 1)))
    pipe.unload_lora_weights()
    assert torch.equal(draw(pipe), plain)


def test_no_tensor_is_made_on_the_default_device(name):
    with torch.device("meta"):
        images = draw(streamed(name), image=photo())
    assert_same(images, draw(tiny.load(name), image=photo()))


def test_a_first_call_in_inference_mode(name):
    pipe = streamed(name)
    with torch.inference_mode():
        first = draw(pipe)
    assert torch.equal(draw(pipe), first)


@pytest.mark.parametrize("damage", ["truncate", "delete", "make unreadable", "overwrite"])
def test_a_shard_that_is_lost_in_mid_run(folder, name, damage):
    pipe = streamed(folder, 200_000)
    (store,) = stores_of(pipe)
    shard = (
        next(
            unit
            for unit in store.plan.streamed
            if ".1.mlp" in unit.module and unit.stage != "text" and "experts" in unit.module
        )
        .weights[0]
        .stored.file
    )

    def lose(*_):
        shard.unlink()
        if damage == "truncate":
            shard.write_bytes((tiny.CHECKPOINTS / name / shard.name).read_bytes()[:9000])
        elif damage == "overwrite":
            original = (tiny.CHECKPOINTS / name / shard.name).read_bytes()
            shard.write_bytes(original[:9000] + original[:8999:-1])
        elif damage == "make unreadable":
            shard.mkdir()  # file modes do not stop root

    with pytest.raises(OSError, match=shard.name):
        draw(pipe, callback_on_step_end=lose)
    shutil.rmtree(shard, ignore_errors=True)
    shutil.copy(tiny.CHECKPOINTS / name / shard.name, shard)
    assert torch.equal(draw(pipe), draw(streamed(name, 200_000)))


@pytest.mark.parametrize(
    ("owner", "method"),
    [(WeightStore, "_bring"), (WeightStore, "_start_read"), (Tier, "_push"), (torch.nn.functional, "linear")],
)
def test_control_c_at_any_point(name, owner, method, monkeypatch):
    pipe, original, fuse = streamed(name), getattr(owner, method), [0]

    def interrupted(*arguments):
        result = original(*arguments)
        fuse[0] -= 1
        if fuse[0] == 0:
            raise KeyboardInterrupt
        return result

    expected = draw(pipe)
    monkeypatch.setattr(owner, method, interrupted)
    for calls in (1, 4, 9):
        stores_of(pipe)[0].reset()
        fuse[0] = calls
        with pytest.raises(KeyboardInterrupt):
            draw(pipe)
        assert torch.equal(draw(pipe), expected)
    assert streaming_stats(pipe).peak_bytes <= 400_000


def test_deleting_the_pipeline_ends_its_threads_at_once(name):
    def readers():
        return {thread for thread in threading.enumerate() if thread.name.startswith("diffusers-unified")}

    before, files = readers(), tiny.open_files()
    pipe = streamed(name)
    draw(pipe)
    (store,), own = stores_of(pipe), readers() - before
    assert own
    del pipe
    assert not own & readers()
    assert store._host_pool.allocated == len(store._host.kept) == 0
    assert tiny.open_files() == files


def test_two_threads_on_one_pipeline(name):
    pipe = streamed(name)
    jobs = [
        lambda: draw(pipe, "a fox"),
        lambda: torch.tensor(ask(pipe).token_ids),
        lambda: draw(pipe, "a dog", width=32),
    ]
    expected = [job() for job in jobs]
    with ThreadPoolExecutor(2) as threads:
        assert_same(list(threads.map(lambda job: job(), jobs * 2)), expected * 2, atol=0)


def test_control_c_leaves_no_piece_of_a_weight_behind():
    def control_c(*_):
        raise KeyboardInterrupt

    pipe = streamed(tiny.HUNYUAN, 1_150_000)
    handle = pipe.transformer.lm_head.register_forward_hook(control_c, prepend=True)
    with pytest.raises(KeyboardInterrupt):
        ask(pipe)
    handle.remove()
    options = {"height": None, "width": None, "num_inference_steps": 1}
    assert_same(
        draw(pipe, "a red tree in the rain.", **options),
        draw(tiny.load(tiny.HUNYUAN), "a red tree in the rain.", **options),
    )


def test_weights_of_many_sizes_pass_through_the_same_buffers(monkeypatch):
    pipe, made, make = streamed("sensenova-u1-dense", 300_000), [], host_memory.host_bytes
    monkeypatch.setattr(host_memory, "host_bytes", lambda size: made.append(size) or make(size))
    ask(pipe, "a cold bird at night")
    made.clear()
    ask(pipe, "a cold bird at night")
    assert len(made) < 5 < streaming_stats(pipe).misses / 20
