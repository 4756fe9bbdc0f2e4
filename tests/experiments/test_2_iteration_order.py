"""An iteration runs ready callbacks, I/O handlers, job completions and timers, in that order."""

import asyncio
import socket
import time

import reactorloop


class ClosingProtocol(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        self.transport.close()


# The trace shows the names of these three empty callbacks.


def ready_callback():
    pass


def timer():
    pass


def job():
    pass


async def trace_one_iteration():
    loop = asyncio.get_running_loop()
    client, server = socket.socketpair()
    await loop.create_connection(ClosingProtocol, sock=client)
    with server, reactorloop.Executor(1) as executor, reactorloop.trace() as trace:
        # The four events are set up in the reverse of the order in which they run.
        loop.call_later(0, timer)
        job_future = loop.run_in_executor(executor, job)
        server.send(b"x")
        loop.call_soon(ready_callback)
        executor.submit(time.sleep, 0).result()  # waits until `job` has finished
        await job_future
        await asyncio.sleep(0)
    return trace


def test_iteration_order(show_result):
    trace = reactorloop.run(trace_one_iteration())
    names = [event.name for event in trace.events if event.kind in ("callback", "timer")]
    order = [name for name in names if name != "trace_one_iteration"]
    show_result(
        "2. The order within an iteration",
        "\n".join(f"{n}. {name}" for n, name in enumerate(order, 1)),
    )
    assert order == [
        "ready_callback",
        "SocketTransport._read_ready",
        "job",
        "timer",
        "SocketTransport._call_connection_lost",
    ]
