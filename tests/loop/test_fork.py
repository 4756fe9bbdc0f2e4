"""Loops in a forked child, and in a process whose standard descriptors are closed."""

import pytest
from loop_helpers import check_python_output

pytestmark = pytest.mark.posix("fork")

PARENT_PROGRAM = """
import asyncio, gc, os, signal, socket, sys, reactorloop
from loop_helpers import CollectingProtocol, wait_until

async def use_loop():
    loop = asyncio.get_running_loop()
    received = []
    loop.add_signal_handler(signal.SIGUSR1, received.append, "signal")
    signal.raise_signal(signal.SIGUSR1)
    await wait_until(lambda: received)
    return await loop.run_in_executor(None, len, "abc")

loop = reactorloop.new_event_loop()
local, peer = socket.socketpair()
connecting = loop.create_connection(CollectingProtocol, sock=local)
transport, protocol = loop.run_until_complete(connecting)
loop.run_until_complete(use_loop())
signals = []
loop.add_signal_handler(signal.SIGUSR1, signals.append, "meant for the child")

if os.fork() == 0:
    {child}
    sys.stdout.flush()
    os._exit(0)
assert os.wait()[1] == 0
peer.send(b"still watched")
loop.run_until_complete(wait_until(lambda: protocol.data))
print(protocol.data.decode(), signals)
transport.close()
loop.run_until_complete(protocol.lost)
loop.close()
"""

CHILD_STATEMENTS = {
    "runs a new loop": "print(reactorloop.run(use_loop()))",
    "runs the inherited loop": "transport.abort(); print(loop.run_until_complete(use_loop()))",
    "closes the inherited loop": "transport.pause_reading(); loop.close(); gc.collect(); print(3)",
}


@pytest.mark.parametrize("child", CHILD_STATEMENTS)
def test_child_does_not_affect_the_parent_loop(child):
    program = PARENT_PROGRAM.format(child=CHILD_STATEMENTS[child])
    assert check_python_output(program, "-W", "ignore") == "3\nstill watched []\n"


def test_child_of_a_running_loop_can_run_a_new_loop():
    program = """
        import asyncio, multiprocessing, reactorloop
        from concurrent.futures import ProcessPoolExecutor

        def run_new_loop():
            return reactorloop.run(asyncio.to_thread(len, "four"))

        async def main():
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
                print(await asyncio.get_running_loop().run_in_executor(pool, run_new_loop))

        reactorloop.run(main())
    """
    assert check_python_output(program, "-W", "ignore") == "4\n"


def test_loop_works_with_the_standard_streams_closed():
    program = """
        import asyncio, os, reactorloop
        stdout_fd = os.dup(1)
        os.closerange(0, 3)
        os.write(stdout_fd, reactorloop.run(asyncio.sleep(0.001, b"ran")))
        os._exit(0)
    """
    assert check_python_output(program) == "ran"
