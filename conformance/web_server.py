"""Runs a web server from its command line, and checks that it exits cleanly."""

import contextlib
import http.client
import signal
import subprocess
from collections.abc import Iterator
from pathlib import Path

from .services import HOST, is_listening, run_process, wait_until_ready


def fetch_page(port: int) -> str:
    with contextlib.closing(http.client.HTTPConnection(HOST, port, timeout=20)) as connection:
        connection.request("GET", "/")
        response = connection.getresponse()
        assert response.status == 200
        return response.read().decode()


@contextlib.contextmanager
def run_server(
    command: list, port: int, directory: Path, stop_signal=signal.SIGTERM, **options
) -> Iterator[Path]:
    """Run a server for the duration of the block, and yield the path of its log."""
    log = directory / "server.log"
    with log.open("w") as output:
        options |= {"cwd": directory, "stdout": output, "stderr": subprocess.STDOUT}
        try:
            with run_process(command, stop_signal, **options) as process:
                wait_until_ready(process, lambda: is_listening(port))
                yield log
        finally:
            print(log.read_text())  # pytest shows the log if the test fails.
    # uvicorn raises the signal again once it has shut down.
    assert process.returncode in (0, -stop_signal)
    for error_marker in ("Traceback", "Warning", "[ERROR]", "never retrieved"):
        assert error_marker not in log.read_text()
