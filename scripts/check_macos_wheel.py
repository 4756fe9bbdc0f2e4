"""Checks a macOS wheel statically. Requires llvm-objdump and llvm-nm.

python scripts/check_macos_wheel.py WHEEL PYTHON_PREFIX
"""

import re
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path


def capture_output(*command: object) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def get_exports(binary: Path | str) -> set[str]:
    table = capture_output("llvm-objdump", "--macho", "--exports-trie", binary)
    return set(re.findall(r"^0x\w+\s+(\S+)", table, re.MULTILINE))


def generate_checks(
    wheel: Path, prefix: Path, directory: str
) -> Iterator[tuple[str, object, object]]:
    """Yield the description, actual value and expected value of each check."""
    abi, major, minor, processor = re.findall(r"-cp(\w+)-macosx_(\d+)_(\d+)_(\w+)", wheel.name)[0]
    with zipfile.ZipFile(wheel) as archive:
        module = archive.extract(f"reactorloop/_core.cpython-{abi}-darwin.so", directory)
        has_license = any(name.endswith("licenses/libuv/LICENSE") for name in archive.namelist())
    yield "libuv's licence", has_license, True

    headers = capture_output("llvm-objdump", "--macho", "--private-headers", module)
    yield "processor", re.findall(r"MH_MAGIC_64\s+(\w+)", headers), [processor.upper()]
    yield "minimum macOS version", re.findall(r"minos (\S+)", headers), [f"{major}.{minor}"]
    libraries = re.findall(r"cmd LC_(?!ID_)\w*(?:DYLIB|RPATH)\s+cmdsize \d+\s+\w+ (\S+)", headers)
    yield "libraries", libraries, ["/usr/lib/libSystem.B.dylib"]
    if processor == "arm64":  # macOS on arm64 loads only signed code.
        yield "signature", "LC_CODE_SIGNATURE" in headers, True

    yield "exports", get_exports(module) - {"__mh_dylib_header", "___dso_handle"}, {"_PyInit__core"}
    undefined = capture_output("llvm-nm", "-m", "--undefined-only", module).splitlines()
    imported_symbols = {
        line.split("external ")[1].split()[0] for line in undefined if "libSystem" not in line
    }
    python = prefix / "bin" / f"python3.{abi[1:]}"
    yield "symbols that neither macOS nor Python has", imported_symbols - get_exports(python), set()


def main(wheel: Path, prefix: Path) -> int:
    with tempfile.TemporaryDirectory() as directory:
        checks = list(generate_checks(wheel, prefix, directory))
    mismatches = [
        (name, actual, expected) for name, actual, expected in checks if actual != expected
    ]
    for name, actual, expected in mismatches:
        print(f"{wheel.name}: {name}: got {actual}, expected {expected}", file=sys.stderr)
    return int(bool(mismatches))


if __name__ == "__main__":
    sys.exit(main(*map(Path, sys.argv[1:])) if len(sys.argv) == 3 else __doc__)
