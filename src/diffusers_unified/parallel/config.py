"""How many ranks share each kind of work."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real

MODES = ("tensor", "sequence", "guidance", "expert")


@dataclass(frozen=True, kw_only=True)
class ParallelConfig:
    """How a pipeline is sharded between the processes that torchrun starts.

    The degrees multiply to the number of processes, except that `expert` may reuse the ranks of `tensor` and
    `sequence`.

    Args:
        tensor: Ranks that shard the heads, the feed-forward columns and the experts.
        sequence: Ranks that shard the image's tokens, and inside attention the heads.
        guidance: Ranks that share out the guidance branches.
        expert: Ranks that shard the experts.
        timeout: The seconds that a rank waits for another before it stops with an error.

    Examples:
        In a script that is started with `torchrun --nproc-per-node 2`:

        >>> pipe = UnifiedPipeline.from_pretrained(parallel_config=ParallelConfig(sequence=2))
        >>> image = pipe("a red circle").images[0]
    """

    tensor: int = 1
    sequence: int = 1
    guidance: int = 1
    expert: int = 1
    timeout: float = 300.0

    def __post_init__(self) -> None:
        for mode in MODES:
            degree = getattr(self, mode)
            if type(degree) is not int or degree < 1:
                raise ValueError(f"The parallel degree `{mode}` is {degree!r}. Give a whole number of at least 1.")
        if not isinstance(self.timeout, Real) or not 0 < self.timeout < math.inf:
            raise ValueError(f"`timeout` is {self.timeout!r}. Give a positive number of seconds.")

    def __str__(self) -> str:
        degrees = [f"{mode}={getattr(self, mode)}" for mode in MODES if getattr(self, mode) > 1]
        return ", ".join(degrees) if degrees else "tensor=1"


def as_parallel_config(given: object) -> ParallelConfig:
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
    counts = [without_expert * config.expert]
    if reuses_ranks and config.expert > 1:
        counts.insert(0, without_expert)
    if processes not in counts:
        raise ValueError(
            f"Running with {config} takes {' or '.join(map(str, counts))} process(es), but there are {processes}. "
            f"Start the program with `torchrun --nproc-per-node {counts[0]}`, or change the degrees."
        )
    expert_axis = processes // without_expert
    return {"guidance": config.guidance, "expert": expert_axis, "sequence": config.sequence, "tensor": config.tensor}
