"""Downloads other projects' tests into build/. The repository contains none of them."""

import subprocess
import tarfile
import tempfile
from collections.abc import Callable
from pathlib import Path

from .environments import ROOT

WORK_DIRECTORY = ROOT / "build" / "conformance"
DEBIAN_WITH_PYTHON = "forky"
TEST_PACKAGES = "testsuite", "stdlib"  # stdlib contains test.support.


class UnavailableError(Exception):
    """A suite or one of its prerequisites is not available on this machine."""


def evaluate_expression(python: Path, expression: str, directory: Path | None = None) -> str:
    program = f"import importlib.metadata, importlib.util; print({expression})"
    return subprocess.check_output([python, "-c", program], cwd=directory, text=True).strip()


def extract_archive(
    name: str, download_archive: Callable[[Path], Path], keep: tuple[str, ...]
) -> Path:
    """Return a directory with the archive's top-level entries in `keep`. Download only once."""
    target = WORK_DIRECTORY / name
    if not target.exists():
        WORK_DIRECTORY.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=WORK_DIRECTORY) as directory:
            with tarfile.open(download_archive(Path(directory))) as archive:
                root_name = archive.getnames()[0].partition("/")[0]
                members = [
                    member for member in archive if member.name.partition("/")[2].startswith(keep)
                ]
                archive.extractall(directory, members)
            Path(directory, root_name).rename(target)
    return target


def fetch_sdist_tests(python: Path, package: str) -> Path:
    """Return a directory with the installed version's tests, but no sources to shadow it."""
    version = evaluate_expression(python, f"importlib.metadata.version({package!r})")

    def download_archive(directory: Path) -> Path:
        command = [python, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", directory]
        subprocess.run([*command, "--no-binary", package, f"{package}=={version}"], check=True)
        return next(directory.glob("*.tar.gz"))

    return extract_archive(
        f"{package}-{version}", download_archive, ("tests", "pyproject.toml", "pytest.ini")
    )


def run_apt_get(directory: Path, kind: str, release: str, *command: str) -> None:
    """Run apt-get in `directory` with private package lists, leaving the system's unchanged."""
    private_paths = {
        "Etc::sourcelist": "sources.list",
        "Etc::sourceparts": "none",
        "State::lists": "lists",
    }
    (directory / "lists").mkdir()
    apt = ["apt-get", "-qq", f"-oDir::Cache={directory}"]
    apt += [f"-oDir::{option}={directory / name}" for option, name in private_paths.items()]
    run_options = {"cwd": directory, "check": True, "capture_output": True, "text": True}
    try:
        list_mirrors_command = [
            "apt-get",
            "indextargets",
            "--no-release-info",
            "--format=$(REPO_URI)",
        ]
        mirrors = subprocess.run(list_mirrors_command, **run_options).stdout.split()
        mirror = next(uri for uri in mirrors if uri.endswith("/debian/"))
        (directory / "sources.list").write_text(f"{kind} {mirror} {release} main\n")
        subprocess.run([*apt, "update"], **run_options)
        subprocess.run([*apt, *command], **run_options)
    except (OSError, StopIteration, subprocess.CalledProcessError) as error:
        details = getattr(error, "stderr", "").strip()
        raise UnavailableError(
            f"`apt-get {' '.join(command)}` requires apt and a Debian {release} mirror. {details}"
        ) from error


def fetch_debian_source(package: str, keep: tuple[str, ...], release: str = "trixie") -> Path:
    """Return a directory with the `keep` entries of a Debian package's upstream source."""

    def download_archive(directory: Path) -> Path:
        run_apt_get(directory, "deb-src", release, "source", "--download-only", package)
        return next(directory.glob("*.orig.tar.?z"))

    return extract_archive(package.removeprefix("python-"), download_archive, keep)


def fetch_websockets_tests(python: Path) -> Path:
    """Return a directory with the tests of websockets, whose sdists omit them."""
    return fetch_debian_source("python-websockets", ("tests", "src"))


def fetch_cpython_source() -> Path:
    return fetch_debian_source("python3.15", ("",), DEBIAN_WITH_PYTHON)


def has_cpython_tests(python: Path) -> bool:
    return (
        subprocess.call([python, "-c", "import test.test_asyncio"], stderr=subprocess.DEVNULL) == 0
    )


def find_cpython_tests(python: Path) -> Path:
    """Return the directory of CPython's asyncio tests: the interpreter's, or else Debian's."""
    if has_cpython_tests(python):
        return Path(
            evaluate_expression(python, "importlib.util.find_spec('test.test_asyncio').origin")
        ).parent
    return fetch_cpython_tests(
        evaluate_expression(python, "__import__('sysconfig').get_python_version()")
    )


def fetch_cpython_tests(version: str) -> Path:
    target = WORK_DIRECTORY / f"cpython-{version}"
    if not target.exists():
        with tempfile.TemporaryDirectory(dir=WORK_DIRECTORY) as name:
            directory, packages = Path(name), [f"libpython{version}-{x}" for x in TEST_PACKAGES]
            run_apt_get(directory, "deb", DEBIAN_WITH_PYTHON, "download", *packages)
            for package in directory.glob("*.deb"):
                subprocess.run(["dpkg-deb", "--extract", package, directory], check=True)
            (directory / "path").mkdir()
            (directory / f"usr/lib/python{version}/test").rename(directory / "path" / "test")
            (directory / "path").rename(target)
    return target / "test" / "test_asyncio"
