"""The Windows implementation of the calls that `fs/_system.py` selects."""

# mypy: disable-error-code="attr-defined"

import _winapi
import asyncio
import collections
import contextlib
import ctypes
import errno
import msvcrt
import os
import threading
import types
from collections.abc import Iterator
from ctypes import wintypes
from typing import Any

_OWNER, _GROUP, _DACL_SECURITY_INFORMATION = 1, 2, 4  # the parts of a security descriptor
_SHARE_ALL, _CREATE_NEW, _NORMAL = 7, 1, 0x80
_SECURITY_UNSUPPORTED_ERRORS = (1, 50)  # the errors of a file system without security descriptors
_BUFFER_TOO_SMALL = 122
_MIN_SEND_WAIT_MS = 10  # A write completes in this time if the pipe has capacity.
_MAX_WRITE_BYTES = 64 * 1024  # Progress is measured only when a write completes.
_POLL_SECONDS = 0.005


class _SecurityAttributes(ctypes.Structure):
    _fields_ = (
        ("size", wintypes.DWORD),
        ("descriptor", ctypes.c_char_p),
        ("inherit", wintypes.BOOL),
    )


def _load_function(library: str, name: str, result_type: type, *argument_types: type) -> Any:
    prototype = ctypes.WINFUNCTYPE(result_type, *argument_types, use_last_error=True)
    return prototype((name, ctypes.WinDLL(library)))


_NAME, _NUMBER, _POINTER = wintypes.LPCWSTR, wintypes.DWORD, wintypes.LPVOID
_create_file = _load_function(
    "kernel32", "CreateFileW", ctypes.c_ssize_t,
    _NAME, _NUMBER, _NUMBER, _POINTER, _NUMBER, _NUMBER, _POINTER,
)  # fmt: skip
_get_security = _load_function(
    "advapi32", "GetFileSecurityW", wintypes.BOOL, _NAME, _NUMBER, _POINTER, _NUMBER, _POINTER
)
_set_security = _load_function(
    "advapi32", "SetFileSecurityW", wintypes.BOOL, _NAME, _NUMBER, _POINTER
)


def _get_last_error(path: str | bytes) -> OSError:
    error_code = ctypes.get_last_error()
    return OSError(None, ctypes.FormatError(error_code), path, error_code)


read_nowait, write_nowait = os.read, os.write  # Windows has no non-blocking read or write.


def is_readable(fd: int) -> bool:
    """Return whether pipe `fd` has data. Return True for other streams, which cannot be polled."""
    try:
        return bool(_winapi.PeekNamedPipe(msvcrt.get_osfhandle(fd))[0])
    except OSError:
        return True


async def watch_descriptor(fd: int, writing: bool, wakeup: asyncio.Event, shared: bool) -> None:
    """Sleep until the next poll. No loop can watch a pipe that does not use overlapped I/O."""
    await asyncio.sleep(_POLL_SECONDS)


class WriteQueue(collections.deque[bytearray]):
    """Chunks for a pipe or a console, written by a daemon thread that exits when none are left.

    Windows cannot report whether a write would block, and a stalled reader must not occupy a
    worker. The thread has its own descriptor, so it can continue after the file is closed. A chunk
    is removed only once it is written, or its error is raised.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle = threading.Event()
        self._idle.set()
        self._error: OSError | None = None
        self._write_count = 0

    def is_writable(self, fd: int) -> bool:
        return self._idle.is_set()

    def send(self, fd: int, timeout_ms: int = 0) -> bool:
        """Start the thread, wait for it briefly, and return whether `fd` accepted any data."""
        initial_write_count = self._write_count
        with self._lock:
            if self and self._idle.is_set() and self._error is None:
                self._start_thread(os.dup(fd))
        self._idle.wait(max(timeout_ms, _MIN_SEND_WAIT_MS) / 1000)
        if self._idle.is_set() and self._error is not None:
            error, self._error = self._error, None
            self.clear()
            raise error
        return self._write_count != initial_write_count

    def _start_thread(self, fd: int) -> None:
        thread = threading.Thread(None, self._write_chunks, "reactorloop-write", [fd], daemon=True)
        try:
            thread.start()
        except RuntimeError as error:
            os.close(fd)
            self._error = OSError(errno.EAGAIN, f"Cannot start the stream's writer thread: {error}")
        else:
            self._idle.clear()  # The thread cannot set `_idle` until the caller releases `_lock`.

    def _write_chunks(self, fd: int) -> None:
        while True:
            chunk = self[0]
            try:
                del chunk[: os.write(fd, chunk[:_MAX_WRITE_BYTES])]
                self._write_count += 1
            except OSError as error:
                self._error = error
            with self._lock:
                if not chunk:
                    self.popleft()
                if self._error is not None or not self:
                    os.close(fd)
                    self._idle.set()
                    return


def _is_os_faked() -> bool:
    """Return whether pyfakefs is active, in which case no Win32 call may access a file."""
    return not isinstance(os, types.ModuleType)


@contextlib.contextmanager
def _seek_temporarily(fd: int, offset: int) -> Iterator[None]:
    """Seek to `offset`, and restore the position afterwards. A file's calls are serialized."""
    position = os.lseek(fd, 0, os.SEEK_CUR)
    os.lseek(fd, offset, os.SEEK_SET)
    try:
        yield
    finally:
        os.lseek(fd, position, os.SEEK_SET)


def pread(fd: int, size: int, offset: int) -> bytes:
    with _seek_temporarily(fd, offset):
        return os.read(fd, size)


def pwrite(fd: int, data: memoryview, offset: int) -> int:
    with _seek_temporarily(fd, offset):
        return os.write(fd, data)


def resolve_target(path: str | bytes) -> tuple[None, str]:
    """Return the extended-length form of `path`, because the temporary name may be longer."""
    absolute_path = os.fsdecode(
        os.path.realpath(path) if os.path.islink(path) else os.path.abspath(path)
    )
    if _is_os_faked() or absolute_path.startswith(("\\\\?\\", "\\\\.\\")):
        return None, absolute_path
    return None, "\\\\?\\UNC" + absolute_path[1:] if absolute_path.startswith(
        "\\\\"
    ) else "\\\\?\\" + absolute_path


def _read_security_descriptor(path: str | bytes, security_flags: int) -> bytes:
    if _is_os_faked():
        return b""
    size = wintypes.DWORD(1024)
    while True:
        buffer = ctypes.create_string_buffer(size.value)
        if _get_security(
            os.fsdecode(path), security_flags, buffer, len(buffer), ctypes.byref(size)
        ):
            return buffer.raw
        if ctypes.get_last_error() in _SECURITY_UNSUPPORTED_ERRORS:
            return b""
        if ctypes.get_last_error() != _BUFFER_TOO_SMALL:
            raise _get_last_error(path)


class Access:
    """The owner and the access control list of a file that the process may write."""

    def __init__(self, path: str | bytes, dir_fd: None = None) -> None:
        os.close(os.open(path, os.O_WRONLY))
        self.acl = _read_security_descriptor(path, _DACL_SECURITY_INFORMATION)
        self._owner = _read_security_descriptor(path, _OWNER | _GROUP)
        try:
            os.close(os.open(path, os.O_RDONLY))
        except PermissionError:
            self._readable = False
        else:
            self._readable = True

    def apply_to(self, fd: int, name: str) -> None:
        """Copy the permissions to a new file. Only an administrator may change the owner."""
        if self._owner != _read_security_descriptor(name, _OWNER | _GROUP):
            owner_copied = _set_security(name, _OWNER | _GROUP, self._owner)
            if not (owner_copied or self._readable):  # An owner can grant themselves any access.
                raise OSError(errno.EPERM, "Cannot keep the file's owner and group")
        acl_differs = self.acl != _read_security_descriptor(name, _DACL_SECURITY_INFORMATION)
        if acl_differs and not _set_security(name, _DACL_SECURITY_INFORMATION, self.acl):
            raise _get_last_error(name)


def create_file(name: str, flags: int, access: Access | None, dir_fd: None) -> int:
    """Create a file that can be renamed and deleted while it is open, unlike with `os.open`."""
    if _is_os_faked():
        return os.open(name, flags | os.O_EXCL)
    size = ctypes.sizeof(_SecurityAttributes)
    security = _SecurityAttributes(size, (access and access.acl) or None, False)
    rights = _winapi.GENERIC_WRITE | (_winapi.GENERIC_READ if flags & os.O_RDWR else 0)
    handle = _create_file(
        name, rights, _SHARE_ALL, ctypes.byref(security), _CREATE_NEW, _NORMAL, None
    )
    if handle == -1:
        raise _get_last_error(name)
    try:
        fd: int = msvcrt.open_osfhandle(handle, os.O_NOINHERIT)
    except BaseException:
        _winapi.CloseHandle(handle)
        os.unlink(name)
        raise
    return fd


def sync_file(fd: int) -> None:
    os.fsync(fd)


def sync_directory(dir_fd: None) -> None:
    """Do nothing: Windows cannot sync a directory, and NTFS journals the rename."""
