"""The inspector's flight recorder, which serves `top` and `trace`."""

import time

from ... import _core
from .. import registry
from ..describe import get_thread_name
from ..statistics import read_statistics
from ..timeline import Event
from ..trace import convert_events, get_origin
from . import STUCK_THRESHOLD_SECONDS, TRACE_RETENTION_SECONDS, snapshot
from .snapshot import Data, encode_statistics

_MAX_EVENT_COUNT = 250_000  # 12 MB


class FlightRecorder:
    def __init__(self) -> None:
        self._start_time = _core.get_real_time()
        self.recorder = _core.Recorder(_MAX_EVENT_COUNT, TRACE_RETENTION_SECONDS)

    def read_events(self, window_seconds: float) -> tuple[list[Event], float, int]:
        """Return the last `window_seconds` of events, their span, and the dropped event count."""
        recording = self.recorder.snapshot()
        origin_time = get_origin(recording, self._start_time, window_seconds)
        end_time, events = _core.get_real_time() - origin_time, []
        stacks = snapshot.read_thread_stacks()
        for loop in registry.get_open_loops():  # A stuck callback has not been recorded yet.
            running = snapshot.describe_running(loop, stacks)
            if running and running["seconds"] >= STUCK_THRESHOLD_SECONDS:
                start, thread = end_time - running["seconds"], get_thread_name(loop._thread_id)
                events.append(Event("callback", running["name"], thread, start, start, end_time))
        for event in snapshot.throttle_items(convert_events(reversed(recording), origin_time)):
            if event.finished >= 0:
                events.append(event)
            elif event.kind != "job":  # Only a job is recorded long after it has finished.
                return events, end_time, 0
        return events, end_time, recording.dropped

    def measure_activity(self, interval_seconds: float) -> Data:
        """Wait for `interval_seconds`, and return loop statistics and the costliest callbacks."""
        earlier = [(loop, read_statistics(loop)) for loop in registry.get_open_loops()]
        time.sleep(interval_seconds)
        loops = {id(loop): encode_statistics(read_statistics(loop) - old) for loop, old in earlier}
        events, span_seconds, _ = self.read_events(interval_seconds)
        rows: dict[str, dict[str, float]] = {}
        for event in snapshot.throttle_items(events):
            if event.kind in ("callback", "timer"):
                row = rows.setdefault(event.name, {"share": 0.0, "rate": 0.0, "longest": 0.0})
                row["share"] += (event.finished - max(event.started, 0)) / span_seconds
                row["rate"] += 1 / span_seconds
                row["longest"] = max(row["longest"], event.finished - event.started)
        names = sorted(rows, key=lambda name: -rows[name]["share"])[: snapshot.MAX_LIST_LENGTH]
        busiest = {snapshot.truncate_name(name): rows[name] for name in names}
        return {"loops": loops, "busiest": busiest}
