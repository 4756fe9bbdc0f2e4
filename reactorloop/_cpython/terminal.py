"""Interactive terminal sessions, on POSIX and on Windows."""

import contextlib
import os
import select
import sys
import time
from collections.abc import Callable, Iterator


def _read_no_key(timeout_seconds: float) -> str:
    time.sleep(timeout_seconds)
    return ""


if sys.platform == "win32":
    import msvcrt

    def _read_key(timeout_seconds: float) -> str:
        return msvcrt.getwch() if msvcrt.kbhit() else _read_no_key(timeout_seconds)

    _unbuffer_input = contextlib.nullcontext
else:
    import termios
    import tty

    def _read_key(timeout_seconds: float) -> str:
        readable, _, _ = select.select([0], [], [], timeout_seconds)
        return os.read(0, 1).decode("latin-1") if readable else ""

    @contextlib.contextmanager
    def _unbuffer_input() -> Iterator[None]:
        previous_mode = tty.setcbreak(0)
        try:
            yield
        finally:
            termios.tcsetattr(0, termios.TCSADRAIN, previous_mode)


@contextlib.contextmanager
def open_key_reader() -> Iterator[Callable[[float], str]]:
    """Yield read_key(timeout), which returns the next key, or "" after `timeout` seconds."""
    if os.isatty(0):
        with _unbuffer_input():
            yield _read_key
    else:
        yield _read_no_key


@contextlib.contextmanager
def exit_after_session() -> Iterator[None]:
    """Exit with status 0 when the block ends or Ctrl-C is pressed, without joining any thread."""
    with contextlib.suppress(KeyboardInterrupt):
        yield
    sys.stdout.flush()
    os._exit(0)
