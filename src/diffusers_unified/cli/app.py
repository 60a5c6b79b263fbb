"""Serve a page for generating, editing and chatting in a browser."""

import argparse
import os
import signal
import socket
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

from . import options

_USUAL_PORTS = range(7860, 7960)
_ENDING_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")  # the last two come when the terminal is closed


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    options.add_loading_options(parser)
    add("--lora-folder", metavar="FOLDER", help="offer the adapters in it too")
    add("--prefix-cache", default="2GiB", metavar="SIZE", help="host memory for chats' earlier turns (default: 2GiB)")
    add("--host", default="127.0.0.1", help="address to listen on; there is no login (default: %(default)s)")
    add("--port", type=options.port, metavar="N", help=f"default: the first free one from {_USUAL_PORTS[0]}")


def run(arguments: argparse.Namespace) -> None:
    if find_spec("gradio") is None:
        raise ValueError('The page needs Gradio. In the project\'s folder, run: pip install ".[app]"')
    from ..memory.budget import parse_bytes
    from .webui.picker import list_choices

    cache_bytes = parse_bytes(arguments.prefix_cache)
    choices = list_choices(arguments.lora, arguments.lora_folder)
    _free_port(arguments.host, arguments.port)  # before a load that can take hours
    pipeline = options.load_pipeline(arguments)
    temporary = tempfile.TemporaryDirectory(prefix="diffusers-unified-", ignore_cleanup_errors=True)
    with ExitStack() as at_the_end, _caught_signals() as signals, temporary as folder:
        _set_environment(os.path.join(folder, "gradio"), arguments.host)
        from .webui.server import serve
        from .webui.studio import Backend

        backend = Backend(pipeline, choices, arguments.model, arguments.quantize, Path(folder), cache_bytes)
        at_the_end.callback(backend.queue.close)  # a layer can take minutes, so the images are deleted before this wait
        with serve(backend, arguments.host, _free_port(arguments.host, arguments.port)) as url:
            print(url, flush=True)
            _wait_for(signals)
    raise KeyboardInterrupt  # for the exit status of Ctrl-C


@contextmanager
def _caught_signals() -> Iterator[list[int]]:
    """Those that would end the program are only noted, so that not even a second one cuts the cleaning up short."""
    caught: list[int] = []
    with ExitStack() as restore:
        for number in signal.Signals:
            if number.name in _ENDING_SIGNALS and signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                previous = signal.signal(number, lambda number, _: caught.append(number))
                restore.callback(signal.signal, number, previous)
        yield caught


def _wait_for(signals: list[int]) -> None:
    while not signals:
        time.sleep(0.2)


def _set_environment(folder: str, host: str) -> None:
    """Before Gradio is imported. Its variables could make it serve other files, move the page or never return."""
    settings = {"GRADIO_TEMP_DIR": folder, "GRADIO_ANALYTICS_ENABLED": "False"}
    settings["GRADIO_ANALYTICS_CACHE_FREQUENCY"] = str(10**9)  # or it sums up its 10,000 last events after each one
    ignored = sorted(name for name in os.environ if name.startswith("GRADIO_") and name not in settings)
    if ignored:
        warnings.warn(f"The page takes only the command's options, and ignores {', '.join(ignored)}.", stacklevel=1)
    for name in ignored:
        del os.environ[name]
    os.environ.update(settings)
    # Gradio starts by calling its own address, which a proxy cannot reach. It calls 0.0.0.0 "localhost".
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    os.environ["no_proxy"] = ",".join(filter(None, [exempt, host, "localhost"]))


def _free_port(host: str, wanted: int | None) -> int:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    candidates = [wanted] if wanted else _USUAL_PORTS
    for port in candidates:
        with suppress(OSError, TypeError), socket.create_server((host, port), family=family):
            return port
    raise OSError(
        f"Cannot listen on {host} at port {wanted or _USUAL_PORTS[0]}. Give a --host that is one of this machine's "
        "addresses, and a --port that is free."
    )
