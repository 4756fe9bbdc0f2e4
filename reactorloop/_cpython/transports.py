"""Access to the private state of ssl.SSLObject, asyncio's streams and its flow control."""

# mypy: disable-error-code="attr-defined"

__lazy_modules__ = ["typing"]

import asyncio
import ssl
from asyncio import Transport, transports
from typing import Any


def get_raw_ssl_object(ssl_object: ssl.SSLObject) -> object:
    """Return the C object behind `ssl_object`, or None if `read` or `write` is overridden."""
    is_unpatched = type(ssl_object) is ssl.SSLObject and {"read", "write"}.isdisjoint(
        vars(ssl_object)
    )
    return ssl_object._sslobj if is_unpatched else None


def take_unread_bytes(protocol: object) -> bytes:
    """Empty the buffer of the StreamReader of `protocol`, if any, and return the contents."""
    if not isinstance(protocol, asyncio.StreamReaderProtocol) or protocol._stream_reader is None:
        return b""
    unread_bytes = bytes(protocol._stream_reader._buffer)
    protocol._stream_reader._buffer.clear()
    return unread_bytes


class FlowControlProxy(transports._FlowControlMixin):
    """A proxy for a native transport that passes the type check of asyncio's sendfile fallback."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    def __getattribute__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_transport"), name)
