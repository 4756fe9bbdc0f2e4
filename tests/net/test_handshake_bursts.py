"""A burst of TLS handshakes is spread over iterations of the loop, and nothing else differs."""

import asyncio
import contextlib
import contextvars
import socket
import ssl
import threading

import pytest
from loop_helpers import (
    CollectingProtocol,
    open_tls_pair,
    reset_connection,
    run_iterations,
    wait_until,
)

from reactorloop._net.handshakes import MIN_BUDGET_SECONDS

CLIENT_COUNT = 20
CONNECTION_INDEX = contextvars.ContextVar("CONNECTION_INDEX")


def exceed_budget():
    """Block for longer than the budget. time.sleep() would also advance a virtual clock."""
    with (lock := threading.Lock()):
        lock.acquire(timeout=2 * MIN_BUDGET_SECONDS)


class Client:
    """A TLS client that does I/O only when the test calls `run_step`."""

    def __init__(self, context, index):
        self.socket, self.server_socket = socket.socketpair()
        self.socket.setblocking(False)
        self.incoming, self.outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self.ssl_object = context.wrap_bio(self.incoming, self.outgoing, False, f"client{index}")

    def run_step(self, data=b""):
        """Advance the handshake, and send `data` if the handshake is complete."""
        with contextlib.suppress(BlockingIOError):
            self.incoming.write(self.socket.recv(65536))
        with contextlib.suppress(ssl.SSLWantReadError):
            self.ssl_object.do_handshake()
            self.ssl_object.write(data)
        self.socket.send(self.outgoing.read())


@contextlib.asynccontextmanager
async def accept_clients(tls, on_hello, factory=CollectingProtocol, **options):
    """Yield clients and their accept tasks. Each hello calls `on_hello` and exceeds the budget."""

    def handle_server_name(_ssl_object, name, _context):
        on_hello(int(name.removeprefix("client")))
        exceed_budget()

    loop, server_context, client_context = (
        asyncio.get_running_loop(),
        tls.create_server_context(),
        tls.create_client_context(),
    )
    server_context.sni_callback = handle_server_name
    client_context.check_hostname = False
    clients = [Client(client_context, index) for index in range(CLIENT_COUNT)]
    tasks = []
    for index, client in enumerate(clients):
        CONNECTION_INDEX.set(index)
        accepting = loop.connect_accepted_socket(
            factory, client.server_socket, ssl=server_context, **options
        )
        tasks.append(loop.create_task(accepting))
    await run_iterations()
    try:
        yield clients, tasks
    finally:
        for client in clients:
            client.socket.close()
        for result in await asyncio.gather(*tasks, return_exceptions=True):
            if not isinstance(result, BaseException):
                await result[1].lost


@pytest.mark.posix("ordered readiness events")
async def test_steps_run_in_fifo_order_on_the_loop_thread_in_the_connection_context(loop, tls):
    def record_hello(index):
        actual.append((index, CONNECTION_INDEX.get(), threading.current_thread()))

    actual, threads_before = [], set(threading.enumerate())
    async with accept_clients(tls, record_hello) as (clients, _):
        for client in clients:
            client.run_step()
        await wait_until(lambda: len(actual) == CLIENT_COUNT)
        assert set(threading.enumerate()) <= threads_before
    assert actual == [(index, index, threading.current_thread()) for index in range(CLIENT_COUNT)]


async def test_open_connection_is_served_during_a_burst(reactor, tls):
    def ping_on_first_hello(index):
        if not hellos:
            server.transport.write(b"ping")
        hellos.append(index)

    hellos, hello_count = [], reactor.create_future()
    async with (
        open_tls_pair(tls) as (client, server),
        accept_clients(tls, ping_on_first_hello) as (clients, _),
    ):
        client.data_received = lambda _: hello_count.set_result(len(hellos))
        # A fake clock stops the budget from growing when another process preempts this one.
        reactor.time = lambda: len(hellos) * 2 * MIN_BUDGET_SECONDS
        for new_client in clients:
            new_client.run_step()
        assert await hello_count == 2
        del reactor.time


async def test_long_iterations_do_not_starve_handshakes(loop, tls):
    hellos = []
    async with accept_clients(tls, hellos.append) as (clients, _):
        elapsed_seconds = 0
        loop.time = lambda: elapsed_seconds + len(hellos) * 2 * MIN_BUDGET_SECONDS
        for client in clients:
            client.run_step()
        for _ in range(4):
            elapsed_seconds += 4 * CLIENT_COUNT * MIN_BUDGET_SECONDS
            await asyncio.sleep(0)
        del loop.time
        assert len(hellos) == CLIENT_COUNT


async def test_virtual_time_defers_no_step(virtual, tls):
    hellos = []
    async with accept_clients(tls, hellos.append) as (clients, _):
        for client in clients:
            client.run_step()
        await run_iterations(2)
        assert len(hellos) == CLIENT_COUNT


@pytest.mark.readiness
async def test_deferral_times_out_only_the_clients_that_stall(loop, tls):
    def answer_earlier_clients(index):
        hellos.append(index)
        if len(hellos) == CLIENT_COUNT:
            for responsive_index in hellos[:-1]:
                clients[responsive_index].run_step()

    hellos, start = [], loop.time()
    # The timeouts are due after the first hello.
    loop.time = lambda: start + 100 * bool(hellos) + len(hellos) * 2 * MIN_BUDGET_SECONDS
    async with accept_clients(tls, answer_earlier_clients) as (clients, tasks):
        for client in clients:
            client.run_step()
        await asyncio.wait(tasks)
        del loop.time
        errors = [type(tasks[index].exception()) for index in hellos]
    assert errors == [type(None)] * (CLIENT_COUNT - 1) + [ConnectionAbortedError]


async def test_data_and_eof_behind_a_deferred_step_are_delivered(loop, tls):
    class SlowProtocol(CollectingProtocol):
        def connection_made(self, transport):
            super().connection_made(transport)
            exceed_budget()

    hellos = []
    async with accept_clients(tls, hellos.append, SlowProtocol) as (clients, tasks):
        for client in clients:
            client.run_step()
        await wait_until(lambda: len(hellos) == CLIENT_COUNT)
        for client in clients:
            client.run_step(b"goodbye")
            client.socket.shutdown(socket.SHUT_WR)
        for _, protocol in await asyncio.gather(*tasks):
            await protocol.lost
            assert (protocol.data, protocol.events) == (b"goodbye", ["made", "eof", "lost"])


@pytest.mark.parametrize("interruption", ["cancel", "reset"])
async def test_connection_can_end_while_its_step_is_deferred(reactor, tls, interruption):
    def end_others_on_first_hello(index):
        hellos.append(index)
        for other_index in set(range(CLIENT_COUNT)) - {index} if len(hellos) == 1 else ():
            if interruption == "cancel":
                tasks[other_index].cancel()
            else:
                reset_connection(clients[other_index].socket)

    hellos = []
    async with accept_clients(tls, end_others_on_first_hello) as (clients, tasks):
        for client in clients:
            client.run_step()
        await wait_until(lambda: sum(task.done() for task in tasks) == CLIENT_COUNT - 1)
    await wait_until(lambda: all(client.server_socket.fileno() == -1 for client in clients))
    assert not reactor._handshake_scheduler.deferred_steps
