"""Selection of the back end, and the descriptors and polling of each back end."""

import asyncio
import contextlib
import socket

import pytest
from loop_helpers import check_python_output, count_open_descriptors

import reactorloop
from reactorloop import _core

needs_epoll = pytest.mark.skipif("epoll" not in _core.BACKENDS, reason="this build has only libuv")
EPOLL_ENVIRONMENT = {"REACTORLOOP_BACKEND": "epoll"}


@pytest.mark.parametrize("name", ["", *_core.BACKENDS])
def test_new_loop_uses_the_backend_from_the_environment(monkeypatch, name):
    monkeypatch.setenv("REACTORLOOP_BACKEND", name)
    with contextlib.closing(reactorloop.new_event_loop()) as loop:
        assert loop.backend == (name or _core.BACKENDS[0])
        assert loop.run_until_complete(asyncio.to_thread(int, "7")) == 7


def test_unknown_backend_is_rejected(monkeypatch):
    monkeypatch.setenv("REACTORLOOP_BACKEND", "kqueue")
    with pytest.raises(ValueError, match=r"REACTORLOOP_BACKEND must be .*libuv, not 'kqueue'"):
        reactorloop.new_event_loop()


@needs_epoll
def test_epoll_uses_two_descriptors_and_closes_both():
    program = """
        import asyncio, reactorloop
        from loop_helpers import count_open_descriptors
        async def main():
            for _ in range(5000):
                await asyncio.sleep(0)
            await asyncio.sleep(0.001)
            return count_open_descriptors()
        before = count_open_descriptors()
        print(reactorloop.run(main()) - before, count_open_descriptors() - before)
    """
    assert check_python_output(program, environment=EPOLL_ENVIRONMENT) == "2 0\n"


@needs_epoll
def test_fork_preserves_files_opened_after_closing_all_descriptors():
    program = """
        import asyncio, os, stat, tempfile, reactorloop
        reactorloop.run(asyncio.sleep(0))
        os.closerange(3, 100)
        files = [tempfile.TemporaryFile() for _ in range(10)]
        if os.fork() == 0:
            print(all(stat.S_ISREG(os.fstat(file.fileno()).st_mode) for file in files), flush=True)
            os._exit(0)
        os.wait()
    """
    assert check_python_output(program, environment=EPOLL_ENVIRONMENT) == "True\n"


def test_any_number_of_loops_can_watch_one_listener():
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limits[1] < 4000:
        pytest.skip(f"the hard RLIMIT_NOFILE is {limits[1]}; the test needs 4000")
    with socket.create_server(("127.0.0.1", 0)) as listener, contextlib.ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(4000, limits[0]), limits[1]))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        before = count_open_descriptors()
        for _ in range(510):
            loop = stack.enter_context(contextlib.closing(reactorloop.new_event_loop()))
            loop.add_reader(listener, loop.stop)
            loop.run_until_complete(asyncio.sleep(0.0001))
        with socket.create_connection(listener.getsockname()):
            loop.run_forever()
        assert count_open_descriptors() > before + 1000


@pytest.mark.posix("synchronous readiness polling")
async def test_busy_loop_polls_within_200_iterations(reactor):
    """A busy loop polls every 10 us. An iteration takes at least 50 ns, so 200 are enough."""
    reader, writer = socket.socketpair()
    received = []
    reactor.add_reader(reader, lambda: received.append(reader.recv(1)))
    for _ in range(20):
        for _ in range(1500):
            await asyncio.sleep(0)
        writer.send(b"x")
        for _ in range(200):
            await asyncio.sleep(0)
        assert received.pop() == b"x"
    reactor.remove_reader(reader)
    reader.close()
    writer.close()


@pytest.mark.parametrize("delay", [0.0003, 0.02, 0.13])
async def test_short_and_long_timers_never_fire_early(reactor, delay):
    deadline = reactor.time() + delay
    initial_iterations = reactor.statistics().turns
    await asyncio.sleep(delay)
    assert reactor.time() >= deadline
    assert reactor.statistics().turns - initial_iterations <= 4
