"""What the ranks of `tests/ranks.py` run. Most of it also runs in one process, for comparison."""

import contextlib
import io
import os
import sys
import time
from types import SimpleNamespace

import psutil
import torch

from diffusers_unified import HunyuanImage3Pipeline, SenseNovaU1Pipeline, UnifiedPipeline, streaming_stats  # noqa: F401
from diffusers_unified.cli.main import main
from diffusers_unified.layers.model_plan import repeated_blocks
from diffusers_unified.memory.plan import DoesNotFit
from diffusers_unified.pipelines.state import state_of
from tests import cases, tiny, tiny_flux


def _rank():
    return int(os.environ["RANK"])


def _is_last():
    return _rank() == int(os.environ["WORLD_SIZE"]) - 1


def without_vae(pipe):
    """HunyuanImage-3.0's takes most of a call's time, and no rank's part of the model bears on it."""
    if not is_flux(pipe) and hasattr(pipe, "vae"):
        pipe.vae.decode = _as_grey_strips
    return pipe


def _as_grey_strips(latents, tiled=False):
    return SimpleNamespace(sample=(latents / 4).tanh().flatten(1, 2)[:, None].repeat(1, 3, 1, 1))


def is_flux(pipe):
    return not isinstance(pipe, UnifiedPipeline)


def last_block(pipe):
    return repeated_blocks(pipe.transformer)[-1]


def load(name, streamed=False, **options):
    """If `streamed`, in little more than the least memory."""
    if not streamed:
        return tiny.load(name, **options)
    try:
        return tiny.load(name, max_memory={"cpu": 1}, **options)
    except DoesNotFit as error:
        return tiny.load(name, max_memory={"cpu": error.needed + 20_000}, **options)


def check_case(case, degrees):
    folder = tiny.CHECKPOINTS / cases.read(case)[0]["checkpoint"]
    pipe = UnifiedPipeline.from_pretrained(folder, dtype=torch.float32, parallel_config=degrees)
    return (cases.check(case, pipe) if _is_last() else cases.run(case, without_vae(pipe))).token_ids


def draw(name, loading=None, lora=None, step_cache=None, prepare=None, **call):
    """The pictures, the passes through the last layer, and the bytes streamed."""
    pipe = without_vae(load(name, **loading or {}))
    if lora:
        pipe.load_lora_weights(lora)
    if step_cache:
        pipe.enable_step_cache(**step_cache)
    call |= (prepare and prepare(pipe)) or {}
    with tiny.recorded(last_block(pipe)) as passes:
        pictures = (tiny_flux if is_flux(pipe) else tiny).draw(pipe, **call)
    return pictures, len(passes), streaming_stats(pipe).bytes_read


def fuse_qkv(pipe):
    pipe.fuse_qkv_projections()


def fuse_lora(pipe):
    pipe.fuse_lora()
    pipe.unload_lora_weights()


def load_and_unload_ip_adapter(pipe):
    tiny_flux.load_ip_adapter(pipe)
    pipe.unload_ip_adapter()


def compile_blocks(pipe):
    pipe.transformer.compile_repeated_blocks(backend="eager", fullgraph=True)


def unseeded(name, degrees):
    """Each rank has its own global random state."""
    pipe = without_vae(tiny.load(name, parallel_config=degrees))
    pipe.scheduler = pipe.scheduler.from_config(pipe.scheduler.config, stochastic_sampling=True)
    return tiny.ask(pipe, temperature=5.0, top_k=0, top_p=1.0).token_ids, tiny.draw(pipe, generator=None)


def held_and_read(folder, **loading):
    tiny.load(folder, **loading)  # whatever is imported on first use
    before = psutil.Process().io_counters().read_chars
    pipe = tiny.load(folder, **loading)
    read = psutil.Process().io_counters().read_chars - before
    return sum(weight.nbytes for weight in pipe.transformer.parameters()), read


def stop_on_the_last_rank(name, degrees):
    steps = []

    def callback(pipe, step, *_):
        steps.append(step)
        pipe._interrupt = _is_last()

    draw(name, {"parallel_config": degrees}, num_inference_steps=4, callback_on_step_end=callback)
    return steps


def inpaint_with_late_guidance(name, degrees):
    """Only the first rank's callback turns guidance on, with a branch that no rank has prefilled."""

    def callback(pipe, *_):
        if degrees is None or _rank() == 0:
            pipe.guidance_scale = 3.0

    options = {"image": tiny.photo(64, 32), "mask_image": torch.arange(64).expand(32, 64) > 20, "strength": 0.75}
    options |= {"num_inference_steps": 4, "guidance_scale": 1.0, "callback_on_step_end": callback}
    return tiny.draw(tiny.load(name, parallel_config=degrees), **options)


def differ(name, degrees, argument, values):
    return draw(name, {"parallel_config": degrees}, **{argument: values[_rank()]})


def fail_on_the_last_rank(name, degrees, hangs):
    """The error of a rank that survives."""
    pipe = tiny.load(name, parallel_config=degrees)

    def fail(*_):
        time.sleep(3 * hangs)
        os._exit(1)

    if _is_last():
        repeated_blocks(pipe.transformer)[0].register_forward_hook(fail)
    try:
        tiny.draw(pipe)
    except ConnectionError as error:
        return str(error)


def call_method(name, degrees, method, *arguments):
    getattr(tiny.load(name, parallel_config=degrees), method)(*arguments)


def command(folder, *arguments, typed=""):
    """In a folder of the rank's own. Returns the status and the standard output."""
    (own := folder / str(_rank())).mkdir()
    output, sys.stdin = io.StringIO(), io.StringIO(typed if _rank() == 0 else "")
    with contextlib.chdir(own), contextlib.redirect_stdout(output):
        return main(list(map(str, arguments))), output.getvalue()


def generate_tokens(name, loading=None):
    """transformers' `generate`, greedy and then sampled. Each rank has a seed of its own."""
    model = load(name, **loading or {}).transformer
    input_ids = torch.tensor([[5, 6, 7, 8], [9, 10, 11, 12]])
    torch.manual_seed(int(os.environ.get("RANK", 0)))
    return [model.generate(input_ids, max_new_tokens=4, do_sample=samples).tolist() for samples in (False, True)]


def converse(name, degrees=None):
    """Images and answers that share beginnings, and the tokens reused. The last rank forgets everything halfway."""
    pipe = without_vae(load(name, parallel_config=degrees))
    if degrees:
        pipe.enable_prefix_cache()
    cache = state_of(pipe).prefix_cache
    results = []
    for turn, prompt in enumerate(["a red fox", "a red dog", "a red hat", "a red bird"]):
        if cache and turn == 2 and _is_last():
            cache.clear()
        results.append(tiny.draw(pipe, prompt, image=tiny.photo(), num_inference_steps=1, guidance_scale=2))
        results.append(torch.tensor(tiny.ask(pipe, prompt, max_new_tokens=2, do_sample=False).token_ids))
    return results, cache and cache.reused_tokens
