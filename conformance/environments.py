"""Provides interpreters and virtual environments through the project's setup scripts."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def _run_path_script(script: str, *arguments: str, **variables: str) -> Path:
    command = [ROOT / "scripts" / script, *arguments]
    return Path(subprocess.check_output(command, env=os.environ | variables, text=True).strip())


def get_base_python() -> Path:
    """Return the interpreter that this process's virtual environment is based on."""
    return Path(sys.executable).resolve()


def find_python(version: str) -> Path:
    return _run_path_script("find-python", version)


def set_up_environment(*options: str, python: Path | None = None) -> Path:
    """Run scripts/setup, and return the interpreter of the environment that it prepared."""
    return (
        _run_path_script("setup", *options, PYTHON=str(python or get_base_python()))
        / "bin"
        / "python"
    )
