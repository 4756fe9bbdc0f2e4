"""CPython's asyncio tests under Wine, on the standard loops of Windows and on reactorloop.

Run it as: make windows ARGS=--cpython
"""

import os
import signal
import sys
from pathlib import Path

from . import sources
from .__main__ import format_counts
from .comparison import compare_loops
from .environments import ROOT
from .runner import Runner
from .suites import CPYTHON_FILES, UNITTEST_ONLY, Suite


class WineRunner(Runner):
    """Runs a suite under Wine. `python` is a version that scripts/windows has installed."""

    def build_python_command(self, variables: dict[str, str]) -> tuple[list, dict[str, str]]:
        # The Wine root starts with an empty environment, so the loop's settings are forwarded.
        inherited = {
            name: value for name, value in os.environ.items() if name.startswith("REACTORLOOP_")
        }
        variables = inherited | variables
        settings = [f"{name}={value}" for name, value in variables.items()]
        command = [ROOT / "scripts/windows-python", *settings, self.python]
        return command, os.environ | {"WINE_WORKING_DIRECTORY": str(self.directory)}


def main(version: str) -> int:
    sources.WORK_DIRECTORY.mkdir(parents=True, exist_ok=True)
    try:
        directory = sources.fetch_cpython_tests(version.removesuffix("t"))
        files = f"{CPYTHON_FILES} test_windows_events.py"
        (directory / "pytest.ini").touch()  # This overrides the checkout's pytest settings.
        suite = Suite("cpython", lambda _: directory, files, UNITTEST_ONLY, process_count=2)
        result = compare_loops(
            WineRunner(suite, Path(version), directory, f"cpython-windows {version}"), []
        )
    except (sources.UnavailableError, RuntimeError) as error:
        print(f"NOT RUN: {error}")
        return 1
    print(f"\n{format_counts([result], [])}\n")
    for test in result.passed_on_retry:
        print(f"passed on retry: {test}")
    for test in result.faults:
        print(f"FAULT: {test}")
    print(f"Logs and tracebacks are in {sources.WORK_DIRECTORY.relative_to(ROOT)}/.")
    return int(bool(result.faults))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Clean up child processes.
    sys.exit(main(sys.argv[1]))
