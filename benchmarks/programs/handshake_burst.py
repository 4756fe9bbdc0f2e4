"""Sends a burst of ClientHello messages, and times echoes on an established connection.

Usage: handshake_burst.py PORT CLIENT_COUNT. The messages are created in advance, so that the
clients' cryptography does not compete with the server for CPU time.
"""

import contextlib
import json
import select
import socket
import ssl
import statistics
import sys
import time

ADDRESS, CLIENT_COUNT, BURST_COUNT = ("127.0.0.1", int(sys.argv[1])), int(sys.argv[2]), 3
context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
context.check_hostname, context.verify_mode = False, ssl.CERT_NONE


def create_client_hello() -> bytes:
    outgoing = ssl.MemoryBIO()
    with contextlib.suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), outgoing).do_handshake()
    return outgoing.read()


def time_echo(connection: ssl.SSLSocket) -> float:
    start_time = time.perf_counter()
    connection.sendall(b"?")
    assert connection.recv(1) == b"?"
    return time.perf_counter() - start_time


def run_burst(connection: ssl.SSLSocket) -> tuple[float, float]:
    """Return the maximum echo latency and the mean time per handshake, in seconds."""
    hellos, poller, delays = [create_client_hello() for _ in range(CLIENT_COUNT)], select.poll(), []
    with contextlib.ExitStack() as cleanup:
        clients = [cleanup.enter_context(socket.create_connection(ADDRESS, 10)) for _ in hellos]
        time.sleep(0.05)  # The server accepts every connection during this sleep.
        start_time = time.perf_counter()
        for sock, hello in zip(clients, hellos, strict=True):
            poller.register(sock, select.POLLIN)
            sock.sendall(hello)
        while not delays or len(poller.poll(0)) < CLIENT_COUNT:
            delays.append(time_echo(connection))
            time.sleep(0.0005)
        elapsed_seconds = time.perf_counter() - start_time
        assert all(sock.recv(1) == b"\x16" for sock in clients)  # 0x16 starts a handshake record.
    return max(delays), elapsed_seconds / CLIENT_COUNT


with context.wrap_socket(socket.create_connection(ADDRESS, 10)) as open_connection:
    delays, handshake_times = zip(
        *[run_burst(open_connection) for _ in range(BURST_COUNT)], strict=True
    )
print(json.dumps({"delay": statistics.median(delays), "wall": statistics.median(handshake_times)}))
