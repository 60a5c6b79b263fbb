"""Estimate a denoising step of the real models on 2, 4 and 8 GPUs. It needs no GPU and no weights.

python -m benchmarks.parallel_estimate

The last rank's part of each model runs on the meta device, where its operations and the bytes that it sends are
counted. A step is taken to be the operations at a fixed rate, then the collectives, with no overlap.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest import mock

import torch
from diffusers import FluxTransformer2DModel
from torch import Tensor, distributed
from torch.utils.flop_counter import FlopCounterMode

from diffusers_unified import HunyuanImage3Config, HunyuanImage3Model, SenseNovaU1Config, SenseNovaU1Model
from diffusers_unified.engine.diffusion_head import DiffusionHead
from diffusers_unified.engine.guidance import Branch
from diffusers_unified.engine.job import Job, Steps, run_step
from diffusers_unified.engine.prediction import Predictor
from diffusers_unified.engine.prefix import Prefix
from diffusers_unified.engine.runner import ModelRunner
from diffusers_unified.engine.step_cache import Moment
from diffusers_unified.layers.experts import Experts
from diffusers_unified.loading.empty import empty_model, set_dtype
from diffusers_unified.models.flux import sharding
from diffusers_unified.parallel.group import Group
from diffusers_unified.parallel.ranks import Ranks
from diffusers_unified.parallel.sharding import shard_unified
from diffusers_unified.pipelines.hunyuan_image_3.diffusion_head import HunyuanImage3Head
from diffusers_unified.pipelines.sensenova_u1.diffusion_head import SenseNovaU1Head

from .small import parse_arguments

PREFIX_TOKENS = 512
Step = Callable[[], object]


@dataclass(frozen=True)
class CountingGroup(Group):
    """Notes the bytes that a rank sends in each collective, with ring algorithms."""

    sent: list[float] = field(default_factory=list)

    def _run(self, collective: Any, *arguments: Any, **_: Any) -> None:
        if collective is distributed.all_reduce:
            self.sent.append(2 * arguments[0].nbytes * (self.size - 1) / self.size)
        elif collective is distributed.all_gather:
            self.sent.append(arguments[1].nbytes * (self.size - 1))
        else:
            _, rows, _, counts = arguments
            self.sent.append(rows.nbytes * (1 - counts[self.rank] / len(rows)))


def unified_step(model: Any, ranks: Ranks, head: DiffusionHead, latents: tuple[int, ...]) -> Step:
    set_dtype(model, torch.bfloat16)
    shard_unified(model, model.model_plan.sharding, ranks).connect(model)
    branches = [Branch.CONDITIONAL, Branch.UNCONDITIONAL]
    prefixes = {branch: [Prefix([0] * PREFIX_TOKENS, PREFIX_TOKENS)] for branch in branches}
    predictor = Predictor(ModelRunner(model, torch.device("meta")), head, prefixes, branches, None)

    class OneStep(Job[Tensor]):
        def run(self) -> Steps[Tensor]:
            return predictor.velocities(torch.empty(1, *latents, device="meta"), Moment(0.5, False), 0.4, branches)

    def step() -> Tensor:
        job = OneStep(model)
        run_step([job])
        return job.result()

    return step


def sensenova(ranks: Ranks) -> tuple[Any, Step]:
    model = empty_model(SenseNovaU1Model, SenseNovaU1Config())
    return model, unified_step(model, ranks, SenseNovaU1Head(model), (3, 2048, 2048))


def hunyuan(ranks: Ranks) -> tuple[Any, Step]:
    model = empty_model(HunyuanImage3Model, HunyuanImage3Config())
    head = HunyuanImage3Head(model, vae=None, guidance_scale=2.5)
    return model, unified_step(model, ranks, head, (model.config.latent_channels, 64, 64))


def flux(ranks: Ranks) -> tuple[Any, Step]:
    model = empty_model(FluxTransformer2DModel, {"guidance_embeds": True})
    set_dtype(model, torch.bfloat16)
    sharding.shard_flux(model, sharding.sharding_plan(model), ranks).connect(model)
    shapes = {"hidden_states": (1, 4096, 64), "img_ids": (4096, 3), "timestep": (1,), "guidance": (1,)}
    shapes |= {"encoder_hidden_states": (1, 512, 4096), "txt_ids": (512, 3), "pooled_projections": (1, 768)}
    inputs = {name: torch.empty(shape, dtype=torch.bfloat16, device="meta") for name, shape in shapes.items()}
    return model, partial(model, **inputs)


def evenly_routed(experts: Experts, hidden: Tensor, chosen: Tensor, _: Tensor) -> Tensor:
    """The meta device has no routing to read, so each expert is given the same number of tokens."""
    pairs = chosen.numel() * len(experts) // HunyuanImage3Config.num_experts
    experts[0](hidden.new_empty(pairs, hidden.shape[1]))
    return torch.empty_like(hidden)


@torch.no_grad()
def count(build: Callable[[Ranks], tuple[Any, Step]], degrees: dict[str, int]) -> tuple[int, int, list[float]]:
    """A rank's bytes of weights, its operations in a step, and the bytes of each of its collectives."""
    sent: list[float] = []
    groups = {mode: CountingGroup(size - 1, size, sent=sent) for mode, size in degrees.items() if mode != "expert"}
    model, step = build(Ranks(**groups, sequence_shards_experts="expert" in degrees))
    with mock.patch.object(Experts, "run_in_turn", evenly_routed), FlopCounterMode(display=False) as counter:
        step()
    return sum(weight.nbytes for weight in model.parameters()), counter.get_total_flops(), sent


def _each(*modes: str) -> list[dict[str, int]]:
    return [dict.fromkeys(modes, ranks) for ranks in (2, 4, 8)]


_GUIDED = [{"guidance": 2}, {"guidance": 2, "sequence": 2}, {"guidance": 2, "sequence": 4}]
MODELS = {
    "SenseNova-U1-8B, 2048 x 2048": (sensenova, [*_GUIDED, *_each("tensor")]),
    "HunyuanImage-3.0, 1024 x 1024": (
        hunyuan,
        [*_each("tensor"), *_each("sequence", "expert"), {"guidance": 2, "tensor": 4}],
    ),
    "FLUX.1, 1024 x 1024": (flux, [*_each("sequence"), *_each("tensor")]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tflops", type=float, default=400, help="that a GPU sustains")
    parser.add_argument("--links", type=float, nargs="+", default=[200, 15], help="GB/s that a GPU sends")
    parser.add_argument("--latency", type=float, default=30, help="microseconds a collective")
    args = parse_arguments(parser)
    links = " | ".join(f"At {link:g} GB/s" for link in args.links)
    for name, (build, layouts) in MODELS.items():
        print(f"\n{name}\n| GPUs | Degrees | Weights, GiB | TFLOP | Sent, GB | Collectives | {links} |")
        alone = None
        for degrees in [{}, *(layouts[-1:] if args.small else layouts)]:
            weights, operations, sent = count(build, degrees)
            alone = alone or operations / args.tflops / 1e12
            fixed = operations / args.tflops / 1e12 + len(sent) * args.latency / 1e6
            gains = " | ".join(f"{alone / (fixed + sum(sent) / link / 1e9):.1f}x" for link in args.links)
            gpus = degrees.get("tensor", 1) * degrees.get("sequence", 1) * degrees.get("guidance", 1)
            label = ",".join(f"{mode}={size}" for mode, size in degrees.items())
            counts = f"{weights / 2**30:.1f} | {operations / 1e12:.1f} | {sum(sent) / 1e9:.2f} | {len(sent)}"
            print(f"| {gpus} | {label} | {counts} | {gains} |", flush=True)


if __name__ == "__main__":
    main()
