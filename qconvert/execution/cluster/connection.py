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

LOCAL, AUTO = "local", "auto"
_HOST_AND_PORT = re.compile(r"\[?([\w.:-]+?)\]?:(\d{1,5})", re.ASCII)
_PACKAGE_PARENT = Path(__file__).parents[3]
_UV_RUNTIME_ENV_FLAG = "ray._private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV"
_CONNECT_TIMEOUT = 10
"""Seconds to wait for the head node. Ray itself would retry for many minutes."""


def validate_address(address: object) -> str:
    match = _HOST_AND_PORT.fullmatch(text := str(address).lower())
    if not (text in (LOCAL, AUTO) or (match and int(match[2]) < 2**16)):
        raise QConvertError(f"--ray takes local, auto, or the head's HOST:PORT, not '{address}'.")
    return text


@contextmanager
def loopback_only() -> Iterator[None]:
    """A Ray instance started in this context listens only on the loopback address, and contacts no other host.

    Ray has no option for the latter: even with the dashboard and usage statistics off, its API server starts and
    queries three cloud providers' metadata services.
    """
    with (
        patch.dict(os.environ, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0"),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),  # read from that variable, at import
        patch("ray._private.node.Node.start_api_server"),
    ):
        yield


@contextmanager
def connected(address: str) -> Iterator[None]:
    """Connect to Ray for the duration of the context. An existing connection is reused and left open."""
    if ray.is_initialized():
        if address != AUTO:
            raise QConvertError(f"This program is already connected to Ray. To use that cluster, give '{AUTO}'.")
        yield
        return
    on_terminate = signal.getsignal(signal.SIGTERM)
    with patch("ray._private.worker.print_to_stdstream", create=True):  # keeps worker deaths off stdout
        try:
            # Workers import from the folder that Ray starts in, and a model's folder may hold Python files.
            # Under `uv run`, Ray would also send that folder to each node.
            with chdir(_PACKAGE_PARENT), patch(_UV_RUNTIME_ENV_FLAG, False, create=True):
                _connect(address)
            _restore_sigterm(on_terminate)
            yield
        finally:
            ray.shutdown()
            _restore_sigterm(on_terminate)


def _connect(address: str) -> None:
    log_options = {"logging_level": logging.ERROR, "log_to_driver": False}
    try:
        if address == LOCAL:
            with _deferred_signals(), loopback_only():
                ray.init(LOCAL, include_dashboard=False, _node_ip_address="127.0.0.1", **log_options)
            return
        if match := _HOST_AND_PORT.fullmatch(address):
            socket.create_connection((match[1], int(match[2])), _CONNECT_TIMEOUT).close()
        ray.init(address, **log_options)
    except (OSError, RuntimeError, ray.exceptions.RayError) as error:
        advice = "" if address == LOCAL else " Run qconvert on a node of a running cluster, or use --ray local."
        raise ConnectionError(f"Cannot use Ray at '{address}' ({first_line(error)}).{advice}".rstrip(".")) from error


@contextmanager
def _deferred_signals() -> Iterator[None]:
    """Defer SIGINT and SIGTERM until the context ends, because a half-started Ray cannot be shut down."""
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


def _restore_sigterm(handler: object) -> None:
    """Ray installs a SIGTERM handler that would exit the process while tasks are still writing."""
    if threading.current_thread() is threading.main_thread() and (callable(handler) or isinstance(handler, int)):
        signal.signal(signal.SIGTERM, handler)
