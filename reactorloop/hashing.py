"""Digests and key derivation that do not block the loop, with `hashlib`'s arguments and errors.

Buffers are read in place, so they must not change until the call returns. Cancelling drops a
queued job, and each function says whether it stops a running job. Except in `file_digest`, a job
that falls back to `hashlib`, as BLAKE2 with parameters does, always runs to completion.

Each call raises `TypeError` if `executor` is not a `reactorloop.Executor` or None, and
`RuntimeError` if it needs a worker of an executor that has been shut down.
"""

from __future__ import annotations

import asyncio
import functools
import hashlib
import hmac
import inspect
import operator
import os
import stat
import sys
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple, Protocol

from . import _core, fs
from ._cpython.blocking_streams import drain_read_buffer, get_blocking_stream_fd
from ._cpython.fakes import get_replaced_open
from ._cpython.libcrypto import load_libcrypto
from ._pool.cancellation import StopToken, await_job
from ._pool.defaults import get_pool
from ._pool.executor import Executor
from ._pool.fairness import should_yield
from ._pool.pool import Pool
from ._pool.serial import SerialLock, SerialLockGuard

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, StrOrBytesPath

__all__ = ["Hasher", "digest", "file_digest", "hmac_digest", "pbkdf2_hmac", "scrypt"]


# Hashing up to this many bytes inline takes less time than a round trip to a worker.
_MAX_INLINE_BYTES = 2048
_NEVER_INLINE = -1
_CHUNK_BYTES = 256 * 1024
_MAX_SHAKE_BYTES = 2**29 - 1
_LIBCRYPTO_NAMES = {
    "blake2b": "blake2b512",
    "blake2s": "blake2s256",
    "shake_128": "shake128",
    "shake_256": "shake256",
}
_CONSTRUCTOR_NAMES = {
    getattr(hashlib, name): name for name in hashlib.algorithms_guaranteed if hasattr(hashlib, name)
}


load_libcrypto()


class _SupportsGetBuffer(Protocol):
    def getbuffer(self) -> ReadableBuffer: ...


class _SupportsReadInto(Protocol):
    def readable(self) -> bool: ...
    def readinto(self, buffer: bytearray, /) -> int | None: ...


class _Algorithm(NamedTuple):
    native: object | None  # libcrypto's digest, or None if the work must go to `hashlib`.
    is_shake: bool


@functools.lru_cache(maxsize=256)
def _get_algorithm(name: str, usedforsecurity: bool = True) -> _Algorithm:
    """Return the algorithm called `name`. Raises as `hashlib.new` does for an unknown name."""
    sample = hashlib.new(name, usedforsecurity=usedforsecurity)
    libcrypto_name = _LIBCRYPTO_NAMES.get(sample.name, sample.name.replace("_", "-"))
    return _Algorithm(_core.fetch_algorithm(libcrypto_name), _is_shake(sample))


def _get_algorithm_with_options(name: Any, options: dict[str, Any]) -> _Algorithm:
    if isinstance(name, str) and options.keys() <= {"usedforsecurity"}:
        return _get_algorithm(name, bool(options.get("usedforsecurity", True)))
    return _Algorithm(None, _is_shake(_create_hash(name, options)))


def _is_shake(state: Any) -> bool:
    return getattr(state, "digest_size", None) == 0


def _create_hash(name: str | Callable[..., Any], options: dict[str, Any]) -> Any:
    return name(**options) if callable(name) else hashlib.new(name, **options)


@functools.lru_cache(maxsize=256)
def _get_hmac_algorithm(name: str) -> object | None:
    """Return libcrypto's digest, or None if the standard function must run or raise the error."""
    try:
        algorithm, is_shake = _get_algorithm(name)
    except TypeError, ValueError:
        return None
    return None if is_shake else algorithm


def _get_inline_limit(executor: Executor | None) -> int:
    """Return the maximum number of bytes to hash inline. An explicit `executor` gets every job."""
    return _MAX_INLINE_BYTES if executor is None else _NEVER_INLINE


def _check_length(name: str, is_shake: bool, length: int | None) -> None:
    if length is None:
        if is_shake:
            raise TypeError(f"length is required for {name}, got None")
    elif not is_shake:
        raise TypeError(f"length must be None for {name}, which has a fixed size; got {length!r}")
    elif not 0 <= operator.index(length) <= _MAX_SHAKE_BYTES:
        raise ValueError(f"length must be between 0 and {_MAX_SHAKE_BYTES}, got {length!r}")


def _finalize_hash(state: Any, length: int | None) -> bytes:
    result: bytes = state.digest() if length is None else state.digest(length)
    return result


def _digest_with_hashlib(state: Any, data: ReadableBuffer, length: int | None) -> bytes:
    state.update(data)
    return _finalize_hash(state, length)


def _file_digest_with_hashlib(file: Any, state: Any, length: int | None, stop: StopToken) -> bytes:
    def update(chunk: ReadableBuffer) -> None:
        if stop.requested:
            raise asyncio.CancelledError
        state.update(chunk)

    if _is_path(file):
        with open(file, "rb") as opened:
            while chunk := opened.read(_CHUNK_BYTES):
                update(chunk)
    else:
        stoppable: Any = types.SimpleNamespace(update=update)
        hashlib.file_digest(file, lambda: stoppable)
    return _finalize_hash(state, length)


def _is_hashlib_file(file: object) -> bool:
    return hasattr(file, "getbuffer") or hasattr(file, "readinto")


def _is_path(file: object) -> bool:
    return isinstance(file, str | bytes | os.PathLike) and not _is_hashlib_file(file)


async def _is_stream_path(pool: Pool, path: StrOrBytesPath) -> bool:
    """Return whether `path` names a FIFO or a character device, whose reads wait for a peer."""
    if sys.platform == "win32":
        return False  # There, stat() on a named pipe connects to it and uses up the connection.
    try:
        mode = (await pool.call(os.stat, (path,), {})).st_mode
    except OSError, ValueError:
        return False  # Opening the path reports the error.
    return stat.S_ISFIFO(mode) or stat.S_ISCHR(mode)


async def _digest_async_file(file: Any, hasher: Hasher, length: int | None) -> bytes:
    while chunk := await file.read(_CHUNK_BYTES):
        await hasher.update(chunk)
    return await hasher.digest(length)


async def digest(
    name: str,
    data: ReadableBuffer,
    *,
    length: int | None = None,
    executor: Executor | None = None,
    **options: Any,
) -> bytes:
    """Return `hashlib.new(name, data, **options).digest()`.

    Cancelling drops a queued job, and stops a running one at its next chunk.

    Args:
        name: Any algorithm name that `hashlib` accepts.
        data: A contiguous buffer, which must not change until the call returns.
        length: The digest size in bytes. Required for a SHAKE, and rejected otherwise.
        executor: The pool to use. None selects the shared hashing pool, or no pool for 2 KiB
            or less.
        options: `usedforsecurity`, and BLAKE2's parameters.

    Raises:
        TypeError: `data` is not a buffer, or `length` does not suit the algorithm.
        ValueError: `name` is unknown, or `length` or an option is out of range.
    """
    pool = get_pool(executor, "hashing")
    algorithm, is_shake = (
        _get_algorithm_with_options(name, options) if options else _get_algorithm(name)
    )
    max_inline_bytes = _get_inline_limit(executor)
    if is_shake or length is not None:
        _check_length(name, is_shake, length)
        max_inline_bytes = _NEVER_INLINE
    if algorithm is None:
        return await pool.call(
            _digest_with_hashlib, (_create_hash(name, options), data, length), {}
        )
    result = _core.digest(pool, algorithm, data, length, max_inline_bytes)
    if not isinstance(result, bytes):
        return await result
    if should_yield():
        await asyncio.sleep(0)
    return result


async def file_digest(
    path: StrOrBytesPath | BinaryIO | fs.File[bytes] | _SupportsGetBuffer | _SupportsReadInto,
    name: str | Callable[..., Any],
    *,
    length: int | None = None,
    executor: Executor | None = None,
    **options: Any,
) -> bytes:
    """Return the digest of a file, which is read one chunk at a time.

    Cancelling stops at the next chunk, and ends a wait on a pipe, terminal or socket. An open
    file stays open, at the position that the read had reached.

    Args:
        path: A path, an `fs.File`, or any file object that `hashlib.file_digest` accepts.
        name: An algorithm name, or a callable that returns a hash object.
        length: The digest size in bytes. Required for a SHAKE, and rejected otherwise.
        executor: The pool to use. None selects the shared hashing pool.
        options: `usedforsecurity`, and BLAKE2's parameters.

    Raises:
        OSError: The file cannot be opened or read.
        TypeError: `path` is not a path or a file, or `length` does not suit the algorithm.
        ValueError: The file is not open for reading bytes, or `name` is unknown.
    """
    pool = get_pool(executor, "hashing")
    state = _create_hash(name, options)
    _check_length(str(name), _is_shake(state), length)
    file: Any = path

    # Streams are read through `fs`, so that a stalled writer occupies no hashing worker, and so
    # that cancelling ends the wait.
    if _is_path(file):
        algorithm = None
        if isinstance(name, str) and get_replaced_open() is None:
            algorithm = _get_algorithm_with_options(name, options).native
        if algorithm is not None:
            result = await _core.file_digest(pool, algorithm, file, length)
            if result is not None:  # The native job returns None, without reading, for a stream.
                return result
        if algorithm is not None or await _is_stream_path(pool, file):
            async with fs.open(file, "rb", buffering=0, executor=executor) as stream:
                hasher = Hasher(lambda: state, executor=executor)
                return await _digest_async_file(stream, hasher, length)
    elif inspect.iscoroutinefunction(getattr(file, "read", None)):
        if not isinstance(await file.read(0), bytes):
            raise ValueError(f"{file!r} is not a file-like object in binary reading mode.")
        return await _digest_async_file(file, Hasher(lambda: state, executor=executor), length)
    elif not (_is_hashlib_file(file) or hasattr(file, "read")):
        raise TypeError(f"path must be a path or an open file, got {type(file).__name__}")
    elif sys.platform != "win32" and (fd := get_blocking_stream_fd(file)) is not None:
        async with fs.open(fd, "rb", buffering=0, closefd=False, executor=executor) as stream:
            hasher = Hasher(lambda: state, executor=executor)
            await hasher.update(await await_job(pool.call(drain_read_buffer, (file,), {})))
            return await _digest_async_file(stream, hasher, length)

    stop = StopToken()
    arguments = file, state, length, stop
    return await await_job(pool.call(_file_digest_with_hashlib, arguments, {}), stop)


async def hmac_digest(
    key: ReadableBuffer,
    msg: ReadableBuffer,
    digest: str | Callable[..., Any],
    *,
    executor: Executor | None = None,
) -> bytes:
    """Return `hmac.digest(key, msg, digest)`.

    Cancelling drops a queued job, and stops a running one at its next chunk.

    Args:
        key: The secret key.
        msg: A contiguous buffer, which must not change until the call returns.
        digest: An algorithm name or a hash constructor.
        executor: The pool to use. None selects the shared hashing pool, or no pool for 2 KiB
            or less.

    Raises:
        TypeError: `key` or `msg` is not a buffer.
        ValueError: `digest` is unknown.
    """
    pool = get_pool(executor, "hashing")
    name = digest if isinstance(digest, str) else _CONSTRUCTOR_NAMES.get(digest)
    algorithm = None if name is None else _get_hmac_algorithm(name)
    max_inline_bytes = _get_inline_limit(executor)
    result = None
    if algorithm is not None:
        result = _core.hmac_digest(pool, algorithm, key, msg, max_inline_bytes)
    if result is None:
        return await pool.call(hmac.digest, (key, msg, digest), {})
    if not isinstance(result, bytes):
        return await result
    if should_yield():
        await asyncio.sleep(0)
    return result


async def pbkdf2_hmac(
    hash_name: str,
    password: ReadableBuffer,
    salt: ReadableBuffer,
    iterations: int,
    dklen: int | None = None,
    *,
    executor: Executor | None = None,
) -> bytes:
    """Return `hashlib.pbkdf2_hmac(...)`. SHA-256 and SHA-512 jobs share a worker's vector lanes.

    Cancelling drops a queued job, and stops a running one within 512 iterations.

    Args:
        hash_name: The name of the HMAC's digest algorithm.
        password: The password.
        salt: The salt.
        iterations: The iteration count.
        dklen: The key size in bytes. None selects the digest size.
        executor: The pool to use. None selects the shared hashing pool.

    Raises:
        OverflowError: `iterations`, `dklen` or a buffer's size exceeds 2**31 - 1.
        ValueError: `hash_name` is unknown, or `iterations` or `dklen` is less than 1.
    """
    pool = get_pool(executor, "hashing")
    algorithm = _get_hmac_algorithm(hash_name)
    if algorithm is None or not isinstance(hashlib.pbkdf2_hmac, types.BuiltinFunctionType):
        arguments = (hash_name, password, salt, iterations, dklen)
        return await pool.call(hashlib.pbkdf2_hmac, arguments, {})
    return await _core.pbkdf2_hmac(pool, algorithm, password, salt, iterations, dklen)


async def scrypt(
    password: ReadableBuffer,
    *,
    salt: ReadableBuffer,
    n: int,
    r: int,
    p: int,
    maxmem: int = 0,
    dklen: int = 64,
    executor: Executor | None = None,
) -> bytes:
    """Return `hashlib.scrypt(...)`.

    Cancelling drops a queued job. A running job finishes, and its result is discarded.

    Args:
        password: The password.
        salt: The salt.
        n: The CPU and memory cost, a power of 2.
        r: The block size.
        p: The parallelisation factor.
        maxmem: The memory limit in bytes. 0 selects 32 MiB.
        dklen: The key size in bytes.
        executor: The pool to use. None selects the shared hashing pool.

    Raises:
        ValueError: A parameter is out of range, or the derivation would exceed `maxmem`.
    """
    options = {"salt": salt, "n": n, "r": r, "p": p, "maxmem": maxmem, "dklen": dklen}
    return await get_pool(executor, "hashing").call(hashlib.scrypt, (password,), options)


class Hasher:
    """Hashes a stream incrementally. Concurrent calls run in the order in which they start.

    A call raises `RuntimeError` while a call from another event loop is unfinished.

    Args:
        name: An algorithm name, or a callable that returns a hash object.
        executor: The pool to use. None selects the shared hashing pool, or no pool for an update
            of 2 KiB or less.
        options: `usedforsecurity`, and BLAKE2's parameters.

    Raises:
        ValueError: `name` is unknown, or an option is out of range.
    """

    def __init__(
        self, name: str | Callable[..., Any], *, executor: Executor | None = None, **options: Any
    ) -> None:
        get_pool(executor, "hashing")
        self._executor = executor
        self._max_inline_bytes = _get_inline_limit(executor)
        self._state: hashlib._Hash = _create_hash(name, options)
        self._queue = SerialLock()

    @property
    def name(self) -> str:
        """The canonical name of the algorithm."""
        return self._state.name

    @property
    def digest_size(self) -> int:
        """The size of the digest in bytes, or 0 for a SHAKE."""
        return self._state.digest_size

    async def update(self, data: ReadableBuffer) -> None:
        """Hash `data`, which must not change until the call returns.

        A cancelled call hashes either all of `data` or none of `data`.

        Raises:
            TypeError: `data` is not a buffer.
        """
        if isinstance(data, str):
            raise TypeError("Strings must be encoded before hashing")
        view = memoryview(data)
        async with SerialLockGuard(self._queue) as guard:
            self._queue.abandoned = False  # An abandoned update leaves no state to repair.
            if view.nbytes > self._max_inline_bytes:
                update = functools.partial(self._state.update, view)
                await self._queue.call(get_pool(self._executor, "hashing"), "update", update)
                return
            if guard.should_yield():
                await asyncio.sleep(0)
            self._state.update(view)

    async def digest(self, length: int | None = None) -> bytes:
        """Return the digest of the data so far. Cancelling does not change the hasher.

        Args:
            length: The digest size in bytes. Required for a SHAKE, and rejected otherwise.

        Raises:
            TypeError: `length` does not suit the algorithm.
            ValueError: `length` is out of range.
        """
        _check_length(getattr(self._state, "name", "the hash"), _is_shake(self._state), length)
        async with SerialLockGuard(self._queue):
            if length is None:
                return self._state.digest()
            pool = get_pool(self._executor, "hashing")
            return await pool.call(_finalize_hash, (self._state.copy(), length), {})

    async def hexdigest(self, length: int | None = None) -> str:
        """Return `digest(length)` in hexadecimal, with the same errors and cancellation."""
        return (await self.digest(length)).hex()
