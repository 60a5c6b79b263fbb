"""A training aid: halfway up the network, each picture token must name the shape under it.

Pixel errors alone teach slowly which shape an instruction means. The probes are thrown away after training.
"""

from collections.abc import Collection

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from diffusers_unified import SenseNovaU1Model

from .language import Question
from .scenes import BACKGROUNDS, COLOURS, FORMS, PLACES, RADII, SIDE, Scene, Shape
from .views import View

_CLASSES = [len(COLOURS) + len(BACKGROUNDS), len(FORMS), len(RADII), len(PLACES)]
_NAMED_CLASSES = [len(COLOURS) + 1, len(FORMS) + 1]  # the last of each is for none
_UNLABELLED = -100


class Probes(nn.Module):
    def __init__(self, model: SenseNovaU1Model) -> None:
        super().__init__()
        self.cell, width = model.config.cell_size, model.config.hidden_size
        self.seen, self.drawn = (nn.Linear(width, sum(_CLASSES)) for _ in range(2))
        self.meant = nn.Linear(width, 2 + len(FORMS))
        self.named = nn.Linear(width, sum(_NAMED_CLASSES))
        self.subject = nn.Linear(width, sum(_CLASSES))
        self._outputs: dict[int, Tensor] = {}
        for index, layer in enumerate(model.language_model.model.layers):
            layer.register_forward_hook(lambda _, __, output, index=index: self._outputs.update({index: output}))

    def seen_loss(self, rows: Tensor, views: list[View]) -> Tensor:
        """After a pass over prefixes, whose `rows` hold these images."""
        return self._loss(self.seen, self._outputs[1].index_select(0, rows), views)

    def drawn_loss(self, scenes: list[Scene]) -> Tensor:
        """After a pass that denoises these scenes."""
        return self._loss(self.drawn, self._outputs[2], [View(scene) for scene in scenes])

    def meant_loss(self, edits: list[tuple[View | None, Scene]]) -> Tensor:
        """After the same pass: the form that was under each token, and whether the instruction means that shape."""
        hidden = self._outputs[2]
        labels = torch.full((len(edits), len(hidden) // len(edits), 2), _UNLABELLED)
        for own, (before, after) in zip(labels, edits, strict=True):
            for shape in before.scene.shapes if before else ():
                answer = [int(shape not in after.shapes), FORMS.index(shape.form)]
                own[View(after).cells(shape, self.cell)] = torch.tensor(answer)
        logits = self.meant(nn.functional.rms_norm(hidden, hidden.shape[-1:])).split([2, len(FORMS)], dim=-1)
        meant, form = map(cross_entropy, logits, labels.flatten(0, 1).T)
        return meant + form / 3

    def asked_loss(self, questions: dict[int, Question]) -> Tensor:
        """After a pass over chats: a row that answers first knows the words that pick a shape, and then that shape."""
        if not questions:
            return torch.zeros(())
        rows = torch.tensor(list(questions))
        named = [[_named(words, question.text) for words in (COLOURS, FORMS)] for question in questions.values()]
        subjects = torch.stack([_traits(question.subject) for question in questions.values()])
        words_loss = _classify(self.named, self._outputs[1][rows], torch.tensor(named), _NAMED_CLASSES)
        return words_loss + _classify(self.subject, self._outputs[2][rows], subjects, _CLASSES) / 2

    def _loss(self, probe: nn.Linear, hidden: Tensor, views: list[View]) -> Tensor:
        return _classify(probe, hidden, torch.cat([self._labels(view) for view in views]), _CLASSES)

    def _labels(self, view: View) -> Tensor:
        background = len(COLOURS) + list(BACKGROUNDS).index(view.scene.background)
        labels = torch.tensor([background, *[_UNLABELLED] * 3]).repeat((SIDE // self.cell) ** 2, 1)
        for shape in view.scene.shapes:
            labels[view.cells(shape, self.cell)] = _traits(shape)
        return labels


def _classify(probe: nn.Linear, hidden: Tensor, labels: Tensor, classes: list[int]) -> Tensor:
    logits = probe(nn.functional.rms_norm(hidden, hidden.shape[-1:])).split(classes, dim=-1)
    return sum(map(cross_entropy, logits, labels.T))


def _traits(shape: Shape) -> Tensor:
    traits = ((COLOURS, shape.colour), (FORMS, shape.form), (RADII, shape.size), (PLACES, shape.place))
    return torch.tensor([list(values).index(value) for values, value in traits])


def _named(words: Collection[str], text: str) -> int:
    return next((index for index, word in enumerate(words) if word in text), len(words))
