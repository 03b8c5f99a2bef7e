"""Joining a Ray cluster, or starting a private one."""

import logging
import os
import re
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path
from unittest.mock import patch

import ray

from qconvert.errors import QConvertError, first_line

LOCAL, RUNNING = "local", "auto"
_HOST_AND_PORT = re.compile(r"\[?([\w.:-]+?)\]?:(\d{1,5})", re.ASCII)
_IMPORTED_FROM = Path(__file__).parents[3]
_SENDS_THE_FOLDER = "ray._private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV"
_PATIENCE = 10
"""Seconds for the head to answer. Ray by itself would try for many minutes."""


def checked_address(address: object) -> str:
    match = _HOST_AND_PORT.fullmatch(text := str(address))
    if not (text in (LOCAL, RUNNING) or (match and int(match[2]) < 2**16)):
        raise QConvertError(f"--ray takes local, auto, or the head's HOST:PORT, not '{address}'.")
    return text


@contextmanager
def private() -> Iterator[None]:
    """A Ray that is started within this listens on the loopback address alone, and contacts nobody.

    Ray has no option for the second: with the dashboard and usage statistics both off, its API server still starts,
    and asks three clouds' metadata services where it runs.
    """
    with (
        patch.dict(os.environ, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0"),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),  # read from that variable, at import
        patch("ray._private.node.Node.start_api_server"),
    ):
        yield


@contextmanager
def connected(address: str) -> Iterator[None]:
    """A connection that the calling program made is used, and left open."""
    if ray.is_initialized():
        if address != RUNNING:
            raise QConvertError(f"This program is already connected to Ray. To use that cluster, give '{RUNNING}'.")
        yield
        return
    on_terminate = signal.getsignal(signal.SIGTERM)
    with patch("ray._private.worker.print_to_stdstream", create=True):  # news of dead workers, on stdout
        try:
            # Workers import from the folder that Ray starts in, and a model's folder may hold Python files.
            # Under `uv run`, Ray would also send that folder to each node.
            with chdir(_IMPORTED_FROM), patch(_SENDS_THE_FOLDER, False, create=True):
                _connect(address)
            _restore(on_terminate)
            yield
        finally:
            ray.shutdown()
            _restore(on_terminate)


def _connect(address: str) -> None:
    quietly = {"logging_level": logging.ERROR, "log_to_driver": False}
    try:
        if address == LOCAL:
            with _signals_held(), private():
                ray.init(LOCAL, include_dashboard=False, _node_ip_address="127.0.0.1", **quietly)
            return
        if match := _HOST_AND_PORT.fullmatch(address):
            socket.create_connection((match[1], int(match[2])), _PATIENCE).close()
        ray.init(address, **quietly)
    except (OSError, RuntimeError, ray.exceptions.RayError) as error:
        advice = "" if address == LOCAL else " Run qconvert on a node of a running cluster, or use --ray local."
        raise ConnectionError(f"Cannot use Ray at '{address}' ({first_line(error)}).{advice}".rstrip(".")) from error


@contextmanager
def _signals_held() -> Iterator[None]:
    """Ctrl-C and `kill` take effect at the end. A Ray that has half started cannot be shut down, and would run on."""
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    received: list[int] = []
    handlers = {number: signal.signal(number, lambda number, _: received.append(number)) for number in numbers}
    try:
        with patch("ray._private.utils.set_sigterm_handler", create=True):
            yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])


def _restore(handler: object) -> None:
    """Ray takes SIGTERM over, and would end the process with the run's tasks still writing."""
    if threading.current_thread() is threading.main_thread() and (callable(handler) or isinstance(handler, int)):
        signal.signal(signal.SIGTERM, handler)
