"""Runs the wrk HTTP load generator."""

import json
import signal
import subprocess

from .measurement import PROGRAMS_DIRECTORY, Sample, check_result

TIMEOUT_SECONDS = 30
SIGNAL_RETRY_SECONDS = 0.5


def start_load(
    url: str,
    connection_count: int,
    duration_seconds: float,
    max_delay_ms: int = 0,
    body_arguments: tuple[str, ...] = (),
) -> subprocess.Popen:
    """Start wrk. Without `stop_load`, wrk exits TIMEOUT_SECONDS after `duration_seconds`.

    Each connection waits for a random delay of up to `max_delay_ms` between requests. If
    `body_arguments` has a path and a content type, each request is a POST of that file.
    """
    command = ["wrk", "--threads=1", f"--connections={connection_count}"]
    command += [f"--duration={int(duration_seconds) + TIMEOUT_SECONDS}"]
    command += [f"--timeout={TIMEOUT_SECONDS}", f"--script={PROGRAMS_DIRECTORY / 'report.lua'}"]
    command += [url, "--", str(max_delay_ms), *body_arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def stop_load(process: subprocess.Popen) -> None:
    """Signal wrk to stop. wrk continues the load until its next check, at most 0.1 s later."""
    process.send_signal(signal.SIGINT)


def read_latencies(process: subprocess.Popen) -> Sample:
    """Wait for a stopped wrk to exit, and check that no request failed.

    Return the latency percentiles, or an empty sample if wrk received no response.
    """
    while True:
        try:
            output, _ = process.communicate(timeout=SIGNAL_RETRY_SECONDS)
            break
        except subprocess.TimeoutExpired:
            stop_load(process)  # wrk can miss a signal that arrives during its start-up.
    if process.returncode == -signal.SIGINT:  # The signal preceded wrk's handler.
        return {}
    check_result(process.returncode == 0, f"wrk exits with status 0, got {process.returncode}")
    summary = json.loads(output.splitlines()[-1])
    check_result(summary["error_count"] == 0, f"no request fails, got {summary['error_count']}")
    if not summary["request_count"]:
        return {}
    return {"p50": summary["p50"], "p99": summary["p99"]}
