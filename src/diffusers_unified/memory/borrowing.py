"""Some models of other libraries compute with a module's weight without calling the module, and so without its hook.

On the meta device, such a matmul can give uninitialised memory rather than an error. Here it reads the weight.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from .state import PlaceholderParameter
from .store import WeightStore
from .streaming import streaming_of
from .units import Weight

# The functions of torch that need a weight's values. The libraries call others, such as `detach`, for bookkeeping.
_READS_VALUES = {
    *("linear", "bilinear", "matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "addmm", "baddbmm", "einsum"),
    *("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "multi_head_attention_forward"),
    *("embedding", "__getitem__", "index_select", "chunk", "split", "cat", "stack", "expand", "repeat"),
    *("T", "mT", "t", "transpose", "permute", "view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"),
    *("contiguous", "clone", "float", "to", "type", "type_as", "sum", "mean", "norm", "add", "sub", "mul", "div"),
    *("__add__", "__radd__", "__sub__", "__rsub__", "__mul__", "__rmul__", "__truediv__"),
}


class LentParameter(PlaceholderParameter):
    store: WeightStore
    weight: Weight

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., object],
        types: Sequence[type],
        arguments: Sequence[Any] = (),
        options: Mapping[str, object] | None = None,
    ) -> object:
        name = function.__name__
        if name == "__get__":
            name = function.__self__.__name__  # type: ignore[attr-defined]
        if name == "__getitem__" and isinstance(arguments[0], cls):
            row, *rest = arguments[1] if isinstance(arguments[1], tuple) else (arguments[1],)
            if type(row) is int:  # such as the padding token's row of a large table
                return arguments[0].read_row(row)[tuple(rest)]
        if name in _READS_VALUES:
            arguments, options = _with_values(arguments), _with_values(options)
        return nn.Parameter.__torch_function__(function, types, tuple(arguments), options or {})

    def read_row(self, row: int) -> Tensor:
        return self.store.read_rows(self.weight, [range(self.weight.stored.shape[0])[row]])[0]


def _with_values(argument: object) -> Any:
    if isinstance(argument, LentParameter):
        return argument.store.read_whole(argument.weight)
    if type(argument) is list or type(argument) is tuple:
        return type(argument)(map(_with_values, argument))
    if type(argument) is dict:
        return {name: _with_values(value) for name, value in argument.items()}
    return argument


def lend_streamed_weights(model: nn.Module) -> None:
    streaming = streaming_of(model)
    if streaming is None:
        return
    for name, weight in vars(model)["streamed_weights"].items():
        placeholder: Any = model.get_parameter(name)
        if not weight.index:
            placeholder.__class__ = LentParameter
            placeholder.store = streaming.store
            placeholder.weight = weight
