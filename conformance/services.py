"""Real servers and a load generator for the conformance runs and the benchmark, all on loopback."""

import contextlib
import dataclasses
import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

HOST = "127.0.0.1"


def find_free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


def write_certificate(path: Path) -> Path:
    """Write a key and a self-signed certificate for the loopback address into one file."""
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 "
        f"-subj /CN=localhost -addext subjectAltName=IP:{HOST},DNS:localhost -keyout - -out -"
    )
    path.write_bytes(subprocess.run(command.split(), capture_output=True, check=True).stdout)
    path.chmod(0o600)
    return path


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def wait_until_ready(process: subprocess.Popen, is_ready: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 30
    while not is_ready():
        if process.poll() is not None or time.monotonic() > deadline:
            raise RuntimeError(
                f"{process.args[0]} did not start (exit status {process.returncode})"
            )
        time.sleep(0.01)


@contextlib.contextmanager
def run_process(
    command: list, stop_signal: int = signal.SIGTERM, **options
) -> Iterator[subprocess.Popen]:
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            yield process
        finally:
            process.send_signal(stop_signal)
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:
                process.kill()


@contextlib.contextmanager
def run_redis() -> Iterator[int]:
    port = find_free_port()
    with tempfile.TemporaryDirectory() as directory:
        command = ["redis-server", "--bind", HOST, "--port", port, "--save", "", "--dir", directory]
        with run_process(command, stdout=subprocess.DEVNULL) as process:
            wait_until_ready(process, lambda: is_listening(port))
            yield port


@dataclasses.dataclass
class Postgres:
    url: str
    certificate: Path


@contextlib.contextmanager
def run_postgres() -> Iterator[Postgres]:
    # Debian does not put the server's executables on PATH.
    initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    bin_directory, port = Path(initdb).resolve().parent, find_free_port()
    with tempfile.TemporaryDirectory() as directory:
        certificate = write_certificate(Path(directory, "server.pem"))
        options = {"cwd": directory, "stdout": subprocess.DEVNULL}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            options["user"] = "nobody"
            for path in (directory, certificate):
                shutil.chown(path, "nobody")
        init_options = "-D data -U test -A trust --no-sync --no-locale -E UTF8"
        subprocess.run([initdb, *init_options.split()], check=True, **options)
        address = ("-h", HOST, "-p", str(port))
        server_command = [bin_directory / "postgres", "-D", "data", *address, "-k", "", "-F", "-l"]
        server_command += [f"--ssl_cert_file={certificate}", f"--ssl_key_file={certificate}"]
        ready_command = [bin_directory / "pg_isready", "-q", *address, "-U", "test"]
        with run_process(
            server_command, signal.SIGINT, stderr=subprocess.DEVNULL, **options
        ) as process:
            wait_until_ready(process, lambda: subprocess.call(ready_command) == 0)
            yield Postgres(f"postgresql://test@{HOST}:{port}/postgres", certificate)


@dataclasses.dataclass
class Load:
    requests: int
    p99: float


def start_wrk(url: str, seconds: int, connections: int = 64) -> subprocess.Popen:
    """Start wrk, which stops after `seconds`, or earlier on SIGINT."""
    command = ["wrk", "--latency", "-t1", f"-c{connections}", f"-d{seconds}s", url]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def finish_wrk(process: subprocess.Popen) -> Load:
    """Wait for wrk to exit, and raise unless every request succeeded."""
    output, _ = process.communicate()
    requests = re.search(r"([1-9]\d*) requests in", output)
    if process.returncode or not requests or "Socket errors" in output or "Non-2xx" in output:
        raise RuntimeError(f"wrk reported errors: {' '.join(output.split()[-24:])}")
    latency, unit = re.search(r"99%\s+([\d.]+)(\w+)", output).groups()
    return Load(int(requests[1]), float(latency) * {"us": 1e-6, "ms": 1e-3, "s": 1}[unit])
