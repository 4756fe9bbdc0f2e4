"""Collects a row's samples from one worker process per implementation, in interleaved rounds."""

import contextlib
import dataclasses
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from conformance.environments import ROOT, find_python, set_up_environment

from .measurement import Sample
from .results import Result
from .rows import Row

QUICK_MAX_DURATION_SECONDS = 0.1
MAX_WARM_UP_SECONDS = 1
SHUTDOWN_TIMEOUT_SECONDS = 3


@dataclasses.dataclass
class Settings:
    round_count: int | None  # None selects each row's own count.
    duration_seconds: float | None  # None selects each row's own duration.
    quick: bool
    directory: Path

    def get_round_count(self, row: Row) -> int:
        return self.round_count or (1 if self.quick else row.round_count)

    def get_duration_seconds(self, row: Row) -> float:
        if self.duration_seconds:
            return self.duration_seconds
        if self.quick:
            return min(row.duration_seconds, QUICK_MAX_DURATION_SECONDS)
        return row.duration_seconds


class WorkerError(Exception):
    """The worker crashed, timed out or computed an incorrect result."""


class Worker:
    """A worker process, which leads a process group that contains all of its children."""

    def __init__(self, python: str, row: Row, implementation: str, settings: Settings) -> None:
        self._stderr = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        command = [python, "-m", f"{__package__}.worker", row.name, implementation, "--on-demand"]
        command.append(f"--directory={settings.directory}")
        if settings.quick:
            command.append("--quick")
        self._process = subprocess.Popen(
            command,
            cwd=ROOT,
            # A run starts hundreds of workers, so they need cached bytecode. TMPDIR makes the
            # runner delete the temporary files of a worker that it kills.
            env=os.environ | {"PYTHONDONTWRITEBYTECODE": "", "TMPDIR": str(settings.directory)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr,
            bufsize=0,
            start_new_session=True,
        )

    def start_round(self, duration_seconds: float) -> None:
        self._start_time = time.monotonic()
        with contextlib.suppress(BrokenPipeError):  # read_sample() reports the exit.
            self._process.stdin.write(f"{duration_seconds}\n".encode())

    def read_sample(self, timeout_seconds: float) -> Sample:
        """Return the round's sample. `timeout_seconds` counts from the start of the round."""
        remaining_seconds = max(0, self._start_time + timeout_seconds - time.monotonic())
        if not select.select([self._process.stdout], [], [], remaining_seconds)[0]:
            os.killpg(self._process.pid, signal.SIGKILL)
            raise WorkerError(f"timed out after {timeout_seconds:.0f} s")
        if line := self._process.stdout.readline():
            return json.loads(line)
        if (status := self._process.wait()) < 0:
            raise WorkerError(f"crashed with {signal.Signals(-status).name}")
        self._stderr.seek(0)
        last_line = self._stderr.read().strip().rpartition("\n")[2]
        raise WorkerError(last_line[:160] or f"exit status {status}")

    def request_exit(self) -> None:
        self._process.stdin.close()

    def close(self) -> None:
        """Wait for the worker to exit, then kill any process that remains in its group."""
        # Popen.wait() with a timeout polls, whereas end of file on stdout is signalled at once.
        select.select([self._process.stdout], [], [], SHUTDOWN_TIMEOUT_SECONDS)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._process.stdout.close()
        self._stderr.close()


def stop_workers(workers: Iterable[Worker]) -> None:
    for worker in workers:
        worker.request_exit()
    for worker in workers:
        worker.close()


def run_row(
    row: Row, names: list[str], settings: Settings, report_progress: Callable[[str], None]
) -> Result:
    """Measure `row` for the implementations in `names`. A failure is recorded in the result."""
    try:
        python = (
            str(set_up_environment(python=find_python(row.python)))
            if row.python
            else sys.executable
        )
    except subprocess.CalledProcessError:
        return Result(row, {}, dict.fromkeys(names, f"Python {row.python} is not available"))

    result = Result(row, {}, {})
    workers: dict[str, Worker] = {}
    duration_seconds = settings.get_duration_seconds(row)
    timeout_seconds = row.timeout_seconds + 2 * duration_seconds

    def start_round(name: str, seconds: float) -> None:
        if name not in workers:
            workers[name] = Worker(python, row, name, settings)
        workers[name].start_round(seconds)

    def read_sample(name: str, timeout_seconds: float) -> Sample | None:
        try:
            return workers[name].read_sample(timeout_seconds)
        except WorkerError as error:
            result.failures[name] = str(error)
            result.samples.pop(name, None)
            stop_workers([workers.pop(name)])
            return None

    def restart_workers() -> None:
        """Start-up and the warm-up round are not measured, so all workers run them at once."""
        stop_workers([workers.pop(name) for name in list(workers)])
        report_progress("warming up")
        remaining_names = [name for name in names if name not in result.failures]
        for name in remaining_names:
            start_round(name, min(duration_seconds, MAX_WARM_UP_SECONDS))
        for name in remaining_names:
            read_sample(name, 2 * timeout_seconds)

    try:
        for round_index in range(settings.get_round_count(row)):
            if not row.is_isolated and round_index % row.rounds_per_process == 0:
                restart_workers()
            # Reversing the order in alternate rounds cancels a drift in the machine's speed.
            for name in reversed(names) if round_index % 2 else names:
                if name in result.failures:
                    continue
                report_progress(f"round {round_index + 1}, {name}")
                start_round(name, duration_seconds)
                if sample := read_sample(name, timeout_seconds):
                    result.samples.setdefault(name, []).append(sample)
                    if row.is_isolated:
                        stop_workers([workers.pop(name)])
    finally:
        stop_workers(workers.values())
    return result
