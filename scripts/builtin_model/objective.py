"""The losses of a batch of examples: next-token prediction, and the clean picture from a noisy one."""

import random
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

from diffusers_unified import SenseNovaU1Model
from diffusers_unified.engine.prefix import BatchBuilder, ImageTokens, Prefix, count_tokens
from diffusers_unified.engine.text_codec import TextCodec
from diffusers_unified.layers.forward_batch import ForwardBatch, Stage

from .examples import Example, Script, lay_out
from .probes import Probes
from .scenes import Scene, render
from .views import embed_views

CPU = torch.device("cpu")


class PaddedAttention:
    """Differentiable attention for a batch of short sequences: first their prefixes, then their pictures."""

    def __init__(self, lengths: list[int], times: Tensor) -> None:
        self.present = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
        self.slots = self.present.flatten().nonzero()[:, 0]
        padded_times = torch.full(self.present.shape, len(times)).masked_scatter(self.present, times)
        self.mask = (padded_times[:, :, None] >= padded_times[:, None, :])[:, None]
        self.prefixes: dict[int, tuple[Tensor, Tensor]] = {}
        self.drawing = torch.empty(0, dtype=torch.long)  # the sequences that a picture follows

    def over_prefixes(self, layer: int, *heads: Tensor) -> Tensor:
        queries, keys, values = (self._pad(part) for part in heads)
        self.prefixes[layer] = keys, values
        output = scaled_dot_product_attention(queries, keys, values, self.mask, enable_gqa=True)
        return output.transpose(1, 2).flatten(0, 1).index_select(0, self.slots)

    def over_pictures(self, layer: int, *heads: Tensor) -> Tensor:
        queries, *own = (part.unflatten(0, (len(self.drawing), -1)).transpose(1, 2) for part in heads)
        keys, values = (
            torch.cat([prefix.index_select(0, self.drawing), picture], dim=2)
            for prefix, picture in zip(self.prefixes[layer], own, strict=True)
        )
        mask = torch.nn.functional.pad(self.present[self.drawing], (0, queries.shape[2]), value=True)[:, None, None]
        return scaled_dot_product_attention(queries, keys, values, mask, enable_gqa=True).transpose(1, 2).flatten(0, 1)

    def _pad(self, heads: Tensor) -> Tensor:
        padded = heads.new_zeros(self.present.numel(), *heads.shape[1:]).index_copy(0, self.slots, heads)
        return padded.unflatten(0, self.present.shape).transpose(1, 2)


def losses(
    model: SenseNovaU1Model, probes: Probes, codec: TextCodec, scripts: list[Script], rng: random.Random
) -> dict[str, Tensor]:
    examples = _examples(model, codec, scripts, rng)
    work = BatchBuilder(model, CPU)
    for example in examples:
        work.append(Prefix(), example.items)
    embeddings, positions = work.inputs()
    lengths = [prefix.length for prefix in work.prefixes]
    attention = PaddedAttention(lengths, positions[:, 0])

    rows, targets = [], []
    for example, start in zip(examples, accumulate([0, *lengths]), strict=False):
        rows += [start + count_tokens(example.items[:index]) - 1 for index in example.taught]
        targets += [example.items[index] for index in example.taught]
    output_rows = torch.tensor(rows, dtype=torch.long)
    hidden = model(batch=ForwardBatch(embeddings, positions, attention.over_prefixes, Stage.TEXT, output_rows))
    text = cross_entropy(model.predict_text(hidden), torch.tensor(targets, dtype=torch.long), reduction="sum")
    seen = probes.seen_loss(_picture_rows(examples, lengths), [example.seen for example in examples if example.seen])
    image = _image_loss(model, examples, attention)
    drawn = probes.drawn_loss([example.drawn for example in examples if example.drawn])
    meant = probes.meant_loss([(example.seen, example.drawn) for example in examples if example.drawn])
    return {"text": text / max(len(rows), 32), "image": image, "seen": seen, "drawn": drawn, "meant": meant}


def _picture_rows(examples: list[Example], lengths: list[int]) -> Tensor:
    """No sequence has more than one picture, so its index among the items is also its first token's."""
    starts = zip(examples, accumulate([0, *lengths]), strict=False)
    pictures = (
        (start + i, item)
        for example, start in starts
        for i, item in enumerate(example.items)
        if isinstance(item, ImageTokens)
    )
    return torch.cat([start + torch.arange(len(block.embeddings)) for start, block in pictures])


def _examples(model: SenseNovaU1Model, codec: TextCodec, scripts: list[Script], rng: random.Random) -> list[Example]:
    blocks = iter(embed_views(model, [script.seen for script in scripts if script.seen]))
    return [e for script in scripts for e in lay_out(rng, script, codec, next(blocks) if script.seen else None)]


def _image_loss(model: SenseNovaU1Model, examples: list[Example], attention: PaddedAttention) -> Tensor:
    attention.drawing = torch.tensor([index for index, example in enumerate(examples) if example.drawn])
    drawing = [example for example in examples if example.drawn]
    clean = _pixels([example.drawn for example in drawing]) * 2 - 1
    # Mostly at or near pure noise, where only the prompt helps.
    uniform = torch.rand(len(clean))
    time = torch.where(torch.rand(len(clean)) < 0.4, 0.0, 1 - 3 * uniform / (1 + 2 * uniform))
    side = clean.shape[-1] // model.config.cell_size
    noisy = torch.lerp(model.noise_scale(side * side) * torch.randn_like(clean), clean, time[:, None, None, None])

    grids = model.embed_noisy_image(noisy, time)
    offsets = model.grid_offsets(side, side)
    positions = torch.cat([offsets + torch.tensor(model.position(len(example.items), 0)) for example in drawing])
    hidden = model(batch=ForwardBatch(grids.flatten(0, 2), positions, attention.over_pictures, Stage.DENOISING))
    errors = (model.predict_image(hidden.view(grids.shape)) - clean).square().mean(dim=(1, 2, 3))
    # The root keeps pictures that cannot be guessed, such as those with no prompt, from drowning out fine detail.
    return (errors + 1e-3).sqrt().mean()


def _pixels(scenes: list[Scene]) -> Tensor:
    return torch.from_numpy(np.stack([render(scene) for scene in scenes])).permute(0, 3, 1, 2)
