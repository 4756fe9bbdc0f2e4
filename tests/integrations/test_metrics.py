"""The metric exporters. Each test uses a new process, because install() cannot be undone."""

import json
import os
import re
import signal

import pytest
from loop_helpers import HOST, check_python_output
from observe_helpers import create_sandbox, fetch_text, find_free_port, wait_until
from prometheus_client.parser import text_string_to_metric_families

WORKLOAD = """
    import asyncio, gc, json, threading, time, reactorloop
    from reactorloop import fs, hashing, integrations

    async def run_short_loop():
        with reactorloop.Executor(1) as unnamed:
            await unnamed.run(int)
        await asyncio.to_thread(int)

    async def main():
        release = threading.Event()
        pool = reactorloop.Executor(2, thread_name_prefix='say "\\\\n\\udc80')
        jobs = [asyncio.create_task(pool.run(release.wait)) for _ in range(5)]
        await asyncio.gather(fs.listdir("."), hashing.pbkdf2_hmac("sha256", b"a", b"b", 9999))
        time.sleep(0.3)
        while pool.statistics().busy < 2:
            await asyncio.sleep(0.01)
        scrapes.append(await asyncio.to_thread(scrape_metrics))
        release.set()
        await asyncio.gather(*jobs)

    scrapes = []
    reactorloop.run(main())
    for _ in range(20):
        reactorloop.run(run_short_loop())
    gc.collect()
    print(json.dumps([*scrapes, scrape_metrics()]))
"""
UNSAFE_NAME = 'say "\\n\\udc80'


def run_workload(setup_source):
    return json.loads(
        check_python_output(
            WORKLOAD.replace("    scrapes = []", setup_source + "\n    scrapes = []")
        )
    )


def test_prometheus_exports_every_loop_and_pool_and_counters_never_decrease():
    texts = run_workload("""
    import prometheus_client
    from prometheus_client.openmetrics import exposition, parser
    integrations.prometheus.install()
    integrations.prometheus.install()
    integrations.prometheus.install(registry := prometheus_client.CollectorRegistry())
    def scrape_metrics():
        list(parser.text_string_to_metric_families(exposition.generate_latest(registry).decode()))
        return prometheus_client.generate_latest().decode()""")
    during, after = (
        {
            (sample.name.removeprefix("reactorloop_"), *sample.labels.values()): sample.value
            for family in text_string_to_metric_families(text)
            for sample in family.samples
            if family.name.startswith("reactorloop_")
        }
        for text in texts
    )
    assert (during["loop_tasks", "0"], during["pool_backlog", UNSAFE_NAME]) == (6, 3)
    assert (during["pool_workers", UNSAFE_NAME, "busy"], during["pool_capacity", UNSAFE_NAME]) == (
        2,
        2,
    )
    assert during["loop_time_seconds_total", "0", "callback"] >= 0.29
    buckets = {key[1]: n for key, n in during.items() if key[0] == "loop_delay_seconds_bucket"}
    assert buckets["+Inf"] - buckets["0.1"] >= 180
    completed = {key[1]: n for key, n in after.items() if key[0] == "pool_completed_jobs_total"}
    assert completed == {
        "reactorloop-files": 1,
        "reactorloop-hashing": 1,
        UNSAFE_NAME: 5,
        "Executor": 20,
        "asyncio": 21,
    }
    totals = [key for key in during if key[0].endswith(("_total", "_bucket", "_sum", "_count"))]
    assert all(after[key] >= during[key] for key in totals)
    assert [key for key in after if key[0] == "loop_turns_total"] == [("loop_turns_total", "0")]
    assert ("loop_tasks", "0") not in after


def test_opentelemetry_exports_the_same_metrics_with_its_naming_conventions():
    during, after = run_workload("""
    from opentelemetry import metrics
    from opentelemetry.sdk.metrics import MeterProvider, export
    integrations.opentelemetry.install()
    metrics.set_meter_provider(MeterProvider([reader := export.InMemoryMetricReader()]))
    def scrape_metrics():
        (scope,) = json.loads(reader.get_metrics_data().to_json())["resource_metrics"][0][
            "scope_metrics"
        ]
        return {metric["name"]: metric for metric in scope["metrics"]}""")

    def get_points(scrape, name):
        points = scrape[f"reactorloop.{name}"]["data"]["data_points"]
        return {tuple(point["attributes"].values()): point["value"] for point in points}

    for name, metric in during.items():
        assert re.fullmatch(r"reactorloop(\.[a-z0-9]+)+", name)
        assert not re.search("total|seconds", name)
        assert re.fullmatch(r"s|\{[a-z]+\}", metric["unit"])
    assert get_points(during, "loop.task.count") == {("0",): 6}
    assert get_points(during, "pool.worker.count")[UNSAFE_NAME, "busy"] == 2
    assert get_points(during, "loop.delay.max")["0",] >= 0.29
    assert get_points(after, "pool.job.completed")["Executor",] == 20
    assert after["reactorloop.loop.turns"]["data"]["is_monotonic"]
    assert get_points(after, "loop.turns")["0",] > get_points(during, "loop.turns")["0",]


def test_every_opentelemetry_reader_sees_a_stall_until_the_window_has_passed():
    program = """
        import asyncio, time, reactorloop
        from opentelemetry.sdk.metrics import MeterProvider, export
        from reactorloop import _core
        readers = [export.InMemoryMetricReader() for _ in range(2)]
        reactorloop.integrations.opentelemetry.install(MeterProvider(readers))
        def sees_stall(reader):
            metrics = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
            (metric,) = [item for item in metrics if item.name == "reactorloop.loop.delay.max"]
            return metric.data.data_points[0].value >= 0.9
        async def main():
            for now in range(0, 240, 60):
                _core.get_real_time = lambda: now
                if now == 60:
                    time.sleep(1)
                await asyncio.sleep(0.001)
                print(*map(sees_stall, readers))
        reactorloop.run(main())
    """
    expected = ["False False", "True True", "True True", "False False"]
    assert check_python_output(program).splitlines() == expected


@pytest.mark.daemon  # anyio's own workers are daemon threads.
def test_pool_metrics_include_anyios_limiter():
    program = """
        import asyncio, threading, anyio.to_thread, prometheus_client, reactorloop
        reactorloop.integrations.prometheus.install()
        def get_value(name, **labels):
            labels["pool"] = "AnyIO worker thread"
            return prometheus_client.REGISTRY.get_sample_value(f"reactorloop_pool_{name}", labels)
        async def main():
            release = threading.Event()
            calls = asyncio.gather(*[anyio.to_thread.run_sync(release.wait) for _ in range(100)])
            while anyio.to_thread.current_default_thread_limiter().statistics().tasks_waiting < 60:
                await asyncio.sleep(0.01)
            print(get_value("workers", state="busy"), get_value("capacity"), get_value("backlog"))
            release.set()
            await calls
        reactorloop.run(main())
    """
    assert check_python_output(program) == "40 40 60\n"


MULTIPROCESS_APP = """
import os, time, prometheus_client, reactorloop
from prometheus_client import multiprocess

reactorloop.integrations.prometheus.install()
registry = prometheus_client.CollectorRegistry()
multiprocess.MultiProcessCollector(registry)

async def app(scope, receive, send):
    body = prometheus_client.generate_latest(registry)
    if scope["path"] == "/stall":
        time.sleep(0.5)
        body = b"%d" % os.getpid()
    await send({"type": "http.response.start", "status": 200, "headers": []})
    await send({"type": "http.response.body", "body": body})
"""


@pytest.mark.posix("SIGKILL")
@pytest.mark.parametrize(
    "server",
    [
        "uvicorn --port {port} --lifespan off --no-access-log --loop reactorloop:new_event_loop",
        "reactorloop -m gunicorn -b {host}:{port} -k asgi --asgi-loop asyncio --asgi-lifespan off "
        "--no-control-socket --preload",
    ],
    ids=["uvicorn", "gunicorn"],
)
def test_multiprocess_counters_never_decrease_when_a_worker_is_replaced(server):
    def scrape_metrics():
        values = {}
        for family in text_string_to_metric_families(wait_until(lambda: fetch_text(port, "/"))):
            for sample in family.samples:
                key = sample.name.removeprefix("reactorloop_"), *sample.labels.values()
                values[key] = sample.value
                if family.type != "gauge":
                    assert sample.value >= totals.get(key, 0), key
                    totals[key] = sample.value
        assert totals.keys() <= values.keys()
        return values

    def list_gauge_pids():
        return {int(path.stem.split("-")[1]) for path in sandbox.directory.glob("gauge_*.db")}

    pytest.importorskip("gunicorn" if "gunicorn" in server else "uvicorn")
    port, totals = find_free_port(), {}
    arguments = "-m", *server.format(host=HOST, port=port).split(), "--workers", "2", "service:app"
    with create_sandbox() as sandbox:
        (sandbox.directory / "service.py").write_text(MULTIPROCESS_APP)
        variables = {"PROMETHEUS_MULTIPROC_DIR": str(sandbox.directory), "REACTORLOOP_INSPECT": "0"}
        with sandbox.start_python(*arguments, **variables):
            wait_until(lambda: len(list_gauge_pids()) == 2)
            pid = int(wait_until(lambda: fetch_text(port, "/stall")))
            total_key, fast_key = (("loop_delay_seconds_bucket", le, "0") for le in ("+Inf", "0.1"))
            wait_until(lambda: scrape_metrics().get(total_key, 0) - totals.get(fast_key, 0) >= 350)
            os.kill(pid, signal.SIGKILL)
            wait_until(lambda: scrape_metrics() and len(list_gauge_pids() - {pid}) == 2)
            wait_until(lambda: pid not in list_gauge_pids())
            wait_until(lambda: scrape_metrics()["loop_watches", "0"] >= 2)
        assert totals["loop_time_seconds_total", "0", "callback"] >= 0.45
        assert "Cannot write metrics" not in sandbox.read_log()
