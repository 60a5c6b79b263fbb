"""Processes that stay up between tests, because each new one costs seconds of imports."""

import gc
import multiprocessing
import os
import pickle
import socket
import sys
import traceback
import warnings

import pytest
import torch

_PATIENCE = 120
SLOW_TESTS = bool(os.environ.get("SLOW_TESTS"))

forks = pytest.mark.skipif(sys.platform == "win32", reason="the ranks are forked")
slow = pytest.mark.skipif(not SLOW_TESTS, reason="slow: set SLOW_TESTS=1")

_shared = {}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Job:
    """`run(function, ...)` calls it on every rank. The function must be importable: see `tests/rank_tasks.py`."""

    def __init__(self, size):
        # Forked from a server that has done the imports and nothing else: this process may have threads.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["tests.rank_tasks"])
        self.pipes, self.processes, port = [], [], free_port()
        for rank in range(size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, size, port, theirs), daemon=True)
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)

    def outcomes(self, function, *arguments, **options):
        """Each rank's result or exception. Their warnings are given again here, under the test's filters."""
        for pipe in self.pipes:
            pipe.send_bytes(pickle.dumps((function, arguments, options)))
        replies = [self._reply(pipe) for pipe in self.pipes]
        for _, messages in replies:
            for message in messages:
                warnings.warn(message, stacklevel=1)
        return [outcome for outcome, _ in replies]

    def run(self, function, *arguments, **options):
        outcomes = self.outcomes(function, *arguments, **options)
        if errors := [outcome for outcome in outcomes if isinstance(outcome, BaseException)]:
            if len(errors) < len(outcomes) or any(isinstance(error, OSError | EOFError) for error in errors):
                self.close()  # the ranks are out of step
                del _shared[len(self.processes)]
            raise errors[0]
        return outcomes

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()

    @staticmethod
    def _reply(pipe):
        try:
            if not pipe.poll(_PATIENCE):
                return TimeoutError("a rank hangs"), []
            return pickle.loads(pipe.recv_bytes())
        except (EOFError, ConnectionResetError):
            return EOFError("the rank has died"), []


def on_ranks(size, function, *arguments, **options):
    if size not in _shared:
        _shared[size] = Job(size)
    return _shared[size].run(function, *arguments, **options)


def _serve(rank, size, port, pipe):
    """With torchrun's variables: the first pipeline starts torch.distributed from them."""
    gc.freeze()  # or each full collection walks, and so copies, all that was imported before the fork
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.uname().sysname == "Linux" else "lo0"
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    while True:
        try:
            function, arguments, options = pickle.loads(pipe.recv_bytes())
        except EOFError:
            return
        # Recorded, not raised: an error on one rank would leave the others waiting.
        with warnings.catch_warnings(record=True, action="ignore") as caught:
            warnings.filterwarnings("always", category=UserWarning, module="diffusers_unified|tests")
            try:
                outcome = function(*arguments, **options)
            except Exception as error:
                error.add_note(f"On rank {rank}:\n{traceback.format_exc()}")
                outcome = error
        pipe.send_bytes(pickle.dumps((outcome, [str(warning.message) for warning in caught])))
