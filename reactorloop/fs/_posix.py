"""The POSIX implementation of the calls that `_system.py` selects."""

import asyncio
import collections
import contextlib
import errno
import fcntl
import os
import stat
import sys
from os import pread, pwrite

from .._core import read_nowait, wait_for_stream, write_nowait

__all__ = ["pread", "pwrite", "read_nowait", "write_nowait"]

_MAX_SYMLINKS = 40
_ACL = "system.posix_acl_access"
# These attributes are valid only for the old contents, and a write in place also removes them.
_CONTENT_ATTRIBUTES = {"security.capability", "security.ima", "security.evm"}


def is_readable(fd: int) -> bool:
    return wait_for_stream(fd, False, 0)


async def watch_descriptor(fd: int, writing: bool, wakeup: asyncio.Event, shared: bool) -> None:
    """Wait until `fd` is ready or `wakeup` is set."""
    loop = asyncio.get_running_loop()
    with contextlib.ExitStack() as stack:
        if shared:  # A loop has one callback per descriptor, and other code may be watching `fd`.
            stack.callback(os.close, fd := os.dup(fd))
        (loop.add_writer if writing else loop.add_reader)(fd, wakeup.set)
        stack.callback(loop.remove_writer if writing else loop.remove_reader, fd)
        await wakeup.wait()


class WriteQueue(collections.deque[bytearray]):
    def is_writable(self, fd: int) -> bool:
        return wait_for_stream(fd, True, 0)

    def send(self, fd: int, timeout_ms: int = 0) -> bool:
        """Write as much as `fd` accepts, and return whether it accepted any data."""
        has_written = False
        if timeout_ms:
            wait_for_stream(fd, True, timeout_ms)
        try:
            while self and (written_bytes := write_nowait(fd, self[0])) is not None:
                has_written = True
                del self[0][:written_bytes]
                if not self[0]:
                    self.popleft()
        except OSError:
            self.clear()  # The exception reports the loss.
            raise
        return has_written


def resolve_target(path: str | bytes) -> tuple[int | None, str]:
    """Return the directory descriptor and the name of the file that `open(path, "w")` writes."""
    target = os.fsdecode(path)
    for _ in range(_MAX_SYMLINKS):  # Unlike `realpath`, this lets the kernel resolve directories.
        if not os.path.islink(target):
            break
        target = os.path.join(os.path.dirname(target), os.readlink(target))
    directory, name = os.path.split(target)
    if not name:
        os.close(os.open(target, os.O_WRONLY | os.O_CREAT))  # raises the error of `open`
    flags = getattr(os, "O_PATH", getattr(os, "O_SEARCH", os.O_RDONLY)) | os.O_DIRECTORY
    return os.open(directory or ".", flags), name


def _read_extended_attributes(fd: int) -> dict[str, bytes]:
    try:
        names = os.listxattr(fd) if hasattr(os, "listxattr") else []
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        names = []
    return {name: os.getxattr(fd, name) for name in names if name not in _CONTENT_ATTRIBUTES}


class Access:
    """The owner, mode and extended attributes of a file that the process may write."""

    def __init__(self, path: str | bytes, dir_fd: int | None) -> None:
        fd = os.open(path, os.O_WRONLY | os.O_NONBLOCK, dir_fd=dir_fd)
        try:
            self._status, self._attributes = os.fstat(fd), _read_extended_attributes(fd)
            self._readable = os.access(path, os.R_OK, dir_fd=dir_fd, effective_ids=True)
        finally:
            os.close(fd)

    def apply_to(self, fd: int, name: str) -> None:
        """Copy the permissions to a new file. No intermediate step grants wider access."""
        # Only root may change the owner, but any user may set a group that they belong to.
        for owner, group in (-1, self._status.st_gid), (self._status.st_uid, -1):
            with contextlib.suppress(OSError):
                os.chown(fd, owner, group)
        new_status, mode = os.fstat(fd), stat.S_IMODE(self._status.st_mode)
        owner_differs, group_differs = (
            new_status.st_uid != self._status.st_uid,
            new_status.st_gid != self._status.st_gid,
        )
        group_affects_access = _ACL in self._attributes or (mode >> 3) & 0o7 != mode & 0o7
        if (group_differs and group_affects_access) or (owner_differs and not self._readable):
            raise OSError(errno.EPERM, "Cannot keep the file's owner and group")
        if owner_differs or group_differs:
            mode &= ~(stat.S_ISUID | stat.S_ISGID)
        inherited_attributes = _read_extended_attributes(fd)
        if _ACL in inherited_attributes and _ACL not in self._attributes:
            os.removexattr(fd, _ACL)
        for key in sorted(self._attributes, key=_ACL.__eq__):  # The ACL may forbid later changes.
            if inherited_attributes.get(key) != self._attributes[key]:
                os.setxattr(fd, key, self._attributes[key])
        os.chmod(fd, mode)


def create_file(name: str, flags: int, access: Access | None, dir_fd: int | None) -> int:
    return os.open(name, flags | os.O_EXCL, 0o200 if access else 0o666, dir_fd=dir_fd)


def sync_file(fd: int) -> None:
    if sys.platform == "darwin":  # where fsync() leaves the data in the drive's cache
        try:
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            # Only some file systems support F_FULLFSYNC. Any other error may mean lost data.
            if error.errno not in (errno.ENOTSUP, errno.ENOTTY, errno.EINVAL, errno.ENODEV):
                raise
    os.fsync(fd)


def sync_directory(dir_fd: int | None) -> None:
    try:
        fd = os.open(".", os.O_RDONLY | os.O_DIRECTORY, dir_fd=dir_fd)
    except PermissionError:
        return  # The directory is writable but not readable. The rename is still atomic.
    try:
        sync_file(fd)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some file systems cannot sync a directory.
            raise
    finally:
        os.close(fd)
