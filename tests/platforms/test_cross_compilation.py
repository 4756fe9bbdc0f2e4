"""setup.py identifies the target's Python from its files."""

from pathlib import Path

import pytest
from loop_helpers import check_python_output

ROOT = Path(__file__).parents[2]

pytestmark = [
    pytest.mark.posix("build from source"),
    pytest.mark.skipif(not (ROOT / "setup.py").exists(), reason="this is not a checkout"),
]


@pytest.mark.parametrize("abi", ["315", "315t"])
def test_windows_abi_follows_the_versioned_import_library(tmp_path, abi):
    pytest.importorskip("setuptools")
    for directory in "include", "libs":
        (tmp_path / directory).mkdir()
    (tmp_path / "include" / "patchlevel.h").write_text("#define PY_MINOR_VERSION 15\n")
    for name in "python3.lib", "python3t.lib", f"python{abi}.lib":
        (tmp_path / "libs" / name).touch()
    environment = {
        "CC": "cc",
        "REACTORLOOP_LIBUV": str(tmp_path),
        "REACTORLOOP_TARGET": "win_amd64",
        "REACTORLOOP_TARGET_PYTHON": str(tmp_path),
    }
    program = """
        import setuptools
        setuptools.setup = lambda **options: None
        from setup import TargetPython
        print(TargetPython().get_extension_suffix())
    """
    output = check_python_output(program, "-B", environment=environment, cwd=ROOT)
    assert output == f".cp{abi}-win_amd64.pyd\n"
