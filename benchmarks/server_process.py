"""`diffusers-unified serve` in a process of its own."""

import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager


@contextmanager
def server_process(*flags: object, launcher: Sequence[str] = ()) -> Iterator[tuple[subprocess.Popen, str]]:
    """The process, and its URL up to /v1. `launcher` goes between Python and the package, as torchrun does."""
    with socket.create_server(("127.0.0.1", 0)) as listening:
        port = listening.getsockname()[1]
    command = [sys.executable, *launcher, "-m", "diffusers_unified", "serve", "--port", port, *flags]
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().strip()
            if not url:
                raise RuntimeError(f"The server ended with status {process.wait()}.")
            yield process, url
        finally:
            process.terminate()
