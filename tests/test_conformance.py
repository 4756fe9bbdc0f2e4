"""How the conformance runner counts outcomes."""

import importlib
import types
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

pytestmark = [
    pytest.mark.posix("conformance runner"),
    pytest.mark.skipif(not (ROOT / "conformance").exists(), reason="this is not a checkout"),
]


@pytest.fixture
def conformance(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    importlib.import_module("conformance.__main__")
    return importlib.import_module("conformance")


def test_pass_on_retry_has_its_own_column(conformance, tmp_path):
    def run_tests(loop, only=("stable", "flaky", "broken"), serial=False):
        failing = {"broken"} if serial else {"broken", "flaky"}
        if loop == "asyncio":
            failing = set()
        return {
            name: conformance.runner.Outcome("failed" if name in failing else "", on_loop=True)
            for name in only
        }

    suite = conformance.suites.Suite("example", Path, "")
    runner = types.SimpleNamespace(suite=suite, label="example", run=run_tests)
    runner.get_log_path = tmp_path.joinpath
    result = conformance.comparison.compare_loops(runner, ["uvloop"])
    header, _, row = conformance.__main__.format_counts([result], ["uvloop"]).splitlines()
    cells = [[cell.strip() for cell in line.strip("|").split("|")] for line in (header, row)]
    assert dict(zip(*cells, strict=True)) == {
        "Suite": "example",
        "Tests": "3",
        "asyncio": "3",
        "reactorloop": "1",
        "uvloop": "1",
        "Passed on retry": "1",
        "Private": "0",
        "Faults": "1",
    }


@pytest.mark.parametrize(
    ("setting", "is_private"), [("", False), ("gc", False), ("gc,anyio", True), ("all", True)]
)
def test_tuning_excludes_the_tests_of_anyios_own_workers(
    conformance, monkeypatch, setting, is_private
):
    monkeypatch.setenv("REACTORLOOP_TUNE", setting)
    groups = [{"reason": "private", "tests": ["test_worker"]}]
    monkeypatch.setattr(conformance.comparison, "PRIVATE_TESTS", {"anyio_threads": groups})
    suite = conformance.suites.SUITES["anyio"]()
    assert (
        bool(conformance.comparison.get_private_reason(suite, "test_worker[asyncio]")) is is_private
    )
