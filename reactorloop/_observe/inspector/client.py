"""Finds the processes that the command names, and queries their inspectors."""

import contextlib
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from ..._cpython.unwinder import UnwindError, find_descendants
from . import GREETING, directory
from .directory import InspectorError
from .external import LIMITATIONS_NOTE, add_profile, read_snapshot, sample_stacks
from .snapshot import Data

_RESPONSE_TIMEOUT_SECONDS = 30  # added to the timeout once the greeting has arrived


class Target(NamedTuple):
    pid: int
    socket_path: str | None
    is_required: bool = True  # If False, the process is shown only if it runs a loop.


def find_targets(pids: list[int]) -> list[Target]:
    """Return `pids` and their descendants or, if `pids` is empty, every running inspector."""
    sockets = []
    with contextlib.suppress(*((InspectorError, OSError) if pids else ())):
        sockets = directory.scan_sockets(directory.ensure_directory())
    targets = [Target(*entry) for entry in sockets if not pids and directory.is_listening(entry[1])]
    for pid in pids:
        tree_pids = {pid, *find_descendants(pid)}
        inspectors = [Target(*entry) for entry in sockets if entry[0] in tree_pids]
        targets += inspectors
        for other_pid in sorted(tree_pids - {target.pid for target in inspectors}):
            targets.append(Target(other_pid, None, other_pid == pid and not inspectors))
    if not targets:
        raise InspectorError("found no inspector for this user and TMPDIR; give a PID")
    return list(dict.fromkeys(targets))


def query_inspector(target: Target, request: str, timeout_seconds: float) -> list[Any]:
    """Return the results of `request`, or raise InspectorError."""
    results = []
    try:
        if target.socket_path is None:
            raise FileNotFoundError
        with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as lines:
            connection.settimeout(timeout_seconds)
            connection.connect(target.socket_path)
            with contextlib.suppress(BrokenPipeError):  # The server has already sent its error.
                connection.sendall(f"{request}\n".encode())
            while (result := json.loads(lines.readline())) is not None:
                if isinstance(result, dict) and "error" in result:
                    raise InspectorError(f"the inspector failed: {result['error']}")
                results.append(result)
                connection.settimeout(timeout_seconds + _RESPONSE_TIMEOUT_SECONDS)
    except FileNotFoundError, ConnectionRefusedError:
        requirements = "reactorloop's loop, REACTORLOOP_INSPECT=1, this user and TMPDIR"
        raise InspectorError(f"no inspector (needs {requirements})") from None
    except TimeoutError, BlockingIOError:
        causes = "the GIL is held, or the process is stopped"
        raise InspectorError(f"no response in {timeout_seconds:g} s: {causes}") from None
    except OSError, ValueError:
        raise InspectorError("the inspector closed the connection") from None
    if results[:1] != [GREETING]:
        details = f"expected the greeting {[GREETING]}, got {results[:1]}"
        raise InspectorError(f"the inspector is from another version of reactorloop: {details}")
    return results[1:]


def _read_process(target: Target, request: str, timeout_seconds: float) -> Data:
    try:
        return dict(query_inspector(target, request, timeout_seconds)[0])
    except InspectorError as inspector_error:
        try:
            return read_snapshot(target.pid) | {"note": f"{inspector_error}. {LIMITATIONS_NOTE}"}
        except UnwindError as error:
            return {"pid": target.pid, "error": f"{inspector_error}, and {error}"}


def read_processes(pids: list[int], timeout: float, interval: float = 0) -> list[Data]:
    """Return a snapshot of each process. A nonzero `interval` adds a profile of that duration."""
    targets, request = find_targets(pids), f"top {interval:f}" if interval else "dump"
    with ThreadPoolExecutor(2 * len(targets)) as executor:
        snapshots = executor.map(lambda target: _read_process(target, request, timeout), targets)
        if interval:
            profiles = executor.map(lambda target: sample_stacks(target.pid, interval), targets)
            snapshots = map(add_profile, snapshots, profiles, strict=True)
        pairs = zip(targets, snapshots, strict=True)
        return [data for target, data in pairs if target.is_required or data.get("loops")]
