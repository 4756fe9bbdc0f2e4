"""Measures one row for one implementation in this process, and prints each sample as JSON.

To profile a row, run its worker alone: perf record -g python -m benchmarks.worker echo reactorloop
"""

import argparse
import asyncio
import contextlib
import importlib
import inspect
import json
import os
import resource
import socket
import sys
import tempfile
from collections.abc import Awaitable
from pathlib import Path

from . import implementations
from .measurement import Measurement, Sample, raise_mmap_threshold, read_memory_bytes
from .rows import ROWS, Row


async def run_with_idle_socket(workload: Awaitable[Sample]) -> Sample:
    """Await `workload` with a reader registered: a loop with no readers could skip its poll."""
    loop = asyncio.get_running_loop()
    idle_socket, peer_socket = socket.socketpair()
    with idle_socket, peer_socket:
        loop.add_reader(idle_socket.fileno(), idle_socket.recv, 1)
        try:
            return await workload
        finally:
            loop.remove_reader(idle_socket.fileno())


def run_workload(row: Row, measurement: Measurement) -> Sample:
    module_name, _, function_name = row.workload.partition(".")
    module = importlib.import_module(f"{__package__}.workloads.{module_name}")
    workload = getattr(module, function_name)
    if not inspect.iscoroutinefunction(workload):
        return workload(measurement, **row.arguments)
    with asyncio.Runner(loop_factory=measurement.loop_factory) as runner:
        sample = runner.run(run_with_idle_socket(workload(measurement, **row.arguments)))
    return sample | {"peak_memory": read_memory_bytes("VmHWM")}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add_option = parser.add_argument
    add_option("row", choices=ROWS, metavar="ROW")
    add_option("implementation", choices=implementations.NAMES, metavar="IMPLEMENTATION")
    add_option("--seconds", type=float, default=3.0, help="duration of the measurement")
    add_option("--quick", action="store_true", help="divide fixed work sizes by 10")
    add_option("--directory", type=Path, help="directory for files that workers share")
    add_option("--on-demand", action="store_true", help="read each round's duration from stdin")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    row, name = ROWS[options.row], options.implementation

    _, max_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_descriptors, max_descriptors))
    implementations.configure_environment(name)
    if name == implementations.DEFAULT:
        os.environ |= row.environment
    if row.metric != "memory":
        raise_mmap_threshold()

    with contextlib.ExitStack() as cleanup:
        directory = options.directory or Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        loop_factory = implementations.get_loop_factory(name)
        measurement = Measurement(name, loop_factory, 0, options.quick, directory, cleanup)
        for duration in sys.stdin if options.on_demand else [options.seconds]:
            measurement.duration_seconds = float(duration)
            with contextlib.redirect_stdout(sys.stderr):
                sample = run_workload(row, measurement)
            print(json.dumps(sample), flush=True)


if __name__ == "__main__":
    main()
