"""Each program runs with and without the patch. `make conformance` runs anyio's tests."""

import textwrap

import pytest
from loop_helpers import check_python_output

pytestmark = pytest.mark.daemon

PRELUDE = """
import asyncio, concurrent.futures, contextvars, os, sys, threading
import anyio, anyio.from_thread, anyio.to_thread, reactorloop
from anyio.to_thread import run_sync
if sys.argv[1] == "patched":
    assert reactorloop.integrations.anyio.install() and reactorloop.integrations.anyio.install()
"""


@pytest.fixture(params=["unpatched", "patched"])
def run_and_split(request):
    def run_source(source):
        program = f"{PRELUDE}{textwrap.dedent(source)}\nreactorloop.run(main())"
        return check_python_output(
            program, "-Wignore::DeprecationWarning", arguments=[request.param]
        ).split()

    run_source.is_patched = request.param == "patched"
    return run_source


def test_calls_are_jobs_of_the_pool(run_and_split):
    assert (
        run_and_split("""
        async def main():
            with reactorloop.trace() as trace:
                print(await run_sync(pow, 2, 5), await run_sync(abs, -1))
            print(*[job.name for job in trace.jobs])
    """)
        == ["32", "1"] + ["pow", "abs"] * run_and_split.is_patched
    )


def test_job_has_the_name_of_a_fastapi_endpoint(run_and_split):
    names = run_and_split("""
        import fastapi, httpx
        app = fastapi.FastAPI()
        @app.get("/")
        def compute_interest(): ...
        async def main():
            async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
                with reactorloop.trace() as trace:
                    await client.get("http://localhost/")
            print(*[job.name for job in trace.jobs])
    """)
    assert names == ["compute_interest"] * run_and_split.is_patched


def test_the_limiter_bounds_the_number_of_concurrent_calls(run_and_split):
    assert run_and_split("""
        async def main():
            limiter, barrier, token_counts = anyio.CapacityLimiter(50), threading.Barrier(50), []
            def wait_at_barrier():
                token_counts.append(limiter.borrowed_tokens)
                barrier.wait(20)
            await asyncio.gather(*[run_sync(wait_at_barrier, limiter=limiter) for _ in range(150)])
            print(len(token_counts), max(token_counts), limiter.borrowed_tokens)
    """) == ["150", "50", "0"]


def test_context_cancellation_and_calls_back_to_the_loop(run_and_split):
    assert run_and_split("""
        variable = contextvars.ContextVar("variable")
        def run_on_worker(scope):
            print(variable.get(), anyio.from_thread.run(asyncio.sleep, 0, "slept"))
            anyio.from_thread.run_sync(scope.cancel)
            try:
                anyio.from_thread.check_cancelled()
            except asyncio.CancelledError:
                return "cancelled"
        async def main():
            variable.set("caller")
            with anyio.CancelScope() as scope:
                print(await run_sync(run_on_worker, scope))
    """) == ["caller", "slept", "cancelled"]


def test_calls_back_to_the_loop_outside_any_cancel_scope(run_and_split):
    assert run_and_split("""
        async def run_on_loop():
            with anyio.move_on_after(0) as scope:
                await anyio.sleep_forever()
            return scope.cancelled_caught, anyio.current_effective_deadline(), await run_sync(int)
        def run_on_worker():
            return anyio.from_thread.check_cancelled(), *anyio.from_thread.run(run_on_loop)
        async def main():
            print(*await run_sync(run_on_worker))
    """) == ["None", "True", "inf", "0"]


def test_a_cancelled_task_waits_for_its_thread_and_keeps_its_token_until_then(run_and_split):
    assert run_and_split("""
        async def main():
            limiter = anyio.CapacityLimiter(1)
            started, release_event = threading.Event(), threading.Event()
            def run_on_worker(name):
                started.set(), release_event.wait(20), print(name)
            calls = [asyncio.create_task(run_sync(run_on_worker, n, limiter=limiter)) for n in "ab"]
            await asyncio.to_thread(started.wait)
            for _ in range(2):
                calls[0].cancel("reason"), calls[1].cancel()
                await asyncio.sleep(0.01)
            print(calls[0].done(), calls[1].cancelled(), limiter.borrowed_tokens)
            release_event.set()
            try:
                await calls[0]
            except asyncio.CancelledError as error:
                print(error, limiter.borrowed_tokens)
            with anyio.CancelScope() as scope:
                scope.cancel()
                await run_sync(print, "never")
            print(scope.cancelled_caught)
    """) == ["False", "True", "1", "a", "reason", "0", "True"]


def test_errors_propagate_unchanged(run_and_split):
    assert run_and_split("""
        def raise_error(error_class):
            raise error_class
        async def main():
            for error_class in KeyError, concurrent.futures.CancelledError, StopIteration:
                try:
                    await run_sync(raise_error, error_class)
                except Exception as error:
                    print(type(error) is error_class, type(error.__cause__) is error_class)
    """) == ["True", "False", "True", "False", "False", "True"]


def test_an_abandoned_call_keeps_its_token_until_it_returns(run_and_split):
    assert run_and_split("""
        async def main():
            limiter, release_event = anyio.CapacityLimiter(1), threading.Event()
            def run_on_worker():
                anyio.from_thread.run_sync(scope.cancel)
                release_event.wait(20)
                try:
                    anyio.from_thread.check_cancelled()
                except asyncio.CancelledError:
                    print("cancelled")
            with anyio.CancelScope() as scope:
                await run_sync(run_on_worker, abandon_on_cancel=True, limiter=limiter)
            print(scope.cancelled_caught, limiter.borrowed_tokens)
            release_event.set()
            print(await run_sync(abs, -3, abandon_on_cancel=True, limiter=limiter))
            print(limiter.borrowed_tokens)
    """) == ["True", "1", "cancelled", "3", "0"]


def test_undo_restores_anyio_unless_install_was_called(run_and_split):
    assert (
        run_and_split("""
        from anyio._backends import _asyncio as backend
        from reactorloop._tuning.anyio import patch
        async def is_on_pool():
            return type(await run_sync(threading.current_thread)) is threading.Thread
        async def main():
            for _ in range(2):
                undo, limiter = patch(backend), anyio.CapacityLimiter(1)
                print(await is_on_pool())
                calls = asyncio.gather(*[run_sync(abs, -n, limiter=limiter) for n in range(3)])
                await asyncio.sleep(0)
                undo()
                print(sum(await calls), await is_on_pool())
    """)
        == ["True", "3", str(run_and_split.is_patched)] * 2
    )


@pytest.mark.posix("fork")
def test_a_forked_child_starts_new_workers(run_and_split):
    assert run_and_split("""
        async def main():
            await run_sync(int)
        reactorloop.run(main())
        if (child := os.fork()) == 0:
            async def run_in_child():
                with reactorloop.trace() as trace:
                    print(await run_sync(abs, -7), flush=True)
                print(len(trace.jobs), flush=True)
            reactorloop.run(run_in_child())
            os._exit(0)
        os.waitpid(child, 0)
    """) == ["7", str(int(run_and_split.is_patched))]


@pytest.mark.parametrize("version", ["4.16.0", "4.170.0", "5.0", "unknown"])
def test_an_unsupported_release_is_not_patched(version):
    program = f"""
        import importlib.metadata, warnings, anyio._backends._asyncio as backend, reactorloop
        importlib.metadata.version = lambda name: "{version}"
        before = dict(vars(backend.AsyncIOBackend))
        with warnings.catch_warnings(record=True) as caught:
            print(reactorloop.integrations.anyio.install(), vars(backend.AsyncIOBackend) == before)
        print("{version} keeps its own threads" in str(caught[0].message))
    """
    assert check_python_output(program).split() == ["False", "True", "True"]
