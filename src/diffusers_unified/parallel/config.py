"""How many ranks share each kind of work."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

MODES = ("tensor", "sequence", "guidance", "expert")


@dataclass(frozen=True, kw_only=True)
class ParallelConfig:
    """The degrees multiply to the number of processes, except that `expert` may reuse the ranks of the first two.

    Attributes:
        tensor: Ranks that divide the heads, the feed-forward columns and the experts.
        sequence: Ranks that divide the picture's tokens, and inside attention the heads.
        guidance: Ranks that divide the guidance branches.
        expert: Ranks that divide the experts.
        timeout: The seconds that a rank waits for another before it stops with an error.
    """

    tensor: int = 1
    sequence: int = 1
    guidance: int = 1
    expert: int = 1
    timeout: float = 300.0

    def __post_init__(self) -> None:
        for mode in MODES:
            if type(degree := getattr(self, mode)) is not int or degree < 1:
                raise ValueError(f"The parallel degree `{mode}` is {degree!r}. Give a whole number of at least 1.")
        if not isinstance(self.timeout, Real) or not 0 < self.timeout < math.inf:
            raise ValueError(f"`timeout` is {self.timeout!r}. Give a positive number of seconds.")

    def __str__(self) -> str:
        return ", ".join(f"{mode}={getattr(self, mode)}" for mode in MODES if getattr(self, mode) > 1) or "tensor=1"


def as_parallel_config(given: Any) -> ParallelConfig:
    if isinstance(given, ParallelConfig):
        return given
    if not isinstance(given, Mapping) or not set(given) <= {*MODES, "timeout"}:
        raise TypeError(
            f"`parallel_config` is {given!r}. Give a diffusers_unified.ParallelConfig, or a dict with any of "
            f"{', '.join(MODES)}."
        )
    return ParallelConfig(**given)


def mesh_shape(config: ParallelConfig, processes: int) -> dict[str, int]:
    """The axes from the outermost. Those that talk the most are innermost, where ranks share a machine."""
    without_expert = config.guidance * config.sequence * config.tensor
    reuses_ranks = config.expert in (config.tensor, config.sequence, config.tensor * config.sequence)
    counts = sorted({without_expert * config.expert, *([without_expert] if reuses_ranks else [])})
    if processes not in counts:
        raise ValueError(
            f"Running with {config} takes {' or '.join(map(str, counts))} process(es), but there are {processes}. "
            f"Start the program with `torchrun --nproc-per-node {counts[0]}`, or change the degrees."
        )
    own_axis = processes // without_expert
    return {"guidance": config.guidance, "expert": own_axis, "sequence": config.sequence, "tensor": config.tensor}
