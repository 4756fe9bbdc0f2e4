"""setup.py reports why a build cannot succeed."""

from pathlib import Path

import pytest
from loop_helpers import run_python

pytestmark = pytest.mark.posix("build from source")

ROOT = Path(__file__).parents[1]


def test_missing_library_error_includes_the_install_command(tmp_path):
    command = [
        "setup.py",
        "--quiet",
        "build_ext",
        "--build-lib",
        tmp_path,
        "--build-temp",
        tmp_path,
    ]
    empty_search_path = {"PKG_CONFIG_LIBDIR": str(tmp_path), "PKG_CONFIG_PATH": ""}
    result = run_python(*command, environment=empty_search_path, cwd=ROOT)
    error_message, install_hint = result.stderr.splitlines()[-2:]
    assert "without libuv 1.44 or later, with its headers." in error_message
    assert result.returncode == 1
    assert install_hint.startswith("Install with: ")
    assert "libuv" in install_hint


def test_source_install_on_windows_recommends_the_wheel():
    program = "import setuptools.command.bdist_wheel, setuptools.command.build_ext, sys\n"
    program += "sys.platform = 'win32'; import setup"
    result = run_python("-c", program, cwd=ROOT)
    assert result.returncode == 1
    assert "Install its wheel" in result.stderr
