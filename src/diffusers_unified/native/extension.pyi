Machine = tuple[int, int, int]  # the instruction set's place in `instruction_sets()`, the threads, the dtype's encoding
Format = tuple[int, int, int, int, int, int, float]
Addresses = list[int]
Routing = tuple[int, int, int, int, int]
Past = tuple[int, int, int, int, int, int, int]

def instruction_sets() -> tuple[str, ...]: ...
def has_threads() -> bool: ...
def linear(machine: Machine, format: Format, matrix: Addresses, inputs: int, rows: int, outputs: int, /) -> None: ...
def unpack(machine: Machine, format: Format, matrix: Addresses, start: int, stop: int, values: int, /) -> None: ...
def experts(
    machine: Machine,
    formats: tuple[Format, ...],
    gate_is_first: bool,
    experts: list[tuple[int, *tuple[Addresses, ...]]],
    routing: Routing,
    hidden: int,
    mixed: int,
    /,
) -> None: ...
def rms_norm(
    machine: Machine, inputs: int, rows: int, width: int, weight: int, epsilon: float, outputs: int, /
) -> None: ...
def rotary(machine: Machine, heads: int, count: int, width: int, cos: int, sin: int, /) -> None: ...
def attention(machine: Machine, queries: int, group: int, past: Past, scale: float, outputs: int, /) -> None: ...
def attention_layer(
    machine: Machine,
    matrices: list[tuple[Format, Addresses]],
    hidden: int,
    cos: int,
    sin: int,
    past: Past,
    scale: float,
    outputs: int,
    /,
) -> None: ...
