"""The standard library objects that the C code uses, under their names in `RL_IMPORTS`."""

# mypy: disable-error-code="attr-defined"

__lazy_modules__ = ["typing"]

import os
import ssl
from _asyncio import Future, Task
from asyncio import (
    BufferedProtocol,
    DatagramTransport,
    Handle,
    ReadTransport,
    TimerHandle,
    Transport,
    constants,
    events,
    futures,
)
from asyncio.format_helpers import extract_stack
from asyncio.log import logger
from asyncio.trsock import TransportSocket
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from heapq import heappush
from typing import Any

from .patches import GUARDED_IN_C, SOCKET, is_standard

__all__ = [
    "GUARDED_IN_C",
    "BufferedProtocol",
    "DatagramTransport",
    "Future",
    "Handle",
    "ReadTransport",
    "Task",
    "TimerHandle",
    "Transport",
    "TransportSocket",
    "constants",
    "deque",
    "extract_stack",
    "heappush",
    "is_standard",
    "logger",
    "nullcontext",
    "os",
    "partial",
]

CONTEXT_KEYWORD = ("context",)
FUTURE_BLOCKING = "_asyncio_future_blocking"
HANDLE_CANCELLED = "_cancelled"
RUN_ONCE = "_run_once"
SSL_RETRY_ERRORS = (ssl.SSLWantReadError, ssl.SSLSyscallError)
TIMER_HANDLE_CANCELLED = "_timer_handle_cancelled"
TIMER_WHEN = "_when"

RawSSLObject = ssl._ssl._SSLSocket
ThreadSafeHandle = events._ThreadSafeHandle
get_extra_info = Transport.get_extra_info
socket = SOCKET
socket_fileno = SOCKET.__mro__[1].fileno
set_result_unless_cancelled: Callable[[Future[Any], object], None]
set_result_unless_cancelled = futures._set_result_unless_cancelled


def run_handle(handle: Handle) -> None:
    """Run `handle` with asyncio's method, or with a tool's patch of `Handle._run`."""
    Handle._run(handle)


def attach_to_server(server: object, transport: Transport) -> None:
    server._attach(transport)


def count_clients(server: object) -> int:
    return 0 if server is None else len(server._clients)


def detach_from_server(server: object, transport: Transport) -> None:
    server._detach(transport)


def mark_socket_transport(transport_class: type[Transport]) -> None:
    """Set the attributes by which `start_tls` and `sendfile` accept `transport_class`."""
    transport_class._start_tls_compatible = True
    transport_class._sendfile_compatible = constants._SendfileMode.TRY_NATIVE
