"""Measures the throughput, CPU time and memory of a server from inside its process."""

import asyncio
import gc
import json
import time
from collections.abc import Callable

from ..measurement import read_memory_bytes

METRICS_PATH = "/metrics"


class RequestCounter:
    """Counts requests from the start of the first to the end of the last.

    Concurrent requests often complete together, so a count over a fixed interval could be wrong
    by the number of connections. This interval contains only whole requests.
    """

    def __init__(self) -> None:
        self.started_count = self.finished_count = 0
        self.start_time = self.end_time = time.perf_counter()

    def __enter__(self) -> None:
        self.started_count += 1

    def __exit__(self, *exception_info: object) -> None:
        self.finished_count += 1
        self.end_time = time.perf_counter()


class Meter(dict[str, RequestCounter]):
    """Maps each request path to its counter for the current round."""

    def __init__(self) -> None:
        self._previous_totals = self._read_totals()

    def __missing__(self, path: str) -> RequestCounter:
        self[path] = RequestCounter()
        return self[path]

    @staticmethod
    def _read_totals() -> dict[str, float]:
        generations = gc.get_stats()
        return {
            "cpu": time.process_time(),
            "collector": sum(generation["duration"] for generation in generations),
            "full_collections": generations[-1]["collections"],
        }

    async def finish_round(self) -> bytes:
        """Wait for the active requests, return the round's metrics as JSON, and reset them.

        The CPU time includes the idle time before the round, so that deferred work is counted.
        """
        while any(counter.finished_count < counter.started_count for counter in self.values()):
            await asyncio.sleep(0.005)
        totals = self._read_totals()
        metrics = {name: totals[name] - self._previous_totals[name] for name in totals}
        metrics["peak_memory"] = read_memory_bytes("VmHWM")
        metrics["paths"] = {
            path: {
                "count": counter.finished_count,
                "seconds": counter.end_time - counter.start_time,
            }
            for path, counter in self.items()
        }
        self._previous_totals = totals
        self.clear()
        return json.dumps(metrics).encode()


async def send_response(send: Callable, body: bytes) -> None:
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": body})


def add_meter(app: Callable) -> Callable:
    """Return an ASGI application that counts the requests to `app` and serves METRICS_PATH."""
    meter = Meter()

    async def handle_request(scope: dict, receive: Callable, send: Callable) -> None:
        if scope["path"] == METRICS_PATH:
            await send_response(send, await meter.finish_round())
            return
        with meter[scope["path"]]:
            await app(scope, receive, send)

    return handle_request
