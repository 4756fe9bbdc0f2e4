"""Runs each recipe of docs/frameworks.md from the text of the page.

A recipe is a section with Python blocks, each starting with a comment that names its file, and a
shell block with one command. A command that mentions the port is a server, whose response must name
the loop. Any other command must succeed and print the section's text block.
"""

import os
import re
import shlex
import subprocess
import time
from pathlib import Path

import pytest

from conformance.environments import ROOT
from conformance.web_server import fetch_page, run_server

PORT = 8000
SECTIONS = re.split(r"^## (.+)\n", (ROOT / "docs" / "frameworks.md").read_text(), flags=re.M)
RECIPES = dict(zip(SECTIONS[1::2], SECTIONS[2::2], strict=True))


def find_code_blocks(section: str, language: str) -> list[str]:
    return re.findall(rf"^```{language}\n(.*?)^```", section, flags=re.M | re.S)


def fetch_after_startup(log: Path) -> str:
    """Return the response once `log` stops growing: Sanic hangs if stopped during startup."""
    page, previous_text = fetch_page(PORT), None
    while (text := log.read_text()) != previous_text:
        previous_text = text
        time.sleep(1.5)
    return page


@pytest.fixture
def user_environment(tmp_path) -> dict[str, str]:
    """Write every recipe's files, since recipes share them, and return a clean environment."""
    for code in find_code_blocks("".join(RECIPES.values()), "python"):
        (tmp_path / re.match(r"# (\S+\.py)\n", code)[1]).write_text(code)
    return {
        variable: value
        for variable, value in os.environ.items()
        if not variable.startswith(("PYTEST_", "PYTHONPATH"))
    }


@pytest.mark.parametrize("name", RECIPES)
def test_recipe(name: str, user_environment: dict[str, str], tmp_path) -> None:
    (command,) = map(shlex.split, find_code_blocks(RECIPES[name], "sh"))
    (expected,) = find_code_blocks(RECIPES[name], "text")
    if str(PORT) in " ".join(command):
        with run_server(command, PORT, tmp_path, env=user_environment) as log:
            assert fetch_after_startup(log) == expected.strip()
        assert "reactorloop:" not in log.read_text().replace("reactorloop:new_event_loop", "")
    else:
        capture_options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        result = subprocess.run(
            command, cwd=tmp_path, env=user_environment, check=False, **capture_options
        )
        assert result.returncode == 0, result.stdout
        assert expected.strip() in result.stdout
        assert "Traceback" not in result.stdout


@pytest.mark.parametrize(
    ("server", "setting"),
    [
        (f"uvicorn shop:app --workers 2 --port {PORT}", "--loop reactorloop:new_event_loop"),
        (f"granian shop:app --interface asgi --workers 2 --port {PORT}", "--loop asyncio"),
        (f"hypercorn shop:app -k uvloop -b 127.0.0.1:{PORT}", "--worker-class asyncio"),
        (f"sanic sanic_site:app --workers 2 --port {PORT}", "SANIC_USE_UVLOOP=false"),
        (f"gunicorn shop:app -k uvicorn_worker.UvicornWorker -w 2 -b 127.0.0.1:{PORT}", "KWARGS"),
    ],
)
def test_launcher_names_the_setting(server: str, setting: str, user_environment, tmp_path) -> None:
    command = ["python", "-m", "reactorloop", "-m", *server.split()]
    user_environment["SANIC_DEPRECATION_FILTER"] = "ignore"  # Setting uvloop's policy warns.
    with run_server(command, PORT, tmp_path, env=user_environment) as log:
        assert fetch_after_startup(log) == '{"reactorloop":false}'
    (notice,) = re.findall("reactorloop: this program .*", log.read_text())
    assert ("uvloop.Loop instead" in notice, setting in notice) == (True, True)
