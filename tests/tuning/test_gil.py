"""The `gil` option. Each program runs in its own process, because the option is process-wide."""

import sysconfig

import pytest
from loop_helpers import check_python_output

HAS_GIL = not sysconfig.get_config_var("Py_GIL_DISABLED")
needs_gil = pytest.mark.skipif(not HAS_GIL, reason="the option has no effect without a GIL")

PREAMBLE = """
import asyncio, os, sys, threading, time, reactorloop

class ComputingThread(threading.Thread):
    step_count, stop_requested = 0, False

    def run(self):
        while not self.stop_requested:
            self.step_count += 1

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception_info):
        self.stop_requested = True
        self.join()

async def sample_intervals(count=30):
    intervals = set()
    for _ in range(count):
        await asyncio.sleep(0.002)
        intervals.add(round(sys.getswitchinterval() * 1e6))
    return intervals

async def wait_for_priority():
    while 49 not in await sample_intervals(1):
        time.sleep(0.001)  # The interval is short only if callbacks lose the GIL.

options = reactorloop.enable_tuning("gil")
"""


def run_program(source):
    return check_python_output(PREAMBLE + source, "-Wignore").strip()


def test_option_takes_effect_only_with_a_gil():
    assert run_program("print(options)") == ("('gil',)" if HAS_GIL else "()")


def test_interval_is_unchanged_without_a_competing_thread():
    assert run_program("print(reactorloop.run(sample_intervals()))") == "{5000}"


@pytest.mark.posix("way to request the GIL early")
def test_interval_is_unchanged_while_callbacks_keep_the_gil():
    program = """
async def main():
    print(sum([await sample_intervals(1) == {5000} for _ in range(10)]) > 5)

with ComputingThread():
    reactorloop.run(main())
"""
    assert run_program(program) == "True"


@needs_gil
def test_interval_is_short_only_while_the_loop_is_awake():
    program = """
def read_interval_during_sleep():
    while sys.getswitchinterval() < 0.001:  # the loop has yet to fall asleep
        time.sleep(0.01)
    return sys.getswitchinterval()

async def main():
    await wait_for_priority()
    print(await asyncio.to_thread(read_interval_during_sleep))
    await wait_for_priority()

with ComputingThread():
    reactorloop.run(main())
    print(sys.getswitchinterval())
"""
    assert run_program(program) == "0.005\n0.005"


@needs_gil
@pytest.mark.parametrize("first_step", ["pass", "await wait_for_priority()"])
def test_interval_set_by_the_program_wins(first_step):
    program = f"""
async def main():
    {first_step}
    sys.setswitchinterval(0.002)
    print(await sample_intervals())

with ComputingThread():
    reactorloop.run(main())
print(sys.getswitchinterval())
"""
    assert run_program(program) == "{2000}\n0.002"


@needs_gil
def test_busy_loop_loses_priority_so_that_threads_progress():
    program = """
async def main():
    await wait_for_priority()
    while sys.getswitchinterval() < 0.001:
        await asyncio.sleep(0)
    print(thread.step_count > 0)

with ComputingThread() as thread:
    reactorloop.run(main())
"""
    assert run_program(program) == "True"


@needs_gil
@pytest.mark.posix("fork")
def test_forked_child_gets_the_default_interval():
    program = """
async def main():
    await wait_for_priority()
    if os.fork() == 0:
        print(sys.getswitchinterval(), flush=True)
        os._exit(0)
    os.wait()

with ComputingThread():
    reactorloop.run(main())
"""
    assert run_program(program) == "0.005"


@needs_gil
@pytest.mark.daemon
def test_process_exits_while_a_daemon_loop_competes_for_the_gil():
    program = """
class SlowFinalizer:
    def __del__(self):
        for _ in range(1_000_000):
            pass

async def tick():
    await wait_for_priority()
    has_priority.append(True)
    await sample_intervals(10**9)

has_priority, finalizer = [], SlowFinalizer()
threading.Thread(target=reactorloop.run, args=[tick()], daemon=True).start()
while not has_priority:
    pass
print("exiting")
"""
    assert run_program(program) == "exiting"
