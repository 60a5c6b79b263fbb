"""Serve a page for drawing, editing and chatting in a browser."""

import argparse
import os
import signal
import socket
import tempfile
import warnings
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from threading import Event

from . import options

_USUAL_PORTS = range(7860, 7960)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    options.add_loading_options(parser)
    add("--lora-folder", metavar="FOLDER", help="offer the adapters in it too")
    add("--host", default="127.0.0.1", help="address to listen on; there is no login (default: %(default)s)")
    add("--port", type=options.port, metavar="N", help=f"default: the first free one from {_USUAL_PORTS[0]}")


def run(arguments: argparse.Namespace) -> None:
    if find_spec("gradio") is None:
        raise ValueError('The page needs Gradio. In the project\'s folder, run: pip install ".[app]"')
    from .webui.picker import list_choices

    choices = list_choices(arguments.lora, arguments.lora_folder)
    _free_port(arguments.host, arguments.port)  # before a load that can take hours
    pipeline = options.load_pipeline(arguments)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the visitors' images are deleted
    with tempfile.TemporaryDirectory(prefix="diffusers-unified-") as folder:
        _set_environment(folder, arguments.host)
        from .webui.server import serve
        from .webui.studio import Backend

        backend = Backend(pipeline, choices, arguments.model, arguments.quantize, Path(folder))
        port = _free_port(arguments.host, arguments.port)
        with serve(backend, arguments.host, port) as url:
            print(url, flush=True)
            while not Event().wait(1):  # on Windows, Ctrl-C does not end an endless wait
                pass


def _set_environment(folder: str, host: str) -> None:
    """Before Gradio is imported. Its variables could make it serve other files, move the page or never return."""
    settings = {"GRADIO_TEMP_DIR": folder, "GRADIO_ANALYTICS_ENABLED": "False"}  # it serves any file in that folder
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
