"""Applies a schedule to a loop, within what asyncio guarantees.

A callback that is already queued is never postponed, because that would break asyncio's order.
Instead a thread is paused before it posts, a descriptor is left unpolled, or the whole loop stalls.
Deferred events have their own scheduler, so the test cannot see them among the loop's timers.
"""

import itertools
import math
import sched
import sys
from asyncio import BaseTransport, Future, Handle, Task
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from inspect import iscoroutinefunction
from random import Random
from threading import Lock, get_native_id
from typing import Any

from ... import _core
from ..._core import TimerHandle, get_callable_name, get_real_time
from ..._cpython import for_tests, handles
from ..._cpython.loop import get_running_loop_or_none
from ..._cpython.names import set_result_unless_cancelled
from ..._loop import pending
from ..._loop.loop import BaseLoop
from ..._observe.pending import get_watch_owners
from ..._pool.pool import get_job_name
from .call_sites import CallSite, CallSiteResolver, extract_user_frames
from .schedule import EXTREME_AMOUNT, Kind, Point, Schedule

# These methods make their first attempt immediately, so there may be no I/O event to delay.
_SOCKET_METHODS = "accept connect recv recv_into recvfrom recvfrom_into".split()
_JOB_KINDS = Kind.JOB_START, Kind.JOB_END
_MAX_SINGLE_BYTE_READS, _MAX_SWAP_ATTEMPTS = 200, 10_000
_COARSE_CLOCK_SECONDS = 1 / 64  # the resolution of the coarsest system clock
_REAL_RESUME_TIMEOUT_SECONDS = 0.005
# On virtual time, a paused thread resumes after this long if a callback is blocking the loop.
_VIRTUAL_TIMEOUT_SECONDS = 0.5

type IdleCheck = Callable[[BaseLoop, int], float]  # called before an endless wait on real time


def _is_thread_executor(executor: object) -> bool:
    module = sys.modules.get("concurrent.futures.interpreter")
    is_interpreter_pool = isinstance(executor, getattr(module, "InterpreterPoolExecutor", ()))
    return isinstance(executor, ThreadPoolExecutor | None) and not is_interpreter_pool


class Perturber:
    """Perturbs one loop from construction until detach(). Any thread may attach or detach."""

    def __init__(
        self, loop: BaseLoop, schedule: Schedule, max_delay: float, check_idle: IdleCheck
    ) -> None:
        self.paused_thread_ids: set[int] = set()
        self._loop, self._schedule, self._sites = loop, schedule, CallSiteResolver(loop)
        self._max_delay, self._check_idle, self._is_attached = max_delay, check_idle, True
        self._deferred_events = sched.scheduler(
            lambda: self._get_time() if self._can_delay() else math.inf, lambda _: None
        )
        self._event_states: dict[tuple[int, str], str] = {}  # "muted", and then "released"
        self._split_points: dict[int, Point] = {}  # the latest read event or socket call, by fd
        self._remaining_pieces: dict[int, int] = {}  # the unread pieces of a split read, by fd
        self._executor_jobs: set[object] = set()
        self._last_completion_deadline = -math.inf
        self._latest_timers: dict[float, TimerHandle] = {}  # this iteration's, by delay
        self._swaps: list[tuple[TimerHandle, TimerHandle]] = []
        self._swap_attempts = iter(range(_MAX_SWAP_ATTEMPTS, 0, -1))
        overrides: dict[str, Any] = {
            "call_later": self._call_later,
            "call_soon_threadsafe": self._call_soon_threadsafe,
            "create_task": self._create_task,
            "run_in_executor": self._run_in_executor,
        } | {f"sock_{name}": partial(self._call_socket, f"sock_{name}") for name in _SOCKET_METHODS}
        # An attribute that the test has already mocked is not overridden.
        self._overrides = {name: overrides[name] for name in overrides.keys() - vars(loop).keys()}
        loop._set_perturber(self)
        vars(loop).update(self._overrides)

    def detach(self) -> None:
        """Remove the hooks, and release every deferred event."""
        loop, self._is_attached = self._loop, False
        for name, override in self._overrides.items():
            if vars(loop).get(name) is override:
                del vars(loop)[name]
        if loop._perturber is self:
            loop._set_perturber(None)
        if not loop.is_running() or get_running_loop_or_none() is loop:
            self._deferred_events.run(blocking=False)
        elif not self._deferred_events.empty():
            loop._post_callback(self._deferred_events.run, False)

    def _get_time(self) -> float:
        return get_real_time() if (clock := self._loop._clock) is None else clock._get_loop_time()

    def _can_delay(self) -> bool:
        """Return False if a delay would never end, as on a clock that the test advances itself."""
        return self._is_attached and getattr(self._loop._clock, "autojump", True)

    def _visit_point(self, kind: Kind, subject: str, call_site: CallSite) -> float:
        """Return the amount of the perturbation for this occurrence of a point, or 0."""
        point = Point(kind, subject, call_site)
        is_possible = self._can_delay() or (self._is_attached and not point.is_delay)
        return self._schedule.visit_point(point) if is_possible else 0

    def _defer_event(self, deadline: float, release: Callable[..., object], *args: object) -> None:
        self._deferred_events.enterabs(deadline, 0, release, args)
        if not self._is_attached:
            self._loop._post_callback(self._deferred_events.run, False)

    def get_next_deadline(self) -> float:
        return next((event.time for event in self._deferred_events.queue), math.inf)

    def begin_iteration(self) -> None:
        self._latest_timers.clear()
        if not self._deferred_events.empty():
            self._deferred_events.run(blocking=False)

    def limit_wait(self, timeout: float, callback_count: int) -> float:
        __tracebackhide__ = True
        if self._loop._clock is not None:  # the clock has accounted for get_next_deadline()
            return timeout
        if not self._deferred_events.empty():
            return min(timeout, self.get_next_deadline() - get_real_time())
        return self._check_idle(self._loop, callback_count) if timeout == math.inf else timeout

    # The methods below perturb tasks and threads.

    def _create_task(self, *args: Any, **kwargs: Any) -> Task[Any]:
        task: Task[Any] = type(self._loop).create_task(self._loop, *args, **kwargs)
        if isinstance(task, Task):  # a task factory may return any object
            self._sites.record_task(task)
        return task

    def _pause_thread(self, delay_seconds: float) -> None:
        """Block until the loop releases this thread, which orders the delay among the timers."""
        if delay_seconds:
            thread_id, lock = get_native_id(), Lock()
            lock.acquire()
            self.paused_thread_ids.add(thread_id)
            self._defer_event(self._get_time() + delay_seconds, self._resume_thread, lock)
            self._loop._post_callback(int)  # makes the loop compute its timeout again
            # The wait has a timeout, because a blocking callback may be waiting for this thread.
            timeout = _VIRTUAL_TIMEOUT_SECONDS if self._loop._clock else self._max_delay
            try:
                lock.acquire(timeout=timeout)
            finally:
                self.paused_thread_ids.discard(thread_id)

    def _resume_thread(self, lock: Lock) -> None:
        """Let the thread run first, so that it does not race with the loop's next callbacks."""
        lock.release()
        timeout = _VIRTUAL_TIMEOUT_SECONDS if self._loop._clock else _REAL_RESUME_TIMEOUT_SECONDS
        deadline = get_real_time() + timeout
        with suppress(NotImplementedError):
            while _core.list_thread_waits() is None and get_real_time() < deadline:
                _core.sleep_milliseconds(1)

    def _call_soon_threadsafe(self, callback: Any, *args: Any, **kwargs: Any) -> Handle:
        if get_running_loop_or_none() is None and self._loop.is_running():
            future = next((arg for arg in args if isinstance(arg, Future)), None)
            site = extract_user_frames(_core.get_current_stack())
            site = site or self._sites.resolve_future(future)
            delay = self._visit_point(Kind.THREAD_CALL, get_callable_name(callback), site)
            self._pause_thread(delay)
        return type(self._loop).call_soon_threadsafe(self._loop, callback, *args, **kwargs)

    def _run_in_executor(self, executor: Any, func: Any, *args: Any) -> Future[Any]:
        def run_job(*args: Any) -> Any:
            __tracebackhide__ = True
            self._pause_thread(delays[0])
            try:
                return func(*args)
            finally:
                self._pause_thread(delays[1])

        delays = []
        if _is_thread_executor(executor) and callable(func) and not iscoroutinefunction(func):
            name, site = get_job_name(func), self._sites.resolve_caller()
            delays = [self._visit_point(kind, name, site) for kind in _JOB_KINDS]
            run_job.__qualname__ = run_job.__name__ = name
        function = run_job if any(delays) else func
        future = type(self._loop).run_in_executor(self._loop, executor, function, *args)
        self._executor_jobs.add(getattr(future, "job", None))
        return future

    def defer_completion(self, job: _core.Job) -> bool:
        """Return whether the result of a hashing or file `job` was deferred. Order is kept."""
        if job in self._executor_jobs:
            self._executor_jobs.remove(job)
            return False
        site = self._sites.resolve_future(job.get_status().future)
        delay = self._visit_point(Kind.JOB_END, job.name, site)
        if not delay and self._last_completion_deadline == -math.inf:
            return False
        deadline = max(self._last_completion_deadline, self._get_time() + delay)
        self._last_completion_deadline = deadline
        self._defer_work(deadline, job, job.name, job)
        return True

    def _defer_work(self, deadline: float, source: object, name: str, callback: Any) -> None:
        """Schedule `callback` at `deadline`. Until then the loop counts `source` as a job."""
        self._loop._external_work[source] = "job", name
        self._defer_event(deadline, self._loop._post_callback, callback)
        self._defer_event(deadline, self._loop._external_work.pop, source, None)

    # The methods below perturb timers.

    def _call_later(self, delay: float, callback: Any, *args: Any, **kwargs: Any) -> Any:
        """Treat timers with the same delay and iteration as tied, as a coarse clock would."""
        timer = type(self._loop).call_later(self._loop, delay, callback, *args, **kwargs)
        if self._loop._clock is None and isinstance(timer, TimerHandle):
            earlier, self._latest_timers[delay] = self._latest_timers.get(delay), timer
            if earlier and timer.when() - earlier.when() < _COARSE_CLOCK_SECONDS:
                site = self._sites.resolve_caller()
                if self._visit_point(Kind.TIE, get_callable_name(callback), site):
                    self._swaps.append((earlier, timer))
        return timer

    def _perturb_timers(self, timers: list[TimerHandle]) -> None:
        """Reorder tied timers without changing when(), and stall as a busy machine would."""
        for earlier, later in reversed(self._swaps):
            indexes = {id(timer): index for index, timer in enumerate(timers)}
            if id(earlier) in indexes and id(later) in indexes:
                timers.insert(indexes[id(later)], timers.pop(indexes[id(earlier)]))
            elif id(earlier) in indexes and not later.cancelled() and next(self._swap_attempts, 0):
                del timers[indexes[id(earlier)]]
                earlier._move(earlier.when())  # `earlier` is due again in the next iteration
        groups = [list(group) for _, group in itertools.groupby(timers, lambda timer: timer.when())]
        stall_seconds = 0.0
        for group in groups:
            for timer in group:
                callback, args = handles.unpack_handle(timer)
                task = handles.find_timer_task(callback, args)
                subject = get_callable_name(callback if task is None else task.get_coro())
                site = self._sites.resolve_task(task)
                stall_seconds = max(stall_seconds, self._visit_point(Kind.TIMER, subject, site))
            amount = self._visit_point(Kind.TIE, subject, site) if len(group) > 1 else 0
            if amount == EXTREME_AMOUNT:
                group.reverse()
            elif amount:
                Random(amount).shuffle(group)
        timers[:] = itertools.chain.from_iterable(groups)
        if stall_seconds and self._loop._clock is not None:
            self._loop._clock.advance(stall_seconds)
        elif stall_seconds:
            _core.sleep_milliseconds(int(stall_seconds * 1e3))

    # The methods below perturb descriptors.

    def perturb_ready(self, ready: list[Any]) -> None:
        """Edit, in place, the handles of the due timers or of the I/O events from one poll."""
        if isinstance(ready[0], TimerHandle):
            return self._perturb_timers(ready)
        watches = {id(watch.handle): watch for watch in pending.list_watches(self._loop)}
        ready[:] = [h for h in ready if id(h) not in watches or not self._defer_io(*watches[id(h)])]

    def _resolve_io_site(self, fd: int, protocol: object) -> CallSite:
        """Return the site of the read that waits, or else of the request that was last sent."""
        reader = for_tests.get_stream_reader(protocol)
        if reader is not None and (waiter := for_tests.get_read_waiter(reader)) is not None:
            return self._sites.resolve_future(waiter)
        if protocol is None and fd in self._split_points:
            return self._split_points[fd].call_site
        if protocol is not None and (send := self._loop._send_records.get(fd)) is not None:
            return self._sites.resolve_stack(send.stack, send.task() if send.task else None)
        return self._sites.resolve_task(None)

    def _defer_io(self, fd: int, event: str, handle: _core.Handle) -> bool:
        state = self._event_states.pop((fd, event), None)
        if state == "released" or (state is None and fd in self._remaining_pieces):
            return False
        if state is None:
            owner = get_watch_owners(handle)[-1]
            protocol = owner.get_protocol() if isinstance(owner, BaseTransport) else None
            subject = "socket" if protocol is None else type(protocol).__qualname__
            name = "accept" if isinstance(owner, _core.ListenerCore) else event
            site = self._resolve_io_site(fd, protocol)
            self._split_points[fd] = Point(Kind.SPLIT, subject, site)
            if not (delay := self._visit_point(Kind.IO_EVENT, f"{subject} {name}", site)):
                return False
            self._defer_event(self._get_time() + delay, self._set_io_state, fd, event, "released")
        self._set_io_state(fd, event, "muted")
        return True

    def _set_io_state(self, fd: int, event: str, state: str) -> None:
        """The reactor reports a released event again if the descriptor is still ready."""
        self._event_states[fd, event] = state
        mutes = [self._event_states.get((fd, name)) == "muted" for name in ("read", "write")]
        _core.mute_watch(self._loop, fd, *mutes)

    def get_read_limit(self, fd: int) -> int:
        if (remaining_pieces := self._remaining_pieces.pop(fd, 0)) > 1:
            self._remaining_pieces[fd] = remaining_pieces - 1
            return 1
        point = None if remaining_pieces else self._split_points.get(fd)
        unread_bytes = _core.count_unread_bytes(fd) if point else 0
        if not (fraction := point and unread_bytes > 1 and self._visit_point(*point)):
            return 0
        is_bytewise = fraction == EXTREME_AMOUNT
        piece_count = min(unread_bytes - 1, _MAX_SINGLE_BYTE_READS) if is_bytewise else 1
        self._remaining_pieces[fd] = piece_count
        return 1 if is_bytewise else max(int(unread_bytes * fraction), 1)

    async def _call_socket(self, name: str, sock: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        site = self._sites.resolve_caller()
        with suppress(AttributeError):  # the method itself rejects an invalid `sock`
            self._split_points[sock.fileno()] = Point(Kind.SPLIT, "socket", site)
        if delay := self._visit_point(Kind.SOCKET_CALL, name, site):
            future = self._loop.create_future()
            release = partial(set_result_unless_cancelled, future, None)
            self._defer_work(self._get_time() + delay, future, name, release)
            try:
                await future
            finally:
                self._loop._external_work.pop(future, None)
        return await getattr(type(self._loop), name)(self._loop, sock, *args, **kwargs)
