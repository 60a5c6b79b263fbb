"""A training aid: halfway up the network, each picture token must name the shape under it.

Pixel errors alone teach slowly which shape an instruction means. The probes are thrown away after training.
"""

from functools import cache

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from diffusers_unified import SenseNovaU1Model

from .scenes import BACKGROUNDS, COLOURS, FORMS, PLACES, RADII, SIDE, Scene

_CLASSES = [len(COLOURS) + len(BACKGROUNDS), len(FORMS), len(RADII), len(PLACES)]
_UNLABELLED = -100


class Probes(nn.Module):
    def __init__(self, model: SenseNovaU1Model) -> None:
        super().__init__()
        self.cell, width = model.config.cell_size, model.config.hidden_size
        self.seen, self.drawn = (nn.Linear(width, sum(_CLASSES)) for _ in range(2))
        self.meant = nn.Linear(width, 2 + len(FORMS))
        self._outputs: dict[int, Tensor] = {}
        for index, layer in enumerate(model.language_model.model.layers):
            layer.register_forward_hook(lambda _, __, output, index=index: self._outputs.update({index: output}))

    def seen_loss(self, rows: Tensor, scenes: list[Scene]) -> Tensor:
        """After a pass over prefixes, whose `rows` hold these scenes."""
        return self._loss(self.seen, self._outputs[1].index_select(0, rows), scenes)

    def drawn_loss(self, scenes: list[Scene]) -> Tensor:
        """After a pass that denoises these scenes."""
        return self._loss(self.drawn, self._outputs[2], scenes)

    def meant_loss(self, edits: list[tuple[Scene | None, Scene]]) -> Tensor:
        """After the same pass: the form that was under each token, and whether the instruction means that shape."""
        hidden = self._outputs[2]
        labels = torch.full((len(edits), len(hidden) // len(edits), 2), _UNLABELLED)
        for own, (before, after) in zip(labels, edits, strict=True):
            for shape in before.shapes if before else ():
                answer = [int(shape not in after.shapes), FORMS.index(shape.form)]
                own[_cells_of(shape.place, shape.size, self.cell)] = torch.tensor(answer)
        logits = self.meant(nn.functional.rms_norm(hidden, hidden.shape[-1:])).split([2, len(FORMS)], dim=-1)
        meant, form = map(cross_entropy, logits, labels.flatten(0, 1).T)
        return meant + form / 3

    def _loss(self, probe: nn.Linear, hidden: Tensor, scenes: list[Scene]) -> Tensor:
        logits = probe(nn.functional.rms_norm(hidden, hidden.shape[-1:])).split(_CLASSES, dim=-1)
        labels = torch.cat([self._labels(scene) for scene in scenes]).T
        return sum(map(cross_entropy, logits, labels))

    def _labels(self, scene: Scene) -> Tensor:
        background = len(COLOURS) + list(BACKGROUNDS).index(scene.background)
        labels = torch.tensor([background, *[_UNLABELLED] * 3]).repeat((SIDE // self.cell) ** 2, 1)
        for shape in scene.shapes:
            traits = ((COLOURS, shape.colour), (FORMS, shape.form), (RADII, shape.size), (PLACES, shape.place))
            own = torch.tensor([list(values).index(value) for values, value in traits])
            labels[_cells_of(shape.place, shape.size, self.cell)] = own
        return labels


@cache
def _cells_of(place: str, size: str, cell: int) -> Tensor:
    """The tokens whose centres are in a shape's bounding square."""
    centres = torch.arange(cell // 2, SIDE, cell)
    across, down = ((centres - middle).abs() < RADII[size] for middle in PLACES[place])
    return (down[:, None] & across).flatten()
