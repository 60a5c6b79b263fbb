"""Calls of every kind in a random order, some of them interrupted, for the test and the benchmark of endurance."""

from types import SimpleNamespace

from diffusers_unified.pipelines.hunyuan_image_3.buckets import list_buckets
from tests import tiny, tiny_flux
from tests.rank_tasks import is_flux


def interrupt(*_):
    raise KeyboardInterrupt


def mixed_calls(pipe, adapter, rng):
    def draw(**options):
        size = {"height": 32 * rng.randint(1, 2), "width": 32 * rng.randint(1, 2)}
        (tiny_flux if is_flux(pipe) else tiny).draw(
            pipe, "a red fox " * rng.randint(1, 4), num_inference_steps=1, **size, **options
        )

    def interrupt_inside_a_layer():
        layers = [module for name, module in pipe.transformer.named_modules() if name.endswith((".self_attn", ".attn"))]
        with rng.choice(layers).register_forward_pre_hook(interrupt):
            draw()

    def switch_adapter():
        pipe.unload_lora_weights() if pipe.get_list_adapters() else pipe.load_lora_weights(adapter)
        draw()

    calls = [
        draw,
        switch_adapter,
        interrupt_inside_a_layer,
        lambda: draw(callback_on_step_end=interrupt),
    ]
    shapes = list_buckets(32, with_later=False)  # at 4:3, even the small HunyuanImage-3.0 would encode 1024 x 768
    unified_calls = [
        lambda: draw(image=tiny.photo(*rng.choice(shapes))),
        lambda: tiny.ask(pipe, max_new_tokens=2),
        lambda: tiny.ask(pipe, streamer=SimpleNamespace(put=interrupt, end=lambda: None)),
    ]
    calls += [] if is_flux(pipe) else unified_calls
    while True:
        yield from rng.sample(calls, len(calls))
