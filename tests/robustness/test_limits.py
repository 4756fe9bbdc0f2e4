"""An argument above its limit is rejected without using the memory or CPU time that it requests."""

import os

import pytest
from loop_helpers import check_python_output

PROGRAM = """
    import asyncio, os, resource, threading, reactorloop
    from reactorloop import hashing, timers

    def overflow_queue():
        with reactorloop.Executor(1, max_queued=2) as executor:
            for _ in range(10**9):
                executor.submit(threading.Event().wait, 0.1)

    async def main():
        await hashing.pbkdf2_hmac("sha256", b"a", b"b", 9)
        used_bytes = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used_bytes + 2**28,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
        os.environ["UV_THREADPOOL_SIZE"] = "1025"
        try:
            {}
        except Exception as error:
            print(type(error).__name__)

    reactorloop.run(main())
"""

EXPECTED_ERRORS = {
    "reactorloop.Executor(1025)": "ValueError",
    "reactorloop.Executor(1).resize(10**9)": "ValueError",
    "await reactorloop.fs.listdir('.')": "ValueError",
    "overflow_queue()": "ExecutorFull",
    "await hashing.pbkdf2_hmac('sha512', b'a', b'b', 1, 2**31)": "OverflowError",
    "await hashing.pbkdf2_hmac('sha512', b'a', b'b', 2**31)": "OverflowError",
    "await hashing.pbkdf2_hmac('sha512', b'a', b'b', 1, 2**31 - 1)": "MemoryError",
    "await hashing.scrypt(b'a', salt=b'b', n=2**24, r=8, p=1)": "ValueError",
    "reactorloop.trace(max_events=10**9)": "ValueError",
    "reactorloop.trace(max_events=10**7).__enter__(); raise LookupError": "LookupError",
    "timers.set_interval(1e-10, print)": "ValueError",
}


@pytest.mark.skipif(
    "san." in os.environ.get("LD_PRELOAD", ""), reason="sanitizers exceed RLIMIT_AS"
)
@pytest.mark.parametrize("statement", EXPECTED_ERRORS)
@pytest.mark.posix("RLIMIT_AS")
@pytest.mark.not_macos("/proc or enforced RLIMIT_AS")
def test_oversized_request_is_rejected_under_memory_and_cpu_limits(statement):
    assert (
        check_python_output(PROGRAM.format(statement), "-W", "ignore")
        == EXPECTED_ERRORS[statement] + "\n"
    )
