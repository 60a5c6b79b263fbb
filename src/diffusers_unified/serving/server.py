"""Run the HTTP server beside the scheduler.

The model computes in the thread that loaded it, because a rank's device and torch's thread pool belong to a thread.
"""

import asyncio
import socket
import threading
from collections.abc import Callable

import uvicorn

from .app import create_app
from .backend import Backend
from .options import ServerOptions
from .scheduler import Scheduler
from .service import Service

_LAST_ANSWERS_SECONDS = 2


class _HttpServer(uvicorn.Server):
    """When a drain runs out of time, each request gets a 503. uvicorn alone would cut the connections."""

    def __init__(self, config: uvicorn.Config, scheduler: Scheduler, drain_seconds: int | None) -> None:
        super().__init__(config)
        self._scheduler = scheduler
        self._drain_seconds = drain_seconds

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self._drain_seconds is not None:
            asyncio.get_running_loop().call_later(self._drain_seconds, self._scheduler.close)
            self.config.timeout_graceful_shutdown = self._drain_seconds + _LAST_ANSWERS_SECONDS
        await super().shutdown(sockets)


class Server:
    def __init__(self, backend: Backend, options: ServerOptions) -> None:
        self.options = options
        self.scheduler = Scheduler(backend)
        self._service = Service(self.scheduler, options)
        app = create_app(self._service)
        config = uvicorn.Config(app, options.host, options.port, ws="none", lifespan="off", log_config=None)
        self._http = _HttpServer(config, self.scheduler, options.drain_seconds)

    def run(self, on_ready: Callable[[str], object]) -> None:
        """Until it has drained. `on_ready` gets the server's URL."""
        thread = threading.Thread(target=self._serve_http, name="serve-http", daemon=True)
        thread.start()
        try:
            while thread.is_alive() and not self._http.started:
                thread.join(0.01)
            if not self._http.started:
                raise OSError(f"Cannot listen on {self.options.host} at port {self.options.port}. Give another --port.")
            on_ready(self._url())
            self.scheduler.run()
        finally:
            self.drain()
            thread.join(_LAST_ANSWERS_SECONDS)  # after a failure or Ctrl-C, each request has an error to send
            self._service.workers.shutdown(wait=False, cancel_futures=True)

    def drain(self) -> None:
        """Take no more connections, and stop once the accepted requests are answered. A signal handler may call it."""
        self._http.should_exit = True

    def _serve_http(self) -> None:
        try:
            self._http.run()
        finally:
            self.scheduler.close()

    def _url(self) -> str:
        host, port, *_ = self._http.servers[0].sockets[0].getsockname()
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
