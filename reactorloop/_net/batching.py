"""The socket that `get_extra_info` returns on a loop that batches writes."""

__lazy_modules__ = ["typing"]

import operator
import socket
import weakref
from asyncio.trsock import TransportSocket
from typing import Any


def _forward_attribute(name: str) -> Any:
    return property(operator.attrgetter(f"_wrapped.{name}"))


class BatchingSocket(TransportSocket):
    """Sends batched writes before any call whose effect or result depends on earlier writes.

    The inherited methods, such as `fileno` and `dup`, read `_sock`. They expose the descriptor,
    whose later use cannot be observed, so the transport stops batching.
    """

    __slots__ = ("_transport_ref", "_wrapped")

    def __init__(self, transport: Any, wrapped: Any) -> None:
        self._transport_ref = weakref.ref(transport)
        self._wrapped = wrapped

    @property
    def _sock(self) -> socket.socket:
        sock: socket.socket = getattr(self._transport_ref(), "_sock", None) or self._wrapped._sock
        return sock

    def __repr__(self) -> str:
        return repr(self._wrapped)

    def shutdown(self, how: int) -> None:
        self._flush_writes().shutdown(how)

    def setsockopt(self, *args: Any) -> None:
        self._flush_writes().setsockopt(*args)

    def getsockopt(self, *args: Any) -> Any:
        return self._flush_writes().getsockopt(*args)

    def _flush_writes(self) -> Any:
        """Send all the loop's batched writes, TLS included, and return the wrapped socket."""
        if (transport := self._transport_ref()) is not None:
            transport._loop._flush_batched_writes()
        return self._wrapped

    family = _forward_attribute("family")
    type = _forward_attribute("type")
    proto = _forward_attribute("proto")
    getpeername = _forward_attribute("getpeername")
    getsockname = _forward_attribute("getsockname")
