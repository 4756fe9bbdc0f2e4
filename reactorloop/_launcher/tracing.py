"""--trace: saves one trace file per process, at exit or on SIGTERM."""

import contextlib
import os
import signal
from pathlib import Path

from .._cpython.background import call_at_exit
from .._observe.trace import Trace, get_renderer, trace


class ProcessTrace:
    """The first process records from its start, and other processes once they run a Loop."""

    def __init__(self, path: str, first_pid: int) -> None:
        self._path, self._first_pid = Path(path), first_pid
        self._recording: Trace | None = None
        self._pid = 0  # the ID of the process that started `_recording`
        self._is_saving = self._received_sigterm = False
        if os.getpid() == first_pid:
            get_renderer(path)  # rejects an unknown suffix before the program runs
            self._path.open("a").close()
            self.start_recording()
        # A server with its own handler either exits normally or, like uvicorn, restores this
        # handler and raises the signal again.
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            with contextlib.suppress(ValueError):  # A subinterpreter cannot set a handler.
                signal.signal(signal.SIGTERM, self._handle_sigterm)

    def start_recording(self) -> None:
        if self._pid != os.getpid():
            self._pid, self._is_saving, self._received_sigterm = os.getpid(), False, False
            self._recording = trace().__enter__()  # This releases an inherited recording.
            call_at_exit(self._save_trace)

    def _save_trace(self) -> None:
        self._is_saving = True
        try:
            if self._recording is not None and self._pid == os.getpid():
                recording, self._recording = self._recording, None
                recording.__exit__()
                child_path = self._path.with_stem(f"{self._path.stem}.{self._pid}")
                recording.save(self._path if self._pid == self._first_pid else child_path)
        finally:
            self._is_saving = False
            if self._received_sigterm:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                signal.raise_signal(signal.SIGTERM)

    def _handle_sigterm(self, signal_number: int, frame: object) -> None:
        self._received_sigterm = True
        if not self._is_saving:
            self._save_trace()
