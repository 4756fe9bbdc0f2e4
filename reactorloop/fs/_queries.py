"""Read-only calls on paths. They have no side effects, so cancelling does not wait for them."""

import asyncio
import contextlib
import glob as standard_glob
import os
from collections.abc import AsyncIterator, Callable
from stat import S_ISDIR, S_ISLNK, S_ISREG
from typing import Any, Self, cast, overload

from .. import _core
from .._cpython.fakes import is_replaced
from .._pool.defaults import get_pool
from .._pool.executor import Executor
from .._pool.fairness import should_yield
from ._offload import AnyPath, PathFunction, offload_function

__all__ = ["access", "exists", "getmtime", "getsize", "glob", "isdir", "isfile", "islink"]
__all__ += ["listdir", "lstat", "readlink", "realpath", "samefile", "scandir", "stat", "walk"]

access = offload_function("os.access", lambda: os.access, read_only=True)
glob = offload_function("glob.glob", lambda: standard_glob.glob, read_only=True)
readlink = offload_function("os.readlink", lambda: os.readlink, read_only=True)
samefile = offload_function("os.path.samefile", lambda: os.path.samefile, read_only=True)


def _stat_and_probe_mount(path: AnyPath, follow: bool) -> os.stat_result:
    status = os.stat(path, follow_symlinks=follow)
    _core.probe_mount(path, follow)
    return status


_stat_and_probe_mount.__qualname__ = "stat"  # the job's name in traces


async def stat(
    path: AnyPath | int,
    *,
    dir_fd: int | None = None,
    follow_symlinks: bool = True,
    executor: Executor | None = None,
) -> os.stat_result:
    """Return a file's status, as `os.stat` does. Cancelling discards the result.

    Args:
        path: A path or a descriptor.
        dir_fd: The descriptor of the directory that a relative `path` starts from.
        follow_symlinks: Whether to describe the target of a symbolic link, instead of the link.
        executor: The pool to use. None selects the shared file pool.

    Raises:
        OSError: `path` does not exist or is inaccessible.
    """
    pool = get_pool(executor, "files")
    if dir_fd is not None:
        options = {"dir_fd": dir_fd, "follow_symlinks": follow_symlinks}
        return await pool.call(os.stat, (path,), options)
    standard = os.stat if follow_symlinks else os.lstat
    if executor or isinstance(path, int) or is_replaced(standard) or is_replaced(os.fstat):
        return await pool.call(standard, (path,), {})
    if should_yield():
        await asyncio.sleep(0)
    status = _core.stat_cached(path, follow_symlinks, os.fstat)
    if status is not None:
        return status
    return await pool.call(_stat_and_probe_mount, (path, follow_symlinks), {})


async def lstat(
    path: AnyPath, *, dir_fd: int | None = None, executor: Executor | None = None
) -> os.stat_result:
    """Do what `stat(path, dir_fd=dir_fd, follow_symlinks=False, executor=executor)` does."""
    return await stat(os.fspath(path), dir_fd=dir_fd, follow_symlinks=False, executor=executor)


def _make_test(name: str, test_mode: Callable[[int], bool]) -> PathFunction[[Any], bool]:
    async def test_path(path: Any, *, executor: Executor | None = None) -> bool:
        pool = get_pool(executor, "files")  # Its ValueError must not be caught below.
        if is_replaced(standard := getattr(os.path, name)):
            return bool(await pool.call(standard, (path,), {}))
        try:
            status = await (lstat if name == "islink" else stat)(path, executor=executor)
        except OSError, ValueError:
            return False
        return test_mode(status.st_mode)

    test_path.__name__ = test_path.__qualname__ = name
    test_path.__doc__ = (
        f"Return `os.path.{name}(path)`, using the pool `executor`. Cancelling discards the result."
    )
    return cast(PathFunction[[Any], bool], test_path)


exists = _make_test("exists", lambda mode: True)
isdir = _make_test("isdir", S_ISDIR)
isfile = _make_test("isfile", S_ISREG)
islink = _make_test("islink", S_ISLNK)


async def getsize(filename: AnyPath | int, *, executor: Executor | None = None) -> int:
    """Return the `st_size` of `stat(filename, executor=executor)`, in bytes, or raise its error."""
    if is_replaced(os.path.getsize):
        return await get_pool(executor, "files").call(os.path.getsize, (filename,), {})
    return (await stat(filename, executor=executor)).st_size


async def getmtime(filename: AnyPath | int, *, executor: Executor | None = None) -> float:
    """Return the `st_mtime` of `stat(filename, executor=executor)`, or raise its error."""
    if is_replaced(os.path.getmtime):
        return await get_pool(executor, "files").call(os.path.getmtime, (filename,), {})
    return (await stat(filename, executor=executor)).st_mtime


async def realpath[AnyStr: (bytes, str)](
    path: AnyStr | os.PathLike[AnyStr], *, strict: bool = False, executor: Executor | None = None
) -> AnyStr:
    """Return the canonical path, as `os.path.realpath` does. Cancelling discards the result.

    Args:
        path: The path whose symbolic links are resolved.
        strict: Whether every component of `path` must exist.
        executor: The pool to use. None selects the shared file pool.

    Raises:
        OSError: `strict` is true, and `path` cannot be resolved.
    """
    resolve: Callable[..., AnyStr] = os.path.realpath
    return await get_pool(executor, "files").call(resolve, (path,), {"strict": strict})


@overload
async def listdir(
    path: str | os.PathLike[str] | int | None = None, *, executor: Executor | None = None
) -> list[str]: ...
@overload
async def listdir(
    path: bytes | os.PathLike[bytes], *, executor: Executor | None = None
) -> list[bytes]: ...
async def listdir(path: Any = None, *, executor: Executor | None = None) -> list[Any]:
    """Return the names in a directory, as `os.listdir` does. Cancelling discards the result.

    Args:
        path: The directory's path or descriptor. None selects the current directory.
        executor: The pool to use. None selects the shared file pool.

    Raises:
        OSError: The directory cannot be read.
    """
    return await get_pool(executor, "files").call(os.listdir, (path,), {})


class Entries(list[os.DirEntry[Any]]):
    """A directory's entries. The list is a context manager, like the iterator of `os.scandir`."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        """Do nothing, because the directory is already closed."""


def _list_entries(path: Any) -> Entries:
    with os.scandir(path) as entries:
        listed = Entries(entries)
    for entry in listed:
        # Cache `is_dir`, which needs a system call for a symlink and on some file systems.
        with contextlib.suppress(OSError):
            entry.is_dir()
    return listed


_list_entries.__qualname__ = "scandir"


async def scandir(
    path: AnyPath | int | None = None, *, executor: Executor | None = None
) -> Entries:
    """Return a directory's `os.DirEntry` objects, as a list that is also a context manager.

    An entry's `stat()` blocks, so use `fs.stat(entry)`. Cancelling discards the result.

    Args:
        path: The directory's path or descriptor. None selects the current directory.
        executor: The pool to use. None selects the shared file pool.

    Raises:
        OSError: The directory cannot be read.
    """
    return await get_pool(executor, "files").call(_list_entries, (path,), {})


async def walk[AnyStr: (bytes, str)](
    top: AnyStr | os.PathLike[AnyStr],
    topdown: bool = True,
    onerror: Callable[[OSError], object] | None = None,
    followlinks: bool = False,
    *,
    executor: Executor | None = None,
) -> AsyncIterator[tuple[AnyStr, list[AnyStr], list[AnyStr]]]:
    """Yield `(directory, subdirectory_names, file_names)` for each directory, as `os.walk` does.

    Cancelling ends the iteration.

    Args:
        top: The root of the tree.
        topdown: Whether to yield a directory before its subdirectories. If so, removing a name
            from `subdirectory_names` skips that subdirectory.
        onerror: Called on the loop's thread with each `OSError`. None ignores those errors.
        followlinks: Whether to enter symbolic links to directories.
        executor: The pool to use. None selects the shared file pool.
    """
    pool = get_pool(executor, "files")
    errors: list[OSError] = []
    iterator = os.walk(top, topdown, errors.append if onerror else None, followlinks)

    def read_next_directory() -> tuple[AnyStr, list[AnyStr], list[AnyStr]] | None:
        return next(iterator, None)

    read_next_directory.__qualname__ = "walk"
    while True:
        item = await pool.call(read_next_directory, (), {})
        while errors and onerror is not None:
            onerror(errors.pop(0))
        if item is None:
            return
        yield item
