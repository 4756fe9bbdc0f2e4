"""test_plugin.py runs these tests with every check enabled."""

import asyncio
import contextlib
import gc
import threading
import time
import unittest
import unittest.mock

import pytest
import pytest_asyncio
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route
from starlette.testclient import TestClient

import reactorloop

retained = []
low_max_block = pytest.mark.reactorloop(max_block=0.03)


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


async def wait_forever():
    await asyncio.Event().wait()


def leaked_timer():
    pass


async def raise_error():
    raise IndexError


async def violate_checks(request=None):
    loop = asyncio.get_running_loop()
    time.sleep(0.15)  # the blocking line
    retained.extend(
        [asyncio.create_task(wait_forever(), name="leaked"), asyncio.create_task(raise_error())]
    )
    loop.call_later(60, leaked_timer)
    loop.call_soon({}.pop, "key")
    await asyncio.sleep(0)
    return Response()


# These tests violate every check, once under each test runner.


@low_max_block
@pytest.mark.asyncio
async def test_asyncio_fails_every_check():
    await violate_checks()


@low_max_block
@pytest.mark.anyio
async def test_anyio_fails_every_check():
    asyncio.get_running_loop().set_exception_handler(None)  # anyio's would fail the test itself
    await violate_checks()


@low_max_block
class UnittestCase(unittest.IsolatedAsyncioTestCase):
    async def test_unittest_fails_every_check(self):
        await violate_checks()


@low_max_block
def test_run_fails_every_check():
    asyncio.run(violate_checks())


@low_max_block
def test_client_fails_every_check():
    TestClient(Starlette(routes=[Route("/", violate_checks)])).get("/")


@pytest.mark.asyncio
async def test_fails_for_a_server():
    retained.append(await asyncio.start_server(print, "127.0.0.1", 0))


@pytest.mark.asyncio
async def test_fails_for_a_job():
    event = threading.Event()
    threading.Timer(0.5, event.set).start()
    asyncio.get_running_loop().run_in_executor(None, event.wait)


@pytest.mark.asyncio
async def test_fails_for_a_task_that_it_dropped():
    asyncio.create_task(raise_error())  # noqa: RUF006
    await asyncio.sleep(0)


@pytest.mark.asyncio
@pytest.mark.reactorloop(no_pending=False, no_errors=False, max_block=None)
async def test_marker_disables_the_checks():
    await violate_checks()


@pytest.mark.asyncio
async def test_handled_errors_are_not_lost():
    loop, reports = asyncio.get_running_loop(), []
    with pytest.raises(IndexError):
        await asyncio.create_task(raise_error())
    loop.set_exception_handler(lambda _, report: reports.append(report))
    loop.call_soon({}.pop, "key")
    await asyncio.sleep(0)
    reactorloop.timers.set_timeout(60, print).unref()
    assert len(reports) == 1


@pytest.mark.asyncio
@pytest.mark.reactorloop(max_block=0.03)
async def test_fails_though_it_has_a_hook_of_its_own():
    asyncio.get_running_loop().set_slow_callback_hook(retained.append, 9)
    time.sleep(0.06)


@pytest.mark.reactorloop(max_block=0.3)
class LargeHeapCase(unittest.IsolatedAsyncioTestCase):
    async def asyncSetUp(self):
        self.enterContext(unittest.mock.patch("gc.get_objects", lambda: time.sleep(0.35) or []))

    async def test_duration_of_the_checks_is_excluded(self):
        pass


# Work that fixtures own or clean up.


@contextlib.asynccontextmanager
async def run_service():
    """Run a server that keeps starting timers and tasks, and that closes its clients on exit."""

    async def run_heartbeat():
        while True:
            await asyncio.create_task(asyncio.sleep(0.001))

    async def read_until_eof(reader, writer):
        await reader.read()
        writer.close()

    async def open_connection():
        _, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
        writers.append(writer)
        tasks.append(asyncio.create_task(asyncio.sleep(60)))

    writers, tasks = [], [asyncio.create_task(run_heartbeat())]
    server = await asyncio.start_server(read_until_eof, "127.0.0.1", 0)
    yield open_connection
    for resource in server, *writers:
        resource.close()
    for task in tasks:
        task.cancel()


@pytest_asyncio.fixture
async def function_service():
    async with run_service() as open_connection:
        yield open_connection


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared_service():
    async with run_service() as open_connection:
        yield open_connection


@pytest.fixture(scope="class")
async def shared_service_anyio():
    async with run_service() as open_connection:
        yield open_connection


@pytest.fixture
async def function_service_anyio():
    async with run_service() as open_connection:
        yield open_connection


async def use_service(open_connection):
    await open_connection()
    await asyncio.sleep(0.005)


@pytest.mark.asyncio
async def test_function_fixture(function_service):
    await use_service(function_service)


@pytest.mark.anyio
async def test_function_fixture_anyio(function_service_anyio):
    await use_service(function_service_anyio)


@pytest.mark.asyncio(loop_scope="module")
class TestSharedLoop:
    async def test_shared_fixture(self, shared_service):
        await use_service(shared_service)

    async def test_fails_beside_a_shared_fixture(self, shared_service):
        retained.extend([asyncio.create_task(wait_forever()), asyncio.create_task(raise_error())])

    async def test_work_of_the_previous_test_is_excluded(self, shared_service):
        retained.clear()
        await use_service(shared_service)

    async def test_shared_fixture_again(self, shared_service):
        await use_service(shared_service)


@pytest.mark.anyio
class TestSharedLoopAnyio:
    async def test_shared_fixture(self, shared_service_anyio):
        await use_service(shared_service_anyio)

    async def test_fails_beside_a_shared_fixture(self, shared_service_anyio):
        retained.append(asyncio.create_task(wait_forever()))

    async def test_shared_fixture_again(self, shared_service_anyio):
        await use_service(shared_service_anyio)


class CleanupCase(unittest.IsolatedAsyncioTestCase):
    async def asyncSetUp(self):
        self.connect = await self.enterAsyncContext(run_service())

    async def test_set_up(self):
        await use_service(self.connect)
        self.addCleanup(asyncio.create_task(wait_forever()).cancel)


@pytest_asyncio.fixture
async def faulty_fixture():
    time.sleep(0.25)
    tasks = [asyncio.create_task(raise_error()), asyncio.create_task(wait_forever())]
    await asyncio.sleep(0)
    yield tasks
    asyncio.get_running_loop().call_soon({}.pop, "key")
    await asyncio.sleep(0)


@pytest.mark.asyncio
@pytest.mark.reactorloop(max_block=0.2)
async def test_errors_of_a_fixture_are_excluded(faulty_fixture):
    del faulty_fixture[0]


@pytest.fixture
def client():
    @contextlib.asynccontextmanager
    async def lifespan(app):
        async with run_service():
            yield

    async def handle_request(request):
        if request.query_params:
            retained.append(asyncio.create_task(wait_forever()))
        return Response()

    with TestClient(Starlette(routes=[Route("/", handle_request)], lifespan=lifespan)) as client:
        yield client


def test_client_with_a_lifespan(client):
    client.get("/")


def test_client_fails_beside_a_lifespan(client):
    client.get("/?leak=1")


def test_with_no_loop():
    gc.collect()


@pytest.mark.asyncio
async def test_fails_after_a_skipped_subtest(subtests):
    with subtests.test("optional"):
        pytest.skip("not applicable")
    asyncio.get_running_loop().call_soon({}.pop, "key")
    await asyncio.sleep(0)


@pytest.mark.asyncio
@pytest.mark.reactorloop(max_block=0.3)
async def test_garbage_collection_is_excluded():
    class SlowFinalizer:
        def __del__(self):
            time.sleep(0.35)

    garbage = SlowFinalizer()
    garbage.cycle = garbage
    del garbage
    gc.collect(0)
