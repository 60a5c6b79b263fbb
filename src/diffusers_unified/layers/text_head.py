"""The layer that gives logits."""

from torch import Tensor, nn

from .matmul import linear

NO_TEXT_HEAD = (
    "This model came from a file without the text head, so it generates images but cannot think or answer. Load it "
    "with the head's companion file, or with a `config` that has the head, such as the publisher's repository."
)


class TextHead(nn.Linear):
    output_axis = -1

    def __init__(self, width: int, vocab_size: int) -> None:
        super().__init__(width, vocab_size, bias=False)

    def forward(self, hidden: Tensor, tokens: list[int] | None = None) -> Tensor:
        return linear(hidden, self.weight if tokens is None else self.weight[tokens])


class AbsentTextHead(nn.Module):
    """Takes the place of a head, or of its norm, for which the checkpoint has no weights."""

    def forward(self, hidden: Tensor) -> Tensor:
        raise ValueError(NO_TEXT_HEAD)


def logits_of(head: nn.Module, hidden: Tensor, tokens: list[int] | None) -> Tensor:
    """With `tokens`, only theirs. A head that is streamed, or wrapped by an adapter, has to compute them all."""
    if tokens is None:
        return head(hidden)
    if isinstance(head, TextHead) and not head.weight.is_meta:
        return head(hidden, tokens)
    return head(hidden)[..., tokens]
