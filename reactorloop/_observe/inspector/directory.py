"""The private directory that has a socket for each of this user's inspectors."""

import contextlib
import os
import re
import socket
import stat

from ..._cpython.background import has_process_exited
from ..._cpython.system import WINDOWS, get_temporary_directory


class InspectorError(Exception):
    """The inspector is unavailable. The message gives the reason."""


def ensure_directory() -> str:
    """Create the directory if necessary, check that it is private, and return its path."""
    if WINDOWS:
        raise InspectorError("the inspector needs Unix sockets, which Windows lacks")
    path = os.path.join(get_temporary_directory(), f"reactorloop-{os.geteuid()}")
    with contextlib.suppress(FileExistsError):
        os.mkdir(path, 0o700)
    status = os.lstat(path)
    if not stat.S_ISDIR(status.st_mode):
        reason = "is not a directory"
    elif status.st_uid != os.geteuid():
        reason = f"is owned by another user (UID {status.st_uid})"
    elif status.st_mode & 0o077:
        reason = f"is accessible to other users (mode {stat.S_IMODE(status.st_mode):o})"
    else:
        return path
    raise InspectorError(f"{path!r} {reason}; remove it, or set TMPDIR to another directory")


def is_listening(path: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(path)
        except OSError as error:
            return not isinstance(error, ConnectionRefusedError | FileNotFoundError)
    return True


def scan_sockets(directory: str) -> list[tuple[int, str]]:
    """Remove the sockets of killed processes, and return the PID and path of each other socket."""
    sockets = []
    for name in os.listdir(directory):
        if match := re.fullmatch(r"([1-9]\d{0,8})(-\d+)?\.sock", name):
            pid, path = int(match[1]), os.path.join(directory, name)
            # A process in another container has an unknown PID, but its socket accepts connections.
            if not has_process_exited(pid) or is_listening(path):
                sockets.append((pid, path))
            else:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(path)
    return sorted(sockets)
