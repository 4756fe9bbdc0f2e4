"""Records the events of every loop and pool in the process."""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Self

from .. import _core
from .._cpython.monitoring import StepMonitor
from . import describe, timeline
from .timeline import Event, Timeline

MAX_EVENT_COUNT = 10_000_000
_KINDS = ("callback", "timer", "wait", "job")  # in the order of rl_trace_kind
_RENDERERS = {".json": timeline.render_chrome_trace, ".svg": timeline.render_svg}

step_monitor = StepMonitor(describe.is_application_file)


def get_renderer(path: str | os.PathLike[str]) -> Callable[[Timeline], str]:
    if (renderer := _RENDERERS.get(Path(path).suffix.lower())) is None:
        raise ValueError(f"path must end in .json or .svg, got {os.fspath(path)!r}")
    return renderer


def convert_events(records: Iterable[Any], origin: float) -> Iterator[Event]:
    for kind, name, thread, *times in records:
        yield Event(_KINDS[kind], name, thread, *[time - origin for time in times])


def get_origin(snapshot: _core.Recorder, start: float, last: float | None) -> float:
    """Return the time at which the retained part of the recording begins."""
    if last is not None and snapshot.dropped and len(snapshot):
        start = max(start, next(convert_events(snapshot, 0)).started)
    return start if last is None else max(start, _core.get_real_time() - last)


class Trace:
    """The result of `trace`: a context manager that records while it is entered.

    Any thread may read a trace, also during recording. `str()` gives a timeline as text, and a
    notebook displays it as an image.

    Raises:
        RuntimeError: On entry, if this trace was entered before or eight traces are recording.
    """

    def __init__(self, max_events: int, last: float | None = None) -> None:
        if not isinstance(max_events, int):
            raise TypeError(f"max_events must be an integer, got {max_events!r}")
        if not 1 <= max_events <= MAX_EVENT_COUNT:
            raise ValueError(f"max_events must be from 1 to {MAX_EVENT_COUNT}, got {max_events}")
        if last is not None and not 0 < last < math.inf:
            raise ValueError(f"last must be a positive number of seconds, got {last!r}")
        self._max_events, self._last, self._start = max_events, last, 0.0
        self._recorder: _core.Recorder | None = None
        self._origin: float | None = None  # set on exit, when `_recorder` becomes a snapshot
        self._final: Timeline | None = None

    def __enter__(self) -> Self:
        if self._recorder is not None or self._final is not None:
            raise RuntimeError("a trace records only once; call trace() again")
        self._start = _core.get_real_time()
        self._recorder = _core.Recorder(self._max_events, self._last or 0)
        step_monitor.acquire()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._recorder is not None and self._origin is None:
            step_monitor.release()
            self._recorder.stop()
            self._recorder = self._recorder.snapshot()
            self._origin = get_origin(self._recorder, self._start, self._last)

    def __getstate__(self) -> dict[str, object]:
        """Return the state for a copy that has the events so far and does not record."""
        return vars(self) | {"_recorder": None, "_final": self._read_timeline()}

    def __str__(self) -> str:
        return timeline.render_text(self._read_timeline())

    def _repr_svg_(self) -> str:
        return timeline.render_svg(self._read_timeline())  # Jupyter displays this.

    def _read_timeline(self) -> Timeline:
        final_origin, recorder = self._origin, self._recorder
        if self._final is not None or recorder is None:
            return self._final or Timeline([], 0, False, os.getpid())
        snapshot = recorder.snapshot()
        origin = final_origin or get_origin(snapshot, self._start, self._last)
        events = sorted(convert_events(snapshot, origin), key=lambda event: event.started)
        result = Timeline(events, snapshot.dropped, self._last is not None, os.getpid())
        if final_origin is not None:
            self._final = result
        return result

    def _filter_events(self, kind: str) -> list[Event]:
        return [event for event in self._read_timeline().events if event.kind == kind]

    @property
    def events(self) -> list[Event]:
        """All finished events, sorted by start time."""
        return list(self._read_timeline().events)

    @property
    def jobs(self) -> list[Event]:
        """Pool jobs, sorted by `queued` time."""
        return sorted(self._filter_events("job"), key=lambda job: job.queued)

    @property
    def callbacks(self) -> list[Event]:
        """Callbacks and task steps, sorted by start time."""
        return self._filter_events("callback")

    @property
    def timers(self) -> list[Event]:
        """Timer callbacks. The `queued` time of a timer is its deadline."""
        return self._filter_events("timer")

    @property
    def waits(self) -> list[Event]:
        """The periods in which a loop waited for events, sorted by start time."""
        return self._filter_events("wait")

    @property
    def dropped(self) -> int:
        """The number of events that did not fit in the buffer."""
        return self._read_timeline().dropped if self._recorder is None else self._recorder.dropped

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the events so far to a file. This call blocks.

        Args:
            path: A `.json` file for Chrome's trace format, which Perfetto opens, or an `.svg` file.

        Raises:
            OSError: The file cannot be written.
            ValueError: `path` has another suffix.
        """
        Path(path).write_text(get_renderer(path)(self._read_timeline()), encoding="utf-8")


def trace(*, max_events: int = 1_000_000, last: float | None = None) -> Trace:
    """Return a context manager that records the events of every loop and pool in the process.

    Only names and times are recorded, and never arguments.

    Args:
        max_events: The buffer's capacity, from 1 to 10,000,000 events.
        last: Keep the newest events, of this many seconds. None keeps the first `max_events`.

    Raises:
        TypeError: `max_events` is not an integer.
        ValueError: `max_events` is out of range, or `last` is not positive and finite.
    """
    return Trace(max_events, last)
