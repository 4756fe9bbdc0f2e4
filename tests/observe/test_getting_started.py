"""Follows docs/getting-started.md, with the files and commands on that page."""

import re
import shlex
from pathlib import Path

import pytest
from loop_helpers import WINDOWS, run_python
from observe_helpers import fetch_text, find_free_port, wait_until

PAGE = (Path(__file__).parents[2] / "docs" / "getting-started.md").read_text("utf-8")
BLOCKING_LOCATION = re.search(r"shop\.py:\d+", PAGE)[0]


@pytest.fixture(autouse=True)
def example_files(sandbox):
    for source, name in re.findall(r"^```py\w*\n(# (\S+)\n.*?)^```", PAGE, re.M | re.S):
        (sandbox.directory / name).write_text(source)


def find_commands(program):
    lines = re.findall(rf"^{program} .*", PAGE, re.M)
    return [shlex.split(line, comments=True) for line in lines]


@pytest.mark.skipif(WINDOWS, reason="Windows has no inspector")
def test_tuned_service_logs_the_blocking_line(sandbox):
    ((_, *assignments),) = find_commands("export")
    variables = dict(assignment.split("=") for assignment in assignments)
    port = find_free_port()
    with sandbox.start_python("-m", *find_commands("uvicorn")[-1], "--port", port, **variables):
        assert wait_until(lambda: fetch_text(port, "/loop")) == '"reactorloop"'
        assert fetch_text(port, "/prices") == '{"tea":3}'
        wait_until(lambda: re.search(f"blocked .*{BLOCKING_LOCATION} ", sandbox.read_log()))
        assert "writes" in sandbox.get_dump()[0]["tuning"]


def test_max_block_fails_the_test_and_names_the_blocking_line(sandbox):
    plain_result, checked_result = (
        run_python("-m", *command, cwd=sandbox.directory) for command in find_commands("pytest")
    )
    assert (plain_result.returncode, checked_result.returncode) == (0, 1)
    assert BLOCKING_LOCATION in checked_result.stdout
