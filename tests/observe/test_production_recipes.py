"""Runs the container recipe and the alert rules of docs/production.md."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from loop_helpers import build_python_command, check_python_output
from observe_helpers import fetch_text, find_free_port, wait_until

PAGE = (Path(__file__).parents[2] / "docs" / "production.md").read_text("utf-8")
SERVICE = """
async def app(scope, receive, send):
    if scope["type"] == "http":
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": b"ok"})
"""


def find_in_page(pattern):
    return re.search(pattern, PAGE, re.M | re.S)[1]


def test_container_recipe_shows_both_workers(sandbox):
    unshare = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode != 0:
        pytest.skip("cannot create PID and mount namespaces")
    (sandbox.directory / "shop.py").write_text(SERVICE)
    port = find_free_port()
    _, *server = json.loads(find_in_page(r"^CMD (.*?)$").replace("8000", str(port)))
    _, *client = find_in_page(r"^docker exec shop (.*?)$").split()
    environment = build_python_command()["env"] | sandbox.environment
    environment |= dict(pair.split("=") for pair in find_in_page(r"^ENV (.*?)$").split())
    options = {"env": environment, "cwd": sandbox.directory, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*unshare, sys.executable, *server], **options) as container:
        try:
            wait_until(lambda: fetch_text(port, "/") and len(sandbox.list_socket_pids()) == 2)
            namespaces = f"/proc/{container.pid}/ns"
            nsenter = "nsenter", f"--pid={namespaces}/pid_for_children", f"--mount={namespaces}/mnt"
            text = subprocess.check_output(
                [*nsenter, sys.executable, *client], **options, text=True
            )
        finally:
            container.kill()
    pids = re.findall(r"^Process (\d+): .*tuning: off$", text, re.M)
    assert list(map(int, pids)) == sandbox.list_socket_pids()


def test_alert_rules_use_series_that_are_exported():
    program = """
        import asyncio, prometheus_client, reactorloop
        reactorloop.integrations.prometheus.install()
        async def main():
            await asyncio.to_thread(int)
            print(prometheus_client.generate_latest().decode())
        reactorloop.run(main())
    """
    exported = check_python_output(program)
    selectors = set(
        re.findall(r"(reactorloop_\w+)(?:\{(.*?)\})?", find_in_page("^```yaml(.*?)```"))
    )
    assert len(selectors) == 5
    for name, label in selectors:
        assert re.search(rf"^{name}\{{.*{re.escape(label)}", exported, re.M), name


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")
@pytest.mark.parametrize("alert", [None, "LoopStalled", "LoopSaturated", "PoolSaturated"])
def test_each_alert_fires_only_on_its_own_fault(tmp_path, alert):
    fast_ms = 50_000 if alert == "LoopStalled" else 59_900
    idle_seconds = 2 if alert == "LoopSaturated" else 30
    series = {  # Each counter is given as its increase per minute.
        'loop_delay_seconds_bucket{loop="0",le="0.1"}': f"0+{fast_ms}x30",
        'loop_delay_seconds_count{loop="0"}': "0+60000x30",
        'loop_time_seconds_total{loop="0",state="idle"}': f"0+{idle_seconds}x30",
        'loop_time_seconds_total{loop="0",state="callback"}': f"0+{60 - idle_seconds}x30",
        'pool_backlog{pool="asyncio"}': "60+0x30"
        if alert == "PoolSaturated"
        else "0+0x18 9 9 0+0x9",
    }
    expected = [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else []
    query = 'count by(alertname) (ALERTS{alertstate="firing"})'
    test = {
        "interval": "1m",
        "input_series": [{"series": f"reactorloop_{k}", "values": v} for k, v in series.items()],
        "promql_expr_test": [{"expr": query, "eval_time": "20m", "exp_samples": expected}],
    }
    (tmp_path / "rules.yml").write_text(find_in_page("^```yaml(.*?)```"))
    (tmp_path / "test.yml").write_text(json.dumps({"rule_files": ["rules.yml"], "tests": [test]}))
    subprocess.run(["promtool", "test", "rules", "test.yml"], cwd=tmp_path, check=True)
