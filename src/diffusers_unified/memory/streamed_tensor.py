"""Streamed weights under autograd, which must not keep a buffer that is soon refilled."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..layers.matmul import linear


class StreamedTensor(Tensor):
    """A weight in a read buffer. `linear` reads it again in the backward pass; anything else gets a copy."""

    plain: Tensor
    refetch: Callable[[], Tensor]

    @staticmethod
    def of(plain: Tensor, refetch: Callable[[], Tensor]) -> "StreamedTensor":
        streamed = plain.as_subclass(StreamedTensor)
        streamed.plain = plain
        streamed.refetch = refetch
        return streamed

    def transposed(self) -> "StreamedTensor":
        refetch = self.refetch
        return StreamedTensor.of(self.plain.T, lambda: refetch().T)

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., object],
        types: Sequence[type],
        arguments: Sequence[Any] = (),
        options: Mapping[str, object] | None = None,
    ) -> object:
        if function is torch.nn.functional.linear and not options and not isinstance(arguments[0], cls):
            inputs, weight, *bias = arguments
            if isinstance(weight, cls) and torch.is_grad_enabled():
                return linear(inputs, weight, *bias)
        if function.__name__ == "__get__":  # an attribute such as `shape` needs no copy
            value = function(arguments[0].plain)
            if not isinstance(value, Tensor):
                return value
        plain_arguments = [_plain(argument) for argument in arguments]
        plain_options = {name: _plain(option) for name, option in (options or {}).items()}
        return function(*plain_arguments, **plain_options)


def _plain(argument: object) -> object:
    if isinstance(argument, StreamedTensor):
        return argument.plain.clone() if torch.is_grad_enabled() else argument.plain
    if type(argument) is list:
        return [_plain(item) for item in argument]
    if type(argument) is tuple:
        return tuple(_plain(item) for item in argument)
    return argument
