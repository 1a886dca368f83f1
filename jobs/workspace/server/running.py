"""A server that runs on a thread of this process."""

import os
import secrets
import socket
import threading
import time
from types import TracebackType

import uvicorn

from ....storage.errors import UsageError
from .app import make_app
from .services import Services

_FIRST_PORT, _PORTS = 8642, 50
_SHORTEST_TOKEN = 16


class Server:
    """A running workspace. Leaving a `with` block stops it."""

    def __init__(self, services: Services, port: int | None) -> None:
        self.token = os.environ.get("CTPREP_TOKEN") or secrets.token_hex(24)
        """What a program sends as `Authorization: Bearer TOKEN`."""
        if len(self.token) < _SHORTEST_TOKEN or not (self.token.isascii() and self.token.isalnum()):
            raise UsageError(f"CTPREP_TOKEN must be {_SHORTEST_TOKEN} or more letters and digits. Change or unset it.")
        listener, app = _listening(port), make_app(services, self.token)
        self.port: int = listener.getsockname()[1]
        """Where it listens, on 127.0.0.1."""
        config = uvicorn.Config(app, log_level="error", lifespan="off", ws="none", timeout_graceful_shutdown=2)
        self._services, self._uvicorn = services, uvicorn.Server(config)
        self._thread = threading.Thread(target=self._uvicorn.run, args=([listener],), daemon=True)
        self._thread.start()
        while self._thread.is_alive() and not self._uvicorn.started:
            time.sleep(0.005)

    @property
    def url(self) -> str:
        """The address to open in a browser, with the token."""
        return f"http://127.0.0.1:{self.port}/?token={self.token}"

    def wait(self) -> None:
        """Block until it is stopped."""
        while self._thread.is_alive():
            time.sleep(0.2)

    def stop(self) -> None:
        """Stop answering, cancel any job, and finish measuring what has been saved."""
        self._uvicorn.should_exit = True
        self._thread.join()
        self._services.activity.close()

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self.stop()


def _listening(port: int | None) -> socket.socket:
    """Without a `port`, the first free one of ours."""
    cause = ""
    for tried in range(_FIRST_PORT, _FIRST_PORT + _PORTS) if port is None else [port]:
        try:
            listener = socket.create_server(("127.0.0.1", tried))
        except (OSError, OverflowError) as error:
            cause = f"Port {tried} cannot be used ({getattr(error, 'strerror', None) or error})."
            continue
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
        return listener
    raise UsageError(f"{cause} Choose another --port.")
