"""Checks that the installed build uses each Linux fast path that the running kernel supports.

    python -P tests/platforms/check_fast_paths.py [--strict]

With --strict, a feature that the kernel lacks is also a failure. The wheel builds run this script,
so it needs only the standard library.
"""

import argparse
import asyncio
import ctypes
import os
import re
import struct
import sys
import threading
from pathlib import Path

import reactorloop
from reactorloop import _core, fs
from reactorloop._pool import defaults

SYS_PIDFD_OPEN, SYS_OPENAT2 = 434, 437
AT_FDCWD, RESOLVE_CACHED = -100, 0x20
MIN_CACHED_READ_KERNEL = 6, 8  # the first version with unique mount IDs
CACHED_READ_FILE_SYSTEMS = "btrfs", "ext4", "f2fs", "xfs"
# A container's root is overlayfs, which has no cached reads, but /etc/hosts is on the host's disk.
CANDIDATE_PATHS = __file__, "/etc/hosts"


def probe_system_call(number, *arguments):
    """Return whether system call `number` returns a descriptor, and close that descriptor."""
    converted = [ctypes.c_long(value) if isinstance(value, int) else value for value in arguments]
    fd = ctypes.CDLL(None).syscall(ctypes.c_long(number), *converted)
    if fd >= 0:
        os.close(fd)
    return fd >= 0


def get_file_system_type(path):
    with open(path, "rb") as file:
        fd_info = Path(f"/proc/self/fdinfo/{file.fileno()}").read_text()
    mount_id = re.search(r"mnt_id:\s+(\d+)", fd_info)[1]
    mounts = Path("/proc/self/mountinfo").read_text(errors="replace")
    match = re.search(rf"^{mount_id} .*? - (\S+)", mounts, re.MULTILINE)
    return match[1] if match else None


def supports_cached_read(path):
    kernel_version = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    open_how = struct.pack("3Q", os.O_RDONLY, 0, RESOLVE_CACHED)
    return (
        kernel_version >= MIN_CACHED_READ_KERNEL
        and get_file_system_type(path) in CACHED_READ_FILE_SYSTEMS
        and probe_system_call(SYS_OPENAT2, AT_FDCWD, os.fsencode(path), open_how, len(open_how))
    )


async def check_cached_reads():
    """Return whether a cached file is read without a worker, or None if that is unsupported."""
    path = next(filter(supports_cached_read, CANDIDATE_PATHS), None)
    if path is None:
        return None
    expected = await fs.read_bytes(path)  # The first read uses a worker, which probes the mount.
    result = _core.read_file(defaults.get_shared_pool("files"), path, True)
    if not isinstance(result, bytes):
        await result
        return False
    return result == expected == Path(path).read_bytes()


async def check_pidfd():
    """Return whether a child is watched without a thread, or None if the kernel has no pidfd."""
    if not probe_system_call(SYS_PIDFD_OPEN, os.getpid(), 0):
        return None
    initial_threads = set(threading.enumerate())
    child = await asyncio.create_subprocess_exec(
        sys.executable, "-ISc", "input()", stdin=asyncio.subprocess.PIPE
    )
    new_threads = set(threading.enumerate()) - initial_threads
    await child.communicate(b"\n")
    return not new_threads


async def run_checks():
    return {
        "epoll": "epoll" in _core.BACKENDS,
        "pidfd": await check_pidfd(),
        "cached reads": await check_cached_reads(),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--strict", action="store_true", help="fail if the kernel lacks a feature")
    is_strict = parser.parse_args().strict
    results = reactorloop.run(run_checks())
    descriptions = {True: "used", False: "NOT USED", None: "unsupported on this system"}
    for feature, result in results.items():
        print(f"{feature}: {descriptions[result]}")
    return int(False in results.values() or (is_strict and None in results.values()))


if __name__ == "__main__":
    sys.exit(main())
