"""Services under wrk. The worker starts one server process, and uses it for all rounds."""

import collections
import contextlib
import dataclasses
import http.client
import json
import os
import random
import socket
import ssl
import statistics
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

from conformance import services

from .. import wrk
from ..implementations import GRANIAN, TUNED
from ..measurement import HOST, Measurement, Sample, check_result
from ..services import factories
from ..services.meter import METRICS_PATH

BACKLOG = 4096
MULTIPART_TYPE = "multipart/form-data; boundary=benchmark"
# The delay gives every implementation a similar, light load. Without it, a loop that responds
# sooner would receive more requests, and those would reduce the computing threads' throughput.
# The delay is random, because a fixed delay would synchronize with the computing requests.
PROBE_MAX_DELAY_MS = 20


@dataclasses.dataclass
class Server:
    port: int
    certificate: Path | None

    def get_url(self, path: str = "/") -> str:
        return f"{'https' if self.certificate else 'http'}://{HOST}:{self.port}{path}"

    def fetch_body(self, path: str = "/") -> bytes:
        if self.certificate:
            context = ssl.create_default_context(cafile=self.certificate)
            connection = http.client.HTTPSConnection(HOST, self.port, context=context)
        else:
            connection = http.client.HTTPConnection(HOST, self.port)
        with contextlib.closing(connection):
            connection.request("GET", path)
            response = connection.getresponse()
            check_result(response.status == 200, f"GET {path} returns 200, got {response.status}")
            return response.read()

    def collect_sample(self) -> Sample:
        """Return the server's metrics since the previous call. Times are per request."""
        sample = json.loads(self.fetch_body(METRICS_PATH))
        paths = sample.pop("paths")
        if not (request_count := sum(counter["count"] for counter in paths.values())):
            return {}
        sample["cpu"] /= request_count
        sample["collector"] /= request_count
        for path, metric in (("/", "wall"), ("/compute", "compute_wall")):
            if path in paths:
                sample[metric] = paths[path]["seconds"] / paths[path]["count"]
        return sample


def build_command(implementation: str, application: str, server: Server, worker_count: int) -> list:
    if application == "aiohttp_app":
        return [sys.executable, "-m", f"{factories.__package__}.{application}", str(server.port)]
    options = [f"{factories.__name__}:create_app", "--factory", f"--host={HOST}"]
    options += [f"--port={server.port}", f"--backlog={BACKLOG}", f"--workers={worker_count}"]
    options += ["--no-access-log", "--log-level=error"]
    if implementation == GRANIAN:
        command = [sys.executable, "-m", "granian", "--interface=asginl", *options]
        certificate_option = "--ssl-certificate"
    else:
        command = [sys.executable, "-m", "uvicorn", "--http=httptools", "--ws=none", *options]
        command += ["--lifespan=off", f"--loop={factories.__name__}:create_loop"]
        certificate_option = "--ssl-certfile"
    if server.certificate:
        command += [certificate_option, server.certificate, "--ssl-keyfile", server.certificate]
    return command


@contextlib.contextmanager
def run_server(
    measurement: Measurement,
    application: str,
    arguments: dict,
    tls: bool = False,
    worker_count: int = 1,
) -> Iterator[Server]:
    """Start the server, and wait until each of its processes has loaded `application`."""
    server = Server(services.find_free_port(), None)
    if tls:
        server.certificate = measurement.get_shared_file("server.pem", services.write_certificate)
    command = build_command(measurement.implementation, application, server, worker_count)
    with tempfile.TemporaryDirectory() as ready_directory:
        settings = {
            "implementation": measurement.implementation,
            "application": application,
            "arguments": arguments,
            "ready_directory": ready_directory,
        }
        environment = os.environ | {factories.SETTINGS_VARIABLE: json.dumps(settings)}

        def is_ready() -> bool:
            if worker_count > 1 and len(os.listdir(ready_directory)) < worker_count:
                return False
            return services.is_listening(server.port)

        with subprocess.Popen(command, env=environment, stdout=sys.stderr) as process:
            try:
                while not is_ready():  # The runner's timeout bounds this loop.
                    check_result(process.poll() is None, "the server starts")
                    time.sleep(0.02)
                server.fetch_body(METRICS_PATH)
                yield server
            finally:
                process.terminate()


def run_round(measurement: Measurement, server: Server, *loads: dict) -> Sample:
    """Run wrk once for each item of `loads`, concurrently, and return the server's metrics.

    The latency percentiles in the result are those of the last load.

    If a wrk receives no response, as on an overloaded machine, the round is repeated at twice the
    duration. The runner's timeout bounds the repetitions.
    """
    duration = measurement.duration_seconds
    while True:
        processes = [wrk.start_load(**load, duration_seconds=duration) for load in loads]
        time.sleep(duration)
        for process in processes:
            wrk.stop_load(process)
        latencies = [wrk.read_latencies(process) for process in processes]
        sample = server.collect_sample()
        if all(latencies):
            return sample | latencies[-1]
        duration *= 2


def write_multipart_body(path: Path, content: bytes) -> None:
    header = b'--benchmark\r\nContent-Disposition: form-data; name="file"; filename="data"\r\n\r\n'
    path.write_bytes(header + content + b"\r\n--benchmark--\r\n")


def measure_service(
    measurement: Measurement,
    application: str,
    connection_count: int,
    file_size: int = 0,
    upload_size: int = 0,
    heap_size: int = 0,
) -> Sample:
    arguments, body_arguments = {}, ()
    content = random.Random(1).randbytes(file_size or upload_size)
    if file_size:
        path = measurement.get_shared_file(
            f"download-{file_size}", lambda path: path.write_bytes(content)
        )
        arguments = {"path": str(path), "use_pathsend": measurement.implementation == TUNED}
    if upload_size:
        path = measurement.get_shared_file(
            f"upload-{upload_size}", lambda path: write_multipart_body(path, content)
        )
        arguments, body_arguments = {"checksum": zlib.crc32(content)}, (path, MULTIPART_TYPE)
    if heap_size:
        arguments = {"heap_size": measurement.scale_size(heap_size)}
    server = measurement.enter_once(run_server, measurement, application, arguments)

    load = {"url": server.get_url(), "connection_count": connection_count}
    sample = run_round(measurement, server, load | {"body_arguments": body_arguments})
    if file_size:
        check_result(server.fetch_body() == content, "the response body equals the file")
        server.collect_sample()  # This call excludes the check from the next round.
    return sample


def measure_latency(
    measurement: Measurement, thread_count: int, tls: bool = False, log_requests: bool = False
) -> Sample:
    """Measure an `async` endpoint's latency while `thread_count` requests compute on threads."""
    log_path = measurement.directory / f"{measurement.implementation}.log"
    arguments = {
        "redis_port": measurement.enter_once(services.run_redis),
        "log_path": str(log_path) if log_requests else None,
    }
    application = "fastapi_apps.create_latency_app"
    server = measurement.enter_once(run_server, measurement, application, arguments, tls)

    compute_load = {"url": server.get_url("/compute"), "connection_count": thread_count}
    probe_load = {
        "url": server.get_url(),
        "connection_count": 1,
        "max_delay_ms": PROBE_MAX_DELAY_MS,
    }
    return run_round(measurement, server, compute_load, probe_load)


def count_connections_per_worker(port: int, connection_count: int) -> collections.Counter[bytes]:
    """Open a burst of keep-alive connections, and count them by the responding process's ID."""
    with contextlib.ExitStack() as cleanup:
        clients = [cleanup.enter_context(socket.socket()) for _ in range(connection_count)]
        for client in clients:
            client.connect((HOST, port))
        for client in clients:
            client.sendall(f"GET / HTTP/1.1\r\nHost: {HOST}\r\n\r\n".encode())
        counts = collections.Counter()
        for client in clients:
            response = http.client.HTTPResponse(client)
            response.begin()
            counts[response.read()] += 1
        return counts


def measure_worker_share(
    measurement: Measurement, worker_count: int = 4, connection_count: int = 64
) -> Sample:
    """Measure the busiest worker's share of a burst of connections, as the mean of five bursts."""
    application = "pid_app.create_app"
    server = measurement.enter_once(run_server, measurement, application, {}, False, worker_count)
    shares = []
    for _ in range(5):
        time.sleep(0.02)  # The workers close the previous burst's connections and become idle.
        counts = count_connections_per_worker(server.port, connection_count)
        shares.append(max(counts.values()) / connection_count)
    return {"share": statistics.mean(shares)}
