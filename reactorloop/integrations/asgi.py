"""ASGI middleware that serves `http.response.pathsend` messages from `reactorloop.fs`.

An application that finds the extension in its scope sends a file's path in place of its contents.
The middleware converts that message into `http.response.body` messages. It reads each chunk only
after the server has accepted the previous chunk, which provides back-pressure and bounds memory.
"""

import asyncio
import sys
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

from .. import fs

__all__ = ["PathSendMiddleware"]

type _Scope = MutableMapping[str, Any]
type _Message = MutableMapping[str, Any]
type _Receive = Callable[[], Awaitable[_Message]]
type _Send = Callable[[_Message], Awaitable[None]]
type _Application = Callable[[_Scope, _Receive, _Send], Awaitable[None]]

_PATHSEND = "http.response.pathsend"
# A transfer to a slow client retains two chunks. Chunks of 1 MiB are only about 7% faster.
_CHUNK_BYTES = 256 * 1024


class PathSendMiddleware:
    """Offer the `http.response.pathsend` extension on an asyncio server that does not have it.

    A scope that is not HTTP, or that already has the extension, is passed through unchanged.
    A file is sent up to the response's Content-Length or, without that header, to its end.
    Cancelling the request, or a client disconnect, stops the transfer and closes the file.

    Args:
        app: The ASGI application to wrap.

    Raises:
        OSError: From the application's `send`, if the file cannot be opened or read.
        RuntimeError: From the application's `send`, if the file is shorter than Content-Length.
    """

    def __init__(self, app: _Application) -> None:
        self.app = app

    async def __call__(self, scope: _Scope, receive: _Receive, send: _Send) -> None:
        if scope["type"] != "http" or _PATHSEND in (scope.get("extensions") or ()):
            await self.app(scope, receive, send)
            return
        request = _Request(scope, receive, send)
        try:
            await self.app(request.inner_scope, request.receive, request.send)
        finally:
            request.update_outer_scope()


class _Request:
    """The scope, `receive` and `send` that the wrapped application uses for one request."""

    def __init__(self, scope: _Scope, receive: _Receive, send: _Send) -> None:
        # The scope is copied because outer middleware must not see the extension: its own file
        # responses do not pass through this middleware.
        extensions = {**(scope.get("extensions") or {}), _PATHSEND: {}}
        self.inner_scope = {**scope, "extensions": extensions}
        self._outer_scope = scope
        self._original_scope = dict(self.inner_scope)
        self._outer_receive = receive
        self._outer_send = send
        self._response_headers: tuple[tuple[bytes, bytes], ...] = ()
        self._is_disconnected = False
        self._transfer_finished: asyncio.Event | None = None

    def update_outer_scope(self) -> None:
        """Copy the application's changes to the outer scope, where middleware reads the route."""
        for key, value in self.inner_scope.items():
            is_changed = key not in self._original_scope or value is not self._original_scope[key]
            if is_changed and key != "extensions":
                self._outer_scope[key] = self._original_scope[key] = value

    async def receive(self) -> _Message:
        if self._transfer_finished is None:
            return await self._receive_from_server()
        # The transfer now consumes the server's messages. ASGI specifies a disconnect as the
        # result of receive() after the response has been sent.
        await self._transfer_finished.wait()
        return {"type": "http.disconnect"}

    async def send(self, message: _Message) -> None:
        if message["type"] == _PATHSEND:
            await self._send_file(message["path"])
            return
        if message["type"] == "http.response.start":
            # Outer middleware may edit the list of headers, so the declared length needs a copy.
            self._response_headers = tuple(message.get("headers", ()))
            message = {**message, "headers": list(self._response_headers)}
            self.update_outer_scope()
        await self._outer_send(message)

    async def _receive_from_server(self) -> _Message:
        message = await self._outer_receive()
        if message["type"] == "http.disconnect":
            self._is_disconnected = True
        return message

    async def _wait_for_disconnect(self) -> None:
        while not self._is_disconnected:
            await self._receive_from_server()

    async def _send_body(self, body: bytes, more_body: bool) -> None:
        await self._outer_send({"type": "http.response.body", "body": body, "more_body": more_body})

    def _get_content_length(self) -> int | None:
        for name, value in self._response_headers:
            if name.lower() == b"content-length":
                return int(value)
        return None

    async def _send_file(self, path: str) -> None:
        if self.inner_scope["method"] == "HEAD":
            await self._send_body(b"", more_body=False)
            return
        content_length = self._get_content_length()
        remaining_bytes = sys.maxsize if content_length is None else content_length
        disconnect_task = None
        try:
            async with fs.open(path, "rb", buffering=0) as file:
                while not self._is_disconnected:
                    chunk = await file.read(min(remaining_bytes, _CHUNK_BYTES))
                    remaining_bytes -= len(chunk)
                    if not chunk and remaining_bytes and content_length is not None:
                        raise RuntimeError(
                            f"file {path!r} ended after {content_length - remaining_bytes} bytes, "
                            f"but Content-Length is {content_length}"
                        )
                    if not chunk or not remaining_bytes:
                        await self._send_body(chunk, more_body=False)
                        return
                    if disconnect_task is None:
                        # Before ASGI 2.4, only receive() reports a disconnect. A response of one
                        # chunk has no later read to stop, so it does not need this task.
                        self._transfer_finished = asyncio.Event()
                        disconnect_task = asyncio.create_task(self._wait_for_disconnect())
                    await self._send_body(chunk, more_body=True)
                    # A cached read and a send can both complete without yielding to the loop.
                    await asyncio.sleep(0)
                    if disconnect_task.done():
                        disconnect_task.result()  # This raises the exception of a failed receive().
        finally:
            if disconnect_task is not None:
                disconnect_task.cancel()
            if self._transfer_finished is not None:
                self._transfer_finished.set()
