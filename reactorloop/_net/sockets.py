"""The sock_* coroutines.

Each coroutine takes a non-blocking socket, and raises the OSError of its system call. Cancelling
stops the wait, and leaves unreceived data and unaccepted connections in the socket.
"""

__lazy_modules__ = ["typing"]

import asyncio
import errno
import os
import socket
from typing import Any

from .. import _core
from .._cpython import system
from .._cpython.loop import StandardLoop
from .._cpython.patches import SOCKET

_IP_FAMILIES = (socket.AF_INET, socket.AF_INET6)
_connect_guard = _core.Guard((SOCKET, "connect"), (SOCKET, "connect_ex"))
_IN_PROGRESS_ERRNOS = (errno.EINPROGRESS, errno.EALREADY, errno.EINTR)
_FULL_BACKLOG_RETRY_SECONDS = 0.005


def _accept_nonblocking(sock: socket.socket) -> tuple[socket.socket, Any]:
    connection, address = sock.accept()
    connection.setblocking(False)
    return connection, address


class SocketMethods(StandardLoop):
    async def sock_recv(self, sock: socket.socket, n: int) -> bytes:
        """Return up to `n` bytes from `sock`. Cancelling leaves the data in the socket."""
        return await _core.sock_recv(self, sock, n)

    async def sock_recv_into(self, sock: socket.socket, buf: Any) -> int:
        """Receive from `sock` into `buf`, and return the number of bytes."""
        return await _core.sock_recv_into(self, sock, buf)

    async def sock_sendall(self, sock: socket.socket, data: Any) -> None:
        """Send all of `data`. After an error or a cancellation, part of it may have been sent."""
        await _core.sock_sendall(self, sock, data)

    async def sock_recvfrom(self, sock: socket.socket, bufsize: int) -> Any:
        """Receive a datagram of up to `bufsize` bytes, and return (data, sender address)."""
        return await _core.sock_retry_when_readable(self, sock, lambda: sock.recvfrom(bufsize))

    async def sock_recvfrom_into(self, sock: socket.socket, buf: Any, nbytes: int = 0) -> Any:
        """Receive up to `nbytes` (0 means all of `buf`), and return (size, sender address)."""
        size = nbytes or len(buf)
        return await _core.sock_retry_when_readable(
            self, sock, lambda: sock.recvfrom_into(buf, size)
        )

    async def sock_sendto(self, sock: socket.socket, data: Any, address: Any) -> Any:
        """Send `data` to `address` as one datagram, and return the number of bytes sent."""
        return await _core.sock_retry_when_writable(self, sock, lambda: sock.sendto(data, address))

    async def sock_accept(self, sock: socket.socket) -> Any:
        """Accept a connection on `sock`, and return (non-blocking socket, peer address)."""
        return await _core.sock_retry_when_readable(self, sock, lambda: _accept_nonblocking(sock))

    async def sock_connect(self, sock: socket.socket, address: Any) -> None:
        """Connect `sock` to `address`, first resolving the host name in `address`, if any."""
        self._check_socket(sock)
        if not _core.is_numeric_address(sock, address) and sock.family in _IP_FAMILIES:
            address_infos = await self._ensure_resolved(
                address, family=sock.family, type=sock.type, proto=sock.proto, loop=self
            )
            *_, address = address_infos[0]
        while error_code := _start_connecting(sock, address):
            if error_code in _IN_PROGRESS_ERRNOS:
                return await _core.sock_finish_connect(self, sock, address)
            if error_code != errno.EAGAIN or sock.family != socket.AF_UNIX:
                raise OSError(error_code, os.strerror(error_code))
            # The accept queue is full, and the kernel reports no event when it shrinks.
            await asyncio.sleep(_FULL_BACKLOG_RETRY_SECONDS)


if system.WINDOWS:
    from .._cpython.windows.loop import add_blocking_socket_support

    add_blocking_socket_support(SocketMethods)


def _start_connecting(sock: socket.socket, address: Any) -> int | None:
    """Return an errno value, or 0 or None if `sock` connected immediately."""
    if (
        not system.WINDOWS
        and type(sock) is SOCKET
        and _connect_guard.is_unpatched()
        and sock.gettimeout() == 0
    ):
        return sock.connect_ex(address)  # avoids raising BlockingIOError for EINPROGRESS
    try:
        sock.connect(address)
    except BlockingIOError, InterruptedError:
        return errno.EINPROGRESS
    return None
