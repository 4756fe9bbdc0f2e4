"""Runs the plugin in pytest subprocesses. Each sample file has many tests, to save processes.

A sample test whose name contains `_fails_` must fail, and no other may.
"""

import os
import re
import shlex
import sys
import xml.etree.ElementTree as ElementTree
from pathlib import Path

import pytest
from clock_helpers import needs_thread_states
from loop_helpers import run_python

SAMPLES = Path(__file__).parent / "samples"
PLUGINS = ["reactorloop.testing.plugin", "pytest_asyncio.plugin", "anyio.pytest_plugin"]
CHECKS = ["--reactorloop-max-block=2", "--reactorloop-no-pending", "--reactorloop-no-errors"]

not_on_windows = pytest.mark.skipif(sys.platform == "win32", reason="workers are slow under Wine")
with_and_without_xdist = pytest.mark.parametrize(
    "xdist_options",
    [[], pytest.param(["-p", "xdist.plugin", "-n1"], marks=not_on_windows)],
    ids=["in_process", "xdist"],
)


class Session:
    """The output of one pytest process, and each test's result."""

    def __init__(self, directory, *arguments):
        settings = "[pytest]\nasyncio_default_fixture_loop_scope=function"
        (directory / "pytest.ini").write_text(settings)
        environment = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_PLUGINS": ",".join(PLUGINS)}
        results_path = directory / "results.xml"
        arguments = "-m", "pytest", f"--junitxml={results_path}", "--tb=short", *arguments
        process = run_python(*arguments, cwd=directory, environment=environment)
        self.output = process.stdout + process.stderr
        self.failed, self.texts = {}, {}
        for case in (
            ElementTree.parse(results_path).iter("testcase") if results_path.exists() else ()
        ):
            name = ".".join([*case.get("classname").split(".")[1:], case.get("name")])
            assert case.find("error") is None, self.output
            self.failed[name] = case.find("failure") is not None
            self.texts[name] = "".join(case.itertext())

    def assert_results_match_names(self, test_count):
        expected = {name: "_fails_" in name for name in self.failed}
        assert (self.failed, len(self.failed)) == (expected, test_count), self.output


@pytest.fixture
def run_sample(tmp_path):
    def run_sample(name, *options):
        (tmp_path / "test_sample.py").write_bytes((SAMPLES / f"{name}.py").read_bytes())
        return Session(tmp_path, *options)

    return run_sample


def test_without_options_only_markers_and_fixtures_take_effect(run_sample):
    session = run_sample("no_options")
    session.assert_results_match_names(11)
    assert "pass --reactorloop" in session.texts["test_fails_to_get_a_clock"]
    assert "no loop used the virtual clock" in session.texts["test_fails_to_use_its_clock"]
    assert "nothing to check" in session.texts["test_fails_with_no_loop_to_check"]
    assert "only the keywords" in session.texts["test_fails_for_a_misspelt_marker"]


@with_and_without_xdist
def test_checks_cover_every_runner_and_exclude_fixtures(run_sample, xdist_options):
    session = run_sample("checked", *CHECKS, *xdist_options)
    session.assert_results_match_names(28)
    source = (SAMPLES / "checked.py").read_text().splitlines()
    line = next(number for number, text in enumerate(source, 1) if "the blocking line" in text)
    for text in [text for name, text in session.texts.items() if "every_check" in name]:
        assert re.search(rf"blocked the loop for .* at .*test_sample.py:{line}\b", text), text
        assert "left pending: wait_forever (task leaked) at " in text
        assert re.search(r"left pending: timer in .* s: leaked_timer at ", text)
        assert re.search(r"lost an exception: Exception in callback [^$]*\nKeyError", text)
        assert re.search(r"lost an exception: nobody awaited [^$]*\nIndexError", text)
    assert "left pending: accept on fd" in session.texts["test_fails_for_a_server"]
    assert "left pending: job: Event.wait" in session.texts["test_fails_for_a_job"]
    assert "test_with_no_loop was not checked, because it ran no reactorloop loop" in session.output


@needs_thread_states
@with_and_without_xdist
def test_clock_is_attached_to_the_loop_of_the_test_only(run_sample, xdist_options):
    plugins = "-ppytest_timeout", "-ppytest_trio.plugin", "-ppyfakefs.pytest_plugin"
    options = "--reactorloop", "--timeout=40", "--durations=1"
    session = run_sample("clocked", *plugins, *options, *xdist_options)
    session.assert_results_match_names(32)
    texts, output = session.texts, session.output
    assert ["Deadlock: " in text for name, text in texts.items() if "deadlock" in name] == [1] * 4
    assert all("Timeout" in text for name, text in texts.items() if "timeout" in name)
    assert float(re.search(r"([\d.]+)s (call|setup|teardown)", output)[1]) < 50
    assert re.search(
        r"test_own_loop.own. was left unchanged, because it ran on .*EventLoop", output
    )
    assert "test_trio was left unchanged" in output
    assert re.search(r"test_slow_thread was slow: .* because thread \S+ was sleeping", output)


@with_and_without_xdist
def test_exploring_finds_races_and_prints_a_command_that_repeats_one(
    run_sample, tmp_path, xdist_options
):
    options = "--reactorloop-explore=12", "--reactorloop-seed=0", "--reactorloop-no-errors"
    session = run_sample("explored", *options, "--reactorloop-max-delay=0.002", *xdist_options)
    session.assert_results_match_names(18)
    assert "reactorloop: explored 15 of 17 tests, in " in session.output
    assert "runs_once was not explored, because it ran no reactorloop loop" in session.output
    assert "test_is_skipped was not explored" in session.output
    assert "contains 1 failed subtest\n" in session.output
    for name in [name for name in session.texts if "_fails_" in name]:
        assert "It needs 1 of that run's" in session.texts[name], name
    if not xdist_options:
        name = "test_fails_with_an_odd_name[it's $odd]"
        command = shlex.split(re.search(r"To repeat it:\n(.*)", session.texts[name])[1])
        assert "--reactorloop-max-delay=0.002" in command
        assert Session(tmp_path, *command[1:]).failed == {name: True}


def test_flaky_test_in_the_docs_fails_with_the_documented_command(tmp_path):
    guide = (Path(__file__).parents[2] / "docs" / "testing.md").read_text("utf-8")
    source, report = re.search(r"```py\n(.*?)```.*?```text\n(.*?)```", guide, re.S).groups()
    (tmp_path / "test_rows.py").write_text(source)
    output = Session(tmp_path, *shlex.split(report.splitlines()[1])[1:]).output
    # On an overloaded machine, this test also fails by itself.
    if "without any perturbation" not in output:
        assert report.splitlines()[-1] in output.replace(f"{tmp_path}{os.sep}", "")
    assert "1 failed" in output


@pytest.mark.parametrize(
    "option", ["explore=0", "seed=-1", "max-block=nan", "max-delay=0", "max-delay=inf"]
)
def test_invalid_option_is_rejected(option, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    argv = [str(tmp_path), "-p", PLUGINS[0], "--assert=plain", f"--reactorloop-{option}"]
    assert pytest.main(argv) == pytest.ExitCode.USAGE_ERROR
    assert f"--reactorloop-{option.partition('=')[0]} takes a " in capsys.readouterr().err
