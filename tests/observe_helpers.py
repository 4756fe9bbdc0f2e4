"""Helpers that cause stalls, and that start and inspect other processes."""

import contextlib
import ctypes
import http.client
import json
import os
import socket
import subprocess
import sys
import sysconfig
import tempfile
import textwrap
import time
from pathlib import Path

import pytest
from loop_helpers import HOST, WINDOWS, build_python_command, run_python

HAS_GIL = not sysconfig.get_config_var("Py_GIL_DISABLED")
needs_gil = pytest.mark.skipif(not HAS_GIL, reason="free-threaded build")


def get_gil_holding_sleep(seconds):
    """Return a C function that sleeps with the GIL held, and its argument for `seconds`."""
    if WINDOWS:
        return ctypes.PyDLL("kernel32").Sleep, round(seconds * 1e3)
    return ctypes.PyDLL(None).usleep, round(seconds * 1e6)


def get_next_line_number():
    return sys._getframe(1).f_lineno + 1


def find_line_number(text, source):
    lines = enumerate(textwrap.dedent(source).splitlines(), 1)
    (line_number,) = [number for number, line in lines if text in line]
    return line_number


def wait_until(condition):
    """Return the first true result of `condition()`."""
    deadline = time.monotonic() + 30
    while not (result := condition()):
        assert time.monotonic() < deadline, "condition() was still false after 30 s"
        time.sleep(0.05)
    return result


def find_free_port():
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def send_request(port, path):
    """Send a GET request, and yield the connection without reading the response."""
    with contextlib.closing(http.client.HTTPConnection(HOST, port, timeout=30)) as connection:
        connection.request("GET", path)
        yield connection


def fetch_text(port, path):
    """Return the response body, or None if the server is not accepting connections."""
    with contextlib.suppress(ConnectionError), send_request(port, path) as connection:
        return connection.getresponse().read().decode()


class Sandbox:
    """A private TMPDIR in which a test starts programs and runs the `reactorloop` command."""

    def __init__(self, directory):
        self.directory = directory
        self.environment = {"TMPDIR": str(directory), "COLUMNS": "200", "LINES": "60"}

    def list_socket_pids(self):
        return sorted(int(path.stem) for path in self.directory.glob("reactorloop-*/*.sock"))

    @contextlib.contextmanager
    def start_python(self, *arguments, **variables):
        command = build_python_command(*arguments)
        command["env"] |= self.environment | {"REACTORLOOP_INSPECT": "1"} | variables
        pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
        with (
            open(self.directory / "log", "w") as log,
            subprocess.Popen(**command, **pipes, stderr=log, cwd=self.directory) as process,
        ):
            try:
                yield process
            finally:
                process.terminate()
                try:
                    process.wait(20)
                finally:
                    process.kill()

    @contextlib.contextmanager
    def start_program(self, source, **variables):
        """Run `source`, and yield its process once it has printed a line."""
        (self.directory / "program.py").write_text(textwrap.dedent(source), "utf-8")
        with self.start_python("-u", "-W", "error", "program.py", **variables) as process:
            assert process.stdout.readline(), self.read_log()
            yield process

    def read_log(self):
        return (self.directory / "log").read_text()

    def run_command(self, *arguments):
        return run_python(
            "-m", "reactorloop", *arguments, environment=self.environment, cwd=self.directory
        )

    def get_output(self, subcommand, *arguments):
        result = self.run_command(subcommand, "--timeout", "20", *arguments)
        assert (result.returncode, result.stderr) == (0, ""), result.stdout + result.stderr
        return result.stdout

    def get_dump(self, *arguments):
        return json.loads(self.get_output("dump", "--json", *arguments))


@contextlib.contextmanager
def create_sandbox():
    # pytest's tmp_path can be too long for the path of a Unix socket.
    with tempfile.TemporaryDirectory() as directory:
        yield Sandbox(Path(directory).resolve())


def _can_read_sibling_memory():
    scope = Path("/proc/sys/kernel/yama/ptrace_scope")
    if sys.platform != "linux":
        return False
    return not scope.exists() or scope.read_text().strip() == "0" or os.geteuid() == 0


needs_ptrace = pytest.mark.skipif(not _can_read_sibling_memory(), reason="no ptrace permission")
