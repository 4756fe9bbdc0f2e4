"""Inject a failure into each allocation, system call and thread start of each scenario.

These tests need the build from `make faults`. After a failure, the scenario must return the right
result or report an error, the loop must still work, and no descriptor may leak. The sanitizer in
that build detects memory leaks.
"""

import asyncio
import contextlib
import ctypes
import functools
import gc
import itertools
import logging
import threading
import time

import pytest
from loop_helpers import count_open_descriptors, run_iterations
from scenarios import SCENARIOS

import reactorloop

# An interrupted scenario leaves its transports and coroutines to the garbage collector.
pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.timeout(900)]

shim = ctypes.CDLL(reactorloop._core.__file__)
if not hasattr(shim, "faults_arm"):
    pytest.skip("needs the build that `make faults` makes", allow_module_level=True)
shim.faults_get_name.restype = ctypes.c_char_p


@pytest.fixture(autouse=True)
def fault_injection_environment(monkeypatch):
    monkeypatch.setattr(asyncio.constants, "ACCEPT_RETRY_DELAY", 0.001)
    logging.disable()
    gc.collect()
    gc.freeze()  # makes gc.collect() after each run cheap
    yield
    gc.unfreeze()
    logging.disable(logging.NOTSET)


def run_and_collect_errors(loop, coroutine, disarm_fault):
    """Run `coroutine` until it finishes or an error is reported. Return all observed errors."""
    errors, task = [], None

    def stop_loop(*_):
        if armed and loop.is_running():
            loop.stop()

    def record_error(_, context):
        errors.append(context.get("exception"))
        stop_loop()

    armed = True
    loop.set_exception_handler(record_error)
    try:
        timeout_error = AssertionError("the scenario hung for 10 s without an error")
        loop.call_later(10, record_error, loop, {"exception": timeout_error})
        task = loop.create_task(coroutine)
        task.add_done_callback(stop_loop)
        loop.run_forever()
    except Exception as error:
        errors.append(error)
    disarm_fault()
    armed = False
    if task is not None and task.done() and not task.cancelled() and task.exception():
        errors.append(task.exception())
    for remaining_task in asyncio.all_tasks(loop):
        remaining_task.cancel()
    loop.run_until_complete(run_iterations(10))
    return errors


def is_wrong_result(error):
    if isinstance(error, BaseExceptionGroup):
        return any(map(is_wrong_result, error.exceptions))
    return isinstance(error, (AssertionError, SystemError))


def check_scenario_with_fault(scenario, directory, tls, arm_fault, disarm_fault):
    initial_descriptor_count = count_open_descriptors()
    arm_fault()
    try:
        loop = reactorloop.new_event_loop()
    except OSError, MemoryError:
        disarm_fault()
    else:
        with contextlib.closing(loop):
            errors = run_and_collect_errors(loop, scenario(loop, directory, tls), disarm_fault)
            assert not any(map(is_wrong_result, errors)), (shim.faults_get_name(), errors)
            loop.run_until_complete(
                asyncio.wait_for(SCENARIOS["readers"](loop, directory, tls), 20)
            )
            loop.run_until_complete(loop.shutdown_default_executor())
        del loop, errors
    for _ in range(2000):  # a worker may still be running a cancelled job
        gc.collect()
        if count_open_descriptors() <= initial_descriptor_count:
            return
        time.sleep(0.005)
    pytest.fail(f"a descriptor leaked after {shim.faults_get_name()} failed")


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario_survives_a_failure_of_each_call(name, tmp_path, tls):
    def run_with_fault(call_number, mode):
        """Fail call number `call_number` in `mode`, and return that call's number of modes."""
        arm_fault = functools.partial(shim.faults_arm, call_number, mode)
        disarm_fault = functools.partial(shim.faults_arm, 0, 0)
        check_scenario_with_fault(SCENARIOS[name], tmp_path, tls, arm_fault, disarm_fault)
        return shim.faults_get_mode_count()

    reactorloop.run(asyncio.sleep(0))  # the libuv back end opens a pipe once per process
    run_with_fault(10**9, 0)
    failed_functions = set()
    for call_number in itertools.count(1):
        mode_count = run_with_fault(call_number, 0)
        if not mode_count:
            break
        failed_functions.add(shim.faults_get_name())
        for mode in range(1, mode_count):
            run_with_fault(call_number, mode)
    assert len(failed_functions) >= 10


@pytest.mark.parametrize("name", ["executor", "hashing", "files", "subprocess"])
def test_scenario_survives_a_failure_of_each_thread_start(name, tmp_path, tls, monkeypatch):
    original_start, countdown, failed_thread_names = threading.Thread.start, 0, []

    def start_or_fail(thread):
        nonlocal countdown
        countdown -= 1
        if countdown == 0:
            failed_thread_names.append(thread.name)
            raise RuntimeError("can't start new thread")
        original_start(thread)

    def set_countdown(call_number):
        nonlocal countdown
        countdown = call_number

    async def run_on_new_workers(loop, directory, tls):
        with reactorloop.Executor(2) as pool:
            await reactorloop.fs.write_bytes(directory / "other", b"x", executor=pool)
        await SCENARIOS[name](loop, directory, tls)

    monkeypatch.setattr(threading.Thread, "start", start_or_fail)
    monkeypatch.setattr(reactorloop._core, "open_process_descriptor", lambda pid: -1)
    reactorloop.run(asyncio.sleep(0))
    for call_number in range(1, 8):
        check_scenario_with_fault(
            run_on_new_workers,
            tmp_path,
            tls,
            lambda call_number=call_number: set_countdown(call_number),
            lambda: set_countdown(0),
        )
    assert failed_thread_names
