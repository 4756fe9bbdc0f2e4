"""The Linux build uses each fast path that the kernel supports, and the POSIX build uses none."""

import sys
from pathlib import Path

import pytest
from loop_helpers import run_python

from reactorloop import _core

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def test_fast_paths_match_the_build():
    is_posix_build = "epoll" not in _core.BACKENDS
    result = run_python("-P", Path(__file__).with_name("check_fast_paths.py"))
    statuses = dict(line.split(": ") for line in result.stdout.splitlines())
    assert list(statuses) == ["epoll", "pidfd", "cached reads"], result.stderr
    expected = "NOT USED" if is_posix_build else "used"
    assert set(statuses.values()) - {"unsupported on this system"} == {expected}, statuses
    assert (result.returncode, result.stderr) == (int(is_posix_build), "")
