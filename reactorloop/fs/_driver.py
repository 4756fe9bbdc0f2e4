"""Runs an open file's calls in order, and chooses the thread for each.

A call is first tried on the loop's thread with `raw.io_allowed` false, so it can use only buffers
and the page cache. If it raises `WouldBlock`, it is resumed with `io_allowed` true: on a worker,
or, for a non-blocking stream, on the loop's thread once the descriptor is ready. A cancelled read
is rolled back. A cancelled write is dequeued, or else accepted whole.
"""

import asyncio
import contextlib
import errno
import functools
import io
import os
import threading
import warnings
import weakref
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, NamedTuple

from .._cpython.shutdown import call_after_atexit_handlers, has_main_thread_exited
from .._pool.cancellation import StopToken, run_uninterrupted
from .._pool.defaults import get_pool
from .._pool.executor import Executor
from .._pool.fairness import should_yield
from .._pool.serial import SerialLock, SerialLockGuard
from ._atomic import Replacement
from ._drain import join_drain_threads
from ._raw import MAX_INLINE_BYTES, WouldBlock
from ._system import system

_BLOCKED: Any = object()
_MAX_INLINE_LINES = 16  # A list of this many lines is likely to fit the buffer.


class _ClosedWhileWaiting(ValueError):
    """Another task closed the stream while a call was waiting for the peer."""


class Layers(NamedTuple):
    raw: Any  # a `RawFile` or a `Delegate`
    top: Any  # a `BinaryLayer`, a `TextLayer` or that `Delegate`
    replacement: Replacement | None = None
    close_owner: Callable[[], object] | None = None  # closes the object that owns the descriptor

    def close(self, commit_stop: StopToken | None = None) -> None:
        """Flush and close, which may block. An atomic file commits only with a `commit_stop`."""
        self.raw.io_allowed = True
        if self.replacement is None:
            return self._close_layers()
        try:
            if commit_stop is not None:
                self.top.flush()
                self.replacement.commit(commit_stop, self._close_layers)
        finally:
            # Closing `raw` first keeps a forked child from flushing its copy of the buffer into
            # the parent's temporary file.
            with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
                for close in self.replacement.discard, self._close_layers, self.raw.close:
                    stack.callback(close)

    def _close_layers(self) -> None:
        try:
            self.top.close()
        finally:
            if self.close_owner is not None:
                self.close_owner()


# This table also keeps the layers alive, or the garbage collector could close the lowest first.
_open_files: dict[weakref.ref[Driver], tuple[Layers, threading.Lock]] = {}


def _close_unreferenced_file(reference: weakref.ref[Driver]) -> None:
    layers, job_lock = _open_files.pop(reference, (None, None))
    if layers is None or (job_lock and job_lock.locked()):
        return  # The thread that holds `job_lock` was lost in a fork or at interpreter exit.
    layers.close()
    if layers.close_owner or layers.raw.closefd:
        warnings.warn(f"unclosed file {layers.raw.name!r}", ResourceWarning, stacklevel=1)


def _close_files_at_exit() -> None:
    with contextlib.ExitStack() as stack:  # ExitStack runs every callback, even after an error.
        stack.callback(join_drain_threads)
        for reference in _open_files.copy():
            stack.callback(_close_unreferenced_file, reference)


call_after_atexit_handlers(_close_files_at_exit)


class Driver:
    _failure: Exception | None = None  # the first error of an atomic file; prevents its commit
    _reads_interrupted = _writes_interrupted = False

    def __init__(self, layers: Layers, executor: Executor | None) -> None:
        self._layers, self._executor = layers, executor
        raw = self._raw = layers.raw
        self._top_layer = layers.top
        self.lock = self._write_lock = SerialLock()
        if raw.is_nonblocking and "+" in raw.mode and getattr(self._top_layer, "file", None) is raw:
            self._write_lock = SerialLock()  # A waiting read must not delay a write.
        self._wakeups: dict[asyncio.Event, asyncio.AbstractEventLoop] = {}
        self._reference = weakref.ref(self, _close_unreferenced_file)
        _open_files[self._reference] = layers, self.lock.job_lock

    def record_failure(self, error: BaseException | None) -> None:
        if self._layers.replacement is not None and self._failure is None:
            cancelled_error = OSError(errno.ECANCELED, "A write was interrupted", self._raw.name)
            self._failure = error if isinstance(error, Exception) else cancelled_error

    async def run_read[T](self, function: Callable[..., T], *args: object) -> T:
        """Run a call that consumes nothing if it is cancelled."""
        async with SerialLockGuard(self.lock) as guard:
            if not self._raw.readable():
                raise io.UnsupportedOperation("not readable")
            try:
                await self._prepare_call(guard, self.lock)
                result = await self._run_call(function, *args, reading=True)
            except asyncio.CancelledError:
                await run_uninterrupted(self._run_call(self._top_layer.rollback))
                raise
            except Exception as error:
                if isinstance(error, OSError):  # The read may have flushed earlier writes.
                    self.record_failure(error)
                self._top_layer.commit()
                raise
            self._top_layer.commit()
            return result

    async def run_change[T](
        self, function: Callable[..., T], *args: object, resumable: bool = True
    ) -> T:
        """Run a call that takes effect completely or not at all."""
        run_function: Callable[..., Awaitable[T]] = (
            self._run_call if resumable else self._run_with_io
        )
        return await self._run_write_step(lambda: run_function(function, *args))

    async def write_lines(self, lines: Iterable[Any]) -> None:
        async def write_each_line() -> None:
            self._raw.writable()  # raises if the file is closed
            if isinstance(lines, list | tuple) and len(lines) > _MAX_INLINE_LINES:
                await self._run_with_io(self._top_layer.writelines, list(lines))
                return
            for line in lines:  # The iterator may run user code, so use this thread.
                await self._run_call(self._top_layer.write, line)
                if self._top_layer.backlog or self._raw.unsent:
                    await self._send_backlog()

        await self._run_write_step(write_each_line)

    async def _run_write_step[T](self, write_step: Callable[[], Awaitable[T]]) -> T:
        try:
            async with SerialLockGuard(self._write_lock) as guard:
                await self._prepare_call(guard, self._write_lock)
                result = await write_step()
                await self._send_backlog()
                return result
        except BaseException as error:
            self.record_failure(error)
            raise

    async def close(self, clean: bool) -> None:
        """Close the file, even if cancelled. Only a `clean`, uncancelled close waits for a peer."""
        with self.lock.mutex:
            closed = self.lock.fast_calls_left and self._try_close_inline()
        if closed:  # After a large read, let other tasks run before the next file is opened.
            return await asyncio.sleep(0) if self._raw.budget_bytes < 0 else None
        for lock in self.lock, self._write_lock:
            lock.check_loop(asyncio.get_running_loop())
        self._interrupt_waits(writes=not clean)
        stop = StopToken(functools.partial(self._interrupt_waits, writes=True))
        await run_uninterrupted(self._close_in_order(stop if clean else None), stop)

    def _interrupt_waits(self, writes: bool) -> None:
        self._reads_interrupted = True
        self._writes_interrupted |= writes
        for wakeup, loop in self._wakeups.copy().items():
            if not loop.is_closed():
                wakeup.set()

    def _try_close_inline(self) -> bool:
        raw = self._raw
        if not raw.closed:
            # The last close of a deleted file frees its blocks, which is slow.
            if not raw.is_local or raw.writable() or not os.fstat(raw.get_fd()).st_nlink:
                return False
            self._layers.close()
        _open_files.pop(self._reference, None)
        return True

    async def _close_in_order(self, commit_stop: StopToken | None) -> None:
        is_duplex = self._write_lock is not self.lock
        write_guard = SerialLockGuard(self._write_lock) if is_duplex else contextlib.nullcontext()
        async with SerialLockGuard(self.lock), write_guard:
            if self._try_close_inline():
                return
            if self.lock.abandoned:
                self.record_failure(None)
            try:
                if commit_stop is not None and self._failure is not None:
                    raise self._failure
                if commit_stop is not None and self._raw.is_stream and self._raw.writable():
                    with contextlib.suppress(_ClosedWhileWaiting):
                        await self._run_call(self._top_layer.flush)
                        await self._send_backlog()
            except Exception:
                await self._close_on_worker(None)
                raise
            await self._close_on_worker(commit_stop)

    async def _close_on_worker(self, commit_stop: StopToken | None) -> None:
        try:
            await self._run_on_worker(self._layers.close, commit_stop)
        except Exception, asyncio.CancelledError:
            self._layers.close()  # The executor may have been shut down before the job ran.
            raise
        finally:
            if self._raw.closed:
                _open_files.pop(self._reference, None)

    async def _prepare_call(self, guard: SerialLockGuard, lock: SerialLock) -> None:
        if lock.abandoned and lock is self.lock:
            self.record_failure(None)
            await self._run_call(self._top_layer.rollback)
        lock.abandoned = False
        has_backlog = self._top_layer.backlog or self._raw.unsent
        if has_backlog and (lock is self._write_lock or not self._write_lock.waiters):
            await self._send_backlog()
        if guard.should_yield() or self._raw.budget_bytes < MAX_INLINE_BYTES * 7 // 8:
            await asyncio.sleep(0)
        self._raw.budget_bytes = MAX_INLINE_BYTES

    async def _send_backlog(self) -> None:
        """Write the data accepted beyond the buffer. If cancelled, the next call continues."""
        if self._top_layer.backlog:
            await self._run_call(self._top_layer.backlog.run_pending)
        while self._raw.unsent:
            await self._wait_until_ready(writing=True)
            await self._run_with_io(self._raw.unsent.send, self._raw.get_fd())

    async def _run_call[T](
        self, function: Callable[..., T], *args: object, reading: bool = False
    ) -> T:
        try:
            return function(*args)
        except WouldBlock:
            result: T = _BLOCKED
        while result is _BLOCKED:
            # This wait occupies no worker, and a write can still be cancelled whole.
            if self._raw.is_stream and (reading or self._raw.writable()):
                await self._wait_until_ready(writing=not reading)
            result = await self._run_with_io(function, *args, reading=reading)
            if result is _BLOCKED:  # A stream that is always ready must not delay `close` either.
                self._check_interrupted(writing=not reading)
        return result

    async def _run_with_io(
        self, function: Callable[..., Any], *args: object, reading: bool = False
    ) -> Any:
        if not self._raw.is_nonblocking:
            return await self._run_on_worker(function, *args, reading=reading)
        if should_yield():
            await asyncio.sleep(0)
        return self._call_with_io(function, args, StopToken())

    async def _run_on_worker(
        self, function: Callable[..., Any], *args: object, reading: bool = False
    ) -> Any:
        """Run `function` on a worker. Only a read can be stopped part way, as it can roll back."""
        pool, stop_token = get_pool(self._executor, "files"), StopToken()
        job = functools.partial(self._call_with_io, function, args, stop_token)
        if has_main_thread_exited():  # The pool is closed, but `atexit` handlers may use the file.
            await asyncio.sleep(0)
            return job()
        return await self.lock.call(pool, function.__name__, job, stop_token if reading else None)

    def _call_with_io(self, function: Callable[..., Any], args: Any, stop_token: StopToken) -> Any:
        raw = self._raw
        raw.io_allowed, raw.stop, raw.budget_bytes = True, stop_token, MAX_INLINE_BYTES
        try:
            return function(*args)
        except WouldBlock:
            return _BLOCKED
        finally:
            raw.io_allowed = False

    def _check_interrupted(self, writing: bool) -> None:
        is_interrupted = self._writes_interrupted if writing else self._reads_interrupted
        if is_interrupted and self._raw.is_stream:
            raise _ClosedWhileWaiting("I/O operation on closed file")

    async def _wait_until_ready(self, writing: bool) -> None:
        fd, is_fd_shared = (
            self._raw.get_fd(),
            not self._raw.closefd or self._write_lock is not self.lock,
        )
        while not (self._raw.unsent.is_writable(fd) if writing else system.is_readable(fd)):
            self._check_interrupted(writing)
            self._wakeups[wakeup := asyncio.Event()] = asyncio.get_running_loop()
            try:
                await system.watch_descriptor(fd, writing, wakeup, is_fd_shared)
            finally:
                del self._wakeups[wakeup]
