"""The loss and its gradients against the CPU's, and whole runs of the command."""

import pytest
import torch
from accelerate.state import AcceleratorState
from safetensors.torch import load_file

from diffusers_unified.cli.main import main
from tests import tiny
from tests.gpu.checks import TIERS, assert_rows_close, placement
from tests.marks import small_images
from tests.training.test_loss import adapt, gradients, loss_of
from tests.training.test_runs import make_data

pytestmark = [pytest.mark.gpu, small_images]


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("tier", TIERS)
def test_the_loss_and_gradients_equal_the_cpus(name, tier, checkpointing, device):
    original, pipe = tiny.load(name), tiny.load(name, **placement(tier, device))
    original_weights, weights = adapt(original.transformer), adapt(pipe.transformer)
    for weight, source in zip(weights, original_weights, strict=True):
        weight.data.copy_(source.detach())
    if checkpointing:
        pipe.transformer.gradient_checkpointing_enable()
    loss, expected = loss_of(pipe), loss_of(original)
    torch.testing.assert_close(loss.cpu(), expected, rtol=1e-3, atol=0)
    assert_rows_close(gradients(loss, weights), gradients(expected, original_weights), 2e-3)


@pytest.fixture
def fresh_accelerator():
    """accelerate keeps its device and precision for the whole process."""
    AcceleratorState._reset_state(True)
    yield
    AcceleratorState._reset_state(True)


@pytest.mark.parametrize(
    "options",
    ["--dtype float32", "--dtype bfloat16", "--dtype bfloat16 --quantize int4", "--dtype bfloat16 --max-memory 400KB"],
)
def test_the_command_trains_an_adapter_that_loads(name, options, device, tmp_path, fresh_accelerator):
    output = tmp_path / "adapter"
    command = ["train", make_data(tmp_path / "data"), "-o", output, "-m", tiny.CHECKPOINTS / name, "--device", device]
    brief = "--steps 4 --resolution 32 --rank 2 --learning-rate 0.01 --samples 0 --system-prompt Draw."
    assert main([*map(str, command), *brief.split(), *options.split()]) == 0
    assert all(tensor.isfinite().all() for tensor in load_file(output / "adapter_model.safetensors").values())
    pipe = tiny.load(name, device_map=str(device))
    before = tiny.draw(pipe)
    pipe.load_lora_weights(output)
    tiny.assert_different(tiny.draw(pipe), before)
