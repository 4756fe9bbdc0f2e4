"""Takes over reading from a built-in file object that is open on a pipe, terminal or socket."""

import io
import os
import socket
from typing import Any


def get_blocking_stream_fd(file: Any) -> int | None:
    """Return the descriptor of a built-in binary reader whose reads can block indefinitely.

    Returns None for every other object: a subclass or wrapper may transform the data, and a
    non-blocking descriptor or a socket timeout already bounds each read.
    """
    raw = file.raw if type(file) is io.BufferedReader else file
    if type(raw) is socket.SocketIO:
        is_builtin_type = type(vars(raw).get("_sock")) is socket.socket
    else:
        is_builtin_type = type(raw) is io.FileIO
    if not is_builtin_type or raw.closed or not raw.readable() or raw.seekable():
        return None
    fd: int = raw.fileno()
    return fd if os.get_blocking(fd) else None


def drain_read_buffer(file: Any) -> bytes:
    """Consume and return the bytes that `file` has buffered, without reading its descriptor."""
    if type(file) is not io.BufferedReader:
        return b""
    # A reader does not expose its buffer's size. With an empty buffer, read1() calls the raw
    # file's readinto(), whose result of None means that no data is available.
    raw_attributes: Any = vars(file.raw)
    raw_attributes["readinto"] = lambda buffer: None
    try:
        return file.read1()
    finally:
        del raw_attributes["readinto"]
