"""Signal handlers and the signal wake-up descriptor."""

import asyncio
import os
import signal
import socket
import subprocess
import threading

import pytest
from loop_helpers import build_python_command, wait_until

pytestmark = pytest.mark.posix("signal handlers in a loop")


@pytest.fixture(autouse=True)
def restore_handler():
    yield
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)
    assert signal.set_wakeup_fd(-1) == -1


def schedule_signal_from_thread():
    threading.Timer(0.02, os.kill, [os.getpid(), signal.SIGUSR1]).start()


async def test_handler_wakes_an_idle_loop(loop):
    called = loop.create_future()
    loop.add_signal_handler(signal.SIGUSR1, called.set_result, "argument")
    schedule_signal_from_thread()
    assert await called == "argument"
    assert [loop.remove_signal_handler(signal.SIGUSR1) for _ in range(2)] == [True, False]
    assert signal.getsignal(signal.SIGUSR1) is signal.SIG_DFL


def test_signal_between_runs_is_handled_in_the_next_run(loop):
    calls = []
    loop.add_signal_handler(signal.SIGUSR1, calls.append, 1)
    loop.run_until_complete(asyncio.sleep(0))
    signal.raise_signal(signal.SIGUSR1)
    loop.run_until_complete(wait_until(lambda: calls))
    assert calls == [1]


def test_closing_removes_the_handlers(new_loop):
    loop = new_loop()
    loop.add_signal_handler(signal.SIGINT, print)
    loop.close()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


async def test_invalid_handlers_are_rejected(loop):
    for error, arguments in [
        (TypeError, ("1", print)),
        (ValueError, (0, print)),
        (TypeError, (signal.SIGUSR1, wait_until)),
        (RuntimeError, (signal.SIGKILL, print)),
    ]:
        with pytest.raises(error):
            loop.add_signal_handler(*arguments)
    with pytest.raises(RuntimeError, match="main thread"):
        await asyncio.to_thread(loop.add_signal_handler, signal.SIGUSR1, print)


def test_python_signal_handler_interrupts_an_idle_loop(loop):
    signal.signal(signal.SIGUSR1, lambda *_: 1 / 0)
    schedule_signal_from_thread()
    with pytest.raises(ZeroDivisionError):
        loop.run_forever()


def test_python_signal_handler_interrupts_a_loop_that_runs_only_c_callbacks(loop):
    signal.signal(signal.SIGUSR1, signal.default_int_handler)
    local, peer = socket.socketpair()
    with local, peer:
        loop.add_writer(local, int)
        schedule_signal_from_thread()
        with pytest.raises(KeyboardInterrupt):
            loop.run_forever()
        loop.remove_writer(local)


@pytest.mark.parametrize("during_the_run", [False, True])
def test_wakeup_descriptor_set_by_the_program_still_receives_signals(loop, during_the_run):
    async def main():
        if during_the_run:
            signal.set_wakeup_fd(sender.fileno())
        signal.raise_signal(signal.SIGUSR1)

    signal.signal(signal.SIGUSR1, lambda *_: None)
    receiver, sender = socket.socketpair()
    with receiver, sender:
        sender.setblocking(False)
        if not during_the_run:
            signal.set_wakeup_fd(sender.fileno())
        loop.run_until_complete(main())
        assert signal.set_wakeup_fd(-1) == sender.fileno()
        assert receiver.recv(9, socket.MSG_DONTWAIT) == bytes([signal.SIGUSR1])


def test_ctrl_c_cancels_the_main_task():
    program = """
import asyncio, signal, reactorloop
signal.signal(signal.SIGINT, signal.default_int_handler)
async def main():
    try:
        print("ready", flush=True)
        await asyncio.Event().wait()
    finally:
        print("cleaned up")
reactorloop.run(main())
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(**build_python_command("-c", program), **pipes) as child:
        assert child.stdout.readline() == "ready\n"
        child.send_signal(signal.SIGINT)
        output, errors = child.communicate(timeout=30)
    assert (output, errors.splitlines()[-1]) == ("cleaned up\n", "KeyboardInterrupt")


def test_signal_raised_before_add_signal_handler_is_not_delivered(loop):
    async def main():
        signal.raise_signal(signal.SIGUSR1)
        loop.add_signal_handler(signal.SIGUSR1, pytest.fail, "an earlier SIGUSR1 was redelivered")
        await asyncio.sleep(0.002)

    signal.signal(signal.SIGUSR1, lambda *_: None)
    loop.run_until_complete(main())


def test_loop_without_handlers_sets_no_wakeup_descriptor(loop):
    async def main():
        return signal.set_wakeup_fd(-1)

    assert loop.run_until_complete(main()) == -1
