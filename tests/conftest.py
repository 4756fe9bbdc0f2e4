"""Event loop fixtures, which also run the `async def` tests.

A test that takes `loop` runs on the standard loop and on reactorloop. A test that takes `reactor`
runs only on reactorloop, and a test that takes `virtual` runs on reactorloop with a virtual clock.
Any call to the loop's exception handler fails the test, unless the test takes `reports`.
"""

import asyncio
import inspect
import signal

import pytest
from loop_helpers import MACOS, STANDARD_LOOP, WINDOWS, WINE, make_tls_contexts, manage_loop

import reactorloop
from reactorloop.testing import VirtualClock

LOOP_FACTORIES = {"stdlib": STANDARD_LOOP, "reactor": reactorloop.new_event_loop}
MARKERS = [
    "posix(feature, **parameters): skip on Windows, which lacks feature, if parameters match",
    "not_wine(feature, **parameters): skip on Wine, which lacks feature, if parameters match",
    "not_macos(feature, **parameters): skip on macOS, which lacks feature, if parameters match",
    "readiness: on Windows, compare with the selector loop instead of the Proactor loop",
]
# These directories import modules that exist only on the other platform.
collect_ignore_glob = ["soak"] if WINDOWS else ["windows"]


def pytest_configure(config):
    for line in MARKERS:
        config.addinivalue_line("markers", line)
    # A shell's background job ignores SIGINT, and the tests' child processes would inherit that.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    systems = {
        "posix": WINDOWS and "Windows",
        "not_wine": WINE and "Wine",
        "not_macos": MACOS and "macOS",
    }
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        for marker in item.iter_markers():
            system = systems.get(marker.name)
            if system and all(parameters[name] == value for name, value in marker.kwargs.items()):
                item.add_marker(pytest.mark.skip(f"{system} has no {marker.args[0]}"))
                break


def pytest_addoption(parser):
    parser.addoption(
        "--pictures", metavar="DIRECTORY", help="save the experiments' timelines in DIRECTORY"
    )


@pytest.fixture(params=LOOP_FACTORIES)
def new_loop(request):
    if request.param == "stdlib" and WINDOWS and request.node.get_closest_marker("readiness"):
        return asyncio.SelectorEventLoop
    return LOOP_FACTORIES[request.param]


@pytest.fixture
def reports():
    """The context dictionaries that the loop's exception handler has received."""
    return []


@pytest.fixture
def loop(request, new_loop):
    yield from manage_loop(request, new_loop)


@pytest.fixture
def reactor(request):
    yield from manage_loop(request, reactorloop.new_event_loop)


@pytest.fixture
def virtual(request):
    yield from manage_loop(request, lambda: reactorloop.new_event_loop(clock=VirtualClock()))


@pytest.fixture(scope="session")
def tls(tmp_path_factory):
    return make_tls_contexts(tmp_path_factory.mktemp("certificate"))


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    fixtures = pyfuncitem.funcargs
    loop = fixtures.get("loop") or fixtures.get("reactor") or fixtures.get("virtual")
    if loop is None or not inspect.iscoroutinefunction(pyfuncitem.obj):
        return None
    arguments = {name: fixtures[name] for name in inspect.signature(pyfuncitem.obj).parameters}
    loop.run_until_complete(pyfuncitem.obj(**arguments))
    return True
