"""The loop methods that create transports, upgrade them to TLS, and send files through them."""

__lazy_modules__ = [
    "reactorloop._cpython.transports",
    "reactorloop._net.batching",
    "reactorloop._net.handshakes",
    "reactorloop._net.tls",
    "typing",
]

import asyncio
import contextvars
import functools
import socket
import ssl
from typing import IO, Any

from .. import _core
from .._cpython.loop import StandardLoop, Waiter
from .._cpython.names import logger
from .._cpython.transports import FlowControlProxy, take_unread_bytes
from .batching import BatchingSocket
from .handshakes import HandshakeScheduler
from .tls import CiphertextProtocol, SSLTransport


class TransportMethods(StandardLoop):
    @functools.cached_property
    def _handshake_scheduler(self) -> HandshakeScheduler:
        return HandshakeScheduler(self)

    def _make_socket_transport(
        self,
        sock: socket.socket,
        protocol: asyncio.BaseProtocol,
        waiter: Waiter = None,
        *,
        context: contextvars.Context | None = None,
    ) -> asyncio.Transport:
        return _core.create_socket_transport(self, sock, protocol, waiter, context)

    def _make_datagram_transport(
        self,
        sock: socket.socket,
        protocol: asyncio.BaseProtocol,
        address: object = None,
        waiter: Waiter = None,
    ) -> asyncio.DatagramTransport:
        return _core.create_datagram_transport(self, sock, protocol, waiter, address)

    def _make_read_pipe_transport(
        self, pipe: object, protocol: asyncio.BaseProtocol, waiter: Waiter = None
    ) -> asyncio.ReadTransport:
        return _core.create_read_pipe_transport(self, pipe, protocol, waiter)

    def _make_write_pipe_transport(
        self, pipe: object, protocol: asyncio.BaseProtocol, waiter: Waiter = None
    ) -> asyncio.WriteTransport:
        return _core.create_write_pipe_transport(self, pipe, protocol, waiter)

    def _make_ssl_transport(
        self,
        sock: socket.socket,
        protocol: asyncio.BaseProtocol,
        sslcontext: ssl.SSLContext | None,
        waiter: Waiter = None,
        *,
        context: contextvars.Context | None = None,
        **options: Any,
    ) -> asyncio.Transport:
        tls_transport = SSLTransport(self, protocol, sslcontext, waiter, **options)
        try:
            _core.create_socket_transport(
                self, sock, CiphertextProtocol(tls_transport), None, context
            )
        except BaseException:
            tls_transport.abort()
            raise
        return tls_transport

    def _wrap_batching_socket(self, transport: _core.SocketTransport, sock: Any) -> object:
        return BatchingSocket(transport, sock)

    def _log_transport_failure(self, transport: object, message: str, error: OSError) -> None:
        logger.debug("%r: %s", transport, message, exc_info=error)

    async def start_tls(
        self,
        transport: asyncio.BaseTransport,
        protocol: asyncio.BaseProtocol,
        sslcontext: ssl.SSLContext,
        *,
        server_side: bool = False,
        server_hostname: str | None = None,
        ssl_handshake_timeout: float | None = None,
        ssl_shutdown_timeout: float | None = None,
    ) -> asyncio.Transport | None:
        """Upgrade `transport` to TLS. Return the new transport, or None if the connection is lost.

        Cancelling, like any error in the handshake, closes `transport`.

        Args:
            transport: A stream transport, which the caller must not use afterwards.
            protocol: The protocol that receives the plaintext.
            sslcontext: The TLS configuration.
            server_side: Whether this end is the server.
            server_hostname: The name that the server's certificate must match.
            ssl_handshake_timeout: Seconds allowed for the handshake. None selects 60.
            ssl_shutdown_timeout: Seconds allowed for the shutdown. None selects 30.

        Raises:
            TypeError: `sslcontext` is not an SSLContext, or `transport` cannot be upgraded.
            ValueError: A timeout is not positive.
            OSError: The handshake failed or timed out.
        """
        if not isinstance(sslcontext, ssl.SSLContext):
            raise TypeError(
                f"sslcontext is expected to be an instance of ssl.SSLContext, got {sslcontext!r}"
            )
        if not getattr(transport, "_start_tls_compatible", False):
            raise TypeError(f"transport {transport!r} is not supported by start_tls()")
        lower_transport: Any = transport
        waiter = self.create_future()
        tls_transport = SSLTransport(
            self,
            protocol,
            sslcontext,
            waiter,
            server_side=server_side,
            server_hostname=server_hostname,
            ssl_handshake_timeout=ssl_handshake_timeout,
            ssl_shutdown_timeout=ssl_shutdown_timeout,
            upgrade=True,
        )
        # If `protocol` is paused, the new transport must call its resume_writing().
        tls_transport._lower_paused = getattr(lower_transport, "_protocol_paused", False)
        tls_transport._protocol_paused = (
            tls_transport._lower_paused and lower_transport.get_protocol() is protocol
        )
        lower_transport.pause_reading()
        if server_side:
            tls_transport._feed_ciphertext(take_unread_bytes(protocol))
        ciphertext_protocol = CiphertextProtocol(tls_transport)
        lower_transport.set_protocol(ciphertext_protocol)
        handles = [
            self.call_soon(ciphertext_protocol.connection_made, lower_transport),
            self.call_soon(lower_transport.resume_reading),
        ]
        try:
            await waiter
        except BaseException:
            for handle in handles:
                handle.cancel()
            tls_transport._is_closing = True
            lower_transport.close()
            del waiter  # avoids a reference cycle through the exception's traceback
            raise
        return None if tls_transport._lower is None else tls_transport

    async def _sendfile_fallback(self, transport: Any, *args: Any) -> int:
        sendfile_fallback = vars(asyncio.BaseEventLoop)["_sendfile_fallback"]
        sent_bytes: int = await sendfile_fallback(self, FlowControlProxy(transport), *args)
        return sent_bytes

    async def _sendfile_native(
        self, transport: Any, file: IO[bytes], offset: int, count: int | None
    ) -> int:
        # A duplicate descriptor can be watched independently, and outlives a closed transport.
        try:
            sock = transport._sock.dup()
        except OSError as error:
            message = f"sendfile() cannot duplicate the socket of transport={transport!r}: {error}"
            raise asyncio.SendfileNotAvailableError(message) from error
        with sock:
            write_queue_drained = transport._begin_sendfile()
            was_reading = transport.is_reading()
            transport.pause_reading()
            try:
                await write_queue_drained
                return await self.sock_sendfile(sock, file, offset, count, fallback=False)
            finally:
                self.remove_writer(sock)
                transport._end_sendfile()
                if was_reading:
                    transport.resume_reading()
