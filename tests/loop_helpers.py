"""Helpers for the tests of the loop and its transports."""

import asyncio
import contextlib
import ctypes
import os
import socket
import ssl
import struct
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import reactorloop

MACOS = sys.platform == "darwin"
WINDOWS = sys.platform == "win32"
WINE = WINDOWS and hasattr(ctypes.windll.ntdll, "wine_get_version")
STANDARD_LOOP = asyncio.ProactorEventLoop if WINDOWS else asyncio.SelectorEventLoop
HOST = "127.0.0.1"
WAIT_TIMEOUT_SECONDS = 20
CAT_PROGRAM = "import os\nwhile data := os.read(0, 65536): os.write(1, data)"
CAT_COMMAND = [sys.executable, "-ISc", CAT_PROGRAM] if WINDOWS else ["cat"]
NOOP_COMMAND = [sys.executable, "-ISc", ""] if WINDOWS else ["true"]
LARGE_PAYLOAD = bytes(range(251)) * 8192  # 2 MB; the prime period exposes misplaced chunks


def build_sleep_command(seconds):
    program = f"import time; time.sleep({seconds})"
    return [sys.executable, "-ISc", program] if WINDOWS else ["sleep", str(seconds)]


def is_reactorloop(loop):
    return isinstance(loop, reactorloop.Loop)


def manage_loop(request, factory):
    """Yield a loop for a fixture. An exception report fails a test that does not take `reports`."""
    expects_reports = "reports" in request.fixturenames
    reports = request.getfixturevalue("reports") if expects_reports else []
    with asyncio.Runner(loop_factory=factory) as runner:
        loop = runner.get_loop()
        loop.set_exception_handler(lambda _, report: reports.append(report))
        yield loop
        loop.run_until_complete(asyncio.sleep(0))
    assert expects_reports or reports == []


async def run_iterations(count=5):
    """Let the running loop complete `count` iterations."""
    for _ in range(count):
        await asyncio.sleep(0)


async def wait_until(condition):
    """Poll `condition()` until it is true, and fail after WAIT_TIMEOUT_SECONDS."""
    deadline = time.monotonic() + WAIT_TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"{condition!r} is false after {WAIT_TIMEOUT_SECONDS} s"
        await asyncio.sleep(0.001)


def _is_file_or_socket(handle):
    import _winapi

    try:
        return _winapi.GetFileType(handle) != 0
    except OSError:
        return False


def count_open_descriptors():
    """Return the number of open file descriptors, or of file and socket handles on Windows."""
    if WINDOWS:
        return sum(map(_is_file_or_socket, range(4, 16384, 4)))
    return len(os.listdir("/dev/fd"))


def create_tcp_pair():
    """Return the non-blocking client and server sockets of a TCP connection with small buffers."""
    with socket.create_server((HOST, 0)) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
        client = socket.create_connection(listener.getsockname())
        server, _ = listener.accept()
    for sock in client, server:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 65536)
        sock.setblocking(False)
    return client, server


def create_udp_socket(host=HOST):
    sock = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_DGRAM)
    sock.setblocking(False)
    sock.bind((host, 0))
    return sock


def has_ipv6():
    try:
        create_udp_socket("::1").close()
    except OSError:
        return False
    return True


def reset_connection(sock):
    """Close `sock` with a TCP reset."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    sock.close()


def get_server_address(server):
    return server.sockets[0].getsockname()[:2]


async def receive_bytes(sock, size=sys.maxsize):
    """Read from `sock` until `size` bytes have arrived or EOF, and return the data."""
    loop, data = asyncio.get_running_loop(), bytearray()
    while len(data) < size:
        chunk = await loop.sock_recv(sock, min(size - len(data), 1 << 18))
        if not chunk:
            break
        data += chunk
    return bytes(data)


class EventRecordingProtocol(asyncio.BaseProtocol):
    """A protocol that records its callbacks in `events`, and resolves `lost` on disconnection."""

    keep_open = None

    def __init__(self):
        self.transport = None
        self.events = []
        self.data = bytearray()
        self.lost = asyncio.get_running_loop().create_future()

    def connection_made(self, transport):
        self.transport = transport
        self.events.append("made")

    def eof_received(self):
        self.events.append("eof")
        return self.keep_open

    def pause_writing(self):
        self.events.append("pause")

    def resume_writing(self):
        self.events.append("resume")

    def connection_lost(self, exc):
        self.events.append("lost")
        self.lost.set_result(exc)


class CollectingProtocol(EventRecordingProtocol, asyncio.Protocol):
    def data_received(self, data):
        self.data += data


class BufferedCollectingProtocol(EventRecordingProtocol, asyncio.BufferedProtocol):
    def get_buffer(self, sizehint):
        self.buffer = memoryview(bytearray(1000))
        return self.buffer

    def buffer_updated(self, nbytes):
        self.data += self.buffer[:nbytes]


class EchoProtocol(CollectingProtocol):
    def data_received(self, data):
        self.transport.write(data)


class DatagramCollectingProtocol(EventRecordingProtocol, asyncio.DatagramProtocol):
    def __init__(self):
        super().__init__()
        self.received = []
        self.errors = []

    def datagram_received(self, data, addr):
        self.received.append((data, addr))

    def error_received(self, exc):
        self.errors.append(exc)


@contextlib.asynccontextmanager
async def open_protocol_connection(factory=CollectingProtocol):
    """Yield a connected protocol made by `factory`, and the peer's raw socket."""
    client, server = create_tcp_pair()
    with server:
        transport, protocol = await asyncio.get_running_loop().create_connection(
            factory, sock=client
        )
        try:
            yield protocol, server
        finally:
            if not protocol.lost.done():
                transport.abort()
            await protocol.lost


@contextlib.asynccontextmanager
async def run_protocol_server(factory, **options):
    """Yield a new server's address and its list of protocols. Abort the connections on exit."""
    protocols = []

    def create_protocol():
        protocols.append(factory())
        return protocols[-1]

    server = await asyncio.get_running_loop().create_server(create_protocol, HOST, 0, **options)
    try:
        yield get_server_address(server), protocols
    finally:
        server.close()
        await run_iterations()
        for protocol in protocols:
            if protocol.transport is not None and not protocol.lost.done():
                protocol.transport.abort()
        await run_iterations()


@contextlib.asynccontextmanager
async def open_tls_pair(tls, factory=CollectingProtocol, server=None, client=None, **options):
    """Yield the client and server protocols of a TLS connection. `factory` creates the client's."""
    loop = asyncio.get_running_loop()
    client_socket, server_socket = create_tcp_pair()
    (_, client_protocol), (_, server_protocol) = await asyncio.gather(
        loop.create_connection(
            factory,
            sock=client_socket,
            ssl=client or tls.create_client_context(),
            server_hostname="localhost",
            **options,
        ),
        loop.connect_accepted_socket(
            CollectingProtocol, server_socket, ssl=server or tls.create_server_context()
        ),
    )
    try:
        yield client_protocol, server_protocol
    finally:
        for protocol in client_protocol, server_protocol:
            if not protocol.lost.done():
                protocol.transport.abort()
            await protocol.lost


class TlsContexts:
    def __init__(self, certificate, key):
        self.certificate, self.key = certificate, key

    def create_server_context(self):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.certificate, self.key)
        return context

    def create_client_context(self):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(self.certificate)
        return context

    def get_client_options(self):
        return {"ssl": self.create_client_context(), "server_hostname": "localhost"}


def make_tls_contexts(directory):
    certificate, key = Path(directory, "certificate.pem"), Path(directory, "key.pem")
    command = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
    command += ["-nodes", "-days", "1", "-subj", "/CN=localhost"]
    command += ["-addext", "subjectAltName=DNS:localhost", "-out", certificate, "-keyout", key]
    if WINDOWS:  # conda-forge's openssl has no default configuration file
        command += ["-config", os.devnull]
    subprocess.run(command, check=True, capture_output=True)
    return TlsContexts(certificate, key)


def build_python_command(*arguments):
    """Return `subprocess` keyword arguments that run this Python with the package under test."""
    path = [str(Path(reactorloop.__file__).parents[1]), str(Path(__file__).parent)]
    return {
        "args": [sys.executable, *map(str, arguments)],
        "env": os.environ | {"PYTHONPATH": os.pathsep.join(path)},
        "text": True,
    }


def run_python(*arguments, environment=None, **options):
    command = build_python_command(*arguments)
    command["env"] |= environment or {}
    return subprocess.run(**command, capture_output=True, timeout=50, **options)


def check_python_output(source, *flags, arguments=(), **options):
    """Run `source` and return its stdout. Assert an exit status of 0 and an empty stderr."""
    result = run_python(*flags, "-c", textwrap.dedent(source), *arguments, **options)
    assert (result.returncode, result.stderr) == (0, ""), result.stdout + result.stderr
    return result.stdout
