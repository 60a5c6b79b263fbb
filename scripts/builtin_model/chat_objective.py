"""The losses of a batch of conversations.

An answer opens with a thought, usually empty, which later turns no longer see. So a conversation is a tree: its trunk
is the history, and each answer to learn is a branch. One pass then teaches every answer exactly as it is generated.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

from diffusers_unified import SenseNovaU1Model
from diffusers_unified.engine.conversation import parse_prompts
from diffusers_unified.engine.prefix import BatchBuilder, ImageTokens, Item, Prefix
from diffusers_unified.engine.text_codec import TextCodec
from diffusers_unified.layers.forward_batch import ForwardBatch, Stage
from diffusers_unified.pipelines.sensenova_u1.template import SenseNovaU1Template

from . import language
from .chats import Exchange
from .language import Question
from .probes import Probes
from .views import embed_views

_FOCUSED_LAYERS = (2, 3)  # by which image tokens know their shape


@dataclass
class Tree:
    """`times` and `branches` have an entry for each token, and a row is a token's index."""

    items: list[Item] = field(default_factory=list)
    times: list[int] = field(default_factory=list)
    branches: list[int] = field(default_factory=list)  # 0 is the trunk
    image_rows: list[Tensor] = field(default_factory=list)
    targets: dict[int, int] = field(default_factory=dict)  # the token that a row must predict
    subjects: dict[int, Tensor] = field(default_factory=dict)  # the image rows that a row must look at
    questions: dict[int, Question] = field(default_factory=dict)  # about one shape, by the rows that answer them
    trunk_length: int = 0  # in items

    def extend_trunk(self, whole_trunk: list[Item]) -> None:
        self._append(whole_trunk[self.trunk_length :], branch=0)
        self.trunk_length = len(whole_trunk)

    def add_branch(self, items: list[Item]) -> None:
        self._append(items, branch=len(self.times))

    def _append(self, items: list[Item], branch: int) -> None:
        for index, item in enumerate(items):
            count = 1
            if isinstance(item, ImageTokens):
                count = len(item.embeddings)
                self.image_rows.append(len(self.times) + torch.arange(count))
            self.times += [self.trunk_length + index] * count
            self.branches += [branch] * count
        self.items += items

    def mask(self) -> Tensor:
        times, branches = torch.tensor(self.times), torch.tensor(self.branches)
        same_branch = (branches[:, None] == branches) & (times[:, None] >= times)
        earlier_trunk = (branches == 0).expand(len(times), -1).tril()
        return same_branch | earlier_trunk


def lay_out(chat: list[Exchange], codec: TextCodec, images: Iterator[ImageTokens], cell: int) -> Tree:
    tree, history, shown = Tree(), [], []

    def teach(exchange: Exchange, is_kept: bool) -> None:
        (conversation,), _ = parse_prompts([*history, exchange.messages()[0]], len(shown))
        prompt = SenseNovaU1Template(codec, shown, system="", think=exchange.think).answer_prompt(conversation).items
        fork = len(prompt) if exchange.think else _last_index(prompt, codec.control("<think>"))
        if not is_kept:  # the branch begins with the question's text
            text = codec.encode([exchange.question.text])
            fork = _last_index(prompt, codec.control("<|im_end|>")) - len(text)
        tree.extend_trunk(prompt[: min(fork, len(prompt) - 1)])

        answer = codec.encode(codec.markup(_thought(exchange) + exchange.question.answer + "<|im_end|>"))
        tree.add_branch(prompt[tree.trunk_length :] + answer[:-1])
        rows = range(len(tree.times) - len(answer), len(tree.times))
        tree.targets.update(zip(rows, answer, strict=True))
        if exchange.view and not exchange.think:
            subject = tree.image_rows[-1]
            if exchange.question.subject:
                subject = subject[exchange.view.cells(exchange.question.subject, cell)]
                tree.questions.update(dict.fromkeys(rows[:-1], exchange.question))
            tree.subjects.update(dict.fromkeys(rows[:-1][:4], subject))

    for exchange in chat:
        if exchange.attached:
            shown.append([codec.control("<img>"), next(images), codec.control("</img>")])
        for question in exchange.alternatives:
            teach(replace(exchange, question=question, think=False), is_kept=False)
        teach(exchange, is_kept=True)
        history += exchange.messages()
    return tree


def _last_index(items: list[Item], token: int) -> int:
    return len(items) - 1 - items[::-1].index(token)


def _thought(exchange: Exchange) -> str:
    if not exchange.think:
        return ""
    return f"<think>\n{language.caption(exchange.view.scene) if exchange.view else language.NO_PICTURE}\n</think>\n\n"


class TreeAttention:
    """It also measures how much of one head's attention misses what a question is about.

    The answers' loss alone is slow to teach that, as looking at both shapes already gets half of them right.
    """

    def __init__(self, trees: list[Tree]) -> None:
        self.trees = trees
        self.masks = [tree.mask() for tree in trees]
        self.wanted = [torch.zeros(len(tree.subjects), len(tree.times), dtype=torch.bool) for tree in trees]
        for tree, wanted in zip(trees, self.wanted, strict=True):
            for row, subject in zip(wanted, tree.subjects.values(), strict=True):
                row[subject] = True
        self.misses: list[Tensor] = []

    def __call__(self, layer: int, *heads: Tensor) -> Tensor:
        lengths = [len(tree.times) for tree in self.trees]
        outputs = []
        for index, parts in enumerate(zip(*(part.split(lengths) for part in heads), strict=True)):
            queries, keys, values = (part.transpose(0, 1)[None] for part in parts)
            output = scaled_dot_product_attention(queries, keys, values, self.masks[index], enable_gqa=True)
            outputs.append(output[0].transpose(0, 1))
            if layer in _FOCUSED_LAYERS:
                self._measure(index, queries[0, 0], keys[0, 0])
        return torch.cat(outputs)

    def _measure(self, index: int, queries: Tensor, keys: Tensor) -> None:
        rows = list(self.trees[index].subjects)
        scores = queries[rows] @ keys.T / keys.shape[-1] ** 0.5
        visible = scores.masked_fill(~self.masks[index][rows], -torch.inf).logsumexp(dim=1)
        self.misses.append(visible - scores.masked_fill(~self.wanted[index], -torch.inf).logsumexp(dim=1))


def chat_losses(
    model: SenseNovaU1Model, probes: Probes, codec: TextCodec, chats: list[list[Exchange]]
) -> dict[str, Tensor]:
    views = [exchange.view for chat in chats for exchange in chat if exchange.attached]
    images = iter(embed_views(model, views))
    trees = [lay_out(chat, codec, images, model.config.cell_size) for chat in chats]
    builder = BatchBuilder(model, torch.device("cpu"))
    times, rows, targets, image_rows = [], [], [], []
    questions: dict[int, Question] = {}
    for tree in trees:
        questions |= {len(times) + row: question for row, question in tree.questions.items()}
        builder.append(Prefix(), tree.items)
        rows += [len(times) + row for row in tree.targets]
        targets += tree.targets.values()
        image_rows += [len(times) + image for image in tree.image_rows]
        times += tree.times
    embeddings, positions = builder.inputs()
    positions[:, 0] = torch.tensor(times)

    attention = TreeAttention(trees)
    hidden = model(batch=ForwardBatch(embeddings, positions, attention, Stage.TEXT, torch.tensor(rows)))
    answers = cross_entropy(model.predict_text(hidden), torch.tensor(targets), reduction="sum")
    return {
        "answer": answers / sum(1 + len(exchange.alternatives) for chat in chats for exchange in chat),
        "chat seen": probes.seen_loss(torch.cat(image_rows), views),
        "asked": probes.asked_loss(questions),
        "focus": torch.cat(attention.misses).mean(),
    }
