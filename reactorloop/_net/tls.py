"""The handshake and shutdown of the TLS transport. src/tls encrypts and decrypts the records.

The transport sits between the user's protocol and a lower transport, and runs on the loop's thread.
Its phase goes from TLS_HANDSHAKE to TLS_OPEN, then through TLS_DRAINING (buffered ciphertext is
delivered) and TLS_SHUTDOWN (close_notify is exchanged) to TLS_CLOSED.
"""

# mypy: disable-error-code="attr-defined"

__lazy_modules__ = ["typing"]

import asyncio
import contextvars
import functools
import ssl
import warnings
from asyncio import sslproto
from collections.abc import Callable
from typing import Any

from .. import _core
from .._core import TLS_CLOSED, TLS_DRAINING, TLS_HANDSHAKE, TLS_OPEN, TLS_SHUTDOWN
from .._cpython.names import SSL_RETRY_ERRORS, constants, logger
from .._cpython.transports import get_raw_ssl_object
from .handshakes import HandshakeScheduler


def _validate_timeout(parameter_name: str, seconds: float | None, default_seconds: float) -> float:
    if seconds is not None and seconds <= 0:
        raise ValueError(f"{parameter_name} should be a positive number, got {seconds}")
    return default_seconds if seconds is None else seconds


class SSLTransport(_core.TlsCore):
    """The transport of the user's protocol. The lower transport has a CiphertextProtocol."""

    # asyncio's sendfile() and start_tls() read these two attributes.
    _sendfile_compatible = constants._SendfileMode.FALLBACK
    _start_tls_compatible = True

    _is_closing = True  # False from the end of __init__ until closing starts
    _was_closed_twice = False
    _is_protocol_connected = False  # connection_made() was called, so connection_lost() is due
    _was_eof_delivered = False
    _has_lower_eof = False
    _has_close_notify = False  # the peer's close_notify has been read
    _handshake_start_time = 0.0
    _timer: asyncio.TimerHandle | None = None

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        protocol: asyncio.BaseProtocol,
        context: ssl.SSLContext | None,
        waiter: asyncio.Future[None] | None,
        *,
        server_side: bool = False,
        server_hostname: str | None = None,
        ssl_handshake_timeout: float | None = None,
        ssl_shutdown_timeout: float | None = None,
        upgrade: bool = False,
    ) -> None:
        self._handshake_timeout = _validate_timeout(
            "ssl_handshake_timeout", ssl_handshake_timeout, constants.SSL_HANDSHAKE_TIMEOUT
        )
        self._shutdown_timeout = _validate_timeout(
            "ssl_shutdown_timeout", ssl_shutdown_timeout, constants.SSL_SHUTDOWN_TIMEOUT
        )
        context = context or sslproto._create_transport_context(server_side, server_hostname)
        incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._ssl_object = context.wrap_bio(
            incoming,
            outgoing,
            server_side=server_side,
            server_hostname=None if server_side else server_hostname or None,
        )
        self._bind_ssl_objects(
            incoming, outgoing, self._ssl_object, get_raw_ssl_object(self._ssl_object)
        )
        self.set_protocol(protocol)
        self._extra_info: dict[str, Any] = {"sslcontext": context}
        self._scheduler: HandshakeScheduler = loop._handshake_scheduler
        self._handshake_waiter = waiter
        self._is_protocol_connected = upgrade
        self._is_closing = False

    def __repr__(self) -> str:
        return f"<{type(self).__name__} over {self._lower!r}>"

    def __del__(self, warn: Any = warnings.warn) -> None:
        if not self._is_closing:
            self._is_closing = True
            warn(f"unclosed transport {self!r}", ResourceWarning)

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        if name in self._extra_info:
            return self._extra_info[name]
        return default if self._lower is None else self._lower.get_extra_info(name, default)

    def is_closing(self) -> bool:
        return self._is_closing or (self._lower is not None and self._lower.is_closing())

    def is_reading(self) -> bool:
        return not self._reader_paused

    def pause_reading(self) -> None:
        self._reader_paused = True

    def resume_reading(self) -> None:
        if self._reader_paused:
            self._reader_paused = False
            self._schedule_processing()

    def can_write_eof(self) -> bool:
        return False

    def close(self) -> None:
        self._was_closed_twice = self._is_closing
        self._is_closing = True
        self._free_ssl_objects_if_closed()
        if self._phase in (TLS_HANDSHAKE, TLS_CLOSED):
            self._force_close(None)
        elif self._phase != TLS_SHUTDOWN and self._timer is None:
            self._start_timer(self._shutdown_timeout, self._expire_shutdown)
            self._phase = TLS_DRAINING
            self._process_in_context()

    def abort(self) -> None:
        self._force_close(None)

    def _force_close(self, error: BaseException | None) -> None:
        self._is_closing = True
        self._phase = TLS_CLOSED
        if self._lower is not None:
            self._lower._force_close(error)

    def _fatal_error(
        self, error: BaseException, message: str = "Fatal error on SSL protocol"
    ) -> None:
        lower_transport = self._lower
        self._force_close(error)
        if isinstance(error, OSError):
            if self._loop.get_debug():
                logger.debug("%r: %s", self, message, exc_info=error)
        elif not isinstance(error, asyncio.CancelledError):
            self._loop.call_exception_handler(
                {
                    "message": message,
                    "exception": error,
                    "transport": lower_transport,
                    "protocol": self.get_protocol(),
                }
            )

    def _schedule_processing(self) -> None:
        self._loop.call_soon(self._process_ciphertext, context=self._connection_context)

    def _process_ciphertext(self) -> None:
        """Process the buffered ciphertext according to the current phase."""
        if self._phase == TLS_HANDSHAKE:
            self._schedule_handshake_step()
        elif self._phase == TLS_OPEN:
            self._decrypt_incoming()
        elif self._phase == TLS_DRAINING:
            self._drain_incoming()
        elif self._phase == TLS_SHUTDOWN:
            self._run_shutdown_step()

    def _start_timer(self, delay_seconds: float, callback: Callable[[], None]) -> None:
        self._timer = self._loop.call_later(
            delay_seconds, callback, context=self._connection_context
        )

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _wake_waiter(self, error: BaseException | None) -> None:
        waiter, self._handshake_waiter = self._handshake_waiter, None
        if waiter is None or waiter.done():
            return
        if error is None:
            waiter.set_result(None)
        else:
            waiter.set_exception(error)

    # The methods below implement the handshake.

    def _start_handshake(self, lower_transport: asyncio.BaseTransport) -> None:
        if self.get_protocol() is None:  # connection_lost() has already run
            return
        self._lower = lower_transport
        context = getattr(lower_transport, "_connection_context", None)
        self._connection_context = contextvars.copy_context() if context is None else context
        if self._is_closing:
            self._force_close(None)
            return
        if self._loop.get_debug():
            logger.debug("%r starts SSL handshake", self)
            self._handshake_start_time = self._loop.time()
        self._phase = TLS_HANDSHAKE
        self._start_timer(self._handshake_timeout, self._check_handshake_timeout)
        self._run_handshake_step()

    def _check_handshake_timeout(self) -> None:
        """Abort the handshake, unless deferred steps caused the delay.

        asyncio would have run those steps and polled again before this timer, so the timeout is
        postponed until after the steps and one more poll.
        """
        scheduler = self._scheduler

        def expire_after_deferred_steps() -> None:
            if scheduler.deferred_steps:
                scheduler.defer_step(self._expire_handshake)
            else:
                self._expire_handshake()

        def restart_timer() -> None:
            if self._phase == TLS_HANDSHAKE:
                self._start_timer(0, expire_after_deferred_steps)

        if scheduler.deferred_steps:
            scheduler.defer_step(restart_timer)
        else:
            self._expire_handshake()

    def _expire_handshake(self) -> None:
        if self._phase != TLS_HANDSHAKE:
            return
        message = (
            f"SSL handshake is taking longer than {self._handshake_timeout} seconds: "
            "aborting the connection"
        )
        self._fatal_error(ConnectionAbortedError(message), "Fatal error on transport")

    def _schedule_handshake_step(self) -> None:
        if type(self._lower) is not _core.SocketTransport:
            self._run_handshake_step()
        elif self._scheduler.has_budget():
            self._scheduler.run_step(self._run_handshake_step)
        else:
            # More bytes, an EOF or a reset must be seen after this step, as on asyncio.
            self._lower.pause_reading()
            context: Any = self._connection_context
            self._scheduler.defer_step(functools.partial(context.run, self._run_deferred_step))

    def _run_deferred_step(self) -> None:
        if self._phase != TLS_HANDSHAKE or self._lower.is_closing():
            return
        try:
            self._lower.resume_reading()
            self._run_handshake_step()
        except SystemExit, KeyboardInterrupt:
            raise
        except BaseException as error:  # the message is the same as the lower transport's
            self._fatal_error(error, "Fatal error: protocol.data_received() call failed.")

    def _run_handshake_step(self) -> None:
        ssl_object = self._ssl_object
        try:
            self._call_exclusively(ssl_object.do_handshake)
            certificate = ssl_object.getpeercert()
        except SSL_RETRY_ERRORS:
            self._flush_outgoing()
            return
        except Exception as error:
            self._fail_handshake(error)
            return
        self._stop_timer()
        self._phase = TLS_OPEN
        if self._loop.get_debug() and self._handshake_start_time:
            elapsed_seconds = self._loop.time() - self._handshake_start_time
            logger.debug("%r: SSL handshake took %.1f ms", self, elapsed_seconds * 1e3)
        self._extra_info.update(
            peercert=certificate,
            cipher=ssl_object.cipher(),
            compression=ssl_object.compression(),
            ssl_object=ssl_object,
        )
        self._flush_outgoing()
        if not self._is_protocol_connected:
            self._is_protocol_connected = True
            self.get_protocol().connection_made(self)
        self._wake_waiter(None)
        self._decrypt_incoming()

    def _fail_handshake(self, error: Exception) -> None:
        self._stop_timer()
        reason = " on verifying the certificate" if isinstance(error, ssl.CertificateError) else ""
        self._fatal_error(error, f"SSL handshake failed{reason}")
        self._wake_waiter(error)

    # The methods below implement the shutdown.

    def _handle_close_notify(self) -> None:
        self._has_close_notify = True
        self._deliver_eof()
        if self._phase == TLS_OPEN:
            self.close()

    def _handle_lower_eof(self) -> bool:
        """Return whether the lower transport must stay open until buffered data is delivered."""
        self._has_lower_eof = True
        if self._loop.get_debug():
            logger.debug("%r received EOF", self)
        if self._phase == TLS_HANDSHAKE:
            self._fail_handshake(ConnectionResetError())
            return False
        if self._phase == TLS_OPEN:
            self._phase = TLS_DRAINING
        self._process_ciphertext()
        return self._phase == TLS_DRAINING

    def _drain_incoming(self) -> None:
        has_unread_data = self._decrypt_incoming()
        # Data that the peer sent before its EOF is delivered, however slowly the protocol reads.
        if self._phase == TLS_DRAINING and (
            self._is_closing or self._has_close_notify or not has_unread_data
        ):
            # The timer runs until the connection is lost: the peer may never read the queued data.
            if self._timer is None:
                self._start_timer(self._shutdown_timeout, self._expire_shutdown)
            self._phase = TLS_SHUTDOWN
            self._run_shutdown_step()

    def _run_shutdown_step(self) -> None:
        try:
            if not self._has_lower_eof:
                self._call_exclusively(self._ssl_object.unwrap)
        except SSL_RETRY_ERRORS:
            self._flush_outgoing()
        except ssl.SSLError as error:
            self._fatal_error(error, "Fatal error on transport")
        else:
            self._flush_outgoing()
            self._deliver_eof()
            if self._lower is not None:
                self._loop.call_soon(self._lower.close)

    def _expire_shutdown(self) -> None:
        self._force_close(TimeoutError("SSL shutdown timed out"))

    def _deliver_eof(self) -> None:
        if self._was_eof_delivered or not self._is_protocol_connected:
            return
        self._was_eof_delivered = True
        protocol: Any = self.get_protocol()
        try:
            if protocol.eof_received():
                logger.warning("returning true from eof_received() has no effect when using ssl")
        except KeyboardInterrupt, SystemExit:
            raise
        except BaseException as error:
            self._fatal_error(error, "Error calling eof_received()")

    def _handle_connection_lost(self, error: Exception | None) -> None:
        self._is_closing = True
        self._phase = TLS_CLOSED
        self._discard_unsent_data()
        self._stop_timer()
        if self._is_protocol_connected:
            self._is_protocol_connected = False
            connection_lost = self.get_protocol().connection_lost
            self._loop.call_soon(connection_lost, error, context=self._connection_context)
        self._lower = self._connection_context = None
        self.set_protocol(None)  # type: ignore[arg-type]
        self._wake_waiter(error)
        self._free_ssl_objects_if_closed()

    def _free_ssl_objects_if_closed(self) -> None:
        """As on the standard loop, close() on a closing transport frees the SSL objects."""
        if self._was_closed_twice and self._lower is None:
            self._extra_info.clear()
            vars(self).pop("_ssl_object", None)


class CiphertextProtocol(asyncio.Protocol):
    """The lower transport's protocol, which forwards its events to an SSLTransport."""

    __slots__ = ("_tls", "data_received")

    def __init__(self, tls: SSLTransport) -> None:
        self._tls = tls
        self.data_received = tls._feed_ciphertext  # type: ignore[method-assign, assignment]

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._tls._start_handshake(transport)

    def eof_received(self) -> bool:
        return self._tls._handle_lower_eof()

    def connection_lost(self, exc: Exception | None) -> None:
        self._tls._handle_connection_lost(exc)

    def pause_writing(self) -> None:
        self._tls._lower_paused = True

    def resume_writing(self) -> None:
        self._tls._lower_paused = False
        self._tls._flush_outgoing()
