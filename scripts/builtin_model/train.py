"""Train the built-in model on procedural scenes, on a CPU.

cd scripts && python -m builtin_model.train ../src/diffusers_unified/builtin_model
"""

import argparse
import copy
import random
import time
from collections.abc import Callable
from pathlib import Path

import torch
from diffusers import FlowMatchEulerDiscreteScheduler
from torch import Tensor, nn

from diffusers_unified import SenseNovaU1Config, SenseNovaU1Model, SenseNovaU1Pipeline
from diffusers_unified.engine.request import split_words
from diffusers_unified.engine.text_codec import TextCodec

from .chat_objective import chat_losses
from .chats import random_chat
from .examples import corpus, random_scripts, train_tokenizer
from .muon import Muon
from .objective import losses
from .probes import Probes
from .scenes import SIDE

LOSS_WEIGHTS = {
    "image": 8.0,
    "text": 0.3,
    "seen": 0.15,
    "drawn": 0.1,
    "meant": 0.5,
    "answer": 1.0,
    "chat seen": 0.15,
    "asked": 0.2,
    "focus": 0.2,
    "balance": 0.01,
}


def build_model(vocab_size: int) -> SenseNovaU1Model:
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    config = SenseNovaU1Config(
        vocab_size=vocab_size,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        rope_theta_text=1000.0,
        rope_theta_hw=20.0,
        max_position_embeddings=16384,
        **experts,
        **{f"gen_{name}": value for name, value in experts.items()},
        patch_size=4,
        vision_hidden_size=64,
        rope_theta_vision=30.0,
        head_hidden_size=384,
        noise_scale=4.0,
        noise_scale_mode="fixed",
    )
    model = SenseNovaU1Model(config)
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.Conv2d | nn.Embedding):
            module.reset_parameters()
    nn.init.normal_(model.get_input_embeddings().weight, std=0.3)
    # The embedders turn their features by position, so a large bias tells each token where it is. Small weights keep
    # the noise from hiding that at the start.
    for embedder, gain in ((model.vision_model, 1.0), (model.fm_modules.vision_model_mot_gen, 0.05)):
        embedder.embeddings.patch_embedding.weight.data *= gain
        nn.init.normal_(embedder.embeddings.patch_embedding.bias, mean=0.7, std=0.5)
    return model


def build_optimizers(model: SenseNovaU1Model, rate: float) -> list[torch.optim.Optimizer]:
    matrices, gains, rest = [], [], []
    for name, parameter in model.named_parameters():
        if name.endswith(("proj.weight", "proj_mot_gen.weight", "fm_head.0.weight")):
            group = matrices
        else:
            # These bound how sharp attention can be, and must grow for it to tell one image from the one before.
            group = gains if ".q_norm" in name else rest
        if parameter.requires_grad:
            group.append(parameter)
    groups = [{"params": rest, "lr": 0.3 * rate}, {"params": gains, "lr": 3 * rate}]
    return [
        Muon(matrices, lr=rate, weight_decay=0.03),
        torch.optim.AdamW(groups, betas=(0.9, 0.95), weight_decay=0.0, fused=True),
    ]


def freeze_denoising(model: SenseNovaU1Model) -> None:
    """All but its attention, which must follow the other pathway's keys. Versions share the tensors that are frozen."""
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(".mlp_mot_gen" not in name and not name.startswith("fm_modules"))


def watch_routers(model: SenseNovaU1Model) -> list[Tensor]:
    """A list that each router adds its imbalance to."""
    imbalances = []

    def record(_: nn.Module, __: object, logits: Tensor) -> None:
        if len(logits):
            imbalances.append(logits.softmax(dim=-1).mean(dim=0).square().sum() * logits.shape[1] - 1)

    for name, module in model.named_modules():
        if name.endswith(".gate"):
            module.register_forward_hook(record)
    return imbalances


def train(
    model: SenseNovaU1Model, codec: TextCodec, args: argparse.Namespace, after_report: Callable[[], None]
) -> None:
    rng = random.Random(args.seed)
    probes, imbalances = Probes(model), watch_routers(model)
    probe_optimizer = torch.optim.AdamW(probes.parameters(), lr=0.02, weight_decay=0.0)
    optimizers = build_optimizers(model, args.learning_rate)

    def rate(step: int) -> float:
        return min((step + 1) / 50, 1.0, (args.steps - step) / (0.6 * args.steps))

    schedules = [torch.optim.lr_scheduler.LambdaLR(optimizer, rate) for optimizer in optimizers]
    started, recent = time.process_time(), []
    for step in range(1 - args.probe_steps, args.steps + 1):
        parts = losses(model, probes, codec, random_scripts(rng, args.batch_size), rng)
        parts |= chat_losses(model, probes, codec, [random_chat(rng) for _ in range(args.chats)])
        parts["balance"] = torch.stack(imbalances).sum()
        imbalances.clear()
        model.zero_grad()
        probes.zero_grad()
        sum(LOSS_WEIGHTS[name] * loss for name, loss in parts.items()).backward()
        probe_optimizer.step()
        if step < 1:
            continue
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            schedule.step()
        recent.append([loss.item() for loss in parts.values()])
        if step % args.log_every == 0 or step == args.steps:
            means = zip(parts, torch.tensor(recent).mean(dim=0).tolist(), strict=True)
            report = "  ".join(f"{name} {mean:.4f}" for name, mean in means)
            print(f"step {step}  {report}  {time.process_time() - started:.0f} s", flush=True)
            recent.clear()
            after_report()


def export(model: SenseNovaU1Model, codec: TextCodec, prompts: list[str], folder: Path) -> None:
    """Stores the weights in float16, for half the size, and asks for float32, which every CPU is quick at."""
    words = sorted({word for prompt in prompts for word in split_words(prompt)})
    pixel_bounds = ("min_question_pixels", "min_edit_pixels", "max_input_pixels")
    SenseNovaU1Pipeline(
        copy.deepcopy(model).half(),
        codec.tokenizer,
        FlowMatchEulerDiscreteScheduler(shift=3.0),
        num_inference_steps=8,
        guidance_scale=1.0,
        image_size=SIDE,
        interleaved_height=SIDE,
        interleaved_width=SIDE,
        system_prompt="",
        vocabulary=" ".join(words),
        **dict.fromkeys(pixel_bounds, SIDE**2),
    ).save_pretrained(folder)
    config = SenseNovaU1Config.from_pretrained(folder / "transformer")
    config.dtype = torch.float32
    config.save_pretrained(folder / "transformer")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path, help="folder for the saved pipeline")
    parser.add_argument("--steps", type=int, default=6000)
    parser.add_argument("--batch-size", type=int, default=20, help="images to generate in a step")
    parser.add_argument("--chats", type=int, default=6, help="conversations in a step")
    parser.add_argument("--learning-rate", type=float, default=0.01, help="Muon's; the others are in proportion")
    parser.add_argument("--probe-steps", type=int, default=40, help="first steps, in which only the probes learn")
    parser.add_argument("--freeze-denoising", action="store_true", help="keep its experts, embedder and head")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--log-every", type=int, default=100)
    parser.add_argument("--start-from", type=Path, help="an earlier output to train further")
    args = parser.parse_args()

    torch.manual_seed(args.seed)
    torch.set_flush_denormal(True)
    prompts, other_texts = corpus(random.Random(0))
    if args.start_from:
        earlier = SenseNovaU1Pipeline.from_pretrained(args.start_from, dtype=torch.float32)
        codec, model = TextCodec(earlier.tokenizer), earlier.transformer
    else:
        codec = TextCodec(train_tokenizer(prompts + other_texts))
        model = build_model(len(codec.tokenizer))
    if args.freeze_denoising:
        freeze_denoising(model)
    print(f"{model.num_parameters():,} parameters, {len(codec.tokenizer)} tokens")
    train(model, codec, args, after_report=lambda: export(model, codec, prompts, args.output))


if __name__ == "__main__":
    main()
