"""Streamed weights under autograd, which must not keep a buffer that is soon refilled."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..layers.matmul import linear


class StreamedTensor(Tensor):
    """A weight in a read buffer. A linear product reads it again in the backward pass; anything else gets a copy."""

    plain: Tensor
    again: Callable[[], Tensor]

    @staticmethod
    def of(plain: Tensor, again: Callable[[], Tensor]) -> "StreamedTensor":
        borrowed = plain.as_subclass(StreamedTensor)
        borrowed.plain, borrowed.again = plain, again
        return borrowed

    def transposed(self) -> "StreamedTensor":
        again = self.again
        return StreamedTensor.of(self.plain.T, lambda: again().T)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if function is torch.nn.functional.linear and not options and not isinstance(arguments[0], cls):
            inputs, weight, *bias = arguments
            if isinstance(weight, cls) and torch.is_grad_enabled():
                return linear(inputs, weight, *bias)
        if function.__name__ == "__get__" and not isinstance(value := function(arguments[0].plain), Tensor):
            return value
        return function(*_plain(arguments), **{name: _plain(own) for name, own in (options or {}).items()})


def _plain(argument: Any) -> Any:
    if isinstance(argument, StreamedTensor):
        return argument.plain.clone() if torch.is_grad_enabled() else argument.plain
    return type(argument)(map(_plain, argument)) if type(argument) in (list, tuple) else argument
