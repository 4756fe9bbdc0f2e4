"""Defines each suite: the source of its tests, and which tests run."""

import dataclasses
import functools
import os
from collections.abc import Callable
from pathlib import Path

from . import sources

RUNNER_SETUP_OPTIONS = ("--apt", "iproute2", "--group", "conformance-runner")
LIBRARIES_SETUP_OPTIONS = (*RUNNER_SETUP_OPTIONS, "--name", "conformance", "--group", "conformance")
RECIPES_SETUP_OPTIONS = (*RUNNER_SETUP_OPTIONS, "--name", "recipes", "--group", "recipes")
CPYTHON_MODULES = (
    "events sock_lowlevel sendfile server ssl sslproto buffered_proto streams subprocess "
    "context taskgroups timeouts waitfor threads"
)
CPYTHON_FILES = " ".join(f"test_{module}.py" for module in CPYTHON_MODULES.split())
UNITTEST_ONLY = ("-opython_classes=", "-opython_functions=")
ANYIO_OPTIONS = ("-panyio.pytest_plugin", "-mnot network", "-knot uvloop and not trio")


@dataclasses.dataclass(frozen=True)
class Suite:
    name: str
    get_directory: Callable[[Path], Path]  # Takes the environment's interpreter.
    files: str
    options: tuple[str, ...] = ()
    setup_options: tuple[str, ...] = LIBRARIES_SETUP_OPTIONS  # Options of scripts/setup.
    version: str = ""  # An expression that the environment's interpreter evaluates.
    variables: dict[str, str] = dataclasses.field(default_factory=dict)
    python: Path | None = None
    external: bool = True  # False for this project's checks, which verify their loop themselves.
    compared: bool = True  # Whether to run a baseline on the standard loop.
    isolated: bool = True  # Whether to restrict the network to loopback.
    process_count: int = 3  # Most tests spend their time waiting.
    timeout_seconds: int = 30


def create_cpython_suite(python: Path | None = None) -> Suite:
    # These classes repeat the tests with other selectors, which a substituted loop ignores.
    duplicate_classes = "SelectEventLoopTests or (PollEventLoopTests and not EPoll)"
    return Suite(
        "cpython",
        sources.find_cpython_tests,
        CPYTHON_FILES,
        ("-c/dev/null", *UNITTEST_ONLY, "-k", f"not ({duplicate_classes})"),
        (*RUNNER_SETUP_OPTIONS, "--name", "cpython"),
        version="__import__('platform').python_version()",
        python=python,
    )


def create_sdist_suite(package: str, files: str, *options: str) -> Suite:
    return Suite(
        package,
        functools.partial(sources.fetch_sdist_tests, package=package),
        " ".join(f"tests/{file}" for file in files.split()),
        ("-oaddopts=", "-ppytest_mock", *options),
        version=f"importlib.metadata.version({package!r})",
    )


def create_internal_suite(name: str, system_packages: str = "", **settings) -> Suite:
    setup_options = (
        *settings.pop("setup_options", LIBRARIES_SETUP_OPTIONS),
        "--apt",
        system_packages,
    )
    directory, file = Path(__file__).parent, f"check_{name}.py"
    options = ("-c/dev/null", "--import-mode=importlib")
    return Suite(
        name, lambda _: directory, file, options, setup_options, external=False, **settings
    )


def create_io_suite() -> Suite:
    """Return the suite of CPython's `io` tests. It assumes the test layout of Python 3.15."""
    cpython_suite, suite = (
        create_cpython_suite(),
        create_internal_suite("io", compared=False, process_count=1),
    )
    options = (*suite.options, f"-opythonpath={sources.WORK_DIRECTORY}/cpython-3.15")

    def fetch_tests(python: Path) -> Path:
        sources.find_cpython_tests(python)
        return suite.get_directory(python)

    return dataclasses.replace(
        suite,
        get_directory=fetch_tests,
        options=options,
        setup_options=cpython_suite.setup_options,
        version=cpython_suite.version,
    )


def create_anyio_threads_suite() -> Suite:
    """Return the suite of anyio's thread tests, with `integrations.anyio` on reactorloop."""
    suite = create_sdist_suite("anyio", "test_to_thread.py test_from_thread.py", *ANYIO_OPTIONS)
    variables = {"CONFORMANCE_ANYIO_THREADS": "1"}
    return dataclasses.replace(suite, name="anyio_threads", variables=variables)


def create_asgiref_suite() -> Suite:
    """Return the suite of asgiref's tests, with the `asgiref` tuning option on reactorloop."""
    options = ["-c/dev/null", "-ppytest_asyncio.plugin", "--ignore=tests/test_benchmark_local.py"]
    options.append("-oasyncio_default_fixture_loop_scope=function")
    suite = create_sdist_suite("asgiref", ".", *options)
    variables = {"REACTORLOOP_TUNE": os.environ.get("REACTORLOOP_TUNE") or "asgiref"}
    return dataclasses.replace(suite, variables=variables)


SUITES: dict[str, Callable[[], Suite]] = {
    "cpython": create_cpython_suite,
    "io": create_io_suite,
    "anyio": lambda: create_sdist_suite(
        "anyio", ".", *ANYIO_OPTIONS, "--ignore=tests/test_pytest_plugin.py"
    ),
    "anyio_threads": create_anyio_threads_suite,
    "asgiref": create_asgiref_suite,
    "aiohttp": lambda: create_sdist_suite(
        "aiohttp",
        "test_client_functional.py test_client_middleware.py test_client_session.py "
        "test_client_ws_functional.py test_connector.py test_loop.py test_proxy_functional.py "
        "test_resolver.py test_run_app.py test_streams.py test_test_utils.py "
        "test_web_functional.py test_web_runner.py test_web_sendfile_functional.py "
        "test_web_server.py test_web_urldispatcher.py test_web_websocket_functional.py "
        "test_worker.py",
        "-mnot dev_mode and not autobahn and not internal",
        "-knot uvloop",
    ),
    "uvicorn": lambda: create_sdist_suite(
        "uvicorn",
        "middleware protocols test_default_headers.py test_lifespan.py test_main.py "
        "test_server.py test_ssl.py",
        "-panyio.pytest_plugin",
    ),
    "websockets": lambda: Suite(
        "websockets",
        sources.fetch_websockets_tests,
        "tests/asyncio tests/legacy/test_client_server.py",
        ("-c/dev/null", f"-opythonpath={sources.WORK_DIRECTORY}/websockets/src"),
        variables={"WEBSOCKETS_TESTS_TIMEOUT_FACTOR": "10"},  # The default time unit is 1 ms.
        version="__import__('runpy').run_path('src/websockets/version.py')['tag']",
    ),
    "clients": lambda: create_internal_suite("clients", "openssl postgresql redis-server wrk"),
    "django": lambda: create_internal_suite(
        "django", "openssl postgresql", compared=False, process_count=1
    ),
    "recipes": lambda: create_internal_suite(
        "recipes", setup_options=RECIPES_SETUP_OPTIONS, compared=False, process_count=1
    ),
    # pip needs network access to its index, and may compile three times.
    "installs": lambda: create_internal_suite(
        "installs", "git wrk", compared=False, isolated=False, process_count=1, timeout_seconds=600
    ),
}
