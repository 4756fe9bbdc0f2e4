"""Reading and writing a whole file.

A regular file takes at most one native job. Streams, atomic writes and calls under a replaced
`open` go through `fs.open`.
"""

import asyncio
import io
import os
from collections.abc import Buffer
from typing import Any

from .. import _core
from .._cpython.fakes import get_replaced_open
from .._pool.cancellation import await_job
from .._pool.defaults import get_pool
from .._pool.executor import Executor
from .._pool.fairness import should_yield
from ._binary import view_bytes
from ._offload import AnyPath
from ._open import open


async def _open_and_write(path: AnyPath, mode: str, data: Any, **options: Any) -> None:
    async with open(os.fspath(path), mode, **options) as file:
        await file.write(data)


async def read_bytes(path: AnyPath, *, executor: Executor | None = None) -> bytes:
    """Return the contents of a file. Cancelling stops the read and closes the file.

    Args:
        path: The file to read.
        executor: The pool to use. None selects the shared file pool.

    Raises:
        OSError: The file cannot be opened or read.
    """
    if get_replaced_open() is None:
        if executor is None and should_yield():
            await asyncio.sleep(0)
        result = _core.read_file(get_pool(executor, "files"), path, executor is None)
        data = result if isinstance(result, bytes) else await result
        if data is not None:  # The native job returns None, without reading, for a stream.
            return data
    async with open(os.fspath(path), "rb", executor=executor) as file:
        return await file.read()


async def read_text(
    path: AnyPath,
    encoding: str | None = None,
    errors: str | None = None,
    newline: str | None = None,
    *,
    executor: Executor | None = None,
) -> str:
    """Return the text of a file, as `open` reads it. Cancelling stops the read and closes the file.

    Args:
        path: The file to read.
        encoding: A codec name. None selects the default of `open`.
        errors: The codec's error handler. None selects "strict".
        newline: The translation of line endings, as for `open`.
        executor: The pool to use. None selects the shared file pool.

    Raises:
        LookupError: `encoding` is unknown.
        OSError: The file cannot be opened or read.
        UnicodeDecodeError: The contents are not valid in `encoding`.
    """
    if get_replaced_open() is not None:
        async with open(path, "r", -1, encoding, errors, newline, executor=executor) as file:
            return await file.read()
    data = await read_bytes(path, executor=executor)
    return io.TextIOWrapper(io.BufferedReader(io.BytesIO(data)), encoding, errors, newline).read()


async def write_bytes(
    path: AnyPath,
    data: Buffer,
    *,
    atomic: bool = False,
    executor: Executor | None = None,
) -> int:
    """Replace the contents of a file, and return the number of bytes written.

    A cancelled write is dequeued or completed. A cancelled atomic write leaves the file unchanged,
    unless its rename has started: then the call returns, and the next suspension point raises.

    Args:
        path: The file to create or overwrite.
        data: A contiguous buffer, which must not change until the call returns.
        atomic: Whether to write a temporary file, sync it and rename it to `path`. The call then
            either returns with all of `data` in the file, or raises with the file unchanged.
        executor: The pool to use. None selects the shared file pool.

    Raises:
        OSError: The file cannot be opened, written or replaced.
        TypeError: `data` is not a buffer.
    """
    pool, size = get_pool(executor, "files"), len(view_bytes(data))
    # The native job returns None, without writing, if `path` is a stream.
    if atomic or get_replaced_open() or await await_job(_core.write_file(pool, path, data)) is None:
        await _open_and_write(path, "wb", data, atomic=atomic, executor=executor)
    return size


async def write_text(
    path: AnyPath,
    data: str,
    encoding: str | None = None,
    errors: str | None = None,
    newline: str | None = None,
    *,
    atomic: bool = False,
    executor: Executor | None = None,
) -> int:
    """Replace the contents of a file with text, and return the number of characters written.

    Cancelling has the same effect as in `write_bytes`.

    Args:
        path: The file to create or overwrite.
        data: The text to write.
        encoding: A codec name. None selects the default of `open`.
        errors: The codec's error handler. None selects "strict".
        newline: The translation of line endings, as for `open`.
        atomic: As for `write_bytes`.
        executor: The pool to use. None selects the shared file pool.

    Raises:
        LookupError: `encoding` is unknown.
        OSError: The file cannot be opened, written or replaced.
        UnicodeEncodeError: `data` cannot be encoded. The file is unchanged.
    """
    encoded = io.BytesIO()
    text = io.TextIOWrapper(io.BufferedWriter(encoded), encoding, errors, newline)
    length = text.write(data)
    text.flush()
    if get_replaced_open() is None:
        await write_bytes(path, encoded.getvalue(), atomic=atomic, executor=executor)
    else:
        options = {"encoding": encoding, "errors": errors, "newline": newline}
        await _open_and_write(path, "w", data, atomic=atomic, executor=executor, **options)
    return length
