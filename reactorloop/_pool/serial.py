"""A FIFO lock that serializes the calls on one object, which several event loops may share.

All holders and waiters belong to one loop. A call from a second loop raises `LoopConflictError`,
unless the first loop is closed: its calls can never finish, so they are abandoned.
"""

import asyncio
import collections
import threading
from collections.abc import Callable

from .cancellation import StopToken, await_job
from .fairness import should_yield
from .pool import Pool

_MAX_FAST_CALLS = 256  # The caller must yield to the loop after this many fast calls.
_POLL_SECONDS = 0.001


class LoopConflictError(RuntimeError):
    """The object is in use by another event loop."""


class SerialLock:
    """A FIFO lock, which `async with SerialLockGuard(lock)` acquires.

    `fast_calls_left` is nonzero only while the lock is free. A call that does not suspend may then
    skip the lock: it holds `mutex` while it runs, and decrements `fast_calls_left`.
    """

    __slots__ = (
        "_job_token",
        "_resuming_thread",
        "abandoned",
        "fast_calls_left",
        "job_lock",
        "mutex",
        "waiters",
    )

    def __init__(self) -> None:
        self.mutex = threading.RLock()  # reentrant, because a collected coroutine releases the lock
        self.fast_calls_left = _MAX_FAST_CALLS
        # The first waiter holds the lock. Unlike a deque, this removes any waiter in constant time.
        self.waiters: collections.OrderedDict[SerialLockGuard, None] = collections.OrderedDict()
        self.job_lock = threading.Lock()  # held by a worker while it uses the object
        self.abandoned = False  # a call never finished; the next holder cleans up and resets this
        self._job_token: object = None
        self._resuming_thread: int | None = None

    async def call[T](
        self, pool: Pool, job_name: str, function: Callable[[], T], stop: StopToken | None = None
    ) -> T:
        """Run `function` on `pool` as `job_name`, and return its result. The lock must be held."""

        def run_job() -> T:
            with self.job_lock:
                if self._job_token is not token:
                    raise asyncio.CancelledError
                return function()

        run_job.__qualname__ = job_name
        token = self._job_token = object()
        return await await_job(pool.call(run_job, (), {}), stop)

    def suspend_fast_call(self) -> None:
        """Record, under `mutex`, that the current fast call will resume with the lock held.

        If another thread acquires the lock first, that thread sees the call as abandoned.
        """
        self.fast_calls_left = 0
        self._resuming_thread = threading.get_ident()

    def check_loop(self, loop: asyncio.AbstractEventLoop) -> None:
        """Abandon the calls of a closed loop. Raise if an open loop other than `loop` has calls."""
        with self.mutex:
            holder = next(iter(self.waiters), None)
            if holder is None or holder.loop is loop:
                return
            if not holder.loop.is_closed():
                raise LoopConflictError(
                    f"cannot call from {loop!r}: a call from another event loop, "
                    f"{holder.loop!r}, has not finished"
                )
            self.waiters.clear()
            self._abandon_call()

    def _abandon_call(self) -> None:
        """Mark the holder's call as abandoned. Its job is skipped if it has not started."""
        self.abandoned = True
        self._job_token = None

    def add_waiter(self, waiter: SerialLockGuard) -> None:
        with self.mutex:
            if self.waiters:
                self.check_loop(waiter.loop)
            if self.waiters:
                waiter.acquired = waiter.loop.create_future()
            elif self._resuming_thread is None:
                waiter.fast_calls_exhausted = not self.fast_calls_left
            elif self._resuming_thread != threading.get_ident():
                self._abandon_call()
            self._resuming_thread = None
            self.fast_calls_left = 0
            self.waiters[waiter] = None

    def remove_waiter(self, waiter: SerialLockGuard, abandon: bool) -> None:
        with self.mutex:
            if waiter not in self.waiters:
                return  # `check_loop` has removed the waiter.
            del self.waiters[waiter]
            if abandon:
                self._abandon_call()
            if self.waiters:
                acquired = next(iter(self.waiters)).acquired
                if acquired is not None and not acquired.done() and not waiter.loop.is_closed():
                    acquired.set_result(None)
            elif not self.abandoned:
                self.fast_calls_left = _MAX_FAST_CALLS


class SerialLockGuard:
    """One acquisition of the lock, as an asynchronous context manager."""

    __slots__ = ("_lock", "acquired", "fast_calls_exhausted", "loop")

    def __init__(self, lock: SerialLock) -> None:
        self._lock = lock
        self.loop = asyncio.get_running_loop()
        self.acquired: asyncio.Future[None] | None = None
        self.fast_calls_exhausted = False

    def should_yield(self) -> bool:
        """Count this call, and return whether the caller should let other tasks run first."""
        return self.fast_calls_exhausted or should_yield()

    async def __aenter__(self) -> SerialLockGuard:
        lock = self._lock
        try:
            lock.add_waiter(self)
            if self.acquired is not None:
                await self.acquired
            # An abandoned job has no loop to report its completion to, so poll for it.
            while lock.abandoned and lock.job_lock.locked():
                await asyncio.sleep(_POLL_SECONDS)
        except BaseException:
            lock.remove_waiter(self, abandon=False)
            raise
        return self

    async def __aexit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        # `GeneratorExit` and `KeyboardInterrupt` stop a call at any point, without its cleanup.
        has_finished = error_type is None or issubclass(
            error_type, Exception | asyncio.CancelledError
        )
        self._lock.remove_waiter(self, abandon=not has_finished)
