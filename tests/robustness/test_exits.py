"""A program exits cleanly by every exit path, with open sockets and running jobs."""

import errno
import signal

import pytest
from loop_helpers import WINDOWS, run_python

SIGINT_EXIT_STATUS = 0xC000013A if WINDOWS else -signal.SIGINT
PROGRAM = """
import asyncio, gc, os, signal, sys, threading, time, reactorloop
from reactorloop import fs, hashing
signal.signal(signal.SIGINT, signal.default_int_handler)

async def start_background_work():
    global resources
    server = await asyncio.start_server(lambda *streams: resources.append(streams), "127.0.0.1", 0)
    resources = [server]
    _, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
    writer.write(bytes(20_000_000))
    await fs.write_bytes("finished", b"written")
    loop = asyncio.get_running_loop()
    resources += [writer, loop.call_later(60, print), loop.run_in_executor(None, time.sleep, 0.2)]
    for _ in range(3):
        resources.append(loop.create_task(hashing.pbkdf2_hmac("sha512", b"a", b"b", 10**9)))
    await asyncio.sleep(0.02)

async def main(trigger_exit):
    await start_background_work()
    trigger_exit()
    await asyncio.sleep(30)

def fork_and_exit():
    if os.fork() != 0:
        assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
    sys.exit(7)

def create_busy_loop():
    loop = reactorloop.new_event_loop()
    loop.run_until_complete(start_background_work())
    return loop
"""

EXIT_PATHS = {
    "Ctrl-C": ("reactorloop.run(main(lambda: signal.raise_signal(2)))", SIGINT_EXIT_STATUS),
    "SystemExit": ("reactorloop.run(main(lambda: sys.exit(7)))", 7),
    "return": ("reactorloop.run(start_background_work())", 0),
    "fork": ("loop = create_busy_loop(); fork_and_exit()", 7),
    "loop left open": ("loop = create_busy_loop()", 0),
    "loop closed": ("create_busy_loop().close()", 0),
    "loop dropped": ("create_busy_loop(); resources = None; gc.collect()", 0),
    "loop on a daemon thread": (
        "threading.Thread(target=create_busy_loop().run_forever, daemon=True).start();"
        " time.sleep(0.05)",
        0,
    ),
}


@pytest.mark.parametrize("exit_path", EXIT_PATHS)
@pytest.mark.posix("fork", exit_path="fork")
def test_program_exits_with_the_expected_status(exit_path, tmp_path):
    statement, expected_status = EXIT_PATHS[exit_path]
    result = run_python("-X", "faulthandler", "-c", PROGRAM + statement, cwd=tmp_path)
    assert (result.returncode, "Fatal" in result.stderr) == (expected_status, False), result.stderr
    assert (tmp_path / "finished").read_bytes() == b"written"


@pytest.mark.posix("descriptors for sockets")
def test_closing_the_loops_own_descriptors_does_not_abort():
    program = """
import asyncio, os, reactorloop
async def main():
    os.closerange(3, 1000)
    await asyncio.sleep(0.01)
try:
    reactorloop.new_event_loop().run_until_complete(main())
except OSError as error:
    os._exit(error.errno)
"""
    assert run_python("-c", program).returncode == errno.EBADF
