"""Delivers the bytes that a stream had accepted, but not written, when it was closed."""

import contextlib
import os
import threading
import time

from ._system import system

_THREAD_NAME = "reactorloop-drain"
_POLL_MS = 100
EXIT_TIMEOUT_SECONDS = 3.0  # A stalled reader can delay the process's exit by this long.


def _is_process_exiting() -> bool:
    threads = (thread for thread in threading.enumerate() if thread.name != _THREAD_NAME)
    return all(thread.daemon or not thread.is_alive() for thread in threads)


def _drain_queue(
    write_queue: system.WriteQueue, fd: int, file_name: object, is_drain_thread: bool
) -> None:
    try:
        while write_queue:
            deadline = time.monotonic() + EXIT_TIMEOUT_SECONDS
            while not write_queue.send(fd, _POLL_MS) and write_queue:
                if time.monotonic() > deadline and (not is_drain_thread or _is_process_exiting()):
                    raise TimeoutError(
                        f"the write timed out: the peer read no data for {EXIT_TIMEOUT_SECONDS:g} s"
                    )
    except OSError as error:
        message = f"reactorloop.fs: data written to {file_name!r} was not delivered: {error}\n"
        with contextlib.suppress(OSError):  # Standard error may be the stalled stream.
            system.write_nowait(2, message.encode(errors="backslashreplace"))
    finally:
        if is_drain_thread:
            os.close(fd)


def start_draining(write_queue: system.WriteQueue, fd: int, file_name: object) -> None:
    """Send `write_queue` from a new thread, so that a stalled reader occupies no worker."""
    with contextlib.suppress(OSError, RuntimeError), contextlib.ExitStack() as cleanup:
        cleanup.callback(os.close, duplicate_fd := os.dup(fd))
        arguments = write_queue, duplicate_fd, file_name, True
        threading.Thread(None, _drain_queue, _THREAD_NAME, arguments, daemon=False).start()
        cleanup.pop_all()
        return
    # No descriptor or thread is available, so drain on the calling thread.
    _drain_queue(write_queue, fd, file_name, is_drain_thread=False)


def join_drain_threads() -> None:
    for thread in threading.enumerate():
        if thread.name == _THREAD_NAME:
            thread.join()
