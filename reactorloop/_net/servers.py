"""The listening sockets of asyncio's Server class."""

__lazy_modules__ = ["reactorloop._net.tls"]

import asyncio
import contextvars
import errno
import functools
import socket
import ssl
from collections.abc import Callable

from .. import _core
from .._cpython.loop import ProtocolFactory, StandardLoop
from .._cpython.names import TransportSocket, constants, logger
from .tls import CiphertextProtocol, SSLTransport

_RESOURCE_ERRNOS = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


class _Listener(_core.ListenerCore):
    """The slow paths of accepting: TLS, debug logging and errors. The C core calls them."""

    create_tls_transport: Callable[..., SSLTransport]

    def start_listening(self) -> None:
        if self.sock.fileno() >= 0:  # the server may have closed during a back-off
            self.loop.add_reader(self.sock.fileno(), self._accept_ready)

    def _accept_socket(self) -> socket.socket:
        sock, _ = self.sock.accept()
        sock.setblocking(False)
        return sock

    def _handle_accept_error(self, error: BaseException) -> None:
        if not isinstance(error, OSError) or error.errno not in _RESOURCE_ERRNOS:
            raise error
        # `sock` stays readable, so the loop stops watching it. Clients wait in the accept queue.
        self.loop.remove_reader(self.sock.fileno())
        self.loop.call_later(constants.ACCEPT_RETRY_DELAY, self.start_listening)
        self.loop.call_exception_handler(
            {
                "message": "socket.accept() out of system resource",
                "exception": error,
                "socket": TransportSocket(self.sock),
            }
        )

    def _log_accepted_connection(self, transport: _core.SocketTransport) -> None:
        peer = transport.get_extra_info("peername")
        sock = transport.get_extra_info("socket")
        logger.debug("%r got a new connection from %r: %r", self.server, peer, sock)

    def _create_tls_protocol(self, protocol: asyncio.BaseProtocol) -> CiphertextProtocol:
        waiter = self.loop.create_future() if self.loop.get_debug() else None
        tls_transport = self.create_tls_transport(protocol, waiter=waiter)
        if waiter is not None:
            waiter.add_done_callback(
                functools.partial(self._check_handshake, protocol, tls_transport)
            )
        return CiphertextProtocol(tls_transport)

    def _check_handshake(
        self, protocol: object, tls_transport: object, waiter: asyncio.Future[None]
    ) -> None:
        if (error := waiter.exception()) is not None:
            self._handle_setup_error(error, protocol, tls_transport)

    def _handle_setup_error(
        self, error: BaseException, protocol: object, transport: object = None
    ) -> None:
        if self.loop.get_debug():
            context = {
                "message": "Error on transport creation for incoming connection",
                "exception": error,
                "protocol": protocol,
                "transport": transport,
            }
            self.loop.call_exception_handler(
                {key: value for key, value in context.items() if value is not None}
            )


class ServerMethods(StandardLoop):
    def _start_serving(
        self,
        protocol_factory: ProtocolFactory,
        sock: socket.socket,
        sslcontext: ssl.SSLContext | None = None,
        server: asyncio.AbstractServer | None = None,
        backlog: int = 100,
        ssl_handshake_timeout: float | None = None,
        ssl_shutdown_timeout: float | None = None,
        context: contextvars.Context | None = None,
    ) -> None:
        uses_tls = bool(sslcontext)
        listener = _Listener(self, sock, protocol_factory, server, backlog, context, uses_tls)
        listener.create_tls_transport = functools.partial(
            SSLTransport,
            self,
            context=sslcontext,
            server_side=True,
            ssl_handshake_timeout=ssl_handshake_timeout,
            ssl_shutdown_timeout=ssl_shutdown_timeout,
        )
        listener.start_listening()
