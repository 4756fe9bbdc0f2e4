"""Keeps idle connections to a loopback echo server open until stdin is closed.

Usage: idle_clients.py PORT tcp|tls. Each line of input is a number of connections to add.
"""

import concurrent.futures
import os
import socket
import ssl
import struct
import sys

MESSAGE = b"hello"

port, protocol = int(sys.argv[1]), sys.argv[2]
context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
context.check_hostname = False
context.verify_mode = ssl.CERT_NONE  # Verification is slow, and only the server is measured.


def open_connection(_: int) -> socket.socket:
    connection = socket.create_connection(("127.0.0.1", port))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # Closing with a reset leaves no port in TIME_WAIT for the next row.
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    if protocol == "tls":
        connection = context.wrap_socket(connection)
    connection.sendall(MESSAGE)
    if connection.recv(len(MESSAGE)) != MESSAGE:
        raise ConnectionError(f"the echo from port {port} differs from {MESSAGE!r}")
    return connection


connections = []
with concurrent.futures.ThreadPoolExecutor(4) as executor:
    for line in sys.stdin:
        connections += executor.map(open_connection, range(int(line)))
        print("open", flush=True)
os._exit(0)  # This is faster than finalizing each connection.
