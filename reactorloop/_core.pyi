import asyncio
import concurrent.futures
import contextvars
import os
import socket
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Final, Self, TypeVar

from _typeshed import ReadableBuffer, StrOrBytesPath, WriteableBuffer

from ._cpython.stdlib import StandardLoop

_T = TypeVar("_T")

# The loop. Its public methods have the signatures of the standard loop's.

class Handle(asyncio.Handle):
    @property
    def _background(self) -> bool: ...

class TimerHandle(asyncio.TimerHandle):
    @property
    def _background(self) -> bool: ...
    @property
    def _scheduled(self) -> bool: ...
    def _move(self, when: float, /) -> None: ...
    def _set_background(self, background: bool, /) -> None: ...

class LoopCore(StandardLoop):
    _debug: bool
    _slow_threshold: float
    def _open(self, has_virtual_clock: bool, /) -> None: ...
    def _run(self, is_idle: Callable[[], bool] | None, /) -> None: ...
    def _close(self) -> None: ...
    def _check_closed(self) -> None: ...
    def _add_background_reader(
        self, fd: int, callback: Callable[..., object], *args: object
    ) -> None: ...
    def _activity(self) -> tuple[int, int, int]: ...
    def _list_jobs(self) -> list[Any]: ...
    def _list_timers(self) -> list[TimerHandle]: ...
    def _list_watches(self) -> list[tuple[int, str, Handle]]: ...
    def _read_counters(self) -> tuple[int, int, int, int, dict[int, int]]: ...

# Tracing.

def callable_name(callable: object, /) -> str: ...
def trace_start(capacity: int, /) -> None: ...
def trace_take(stop: bool, /) -> tuple[list[tuple[int, str, str, float, float, float]], int]: ...

# The pool. Futures belong to the running loop, unless a loop or a future is passed in.

class Job:
    @property
    def name(self) -> str: ...
    def cancel(self) -> bool: ...

class Pool:
    def __new__(
        cls, max_workers: int, max_queued: int, cores: int, idle_seconds: int, /
    ) -> Self: ...
    def call(
        self, function: Callable[..., _T], args: tuple[Any, ...], keywords: dict[str, Any], /
    ) -> asyncio.Future[_T]: ...
    def call_for_loop(
        self, loop: asyncio.AbstractEventLoop, function: Callable[..., _T], args: tuple[Any, ...], /
    ) -> asyncio.Future[_T]: ...
    def call_for_future(
        self,
        future: concurrent.futures.Future[_T],
        function: Callable[..., _T],
        args: tuple[Any, ...],
        keywords: dict[str, Any],
        refuse_if_full: bool,
        /,
    ) -> concurrent.futures.Future[_T]: ...
    def work(self, name: str, may_wait: bool, /) -> None: ...
    def resize(self, max_workers: int, /) -> None: ...
    def close(self) -> None: ...
    def abandon(self) -> None: ...
    def cancel_queued(self) -> None: ...
    def counts(self) -> tuple[int, int, int, int, int, float, float]: ...
    def awaits_worker(self) -> bool: ...
    def forget_parent(self) -> None: ...

def usable_cores(root: str = "", /) -> int: ...

# Hashing. Input of at most `limit` bytes is hashed at once.

SHORT_SIZE: Final[int]

def algorithm(name: str, /) -> object | None: ...
def digest(
    pool: Pool,
    algorithm: object,
    data: ReadableBuffer,
    length: int | None,
    limit: int,
    method: str | None = None,
    /,
) -> bytes | asyncio.Future[bytes]: ...
def hmac_digest(
    pool: Pool, algorithm: object, key: ReadableBuffer, message: ReadableBuffer, limit: int, /
) -> bytes | asyncio.Future[bytes]: ...
def file_digest(
    pool: Pool, algorithm: object, path: StrOrBytesPath, length: int | None, /
) -> asyncio.Future[bytes]: ...
def pbkdf2_hmac(
    pool: Pool,
    algorithm: object,
    password: ReadableBuffer,
    salt: ReadableBuffer,
    iterations: int,
    length: int | None,
    method: str | None = None,
    /,
) -> asyncio.Future[bytes]: ...
def pbkdf2_kernels() -> dict[str, int]: ...

# Files.

class Descriptor:
    fd: Final[int]
    positional: Final[bool]
    local: Final[bool]
    position: Final[int]
    owned: Final[bool]
    terminal: Final[bool]
    def adopt(self, fd: int, flags: int, name: object, /) -> None: ...
    def close(self) -> None: ...

def open_file(pool: Pool, path: StrOrBytesPath, flags: int, /) -> asyncio.Future[Descriptor]: ...
def open_cached(path: StrOrBytesPath, /) -> Descriptor | None: ...
def blank_descriptor(owned: bool, /) -> Descriptor: ...
def stat_cached(
    path: StrOrBytesPath, follow: bool, fstat: Callable[[int], os.stat_result], /
) -> os.stat_result | None: ...
def survey(path: StrOrBytesPath, follow: bool, /) -> None: ...
def read_file(
    pool: Pool, path: StrOrBytesPath, try_memory: bool, /
) -> bytes | asyncio.Future[bytes]: ...
def read_range(
    pool: Pool,
    descriptor: Descriptor,
    offset: int,
    amount: int | WriteableBuffer,
    try_memory: bool,
    /,
) -> bytes | int | asyncio.Future[bytes | int]: ...
def write_file(
    pool: Pool, path: StrOrBytesPath, data: ReadableBuffer, /
) -> asyncio.Future[int]: ...

# Transports and sockets.

class SocketTransport(asyncio.Transport):
    @property
    def _sock(self) -> socket.socket: ...
    def _begin_sendfile(self) -> asyncio.Future[None]: ...
    def _end_sendfile(self) -> None: ...
    def _force_close(self, error: BaseException | None, /) -> None: ...

class DatagramTransport(asyncio.Transport, asyncio.DatagramTransport): ...
class ReadPipeTransport(asyncio.ReadTransport): ...
class WritePipeTransport(asyncio.Transport): ...

class TlsCore(asyncio.Transport):
    _lower: Any
    _phase: int
    _reading_paused: bool
    _lower_paused: bool
    _protocol_paused: bool
    def __new__(cls, loop: asyncio.AbstractEventLoop, /, *args: Any, **kwargs: Any) -> Any: ...
    @property
    def _loop(self) -> asyncio.AbstractEventLoop: ...
    def _bind(
        self,
        incoming: object,
        outgoing: object,
        add_incoming: Callable[[bytes], int],
        take_outgoing: Callable[[], bytes],
        read: Callable[..., Any],
        write: Callable[..., int],
        /,
    ) -> None: ...
    def _call_alone(self, method: Callable[[], object], /) -> object: ...
    def _feed(self, ciphertext: bytes, /) -> None: ...
    def _read(self) -> bool: ...
    def _flush(self) -> None: ...
    def _drop_unsent(self) -> None: ...

class ListenerCore:
    def __new__(
        cls,
        loop: asyncio.AbstractEventLoop,
        sock: socket.socket,
        protocol_factory: Callable[[], asyncio.BaseProtocol],
        server: asyncio.AbstractServer | None,
        backlog: int,
        context: contextvars.Context | None,
        secure: bool,
        /,
    ) -> Any: ...
    def _accept_ready(self) -> None: ...

TLS_CLOSED: Final[int]
TLS_HANDSHAKE: Final[int]
TLS_OPEN: Final[int]
TLS_DRAINING: Final[int]
TLS_SHUTDOWN: Final[int]

def socket_transport(
    loop: asyncio.AbstractEventLoop,
    sock: socket.socket,
    protocol: asyncio.BaseProtocol,
    waiter: asyncio.Future[None] | None,
    context: contextvars.Context | None,
    /,
) -> SocketTransport: ...
def datagram_transport(
    loop: asyncio.AbstractEventLoop,
    sock: socket.socket,
    protocol: asyncio.BaseProtocol,
    waiter: asyncio.Future[None] | None,
    address: object,
    /,
) -> DatagramTransport: ...
def read_pipe_transport(
    loop: asyncio.AbstractEventLoop,
    pipe: object,
    protocol: asyncio.BaseProtocol,
    waiter: asyncio.Future[None] | None,
    /,
) -> ReadPipeTransport: ...
def write_pipe_transport(
    loop: asyncio.AbstractEventLoop,
    pipe: object,
    protocol: asyncio.BaseProtocol,
    waiter: asyncio.Future[None] | None,
    /,
) -> WritePipeTransport: ...
def sock_recv(
    loop: asyncio.AbstractEventLoop, sock: socket.socket, n: int, /
) -> Awaitable[bytes]: ...
def sock_recv_into(
    loop: asyncio.AbstractEventLoop, sock: socket.socket, buffer: object, /
) -> Awaitable[int]: ...
def sock_sendall(
    loop: asyncio.AbstractEventLoop, sock: socket.socket, data: object, /
) -> Awaitable[None]: ...
def sock_connected(
    loop: asyncio.AbstractEventLoop, sock: socket.socket, address: object, /
) -> Awaitable[None]: ...
def sock_reading(
    loop: asyncio.AbstractEventLoop, sock: socket.socket, attempt: Callable[[], Any], /
) -> Awaitable[Any]: ...
def sock_writing(
    loop: asyncio.AbstractEventLoop, sock: socket.socket, attempt: Callable[[], Any], /
) -> Awaitable[Any]: ...
def is_numeric_address(sock: socket.socket, address: object, /) -> bool: ...
def socket_addresses(fd: int, /) -> tuple[Any, Any]: ...
def can_spawn() -> bool: ...
def spawn(
    name: object,
    paths: Iterable[StrOrBytesPath],
    arguments: Iterable[StrOrBytesPath],
    variables: Iterable[bytes] | None,
    folder: StrOrBytesPath | None,
    streams: tuple[int, int, int],
    new_session: bool,
    /,
) -> int | None: ...
def process_descriptor(pid: int, /) -> int: ...
def unsent_bytes(fd: int, /) -> int: ...
