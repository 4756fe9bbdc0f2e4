"""Path functions, compared with the standard functions of `os`, `shutil` and `glob`."""

import glob
import os
import shutil

import pytest
from loop_helpers import WINDOWS

from reactorloop import Executor, fs

STEPS = [
    ("makedirs", "a/b/c"),
    ("makedirs", "a/b"),
    ("makedirs", "a/b", 0o777, True),
    ("mkdir", "a/d", 0o700),
    ("mkdir", "missing/d"),
    ("copyfile", "seed", "a/copy"),
    ("copyfile", "seed", "seed"),
    ("symlink", "a/copy", "link"),
    ("symlink", "nowhere", "dangling"),
    ("readlink", "link"),
    ("readlink", "seed"),
    ("chmod", "link", 0o640),
    ("utime", "link", (1, 2)),
    ("getmtime", "link"),
    ("getmtime", "dangling"),
    *[
        (call, name)
        for call in ("stat", "lstat", "exists", "isfile", "isdir", "islink", "getsize")
        for name in ("link", "dangling", b"a", "seed/x", "nul\0", "", None, 999)
        if not (WINDOWS and (call, name) == ("islink", 999))  # Some Windows releases accept this.
    ],
    ("link", "seed", "hard"),
    ("link", "seed", "hard"),
    *[("samefile", "seed", name) for name in ("hard", "link", "dangling")],
    *[("access", "link", mode) for mode in (os.R_OK, os.X_OK)],
    ("unlink", "hard"),
    ("realpath", "link"),
    ("realpath", b"dangling"),
    ("copy2", "link", "a/b"),
    ("getmtime", "a/b/link"),
    ("copytree", "a", "tree", True),
    ("copytree", "a", "tree"),
    ("move", "tree", "a/b/c"),
    ("move", "tree", "a"),
    ("glob", "a/*/*/*/*"),
    ("glob", b"*"),
    ("rename", "a/copy", "moved"),
    ("replace", "moved", "seed"),
    ("rename", "moved", "again"),
    ("listdir",),
    ("listdir", b"a"),
    ("listdir", "seed"),
    ("rmdir", "a"),
    ("rmdir", "a/d"),
    ("remove", "link"),
    ("remove", "link"),
    ("rmtree", "a"),
    ("rmtree", "a"),
    ("listdir", "."),
]


def normalize_result(result):
    if isinstance(result, os.stat_result):
        return result.st_mode, result.st_size, result.st_nlink
    if isinstance(result, str | bytes) and os.path.isabs(result):
        return os.path.relpath(result)
    return sorted(result) if isinstance(result, list) else result


@pytest.mark.parametrize("own_executor", [False, True])
async def test_each_call_matches_the_standard_function(loop, own_executor, tmp_path, monkeypatch):
    for directory in "actual", "expected":
        (tmp_path / directory).mkdir()
        (tmp_path / directory / "seed").write_text("seed")
    with Executor(1) as executor:
        options = {"executor": executor} if own_executor else {}
        for name, *args in STEPS:
            modules = [module for module in (os, shutil, os.path, glob) if hasattr(module, name)]
            original = getattr(modules[0], name)
            monkeypatch.chdir(tmp_path / "expected")
            try:
                expected = normalize_result(original(*args))
            except (OSError, TypeError, ValueError) as error:
                expected = type(error), isinstance(error, OSError) and str(error)
            monkeypatch.chdir(tmp_path / "actual")
            try:
                result = normalize_result(await getattr(fs, name)(*args, **options))
            except (OSError, TypeError, ValueError) as error:
                result = type(error), isinstance(error, OSError) and str(error)
            assert result == expected, (name, args)


async def test_keyword_arguments_are_forwarded(reactor, tmp_path):
    await fs.makedirs(tmp_path / "a/b")
    await fs.copytree(tmp_path / "a", tmp_path / "a/b", ignore=lambda *_: "b", dirs_exist_ok=True)
    assert await fs.glob("**", root_dir=tmp_path, recursive=True) == ["a", os.path.join("a", "b")]
    await fs.utime(tmp_path, ns=(1000, 2000))
    assert tmp_path.stat().st_mtime_ns == 2000
    with pytest.raises(FileNotFoundError):
        await fs.realpath(tmp_path / "missing", strict=True)


async def test_stat_has_every_field(reactor, tmp_path):
    for _ in range(2):  # The second call may take the fast path.
        actual, expected = await fs.stat(tmp_path), os.stat(tmp_path)
        assert (actual, actual.st_mtime_ns) == (expected, expected.st_mtime_ns)


async def test_scandir_and_walk(reactor, tmp_path):
    for directory in "a/b", "skipped/c":
        (tmp_path / directory).mkdir(parents=True)
    (tmp_path / "a" / "file").touch()
    with await fs.scandir(tmp_path / "a") as entries:
        assert {entry.name: entry.is_dir() for entry in entries} == {"b": True, "file": False}
    assert [step async for step in fs.walk(tmp_path, False)] == list(os.walk(tmp_path, False))
    visited = []
    async for directory, directories, _ in fs.walk(tmp_path):
        directories[:] = [name for name in directories if name != "skipped"]
        visited.append(os.path.relpath(directory, tmp_path))
    assert visited == [".", "a", os.path.join("a", "b")]
    errors = []
    assert [step async for step in fs.walk(tmp_path / "missing", onerror=errors.append)] == []
    assert [type(error) for error in errors] == [FileNotFoundError]
