"""Finds what can wake a loop besides its timers: children, descriptors, threads and signals.

Every decision is based on the loop's state or on the kernel's. Anything that is not known to be
idle is a wake source. A source is represented by its description.
"""

import math
from threading import Thread, current_thread
from threading import enumerate as list_threads

from ... import _core
from ..._cpython import for_tests
from ..._cpython.background import BackgroundThread
from ..._cpython.for_tests import native_signal
from ..._loop import pending
from ..._loop.loop import BaseLoop
from ..._observe.pending import describe_io, get_watch_owners
from . import harness

RUNNING_THREAD = "another thread was running"
_OPPOSITE_PIPE_END = {"pipe_reader": "pipe_writer", "pipe_writer": "pipe_reader"}

# Maps a thread ID to the deadline of its current wait, if that exceeded the idle timeout when it
# was first seen. Such a wait stays idle as the deadline approaches.
_long_wait_deadlines: dict[int, float] = {}


def _is_user_handler(signal_number: int) -> bool:
    handler = native_signal.getsignal(signal_number)
    handler = handler.original if isinstance(handler, harness.AlarmInterceptor) else handler
    is_ignored = handler is harness.timeout_handler or for_tests.is_interrupt_handler(handler)
    return callable(handler) and not is_ignored


def _get_pool(thread: Thread | None) -> _core.Pool | None:
    owner = getattr(for_tests.get_thread_target(thread), "__self__", None)
    return owner if isinstance(owner, _core.Pool) else None


def _is_ignored(thread_id: int | None, thread: Thread | None) -> bool:
    """Return whether this is an idle pool's worker, a monitor or a thread of the test runner."""
    if (pool := _get_pool(thread)) is not None:
        return not ((counts := pool.get_counts()).busy or counts.queued)
    is_harness = thread_id in harness.initial_thread_ids or thread_id in harness.timeout_thread_ids
    return is_harness or isinstance(thread, BackgroundThread)


class WakeSourceScanner:
    """Scans one loop.

    With an infinite `idle_timeout` the scan is conservative: listening sockets, signal handlers and
    every external connection or timed wait count as wake sources too.
    """

    def __init__(self, idle_timeout: float) -> None:
        self._idle_timeout, self._is_conservative = idle_timeout, idle_timeout == math.inf
        self._reads: dict[int, tuple[int, object, float]] = {}  # the inode, last send and time
        self._idle_traffic_count = -1  # the count at which all watches were internal and idle
        self._fds_by_endpoint: dict[object, int] = {}  # a cache for one scan
        self.record_children()

    def record_children(self) -> None:
        self._children = self._initial_children = _core.list_children()

    def record_read(self, loop: BaseLoop, fd: int) -> None:
        inode = _core.get_descriptor_state(fd).inode
        self._reads[fd] = inode, loop._send_records.get(fd), _core.get_real_time()

    def has_only_timers(self, loop: BaseLoop) -> bool:
        """Return whether there is nothing to scan, in which case no further poll is needed."""
        return _core.has_only_timers(loop) and not (_core.list_children() or self._find_signal())

    def find_source(self, loop: BaseLoop) -> str | None:
        """After None the caller must poll once more: a thread may have just woken the loop."""
        try:
            waits = _core.list_thread_waits()
        except NotImplementedError:
            waits = []
            # A pool counts a worker as idle just before the worker posts its job's result.
            if work := pending.list_work(loop):
                return f"{work[0].name} was running"
            for thread in list_threads():
                if thread is not current_thread() and not _is_ignored(thread.native_id, thread):
                    return f"thread {thread.name} was alive"
        if waits is None:
            return RUNNING_THREAD
        work = pending.list_work(loop)
        self._children, self._fds_by_endpoint = _core.list_children(), {}
        new_pids = set(self._children or ()) - set(self._initial_children or ())
        children = [item.name for item in work if item.kind == "child"]
        if children := children + [f"child process {pid}" for pid in new_pids]:
            return f"{children[0]} was running"
        # The thread that runs another executor's job is unknown, so it may be any thread.
        has_foreign_job = any(not isinstance(item.source, _core.Job) for item in work)
        thread_source = self._find_thread(loop, waits, has_foreign_job)
        return self._find_watch(loop) or thread_source or self._find_signal()

    def _find_signal(self) -> str | None:
        if self._is_conservative:
            signal_number = next(filter(_is_user_handler, range(1, native_signal.NSIG)), None)
            return f"signal {signal_number} has a handler" if signal_number else None
        if hasattr(native_signal, "getitimer"):
            seconds, _ = native_signal.getitimer(native_signal.ITIMER_REAL)
            if 0 < seconds <= self._idle_timeout and _is_user_handler(native_signal.SIGALRM):
                return "an alarm signal was pending"
        return None

    def _find_peer(self, fd: int, state: _core.DescriptorState) -> int | None:
        """Return the other end of `fd` (itself if it is "local"), or None if it may be external."""
        # A child may have inherited the other end. Sharing a TCP socket that way is rare.
        if self._children != [] and (self._is_conservative or state.kind != "connection"):
            return None
        if state.kind == "local":
            return fd
        for other_fd in () if self._fds_by_endpoint else _core.list_descriptors():
            other = _core.get_descriptor_state(other_fd)
            addresses = other.kind == "connection" and _core.get_socket_addresses(other_fd)
            self._fds_by_endpoint[addresses or (other.kind, other.inode)] = other_fd
        if state.kind != "connection":
            return self._fds_by_endpoint.get((_OPPOSITE_PIPE_END.get(state.kind), state.inode))
        address, peer = _core.get_socket_addresses(fd)
        return self._fds_by_endpoint.get((peer, address)) if isinstance(address, tuple) else None

    def _find_watch(self, loop: BaseLoop) -> str | None:
        if (traffic_count := loop._read_traffic()) == self._idle_traffic_count:
            return None
        is_cacheable = not self._is_conservative
        for watch in pending.list_watches(loop):
            state = _core.get_descriptor_state(watch.fd)
            if state.kind == "listener" and watch.event == "read":
                can_wake = self._is_conservative
            elif (peer_fd := self._find_peer(watch.fd, state)) is None:
                is_cacheable = False
                can_wake = self._is_conservative or self._awaits_reply(loop, watch, state.inode)
            elif watch.event == "read":  # Nagle's algorithm may be delaying data
                can_wake = _core.get_unsent_byte_count(peer_fd) > 0
            else:
                can_wake = state.unacknowledged_bytes > 0
            if can_wake:
                return f"the loop was waiting to {describe_io(*watch)}"
        self._idle_traffic_count = traffic_count if is_cacheable else -1
        return None

    def _awaits_reply(self, loop: BaseLoop, watch: pending.Watch, inode: int) -> bool:
        transport = get_watch_owners(watch.handle)[-1]
        if watch.event == "write" or not hasattr(transport, "get_protocol"):
            return True
        if (reader := for_tests.get_stream_reader(transport.get_protocol())) is not None:
            return for_tests.get_read_waiter(reader) is not None
        read_inode, preceding_send, read_time = self._reads.get(watch.fd, (None, None, 0))
        has_replied = read_inode == inode and preceding_send is loop._send_records.get(watch.fd)
        return not has_replied or _core.get_real_time() - read_time < self._idle_timeout

    def _find_thread(
        self, loop: BaseLoop, waits: list[_core.ThreadWait], has_foreign_job: bool
    ) -> str | None:
        paused_ids = loop._perturber.paused_thread_ids if loop._perturber else ()
        threads, source = {thread.native_id: thread for thread in list_threads()}, None
        for wait in waits:  # There is no early exit, so that every long wait is recorded.
            thread = threads.get(wait.thread_id)
            if wait.thread_id in paused_ids or _is_ignored(wait.thread_id, thread):
                continue
            is_strict = self._is_conservative or has_foreign_job or _get_pool(thread) is not None
            if activity := self._describe_activity(wait, is_strict):
                source = f"thread {thread.name if thread else wait.thread_id} was {activity}"
        return source

    def _describe_activity(self, wait: _core.ThreadWait, counts_any_timeout: bool) -> str | None:
        """Return why the thread's wait may end, or None if the thread is idle."""
        if wait.kind == "other":
            return "sleeping, or blocked in a system call"
        states = {fd: _core.get_descriptor_state(fd) for fd in wait.fds}
        if not self._is_conservative:
            states = {fd: state for fd, state in states.items() if state.kind != "listener"}
        for fd, state in states.items():
            peer_fd = self._find_peer(fd, state)
            if peer_fd is None or _core.get_unsent_byte_count(peer_fd):
                return f"waiting for I/O on fd {fd}"
        is_idle = wait.timeout == math.inf
        if not counts_any_timeout:
            if wait.timeout > self._idle_timeout:
                _long_wait_deadlines[wait.thread_id], is_idle = wait.deadline, True
            was_long = wait.deadline and _long_wait_deadlines.get(wait.thread_id) == wait.deadline
            is_idle |= bool(was_long or (wait.fds and not states))  # it only awaits a connection
        return None if is_idle else "in a wait with a timeout"
