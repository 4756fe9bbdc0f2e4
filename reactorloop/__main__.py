"""python -m reactorloop: runs an unmodified asyncio program on the loop."""

import argparse
import importlib.util
import os
import runpy
import sys

from ._launcher.process import begin_launch

_COMMAND_ARGUMENTS = "dump", "top", "trace", "--version"


def _module_exists(name: str) -> bool:
    try:
        return importlib.util.find_spec(name.partition(".")[0]) is not None
    except ValueError:
        return False


def main() -> None:
    if len(sys.argv) > 1 and sys.argv[1] in _COMMAND_ARGUMENTS and not os.path.exists(sys.argv[1]):
        from ._observe.inspector import command

        sys.exit(command.main())
    parser = argparse.ArgumentParser(
        prog="python -m reactorloop",
        usage="%(prog)s [--trace FILE] (script.py | -m module) [arguments ...]",
        description="Run an asyncio program, and its child interpreters, on reactorloop.",
        epilog="Given dump, top, trace or --version, this runs the `reactorloop` command.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--trace",
        metavar="FILE",
        help="save a trace to FILE (.json or .svg); each child process adds its PID",
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="the program is a module")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="the program and its arguments")
    options = parser.parse_args()
    if not options.program:
        parser.error("expected a script, or -m and a module")
    program = options.program[0]
    if options.is_module and not _module_exists(program):
        parser.error(f"no such module: {program!r}")
    if not options.is_module and not os.path.exists(program):
        parser.error(f"no such file: {program!r}")
    try:
        begin_launch(options.trace)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    sys.argv[:] = options.program
    if options.is_module:
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        if not sys.flags.safe_path:
            sys.path[0] = os.path.dirname(os.path.realpath(program))
        runpy.run_path(program, run_name="__main__")


if __name__ == "__main__":
    main()
