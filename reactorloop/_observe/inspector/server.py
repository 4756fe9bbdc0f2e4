"""The inspector's server. It runs on its own threads, so it works while the loop is blocked."""

import contextlib
import functools
import json
import os
import re
import socket
import threading
import time
from collections.abc import Iterator

from ... import _core
from ..._cpython.background import call_at_exit, get_interpreter_id, start_background_thread
from ..._cpython.system import register_at_fork
from ..stall_log import logger
from ..trace import step_monitor
from . import GREETING, MAX_INTERVAL_SECONDS, TRACE_RETENTION_SECONDS, directory
from .recording import FlightRecorder
from .snapshot import take_snapshot, throttle_batches

_REQUEST_PATTERN = re.compile(rb"(dump)\n|(top|trace) (\d{1,9}(?:\.\d{1,20})?)\n")
_MAX_REQUEST_BYTES = 64
_REQUEST_TIMEOUT_SECONDS, _RESPONSE_TIMEOUT_SECONDS = 1, 60
_MAX_CLIENT_COUNT = 4
_THREAD_NAME = "reactorloop-inspector"


def _read_request(client: socket.socket) -> bytes:
    request, deadline = b"", _core.get_real_time() + _REQUEST_TIMEOUT_SECONDS
    while b"\n" not in request and len(request) < _MAX_REQUEST_BYTES:
        client.settimeout(max(deadline - _core.get_real_time(), 1e-6))
        if not (chunk := client.recv(_MAX_REQUEST_BYTES)):
            break
        request += chunk
    return request


def _send_result(client: socket.socket, result: object, deadline: float) -> None:
    client.settimeout(max(deadline - _core.get_real_time(), 1e-6))
    # The program may have restored SIGPIPE's default action, which terminates the process.
    client.sendall(json.dumps(result).encode() + b"\n", getattr(socket, "MSG_NOSIGNAL", 0))


class _Inspector:
    def __init__(self) -> None:
        directory.scan_sockets(socket_directory := directory.ensure_directory())
        suffix = f"-{interpreter_id}" if (interpreter_id := get_interpreter_id()) else ""
        self._path = os.path.join(socket_directory, f"{os.getpid()}{suffix}.sock")
        if directory.is_listening(self._path):
            raise directory.InspectorError(f"the socket path {self._path!r} is in use")
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._path)
        self._clients: set[socket.socket] = set()
        self._is_stopping = False
        with contextlib.ExitStack() as cleanup:
            self._listener = cleanup.enter_context(socket.socket(socket.AF_UNIX))
            self._listener.settimeout(None)
            self._listener.bind(self._path)
            cleanup.callback(os.unlink, self._path)
            self._listener.listen()
            self._listener_stat = os.fstat(self._listener.fileno())
            self._recording = FlightRecorder()
            self._thread = start_background_thread(_THREAD_NAME, self._accept_clients, self._stop)
            cleanup.pop_all()
        step_monitor.acquire()
        call_at_exit(self._stop)

    def _owns_listener(self) -> bool:
        """Return False if the program closed the descriptor, whose number may have been reused."""
        try:
            return os.path.samestat(os.fstat(self._listener.fileno()), self._listener_stat)
        except OSError:
            return False

    def _close_listener(self) -> None:
        (self._listener.close if self._owns_listener() else self._listener.detach)()

    def _stop(self) -> None:
        self._is_stopping = True
        with contextlib.suppress(OSError):
            if directory.is_listening(self._path):  # The probe's connection interrupts accept().
                self._thread.join(timeout=1)
            os.unlink(self._path)

    def close_in_child(self) -> None:
        self._recording.recorder.stop()
        self._close_listener()
        for client in self._clients.copy():
            client.close()

    def _accept_clients(self) -> None:
        while not self._is_stopping and self._owns_listener():
            try:
                client, _ = self._listener.accept()
            except OSError:  # The process may be out of descriptors.
                time.sleep(0.1)
                continue
            try:
                if self._is_stopping or len(self._clients) >= _MAX_CLIENT_COUNT:
                    raise RuntimeError(f"the server is at its limit of {_MAX_CLIENT_COUNT} clients")
                self._clients.add(client)
                handle_client = functools.partial(self._handle_client, client)
                start_background_thread(f"{_THREAD_NAME}-client", handle_client)
            except RuntimeError as error:
                self._clients.discard(client)
                with client, contextlib.suppress(OSError):
                    _send_result(client, {"error": str(error)}, 0)
        self._close_listener()

    def _handle_client(self, client: socket.socket) -> None:
        try:
            with client, contextlib.suppress(OSError):
                request = _read_request(client)
                deadline = _core.get_real_time() + _RESPONSE_TIMEOUT_SECONDS
                for result in self._generate_results(request):
                    _send_result(client, result, deadline)
        finally:
            self._clients.discard(client)

    def _generate_results(self, request: bytes) -> Iterator[object]:
        yield GREETING
        try:
            if (match := _REQUEST_PATTERN.fullmatch(request)) is None:
                yield {"error": "invalid request; expected dump, top SECONDS or trace SECONDS"}
            elif match[1]:
                yield take_snapshot()
            elif match[2] == b"top":
                seconds = min(float(match[3]), MAX_INTERVAL_SECONDS)
                yield {"activity": self._recording.measure_activity(seconds)} | take_snapshot()
            else:
                seconds = min(float(match[3]), TRACE_RETENTION_SECONDS)
                events, _, dropped_count = self._recording.read_events(seconds)
                yield dropped_count
                yield from throttle_batches(events)
        except Exception as error:
            logger.exception("The inspector failed to handle request %r", request)
            yield {"error": f"{type(error).__name__}; the process's log has the traceback"}
        yield None


_lock = threading.Lock()
_inspectors: list[_Inspector | None] = []  # at most one entry, which is None if start-up failed


def start_inspector() -> None:
    """Start this interpreter's inspector, unless a start has already been attempted."""
    with _lock:
        try:
            _inspectors[:] = _inspectors or [_Inspector()]
        except (OSError, RuntimeError, directory.InspectorError) as error:
            _inspectors.append(None)
            logger.warning("REACTORLOOP_INSPECT has no effect in this process: %s", error)


def _reset_after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    if inspector := _inspectors.pop() if _inspectors else None:
        inspector.close_in_child()


register_at_fork(after_in_child=_reset_after_fork)
