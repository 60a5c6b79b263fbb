"""Streaming to a device, with a second set of buffers on the CPU in the place of a GPU."""

import json
from dataclasses import replace

import pytest
import torch

from diffusers_unified import load_streamed
from diffusers_unified.checkpoints.hub import Repository
from diffusers_unified.cli.main import main
from diffusers_unified.engine import admission
from diffusers_unified.layers.experts import Experts
from diffusers_unified.layers.kernel_choice import TIMING_VARIABLE
from diffusers_unified.loading import loader
from diffusers_unified.loading.options import LoadOptions
from diffusers_unified.memory import activation_room, cpu_experts, streaming
from diffusers_unified.memory.budget import CPU, Budget
from diffusers_unified.memory.copy_streams import CopyStream
from diffusers_unified.memory.plan import plan_around, plan_from_budget
from diffusers_unified.memory.speeds import Speeds
from diffusers_unified.memory.streaming import stores_of
from diffusers_unified.tools.plan import describe_plan, read_outline
from tests import tiny
from tests.lora.test_adapters import keyed, random_pairs
from tests.marks import small_images
from tests.models.test_causal_lm import generate, save

pytestmark = [small_images, pytest.mark.filterwarnings("ignore:The quantised weights do not all fit")]
GPU = torch.device("cuda:63")
PROMPT = "a cold bird at night"


class CountingLink(CopyStream):
    copies = 0

    def copy(self, targets, sources, after):
        self.copies += 1
        return super().copy(targets, sources, after)


@pytest.fixture
def fake_device(monkeypatch):
    """Models that are loaded afterwards stream their experts to it. The arguments replace entries of the plan."""

    def fake_device(**entries):
        def plan_weights(units, *_):
            resident = {unit: CPU for unit in units if ".experts." not in unit.module and not unit.auxiliary}
            resident |= {unit: CPU for unit in units if unit.kind.name == "SMALL"}
            plan = plan_around(units, resident, Budget({CPU: 2**30}))
            return replace(plan, **{"device_cache": 0, "host_cache": 2**30, **entries})

        monkeypatch.setattr(loader, "plan_weights", plan_weights)
        monkeypatch.setattr(loader, "choose_cpu_experts", lambda models, plan, forced: bool(forced))
        monkeypatch.setattr(streaming, "copy_stream_to", CountingLink)

    return fake_device


def link_of(subject):
    return stores_of(subject)[0].copy_stream


@pytest.mark.parametrize(
    ("quantization", "caches"),
    [(None, {}), (None, {"host_cache": 60_000, "device_cache": 60_000}), ("int8", {"device_cache": 30_000})],
)
def test_experts_on_the_cpu_give_the_tokens_of_copied_ones(name, quantization, caches, fake_device):
    fake_device(**caches)
    copied, on_cpu = (tiny.load(name, quantization_config=quantization, cpu_experts=choice) for choice in (False, True))
    for prompts in (PROMPT, [PROMPT, "a fox", "a red tree"]):
        assert tiny.ask(on_cpu, prompts).token_ids == tiny.ask(copied, prompts).token_ids
    assert link_of(on_cpu).copies < link_of(copied).copies
    assert torch.equal(tiny.draw(on_cpu, height=64), tiny.draw(copied, height=64))  # many tokens: they are copied


@pytest.mark.parametrize("model_type", ["granitemoe", "gpt_oss"])
def test_a_language_model_multiplies_experts_on_the_cpu_and_fills_the_devices_cache(model_type, fake_device, tmp_path):
    expected = generate(save(tmp_path, model_type))
    for device_cache in (0, 2**30):
        fake_device(device_cache=device_cache)
        model = load_streamed(tmp_path, cpu_experts=True)
        with torch.no_grad():
            model(torch.tensor([[5]]))
        assert link_of(model).copies == (3 if device_cache else 0)  # one expert in each layer
        tiny.assert_same(generate(model), expected)


def test_an_adapted_expert_is_copied_to_its_adapter(fake_device):
    fake_device()
    pipe, on_cpu = tiny.load(tiny.HUNYUAN, cpu_experts=True), []
    pairs = random_pairs(pipe)
    (store,) = stores_of(pipe)
    pipe.load_lora_weights(keyed(pairs))
    for name, module in pipe.transformer.named_modules():
        if ".experts." in name and hasattr(module, "lora_A"):
            module.register_forward_pre_hook(lambda *_: on_cpu.append(store.computes_on_host))
    tiny.ask(pipe, PROMPT)
    assert on_cpu and not any(on_cpu)


def test_the_next_layers_copies_start_before_its_router_has_run(fake_device):
    fake_device()
    pipe, ahead = tiny.load(tiny.HUNYUAN), []
    tiny.draw(pipe, height=64)
    second = [layer for layer in pipe.transformer.modules() if isinstance(layer, Experts)][1]
    lanes = stores_of(pipe)[0]._lanes.values()
    attention = pipe.transformer.model.layers[1].self_attn
    attention.register_forward_pre_hook(lambda *_: ahead.append([unit for lane in lanes for unit in lane.copying]))
    tiny.draw(pipe, height=64)
    assert ahead[-1] == second.store.feed.units[:7]


def test_the_activations_room_holds_experts_only_while_text_is_decoded(fake_device, monkeypatch):
    fake_device(device_cache=30_000, activation_room=90_000)
    pipe, held, other_memory = tiny.load(tiny.HUNYUAN), [], [0]
    (store,) = stores_of(pipe)
    monkeypatch.setattr(activation_room, "free_bytes", lambda _: 120_000 - store.loan_in_use - other_memory[0])

    def loan():
        return max(0, sum(loaded.buffer.size for loaded in store._device.kept.values()) - 30_000)

    pipe.transformer.model.layers[0].register_forward_pre_hook(lambda _, inputs: held.append((len(inputs[0]), loan())))
    tiny.ask(pipe, PROMPT, max_new_tokens=12)
    tiny.draw(pipe)
    assert 60_000 < max(lent for _, lent in held) <= 90_000
    assert [lent for tokens, lent in held if tokens > 8][-2:] == [0, 0]

    other_memory[0] = 50_000
    tiny.ask(pipe, PROMPT, max_new_tokens=12)
    assert 0 < loan() <= 40_000
    monkeypatch.setattr(admission, "free_bytes", activation_room.free_bytes)
    assert admission.activation_room(pipe.transformer, CPU) >= 70_000  # or the next image might be refused
    with torch.no_grad():
        pipe.vae.decode(torch.zeros(1, pipe.vae.config.latent_channels, 2, 2))
    assert loan() == 0 and store.loan_in_use <= 0


def hunyuan_on_a_gpu(**options):
    options = LoadOptions.take_from("float32", None, {GPU: 500_000, "cpu": "1GB"}, options)
    return read_outline(Repository(tiny.CHECKPOINTS / tiny.HUNYUAN), options)


@pytest.mark.parametrize(
    ("cpu_rate", "forced", "expected"), [(4e6, None, True), (1e6, None, False), (1e5, True, True), (4e6, False, False)]
)
def test_the_planner_chooses_by_the_rates_unless_it_is_told(cpu_rate, forced, expected):
    speeds = Speeds(disk=1e9, link=1e6, memory=1e15, operations=1e15, cpu_experts=cpu_rate)
    report = describe_plan(hunyuan_on_a_gpu(cpu_experts=forced), speeds)
    token = report["token"]
    assert report["cpu_experts"] == expected == (token["cpu_bytes"] > 0)
    assert token["seconds"] == pytest.approx(token["link_bytes"] / 1e6 + token["cpu_bytes"] / cpu_rate, rel=1e-3)
    assert report["step"]["cpu_bytes"] == 0


@pytest.mark.parametrize("quantization", [None, "int4"])
def test_loading_measures_the_cpu_on_the_experts_own_format(quantization, monkeypatch):
    outline = hunyuan_on_a_gpu(quantization_config=quantization)
    plan = plan_from_budget(outline.units, Budget({GPU: 300_000}, host=10**9))
    monkeypatch.setattr(cpu_experts, "_MOST_SAMPLES", 2)
    for link_rate, timing, expected in ((1, "", True), (1e15, "", False), (1, "0", False)):
        monkeypatch.setattr(cpu_experts, "measure_link", lambda _, rate=link_rate: rate)
        monkeypatch.setenv(TIMING_VARIABLE, timing)
        assert cpu_experts.choose_cpu_experts(outline.models, plan, None) == expected
    assert all(weight.is_meta for weight in outline.pipeline.transformer.parameters())


def test_the_option_on_the_command_line_and_where_it_cannot_hold(capsys):
    arguments = ["plan", str(tiny.CHECKPOINTS / tiny.HUNYUAN), "--max-memory", "63=300KB,cpu=1GB", "--json"]
    assert main([*arguments, "--cpu-experts"]) == 0
    assert json.loads(capsys.readouterr().out)["token"]["cpu_bytes"] > 0
    with pytest.raises(ValueError, match="the CPU computes"):
        tiny.load(tiny.HUNYUAN, max_memory={"cpu": 400_000}, cpu_experts=False)
    with pytest.raises(TypeError, match="True or False"):
        tiny.load(tiny.HUNYUAN, cpu_experts="yes")
