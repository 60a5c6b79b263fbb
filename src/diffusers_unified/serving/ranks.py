"""Under torchrun, the first rank takes the requests, and tells the others before each step what to compute."""

from dataclasses import dataclass, field

import torch

from ..engine.arguments import collected_warnings
from ..engine.job import Job, run_step
from ..engine.params import GenerationParams
from ..parallel.ranks import Ranks, ranks_of
from .backend import Backend
from .errors import is_out_of_memory


@dataclass(frozen=True)
class Turn:
    """Jobs go by the numbers of their tickets. Those that are not `running` have finished or were cancelled."""

    joining: dict[int, GenerationParams] = field(default_factory=dict)
    running: list[int] = field(default_factory=list)
    stepping: list[int] = field(default_factory=list)
    is_last: bool = False


def announce(ranks: Ranks, turn: Turn) -> dict[int, str]:
    """On the first rank. Returns why other ranks refuse joining jobs, as one with less memory may."""
    ranks.patient.gather_objects(turn)
    return _gather_refusals(ranks, turn, {})


def follow(backend: Backend) -> None:
    """On each other rank, until the first has stopped."""
    ranks = ranks_of(backend.model)
    jobs: dict[int, Job] = {}
    while not (turn := ranks.patient.gather_objects(Turn())[0]).is_last:
        with collected_warnings():  # the first rank gives the same
            _take_turn(backend, ranks, turn, jobs)


def _take_turn(backend: Backend, ranks: Ranks, turn: Turn, jobs: dict[int, Job]) -> None:
    refusals = {}
    for number, params in turn.joining.items():
        try:
            jobs[number] = backend.create_job(params, report=lambda _: None)
        except ValueError as error:
            refusals[number] = str(error)
    running = set(turn.running) - _gather_refusals(ranks, turn, refusals).keys()
    for number in jobs.keys() - running:
        jobs.pop(number).close()
    if any(job.finished for job in jobs.values()):
        raise ConnectionError("A job has ended on this rank but not on the first. Start the server again.")

    stepping = [jobs[number] for number in turn.stepping if number in running]
    run_step(stepping)
    for job in stepping:
        if job.finished:
            try:
                job.result()
            except Exception as error:
                if is_fatal(error, ranks):
                    raise


def _gather_refusals(ranks: Ranks, turn: Turn, local: dict[int, str]) -> dict[int, str]:
    refusals: dict[int, str] = {}
    if turn.joining:
        for of_rank in ranks.control.gather_objects(local):
            refusals |= of_rank
    return refusals


def is_fatal(error: Exception, ranks: Ranks) -> bool:
    """Whether a job's error leaves the server unable to go on."""
    has_peers = ranks.world.size > 1
    if is_out_of_memory(error):
        return has_peers  # they may have had room, and are then waiting in a collective
    if isinstance(error, torch.AcceleratorError):
        return True  # after a device-side assertion, every later kernel fails
    # What a request itself causes is raised on all ranks at the same point.
    return has_peers and isinstance(error, OSError | torch.distributed.DistError)
