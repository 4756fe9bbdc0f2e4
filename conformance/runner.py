"""Runs one suite on one loop, in a network namespace that has only loopback."""

import contextlib
import dataclasses
import functools
import json
import os
import signal
import subprocess
import tempfile
from collections.abc import Collection
from pathlib import Path

from .sources import WORK_DIRECTORY, UnavailableError
from .suites import Suite

PLUGIN_DIRECTORY = Path(__file__).parent / "plugin"
SUITE_TIMEOUT_SECONDS = 1800


@dataclasses.dataclass
class Outcome:
    """The combined result of one test's setup, call, subtests and teardown."""

    failure: str = ""
    skipped: bool = False
    on_loop: bool = False

    @property
    def passed(self) -> bool:
        return self.on_loop and not self.failure and not self.skipped


@functools.cache
def get_loopback_only_prefix() -> list[str]:
    """Return the argv prefix that restricts a command's network to loopback."""
    # The PID namespace also kills children that have started their own sessions.
    prefix = ["unshare", "--net", "--pid", "--kill-child", "--mount-proc"]
    prefix += ["--map-current-user", "--keep-caps"] if os.geteuid() else []
    # The namespace gets a hosts file, since suites expect "localhost" to have an IPv6 address too.
    setup_script = 'PATH=$PATH:/usr/sbin:/sbin ip link set lo up && mount -n --bind "$0" /etc/hosts'
    prefix += [
        "sh",
        "-c",
        f'{setup_script} && "$@"; exit $?',
        str(Path(__file__).with_name("hosts")),
    ]
    try:
        subprocess.run([*prefix, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise UnavailableError(
            "the suite requires a network namespace, and `unshare` failed; run as root, or allow "
            "unprivileged user namespaces"
        ) from error
    return prefix


def read_outcomes(report: Path, suite: Suite) -> dict[str, Outcome]:
    outcomes: dict[str, Outcome] = {}
    for line in report.read_text().splitlines():
        name, status, on_loop, failure = json.loads(line)
        outcome = outcomes.setdefault(name, Outcome())
        outcome.skipped |= status == "skipped"
        outcome.on_loop = on_loop or not suite.external
        if status == "failed":
            outcome.failure += f"{failure}\n"
    return outcomes


@dataclasses.dataclass
class Runner:
    suite: Suite
    python: Path
    directory: Path
    label: str

    def get_log_path(self, name: str) -> Path:
        return WORK_DIRECTORY / f"{self.label.replace(' ', '-')}-{name}.log"

    def build_python_command(self, variables: dict[str, str]) -> tuple[list, dict[str, str]]:
        """Return the argv that starts Python, and its environment, which includes `variables`.

        The rest of the environment is inherited, so REACTORLOOP_TUNE and other settings apply.
        """
        suite = self.suite
        # Clients would try to use the host's proxy, which the namespace cannot reach.
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not (suite.isolated and name.lower().endswith("_proxy"))
        }
        inherited["PATH"] = f"{self.python.parent}{os.pathsep}{os.environ['PATH']}"
        return [
            *(get_loopback_only_prefix() if suite.isolated else []),
            self.python,
        ], inherited | variables

    def run(
        self, loop: str, only: Collection[str] | None = None, serial=False
    ) -> dict[str, Outcome]:
        """Run the suite, or `only` some of its tests, in parallel unless `serial`."""
        suite, log = self.suite, self.get_log_path(f"{loop}-serial" if serial else loop)
        with (
            tempfile.TemporaryDirectory(dir=WORK_DIRECTORY) as temporary_directory,
            log.open("w") as output,
        ):
            report, selection = (
                Path(temporary_directory, "report"),
                Path(temporary_directory, "only"),
            )
            report.touch()
            selection.write_text(json.dumps(list(only or ())))
            variables = suite.variables | {
                "CONFORMANCE_LOOP": loop,
                "CONFORMANCE_REPORT": str(report),
                "CONFORMANCE_ONLY": "" if only is None else str(selection),
                "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
                "PYTHONPATH": str(PLUGIN_DIRECTORY),
            }
            # Tests run in xdist workers, so that a crash or a hang fails only one test.
            command, environment = self.build_python_command(variables)
            command += ["-m", "pytest", "-psubstitute_loop", "-pxdist.plugin", "-ppytest_timeout"]
            command += [f"-n{1 if serial else suite.process_count}", "--max-worker-restart=50"]
            command += [
                f"--timeout={suite.timeout_seconds}",
                "--timeout-method=thread",
                "--tb=short",
            ]
            command += ["--rootdir=.", "--confcutdir=.", f"-ocache_dir={temporary_directory}/cache"]
            command += [*suite.options, *suite.files.split()]
            process = subprocess.Popen(
                command,
                cwd=self.directory,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            try:
                status = process.wait(SUITE_TIMEOUT_SECONDS)
            finally:
                with contextlib.suppress(ProcessLookupError):  # Kill leftover child processes.
                    os.killpg(process.pid, signal.SIGKILL)
            outcomes = read_outcomes(report, suite)
        collection_errors = [name for name in outcomes if "::" not in name]
        if status not in (0, 1) or collection_errors or not outcomes:
            raise RuntimeError(f"pytest could not run {self.label} on {loop}: see {log}")
        return outcomes
