"""Replaces a file, on a worker, so that a crash leaves either the old or the new contents."""

import contextlib
import errno
import logging
import os
import stat
from collections.abc import Callable

from .._pool.cancellation import StopToken
from ._system import WINDOWS, system


def _read_access(path: str | bytes, dir_fd: int | None = None) -> system.Access | None:
    """Return the permissions of `path`, or None if it is missing. Raise if it is not writable."""
    try:
        status = os.stat(path, dir_fd=dir_fd)
    except FileNotFoundError:
        if not os.path.basename(path):
            raise
        return None
    if stat.S_ISDIR(status.st_mode):
        error_code = errno.EACCES if WINDOWS else errno.EISDIR
        raise OSError(error_code, os.strerror(error_code), path)
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "Only a regular file can be written atomically", path)
    return system.Access(path, dir_fd)


class Replacement:
    """A temporary file in its target's directory. The caller ends with `discard`."""

    _temporary_name: str | None = None
    _dir_fd: int | None = None  # None on Windows, where the names are absolute

    def open(self, path: str | bytes, flags: int) -> int:
        """Create the temporary file and return its descriptor, which the caller owns."""
        self._path, self._pid = path, os.getpid()
        try:
            self._dir_fd, self._target_name = system.resolve_target(path)
            self._access = _read_access(path)
            # A link in /proc can refer to a deleted file, which no rename can replace.
            if self._access and not _read_access(self._target_name, self._dir_fd):
                raise OSError(errno.EINVAL, "Only a file with a name can be written atomically")
            unique_name = f".{os.urandom(8).hex()}.tmp"
            temporary_name = os.path.join(os.path.dirname(self._target_name), unique_name)
            self._fd = system.create_file(temporary_name, flags, self._access, self._dir_fd)
        except OSError as error:  # Match the error of `open`, which has no `winerror`.
            error_code, winerror = error.errno or 0, getattr(error, "winerror", None)
            raise OSError(
                error_code, os.strerror(error_code) if winerror else error.strerror, path
            ) from None
        self._temporary_name = temporary_name
        return self._fd

    def commit(self, stop: StopToken, close_file: Callable[[], object]) -> None:
        """Replace the target unless `stop` is requested. Nothing raises after the rename."""
        dir_fd = self._dir_fd
        if stop.requested or self._temporary_name is None:
            return
        try:
            # The permissions may have changed during a long write.
            if access := _read_access(self._target_name, dir_fd) or self._access:
                access.apply_to(self._fd, self._temporary_name)
            system.sync_file(self._fd)
            close_file()  # Windows may refuse to rename an open file.
            if stop.requested:
                return
            os.replace(
                self._temporary_name, self._target_name, src_dir_fd=dir_fd, dst_dir_fd=dir_fd
            )
        except OSError as error:
            winerror = [getattr(error, "winerror", None)] if WINDOWS else []
            raise OSError(error.errno, error.strerror, self._path, *winerror) from None
        self._temporary_name, stop.committed = None, True
        try:
            system.sync_directory(dir_fd)
        except OSError as error:
            message = (
                "%r was replaced, but a crash may restore it: syncing its directory failed: %s"
            )
            logging.getLogger("reactorloop").warning(message, self._path, error)

    def discard(self) -> None:
        temporary_name, dir_fd = self._temporary_name, self._dir_fd
        self._temporary_name = self._dir_fd = None
        # A forked child must not delete the parent's temporary file.
        if temporary_name is not None and self._pid == os.getpid():
            with contextlib.suppress(OSError):
                os.unlink(temporary_name, dir_fd=dir_fd)
        if dir_fd is not None:
            os.close(dir_fd)

    def __del__(self) -> None:
        self.discard()  # No caller receives the file if its loop closes during `open`.
