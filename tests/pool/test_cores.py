"""The count of usable cores, with simulated cgroup files."""

import os
import sys

import pytest
from loop_helpers import check_python_output

from reactorloop import _core

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has cgroups")

CORE_COUNT = os.cpu_count()
CGROUP_V1_PREFIX = "cpu/cpu.cfs_"


def write_cgroup_files(root, cgroups, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": cgroups} if cgroups else {})).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")


@pytest.mark.parametrize(
    ("cgroups", "files", "max_cores"),
    [
        (None, {}, CORE_COUNT),
        ("0::/", {"cpu.max": "max 100000"}, CORE_COUNT),
        ("0::/", {"cpu.max": "150000 100000"}, 1),
        ("0::/", {"cpu.max": "1000 100000"}, 1),
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "100000 0"}, CORE_COUNT),
        ("0::/a/b", {"a/b/cpu.max": "900000 100000", "a/cpu.max": "100000 100000"}, 1),
        ("0::/a/b", {"a/b/cpu.max": "100000 100000"}, 1),
        ("0::/a", {"other/cpu.max": "100000 100000"}, CORE_COUNT),
        ("0::/seen/only/from/outside", {"cpu.max": "100000 100000"}, 1),
        (
            "3:cpuset:/\n2:cpu,cpuacct:/x",
            {CGROUP_V1_PREFIX + "quota_us": "50000", CGROUP_V1_PREFIX + "period_us": "100000"},
            1,
        ),
        (
            "2:cpu:/",
            {CGROUP_V1_PREFIX + "quota_us": "-1", CGROUP_V1_PREFIX + "period_us": "100000"},
            CORE_COUNT,
        ),
        (
            "3:cpuset:/",
            {CGROUP_V1_PREFIX + "quota_us": "50000", CGROUP_V1_PREFIX + "period_us": "100000"},
            CORE_COUNT,
        ),
        ("nonsense\n\n0::" + "/long" * 2000, {}, CORE_COUNT),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_quota_limits_the_count(tmp_path, cgroups, files, max_cores):
    write_cgroup_files(tmp_path, cgroups, files)
    assert _core.usable_cores(str(tmp_path)) == min(max_cores, len(os.sched_getaffinity(0)))


def test_a_low_weight_does_not_limit_the_count(tmp_path):
    """libuv 1.49 and 1.50 count 1 core here. The chroot shows the same files to libuv."""
    write_cgroup_files(tmp_path, "0::/pod", {"pod/cpu.max": "400000 100000", "pod/cpu.weight": "4"})
    program = """
        import os, sys
        from reactorloop import _core
        try:
            os.chroot(sys.argv[1])
        except PermissionError:
            sys.exit(print("refused"))
        print(_core.usable_cores(), flush=True)
        os._exit(0)  # A sanitizer needs /proc at a normal exit.
    """
    output = check_python_output(program, arguments=[tmp_path])
    if output == "refused\n":
        pytest.skip("this user may not call chroot()")
    assert int(output) == min(4, len(os.sched_getaffinity(0)))


def test_the_affinity_mask_limits_the_count():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(allowed)])
    try:
        assert _core.usable_cores() == 1
    finally:
        os.sched_setaffinity(0, allowed)
