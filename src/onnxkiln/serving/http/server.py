"""Listens on a port, and runs the application in this process or in several workers."""

import dataclasses
import logging
import math
import os
import signal
import socket
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import cast

import uvicorn
from starlette.types import ASGIApp
from uvicorn.supervisors import Multiprocess

from onnxkiln.base.cpu import usable_cores
from onnxkiln.base.errors import KilnError
from onnxkiln.base.system import keep_heap_small
from onnxkiln.serving.http.connection import Connection
from onnxkiln.serving.http.layout import check_source
from onnxkiln.serving.http.settings import ServerSettings

_BACKLOG = 2048


def serve(settings: ServerSettings, announce: Callable[[str], None]) -> None:
    """Serve until SIGTERM or SIGINT. `announce` is given the URL."""
    check_source(settings.source, settings.name)
    with (
        _listen(settings.host, settings.port) as listener,
        tempfile.TemporaryDirectory(prefix="onnxkiln-serve-") as scratch,
    ):
        host, port = listener.getsockname()[:2]
        announce(f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}")
        run = _serve_here if settings.workers == 1 else _serve_in_workers
        run(dataclasses.replace(settings, scratch=Path(scratch)), listener)


def _serve_here(settings: ServerSettings, listener: socket.socket) -> None:
    server = uvicorn.Server(_config(settings))
    # uvicorn raises the signal again once it has stopped, which would make that stop a failure.
    signal.signal(signal.SIGTERM, server.handle_exit)
    server.run([listener])


def _serve_in_workers(settings: ServerSettings, listener: socket.socket) -> None:
    threads = settings.load_options.get("threads") or max(1, usable_cores() // settings.workers)
    options = {**settings.load_options, "threads": threads}
    os.environ["PROMETHEUS_MULTIPROC_DIR"] = str(settings.scratch)
    config = _config(dataclasses.replace(settings, load_options=options))
    Multiprocess(config, sockets=[listener]).run()


def _config(settings: ServerSettings) -> uvicorn.Config:
    return uvicorn.Config(
        partial(_start_worker, settings),
        factory=True,
        workers=settings.workers,
        backlog=_BACKLOG,
        lifespan="on",
        http=cast(type[Connection], partial(Connection, settings)),
        ws="none",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=math.ceil(settings.client_timeout),
        timeout_worker_healthcheck=60,
        # Connections have aborted by then. This ends requests that wait for a model to load.
        timeout_graceful_shutdown=math.ceil(settings.shutdown_timeout) + 2,
    )


def _start_worker(settings: ServerSettings) -> ASGIApp:
    from onnxkiln.serving.http.app import create_app  # A supervisor has no use for the runtime.

    keep_heap_small()
    log = logging.getLogger("onnxkiln.serve")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    return create_app(settings)


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise KilnError(
            f"cannot listen on {host} port {port}: {cause}. Choose another --host or --port"
        ) from None
    # Connections inherit this. Without it, each answer's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
