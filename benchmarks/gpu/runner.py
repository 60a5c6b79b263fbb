"""Run jobs in a worker process, so that one which hangs or spoils the CUDA context costs only its own rows."""

import gc
import logging
import multiprocessing
import pkgutil
import traceback
import warnings
from dataclasses import dataclass, field
from logging.handlers import BufferingHandler
from multiprocessing.connection import Connection

Row = dict[str, str]  # a cell for each column


@dataclass(frozen=True)
class Job:
    section: str
    label: str
    function: str  # "module:name" of a function that yields rows; only the worker imports it
    arguments: tuple
    limit: float  # seconds


@dataclass
class Outcome:
    rows: list[Row] = field(default_factory=list)
    messages: list[str] = field(default_factory=list)  # warnings, and the package's log
    failure: str | None = None


class Worker:
    """A new process takes the place of one whose job has failed."""

    def __init__(self) -> None:
        self._process: multiprocessing.process.BaseProcess | None = None

    def run(self, job: Job, seconds_left: float) -> Outcome:
        if seconds_left <= 0:
            return Outcome(failure="It was not started, as the run's time was used up.")
        if self._process is None:
            self._start()
        limit = min(job.limit, seconds_left)
        try:
            self._connection.send(job)
            if self._connection.poll(limit):
                outcome = self._connection.recv()
            else:
                outcome = Outcome(failure=f"It ran out of time after {limit:.0f} s.")
        except (EOFError, ConnectionError):
            self._process.join(5)
            outcome = Outcome(failure=f"Its process died with exit code {self._process.exitcode}.")
        if outcome.failure:
            self.close(patience=0)
        return outcome

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(far_end,), daemon=True)
        self._process.start()
        far_end.close()

    def close(self, patience: float = 5) -> None:
        """The process has `patience` seconds to end by itself."""
        if self._process is not None:
            self._connection.close()
            self._process.join(patience)
            self._process.kill()
            self._process.join(5)
            self._process = None


def _serve(connection: Connection) -> None:
    log = BufferingHandler(capacity=10_000)
    logger = logging.getLogger("diffusers_unified")
    logger.addHandler(log)
    logger.setLevel(logging.INFO)
    while True:
        try:
            job, outcome = connection.recv(), Outcome()
        except EOFError:
            return
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("ignore", ".*far from the area")
            try:
                for row in pkgutil.resolve_name(job.function)(*job.arguments):
                    outcome.rows.append(row)
            except Exception:
                outcome.failure = traceback.format_exc().rstrip()
        outcome.messages = [record.getMessage() for record in log.buffer] + [str(warning.message) for warning in caught]
        log.flush()
        gc.collect()
        connection.send(outcome)
