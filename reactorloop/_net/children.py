"""Child processes. The loop waits for each by PID, so SIGCHLD and other children are unaffected."""

__lazy_modules__ = ["typing"]

import asyncio
import contextlib
import os
import socket
import subprocess
import threading
from typing import Any

from .. import _core
from .._cpython import system
from .._cpython.children import SubprocessTransport
from .._cpython.loop import StandardLoop
from .._cpython.names import logger, set_result_unless_cancelled


def _reap_process(pid: int) -> int:
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _wait_without_reaping(pid: int) -> bool:
    """Wait until `pid` exits. Return False if it only stopped, which macOS's `waitid` reports.

    The loop reaps the child later, so `pid` cannot be reused while the transport may signal it.
    """
    if not hasattr(os, "waitid"):  # The caller then waits by reaping.
        return False
    result = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    return result is not None and result.si_code in (os.CLD_EXITED, os.CLD_KILLED, os.CLD_DUMPED)


class _ChildWatcher:
    """Notifies a subprocess transport when its process exits."""

    __slots__ = ("exit_waiter", "fd", "loop", "parent_pid", "process", "transport")

    def __init__(self, loop: SubprocessMethods, transport: SubprocessTransport) -> None:
        self.loop = loop
        self.transport = transport
        self.process: subprocess.Popen[bytes] = transport.get_extra_info("subprocess")
        self.parent_pid = os.getpid()
        self.fd = -1
        self.exit_waiter: asyncio.Future[None] | None = None

    def watch_process(self) -> None:
        if system.WINDOWS:
            self.transport.wait_on_handle(self.report_exit)
            return
        self.fd = _core.open_process_descriptor(self.process.pid)
        if self.fd >= 0:
            try:
                self.loop._add_background_reader(self.fd, self.reap_child)
                return
            except OSError, MemoryError:
                self.close_descriptor()
        self.start_wait_thread()

    def close_descriptor(self) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            self.loop.remove_reader(fd)
            socket.close(fd)  # a fake file system may have replaced os.close()

    def start_wait_thread(self) -> None:
        name = f"asyncio-waitpid-{self.process.pid}"
        threading.Thread(target=self.wait_on_thread, name=name, daemon=True).start()

    def wait_on_thread(self) -> None:
        return_code = None
        with contextlib.suppress(ChildProcessError):
            if not _wait_without_reaping(self.process.pid):
                return_code = self.process.returncode = _reap_process(self.process.pid)
        try:
            self.loop.call_soon_threadsafe(self.reap_child, return_code)
        except RuntimeError:  # the loop is closed
            self.process.wait()

    def reap_child(self, return_code: int | None = None) -> None:
        self.close_descriptor()
        if return_code is None:
            return_code = self.process.returncode  # set if transport.close() polled the process
        if return_code is None:
            try:
                return_code = _reap_process(self.process.pid)
            except ChildProcessError:
                return_code = 255
                logger.warning(
                    "child process pid %d exit status already read:  will report returncode 255",
                    self.process.pid,
                )
        self.report_exit(return_code)

    def report_exit(self, return_code: int) -> None:
        self.loop._external_work.pop(self, None)
        if self.exit_waiter is not None:
            set_result_unless_cancelled(self.exit_waiter, None)
        self.transport._process_exited(return_code)

    async def close_pipes_after_exit(self) -> None:
        self.transport.close_pipes()
        try:
            if self in self.loop._external_work:
                self.exit_waiter = self.loop.create_future()
                await self.exit_waiter
        finally:
            for pipe in self.process.stdin, self.process.stdout, self.process.stderr:
                if pipe is not None:
                    pipe.close()

    def detach_from_loop(self) -> None:
        """Move the wait to a thread when the loop closes, so that no zombie remains."""
        has_thread = self.fd < 0
        self.close_descriptor()
        if self.parent_pid == os.getpid() and self.process.poll() is None and not has_thread:
            with contextlib.suppress(RuntimeError):  # the interpreter is exiting
                self.start_wait_thread()


class SubprocessMethods(StandardLoop):
    async def _make_subprocess_transport(self, *args: Any, **options: Any) -> Any:
        waiter = self.create_future()
        watcher = self._start_child(waiter, args, options)
        transport = watcher.transport
        try:
            await waiter
        except SystemExit, KeyboardInterrupt:
            raise
        except BaseException:
            transport.close()
            if await transport.wait_for_pipes():
                await asyncio.shield(transport._wait())
            else:  # _wait() would wait forever for pipes that were never connected
                await watcher.close_pipes_after_exit()
            raise
        return transport

    def _start_child(
        self, waiter: asyncio.Future[None], args: tuple[Any, ...], options: dict[str, Any]
    ) -> _ChildWatcher:
        watcher = _ChildWatcher(self, SubprocessTransport(self, *args, waiter=waiter, **options))
        try:
            watcher.watch_process()
        except BaseException:
            waiter.cancel()
            watcher.transport.close()
            raise
        self._external_work[watcher] = "child", f"child process {watcher.process.pid}"
        return watcher

    def _close_children(self) -> None:
        for source in list(self._external_work):
            if isinstance(source, _ChildWatcher):
                source.detach_from_loop()
