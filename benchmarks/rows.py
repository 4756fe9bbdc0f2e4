"""Every row of the benchmark: its workload, its implementations and its targets."""

import dataclasses
import re
import sys
from pathlib import Path

from .implementations import (
    DEFAULT,
    FILE_LIBRARIES,
    GRANIAN,
    LIBUV,
    MANUALLY_TUNED,
    NETWORK_PEERS,
    PEER_LOOPS,
    TUNED,
    TUNED_WITHOUT_PATHSEND,
)
from .results import BEST_MANUAL, BEST_PEER
from .targets import MaxValue, MemoryBound, MinMeanRatio, MinRatio, Target, WithinSpread

KIB, MIB = 1 << 10, 1 << 20
CAP_SYS_ADMIN = 1 << 21
LIBUV_ROWS = "call_soon sleep0 tasks queue timers threadsafe echo streams sock".split()


@dataclasses.dataclass(frozen=True)
class Row:
    name: str
    title: str
    workload: str  # The workload's "module.function" in workloads/.
    arguments: dict
    targets: tuple[Target, ...]
    implementations: tuple[str, ...] = (DEFAULT, *PEER_LOOPS)
    metric: str = "wall"  # Ratios are computed from this metric.
    round_count: int = 9
    duration_seconds: float = 0.05  # A workload with a fixed size ignores this duration.
    timeout_seconds: float = 6  # A round may take this long in addition to its duration.
    is_isolated: bool = False  # If true, each round runs in a new process, with no warm-up round.
    rounds_per_process: int = sys.maxsize  # After this many rounds, new processes are warmed up.
    python: str | None = None
    environment: dict = dataclasses.field(default_factory=dict)  # Only DEFAULT receives these.


@dataclasses.dataclass(frozen=True)
class Group:
    title: str
    rows: list[Row]
    targets: tuple[MinMeanRatio, ...] = ()


def define_row(name: str, title: str, workload: str, *targets: Target, **keywords) -> Row:
    """Return a row. Keywords that are not fields of `Row` become arguments of the workload."""
    fields = {key: keywords.pop(key) for key in Row.__annotations__ if key in keywords}
    row = Row(name, title, workload, keywords, targets, **fields)
    if name in LIBUV_ROWS:
        return dataclasses.replace(row, implementations=(*row.implementations, LIBUV))
    return row


def define_service(name: str, title: str, tuned_factor: float, **keywords) -> Row:
    targets = (
        MinRatio(tuned_factor, BEST_PEER, TUNED),
        MinRatio(1, BEST_PEER, TUNED, "p99"),
        MemoryBound(),
        WithinSpread(),
    )
    return define_row(name, title, "services.measure_service", *targets, **SERVICE | keywords)


def define_latency(name: str, title: str, **keywords) -> Row:
    target = MinRatio(0.75, BEST_PEER, TUNED, "compute_wall")
    defaults = SERVICE | {"metric": "p50", "round_count": 3, "duration_seconds": 0.75}
    return define_row(name, title, "services.measure_latency", target, **defaults | keywords)


def define_service_case(
    name: str, title: str, workload: str = "services.measure_service", **keywords
) -> Row:
    targets = (WithinSpread(DEFAULT, TUNED), MemoryBound())
    defaults = SERVICE | {"implementations": ("uvloop", DEFAULT, TUNED, "zuvloop")}
    return define_row(name, title, workload, *targets, **defaults | keywords)


def define_application(name: str, title: str, workload: str, *targets: Target, **keywords) -> Row:
    targets += (WithinSpread(), WithinSpread(subject=TUNED))
    return define_row(name, title, workload, *targets, **APPLICATION | keywords)


def can_mount() -> bool:
    """Return whether this process has CAP_SYS_ADMIN."""
    match = re.search(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text())
    return bool(match and int(match[1], 16) & CAP_SYS_ADMIN)


# Implementations run in the listed order. The pairs that matter most are adjacent, because the
# machine's speed changes less between adjacent measurements.
SERVICE_IMPLEMENTATIONS = (
    *("asyncio", "rsloop", "aiofastnet", "rloop", DEFAULT, "uvloop", "zuvloop", "blazio"),
    *(TUNED, *reversed(MANUALLY_TUNED), GRANIAN),
)
SERVICE = {
    "implementations": SERVICE_IMPLEMENTATIONS,
    "round_count": 5,
    "duration_seconds": 0.55,
    "timeout_seconds": 30,
}
FILE_SERVICE = {
    "implementations": (*SERVICE_IMPLEMENTATIONS, TUNED_WITHOUT_PATHSEND),
    "application": "fastapi_apps.create_file_app",
    "duration_seconds": 0.45,
}
APPLICATION = {
    "implementations": (DEFAULT, TUNED, *NETWORK_PEERS),
    "duration_seconds": 0.08,
    "timeout_seconds": 15,
}
# wrk checks for its stop signal every 0.1 s, so this duration gives a round of 0.2 s.
HTTP = {"duration_seconds": 0.15, "round_count": 7}
THREADED = {"implementations": (DEFAULT, TUNED, *PEER_LOOPS)}
NETWORK = {"implementations": (DEFAULT, *NETWORK_PEERS)}
ECHO = NETWORK | {"metric": "cpu"}
ECHO_WITH_C_SERVER = ECHO | {"implementations": (DEFAULT, *NETWORK_PEERS, "c")}
ISOLATED = {"is_isolated": True, "round_count": 3, "timeout_seconds": 60}
FILES = {"implementations": (DEFAULT, *FILE_LIBRARIES, "uvloop"), "round_count": 7}
OPEN_FILE = FILES | {"implementations": (DEFAULT, *FILE_LIBRARIES)}
LARGE_FILE = ISOLATED | {"implementations": (DEFAULT, "aiofiles", "blocking"), "size": 128 * MIB}
MEMORY = ISOLATED | {"metric": "memory", "round_count": 1, "implementations": (DEFAULT, "uvloop")}
OBSERVED = HTTP | {"implementations": (DEFAULT, "unobserved"), "round_count": 15}
DEFAULT_ONLY = ISOLATED | {"implementations": (DEFAULT,)}
MONITORED = {"environment": {"REACTORLOOP_SLOW": "0.1", "REACTORLOOP_INSPECT": "1"}}
GROWTH = {"implementations": (DEFAULT, "tenth"), "timeout_seconds": 20, "round_count": 3}
MATCHES_AIOFILES = MinRatio(1, "aiofiles")

# fmt: off
GROUPS = {
    "services": Group("Services", [
        define_service("in_flight", "FastAPI, 400 requests in flight", 1.8,
            application="fastapi_apps.create_models_app", connection_count=400,
            duration_seconds=1.45),
        define_service("fastapi_def", "FastAPI `def` endpoint, 48", 2,
            application="fastapi_apps.create_threaded_app", connection_count=48),
        define_service("django", "Django, default middleware, 16", 1.8,
            application="django_app.create_app", connection_count=16),
        define_service("login", "PBKDF2-SHA256 login, 16", 2,
            application="fastapi_apps.create_login_app", connection_count=16,
            duration_seconds=0.45),
        define_service("file_50k", "`FileResponse` of 50 kB, 16", 2, **FILE_SERVICE,
            connection_count=16, file_size=50_000),
        define_service("file_4m", "`FileResponse` of 4 MB, 4", 3, **FILE_SERVICE,
            connection_count=4, file_size=4_000_000),
    ], (MinMeanRatio(2, BEST_PEER, TUNED), MinMeanRatio(1.6, BEST_MANUAL, TUNED))),
    "latency": Group("Latency beside threads that compute", [
        define_latency("latency_1", "1 busy thread", thread_count=1),
        define_latency("latency_4", "4 busy threads", thread_count=4),
        define_latency("latency_tls", "2 busy threads, TLS and a log line", thread_count=2,
            tls=True, log_requests=True),
    ], (MinMeanRatio(5, BEST_PEER, TUNED),)),
    "variations": Group("Other services, tuned", [
        define_service_case("in_flight_4000", "4,000 requests in flight",
            application="fastapi_apps.create_models_app", connection_count=4000,
            duration_seconds=2.95, round_count=3),
        define_service_case("large_heap", "400 in flight, with a heap of 1 GiB",
            application="fastapi_apps.create_models_app", connection_count=400,
            heap_size=1024 * MIB, duration_seconds=1.95, round_count=3, timeout_seconds=60),
        define_service_case("base_middleware", "`BaseHTTPMiddleware`, 64",
            application="fastapi_apps.create_middleware_app", connection_count=64),
        define_service_case("uploads", "Multipart uploads of 2 MB, 8",
            application="fastapi_apps.create_upload_app", connection_count=8,
            upload_size=2_000_000, duration_seconds=0.35),
        define_service_case("aiohttp_server", "aiohttp's server, 64",
            application="aiohttp_app", connection_count=64, duration_seconds=0.35),
        define_service_case("fan_out", "WebSocket fan-out to 200", "clients.measure_broadcast",
            client_count=200, duration_seconds=0.3),
        define_service_case("crawler", "Crawler, 100 at once", "clients.measure_crawler",
            concurrency=100, duration_seconds=0.4),
        define_service_case("cycles", "Requests that leave 1 MiB cycles, 64",
            application="fastapi_apps.create_cycles_app", connection_count=64),
    ]),
    "applications": Group("Other applications", [
        define_application("uvicorn", "uvicorn, bare ASGI, 64", "http.measure_uvicorn",
            MinRatio(1.05), MinRatio(1.5, subject=TUNED), **HTTP),
        define_application("fastapi_1", "FastAPI, 1", "http.measure_fastapi", **HTTP,
            connection_count=1),
        define_application("fastapi_48", "FastAPI, 48", "http.measure_fastapi", **HTTP,
            connection_count=48),
        define_application("redis_1", "redis-py, 1", "clients.measure_redis", concurrency=1),
        define_application("redis_24", "redis-py, 24", "clients.measure_redis", concurrency=24),
        define_application("asyncpg", "asyncpg, 8", "clients.measure_asyncpg", concurrency=8),
        define_application("httpx", "httpx, 8", "clients.measure_httpx", concurrency=8),
        define_application("websockets", "websockets echo, 8", "clients.measure_websocket_echo",
            concurrency=8),
        define_application("aiosqlite", "aiosqlite, 1", "clients.measure_aiosqlite",
            MinRatio(1.35, BEST_PEER), **THREADED),
        define_application("asgiref", "`sync_to_async`, 1", "clients.measure_sync_to_async",
            MinRatio(1.35, BEST_PEER), **THREADED),
    ]),
    "loop": Group("The loop", [
        define_row("call_soon", "`call_soon` with arguments", "scheduling.measure_call_soon",
            MinRatio(1.9)),
        define_row("sleep0", "`await sleep(0)`", "scheduling.measure_sleep_zero", MinRatio(2)),
        define_row("tasks", "Create and gather a task", "scheduling.measure_tasks", MinRatio(1.1)),
        define_row("queue", "`Queue` round trip", "scheduling.measure_queue", MinRatio(1.35)),
        define_row("timers", "Set and cancel a timer, 10,000 pending", "scheduling.measure_timers",
            MinRatio(5)),
        define_row("threadsafe", "`call_soon_threadsafe`", "scheduling.measure_threadsafe",
            MinRatio(2.5)),
        define_row("echo", "Protocol echo, 1 KiB", "echo.measure_echo", MinRatio(1.05),
            **ECHO_WITH_C_SERVER),
        define_row("streams", "Streams echo, 1 KiB", "echo.measure_echo", MinRatio(1), **ECHO,
            interface="streams"),
        define_row("sock", "`sock_*` echo, 1 KiB", "echo.measure_echo", MinRatio(1.9), **ECHO,
            interface="sockets"),
        define_row("echo_1m", "Protocol echo, 1 MiB", "echo.measure_echo", MinRatio(1), **ECHO,
            size=MIB, connection_count=4),
        define_row("bulk", "Bulk transfer, 1 MiB writes", "transports.measure_bulk", MinRatio(1),
            **NETWORK),
        define_row("tls", "TLS round trip, 1 KiB", "transports.measure_tcp", MinRatio(1),
            **NETWORK, tls=True),
        define_row("udp", "UDP round trip, 1 KiB", "transports.measure_udp", MinRatio(1.25),
            **NETWORK),
        define_row("udp_burst", "Receive bursts of 64 datagrams", "transports.measure_udp_burst",
            WithinSpread(), **NETWORK),
        # rloop 0.5 hangs on this row, which would add a timeout to every run.
        define_row("connect", "Connect, exchange, close", "transports.measure_connect", MinRatio(1),
            implementations=(DEFAULT, *(name for name in NETWORK_PEERS if name != "rloop"))),
        define_row("spawn", "Start and reap a child", "transports.measure_spawn",
            MinRatio(1, "asyncio")),
        define_row("handshakes", "Worst delay during 120 TLS handshakes",
            "transports.measure_handshake_delay", MinRatio(10), **ISOLATED, metric="delay",
            implementations=(DEFAULT, "uvloop", "rsloop")),
        define_row("worker_shares", "Busiest of 4 workers' share of 64 connections",
            "services.measure_worker_share", MaxValue("share", 0.4, "at most 40%"), metric="share",
            implementations=(DEFAULT, "uvloop", "zuvloop"), round_count=5, timeout_seconds=30),
        define_row("import", "Import, after asyncio", "footprint.measure_import", MinRatio(1),
            implementations=(DEFAULT, "uvloop", "zuvloop"), round_count=7),
        define_row("trickle", "Echo, one request each 2 ms", "echo.measure_echo", MinRatio(1),
            metric="cpu", implementations=(DEFAULT, "uvloop"), duration_seconds=0.2,
            connection_count=1, pause_seconds=0.002),
        define_row("idle", "CPU use of an idle loop and its workers", "footprint.measure_idle",
            MaxValue("share", 0.001, "under 0.1%"), **DEFAULT_ONLY | {"round_count": 1},
            metric="share"),
    ]),
    "pool": Group("The pool", [
        define_row("to_thread", "`to_thread`, one at a time", "threads.measure_to_thread",
            MinRatio(7)),
        define_row("executor", "`run_in_executor`, in batches", "threads.measure_batches",
            MinRatio(5)),
        define_row("pbkdf2", "One 512-byte PBKDF2-SHA512 key", "hashing.measure_pbkdf2",
            MinRatio(2.7, "node"), **ISOLATED, implementations=(DEFAULT, "node", "asyncio"),
            algorithm="sha512", key_size=512, key_count=1),
        define_row("logins", "64 PBKDF2-SHA256 logins at once", "hashing.measure_pbkdf2",
            MinRatio(1.8, "asyncio"), **ISOLATED, implementations=(DEFAULT, "asyncio"),
            algorithm="sha256", key_size=32, key_count=64),
        define_row("digests", "SHA-256 of 4 KiB, in batches", "hashing.measure_digests",
            implementations=(DEFAULT, "uvloop", "anyio"), round_count=7),
        define_row("pool_full", "Echo latency while the pool is full",
            "hashing.measure_echo_with_full_pool", **ISOLATED, implementations=(DEFAULT, "uvloop"),
            metric="p99", duration_seconds=0.35),
        define_row("read_small", "Read a cached 4 KiB file", "files.measure_cached_read",
            MinRatio(10, "aiofiles"), **FILES),
        define_row("lines", "Iterate over lines", "files.measure_lines", MinRatio(90, "aiofiles"),
            **OPEN_FILE | {"round_count": 31}),
        define_row("read_whole", "`fs.open` and `read` 1 MiB", "files.measure_whole_read",
            MinRatio(1, "aiofiles_on_reactorloop"),
            implementations=(DEFAULT, "aiofiles_on_reactorloop"), mode="rb", round_count=31),
    ]),
    "files": Group("Other file calls", [
        define_row("read_text", "`fs.open` and `read` 1 MiB of text", "files.measure_whole_read",
            MATCHES_AIOFILES, **OPEN_FILE, mode="r"),
        define_row("read_uncached", "Read an uncached 4 KiB file", "files.measure_uncached_read",
            MATCHES_AIOFILES, **FILES),
        define_row("read_overlay", "Read 4 KiB on overlayfs", "files.measure_overlay_read",
            MATCHES_AIOFILES, **ISOLATED,
            implementations=(DEFAULT, "aiofiles") if can_mount() else ()),
        define_row("random_reads", "`seek` and read 4 KiB", "files.measure_random_reads",
            MATCHES_AIOFILES, **OPEN_FILE),
        define_row("small_writes", "Write a line to an open file", "files.measure_line_writes",
            MATCHES_AIOFILES, **OPEN_FILE),
        define_row("write_small", "Write a 4 KiB file", "files.measure_small_write",
            MATCHES_AIOFILES, **FILES),
        define_row("stat", "`stat`", "files.measure_stat", MATCHES_AIOFILES, **FILES),
        define_row("read_large", "Read 128 MiB", "files.measure_large_read", MATCHES_AIOFILES,
            **LARGE_FILE),
        define_row("write_large", "Write 128 MiB", "files.measure_large_write", MATCHES_AIOFILES,
            **LARGE_FILE),
        define_row("digest_large", "Digest 128 MiB", "files.measure_large_digest",
            **LARGE_FILE | {"implementations": (DEFAULT, "blocking")}),
    ]),
    "footprint": Group("Memory and precision", [
        define_row("memory_tcp", "Memory per idle TCP connection, at 10,000",
            "footprint.measure_connection_memory", **MEMORY, connection_count=10_000),
        define_row("memory_tls", "Memory per idle TLS connection, at 2,000",
            "footprint.measure_connection_memory", **MEMORY, connection_count=2000, tls=True),
        define_row("memory_timer", "Memory per timer, at 200,000",
            "footprint.measure_timer_memory", **MEMORY),
        define_row("new_loop", "Create, run and close a loop", "footprint.measure_new_loop",
            round_count=5),
        define_row("lateness", "Error of a 1.4 ms sleep", "scheduling.measure_sleep_error",
            MaxValue("early_count", 0, "never early"), metric="error", round_count=5,
            implementations=(DEFAULT, "asyncio")),
    ]),
    "observing": Group("Observing and testing", [
        define_row("trace", "uvicorn under a running trace", "http.measure_traced_uvicorn",
            **OBSERVED),
        # Two identical processes can differ by more than the overhead, so the row uses 16 pairs.
        define_row("monitored", "uvicorn with stall reports and the inspector",
            "http.measure_uvicorn", MinRatio(0.95, "unobserved"), **MONITORED,
            **OBSERVED | {"round_count": 64, "rounds_per_process": 4, "duration_seconds": 0.3}),
        define_row("monitored_idle", "CPU use of an idle loop with both", "footprint.measure_idle",
            **DEFAULT_ONLY | {"round_count": 1}, **MONITORED, metric="share"),
        define_row("dump", "Worst delay during a dump of 100,000 tasks",
            "footprint.measure_dump_delay", **DEFAULT_ONLY | {"round_count": 1}, **MONITORED,
            metric="delay"),
        define_row("virtual_day", "A virtual day of one-second sleeps",
            "virtual_time.measure_virtual_day", **DEFAULT_ONLY),
        define_row("explore", "One explored run of a small test, in virtual time",
            "virtual_time.measure_exploration", **DEFAULT_ONLY),
    ]),
    "growth": Group("Growth, per item", [
        define_row("grow_timers", "Set and fire 100,000 timers", "growth.measure_timers", **GROWTH),
        define_row("grow_connections", "Echo on 10,000 connections", "growth.measure_connections",
            **GROWTH, metric="cpu"),
        define_row("grow_writes", "100,000 queued writes", "growth.measure_queued_writes",
            **GROWTH),
        define_row("grow_jobs", "50,000 queued jobs", "growth.measure_jobs", **GROWTH),
        define_row("two_loops", "Two loops on two threads, free-threaded",
            "growth.measure_two_loops", **ISOLATED, implementations=(DEFAULT, "processes"),
            python="3.14t", duration_seconds=0.3),
    ]),
}
# fmt: on

ROWS = {row.name: row for group in GROUPS.values() for row in group.rows}
