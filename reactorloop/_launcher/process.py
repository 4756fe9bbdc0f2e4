"""Installs the loop in one process, and prints a notice if the program runs a different loop."""

__lazy_modules__ = ["reactorloop._launcher.tracing", "reactorloop._observe.describe"]

import asyncio
import contextlib
import json
import os
import sys
from typing import NamedTuple

from .._assembly import Loop, install
from .._cpython.background import call_at_exit
from .._cpython.installing import add_running_loop_listener
from .._cpython.system import get_temporary_directory
from .._observe.describe import escape_text
from .tracing import ProcessTrace

_LAUNCH_VARIABLE = "REACTORLOOP_LAUNCH"
_STARTUP_DIRECTORY = os.path.join(os.path.dirname(__file__), "startup")
_FACTORY = "reactorloop:new_event_loop"
# Each key is a module that the server imports. The first match is used, so a module that other
# servers import too comes last.
_ADVICE = {
    "granian.server": "Give Granian `--loop asyncio`.",
    "sanic": "Set SANIC_USE_UVLOOP=false.",
    "hypercorn.asyncio.run": "Give Hypercorn `--worker-class asyncio`.",
    "gunicorn.workers.gasgi": "Give gunicorn `--asgi-loop asyncio`.",
    "gunicorn.workers": f'Put "loop": "{_FACTORY}" in the worker class\'s CONFIG_KWARGS.',
    "uvicorn.server": f"Give uvicorn `--loop {_FACTORY}`.",
}
_GENERAL_ADVICE = "Make it call reactorloop.new_event_loop or asyncio.run."


class Launch(NamedTuple):
    """The settings that every process of a launch inherits through the environment."""

    pid: int  # the ID of the first process
    trace: str | None
    notice_marker: str  # the path of a file that the first worker to print the notice creates


class _Process:
    """The launcher's state in one process. A forked child inherits it."""

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._has_seen_other_loop = False
        self._trace = None if launch.trace is None else ProcessTrace(launch.trace, launch.pid)
        install()

    def on_running_loop(self, loop: asyncio.AbstractEventLoop) -> None:
        if isinstance(loop, Loop):
            if self._trace is not None:
                self._trace.start_recording()
        elif not self._has_seen_other_loop:
            self._has_seen_other_loop = True
            if self._acquire_notice_marker() and sys.stderr is not None:
                with contextlib.suppress(OSError, ValueError):
                    print(_format_notice(loop), file=sys.stderr, flush=True)

    def _acquire_notice_marker(self) -> bool:
        """Return whether this process must print the notice, which no other process has done."""
        # The first process creates no marker, because it may be killed before it removes the file.
        if os.getpid() == self._launch.pid:
            return not os.path.exists(self._launch.notice_marker)
        try:
            os.close(os.open(self._launch.notice_marker, os.O_CREAT | os.O_EXCL, 0o600))
        except OSError as error:
            return not isinstance(error, FileExistsError)
        return True


def _format_notice(loop: asyncio.AbstractEventLoop) -> str:
    class_name = f"{type(loop).__module__}.{type(loop).__qualname__}"
    advice = next(
        (
            server_advice
            for module_name, server_advice in _ADVICE.items()
            if module_name in sys.modules
        ),
        _GENERAL_ADVICE,
    )
    return escape_text(f"reactorloop: this program is running on {class_name} instead. {advice}")


_processes: list[_Process] = []  # A nested launcher appends another entry.


def _configure_process(launch: Launch) -> None:
    _processes.append(_Process(launch))
    if len(_processes) == 1:
        add_running_loop_listener(lambda loop: _processes[-1].on_running_loop(loop))


def begin_launch(trace_path: str | None) -> None:
    """Install the loop in this process and its children.

    Raises ValueError or OSError if `trace_path` is invalid.
    """
    marker_path = os.path.join(
        get_temporary_directory(), f"reactorloop-notice-{os.urandom(8).hex()}"
    )
    launch = Launch(
        os.getpid(), None if trace_path is None else os.path.abspath(trace_path), marker_path
    )
    _configure_process(launch)
    os.environ[_LAUNCH_VARIABLE] = json.dumps(launch)
    os.environ["PYTHONPATH"] = os.pathsep.join(
        filter(None, [_STARTUP_DIRECTORY, os.getenv("PYTHONPATH")])
    )

    @call_at_exit
    def remove_marker() -> None:
        with contextlib.suppress(OSError):
            os.unlink(marker_path)


def join_launch() -> None:
    """Install the loop in a descendant of the launched program."""
    if _LAUNCH_VARIABLE in os.environ:
        _configure_process(Launch(*json.loads(os.environ[_LAUNCH_VARIABLE])))
