"""Builds the extension, natively or by cross-compiling.

Every C file under src/ is compiled, except that *_windows.c is only for Windows and *_posix.c is
only for other systems. The build reads these environment variables, besides CC and its flags:

    REACTORLOOP_LIBUV            a directory from scripts/build-libuv, to link statically;
                                 if unset, pkg-config finds the system's libuv
    REACTORLOOP_TARGET           the platform tag to cross-compile for, such as win_amd64
    REACTORLOOP_TARGET_PYTHON    the prefix of the target's Python, when cross-compiling
    REACTORLOOP_POSIX=1          use the POSIX fallback of every Linux-only call
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

MIN_LIBUV_VERSION = "1.44"
INSTALL_COMMANDS = {
    "apt-get": "sudo apt-get install build-essential pkg-config python3-dev libuv1-dev",
    "dnf": "sudo dnf install gcc pkgconf python3-devel libuv-devel",
    "apk": "apk add build-base pkgconf python3-dev libuv-dev linux-headers",
    "pacman": "sudo pacman -S base-devel libuv",
    "brew": "brew install pkgconf libuv",
    "pkg": "pkg install pkgconf libuv",
}
WARNINGS = ["-Wall", "-Wextra"]
# libuv's dependencies on Windows. It needs synchronization from version 1.53.
WINDOWS_LIBRARIES = (
    "ws2_32 psapi user32 advapi32 iphlpapi userenv dbghelp ole32 shell32 synchronization".split()
)

LIBUV_PREFIX = os.environ.get("REACTORLOOP_LIBUV")
TARGET = os.environ.get("REACTORLOOP_TARGET")
PLATFORM = TARGET or sysconfig.get_platform()
WINDOWS, MACOS = PLATFORM.startswith("win"), PLATFORM.startswith("macosx")


def split_variables(*variables: str) -> list[str]:
    return [argument for name in variables for argument in shlex.split(os.environ.get(name, ""))]


class TargetPython:
    """The cross-compilation target's Python. It cannot run here, so its files are inspected."""

    def __init__(self) -> None:
        self.prefix = Path(os.environ.get("REACTORLOOP_TARGET_PYTHON", ""))
        header = next(self.prefix.glob("include/**/patchlevel.h"), None)
        if header is None or not LIBUV_PREFIX or not split_variables("CC"):
            sys.exit(
                f"REACTORLOOP_TARGET={TARGET} requires CC, REACTORLOOP_LIBUV, and a Python "
                f"with headers in REACTORLOOP_TARGET_PYTHON (got {str(self.prefix)!r})."
            )
        self.headers = header.parent
        self.version = "3" + re.findall(r"define PY_MINOR_VERSION\s+(\d+)", header.read_text())[0]
        # On Windows, python3t.lib proves nothing: from 3.15, a Python with the GIL has it too.
        import_library = self.prefix / "libs" / f"python{self.version}t.lib"
        self.free_threaded = self.headers.name.endswith("t") or import_library.exists()
        self.abi = f"{self.version}t" if self.free_threaded else self.version

    def get_extension_suffix(self) -> str:
        if WINDOWS:
            return f".cp{self.abi}-{PLATFORM}.pyd"
        if MACOS:
            return f".cpython-{self.abi}-darwin.so"
        return ".so"  # Every POSIX Python accepts this suffix, whatever its platform tag.

    def get_compile_flags(self) -> list[str]:
        flags = ["-DNDEBUG", "-fwrapv", "-isystem", str(self.headers)]
        if not WINDOWS:
            return [*flags, "-fPIC"]
        # On Windows, pyconfig.h expects these macros on the command line.
        flags.append("-DMS_WIN64")
        if self.free_threaded:
            flags.append("-DPy_GIL_DISABLED=1")
        return flags

    def get_link_flags(self) -> list[str]:
        if WINDOWS:
            return ["-static", str(self.prefix / "libs" / f"python{self.abi}.lib")]
        return ["-Wl,-undefined,dynamic_lookup"] if MACOS else []


def run_pkg_config(*args: str) -> list[str] | None:
    """Return pkg-config's output for libuv as a list of arguments, or None if it fails."""
    result = subprocess.run(["pkg-config", *args, "libuv"], capture_output=True, text=True)
    return shlex.split(result.stdout) if result.returncode == 0 else None


def find_missing_prerequisites() -> list[str]:
    compiler = (split_variables("CC") or shlex.split(sysconfig.get_config_var("CC") or "cc"))[0]
    missing = [] if shutil.which(compiler) else [f"a C compiler ({compiler})"]
    if not TARGET and not Path(sysconfig.get_path("include"), "Python.h").exists():
        missing.append("Python's headers (Python.h)")
    if LIBUV_PREFIX:
        return missing
    if not shutil.which("pkg-config"):
        return [*missing, "pkg-config"]
    if run_pkg_config(f"--atleast-version={MIN_LIBUV_VERSION}") is None:
        missing.append(f"libuv {MIN_LIBUV_VERSION} or later, with its headers")
    return missing


def get_optimisation_flags(linker: list[str]) -> list[str]:
    """Return the optimisation flags for compiling and linking.

    Some Pythons default to -O2, which makes a callback 7% slower than -O3. Link-time optimisation
    gains as much again, but not every linker supports it.
    """
    if any(flag.startswith("-O") for flag in split_variables("CFLAGS", "CPPFLAGS")):
        return []
    if TARGET:
        return ["-O3"]
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "probe.c").write_text("int probe(void) { return 0; }\n")
        command = [
            *linker,
            "-flto=auto",
            "-fPIC",
            f"{directory}/probe.c",
            "-o",
            f"{directory}/probe.so",
        ]
        supports_lto = subprocess.run(command, capture_output=True).returncode == 0
    return ["-O3", "-flto=auto"] if supports_lto else ["-O3"]


def get_compile_flags() -> list[str]:
    flags = ["-std=gnu11", *WARNINGS]
    if os.environ.get("REACTORLOOP_POSIX") == "1":
        flags.append("-DRL_POSIX_ONLY=1")
    if not WINDOWS:
        flags.append("-fvisibility=hidden")
        if not MACOS:
            flags.append("-fno-plt")
    elif "gcc" in os.environ.get("CC", ""):
        # GCC spills AVX registers with aligned moves, but Windows' stack is unaligned (bug 54412).
        flags.append("-Wa,-muse-unaligned-vector-move")
    return flags + (
        ["-isystem", f"{LIBUV_PREFIX}/include"]
        if LIBUV_PREFIX
        else run_pkg_config("--cflags") or []
    )


def get_link_flags() -> list[str]:
    if not LIBUV_PREFIX:
        return run_pkg_config("--libs") or []
    system = WINDOWS_LIBRARIES if WINDOWS else ["pthread", "dl"]
    return [f"{LIBUV_PREFIX}/lib/libuv.a", *[f"-l{name}" for name in system]]


class BuildExtension(build_ext):
    """Checks prerequisites only when compiling, so that building an sdist needs none."""

    def get_ext_filename(self, fullname: str) -> str:
        if not TARGET:
            return super().get_ext_filename(fullname)
        return os.path.join(*fullname.split(".")) + TargetPython().get_extension_suffix()

    def build_extension(self, ext: Extension) -> None:
        if missing := find_missing_prerequisites():
            tool = next(filter(shutil.which, INSTALL_COMMANDS), "apt-get")
            sys.exit(
                f"reactorloop cannot be built without {' and '.join(missing)}.\n"
                f"Install with: {INSTALL_COMMANDS[tool]}"
            )
        optimisation = get_optimisation_flags(self.compiler.linker_so)
        ext.extra_compile_args += optimisation + get_compile_flags()
        ext.extra_link_args += optimisation + WARNINGS + get_link_flags()
        if TARGET:  # The host interpreter's flags and directories do not apply.
            python = TargetPython()
            self.compiler.include_dirs = self.compiler.library_dirs = []
            self.compiler.compiler_so = (
                split_variables("CC", "CFLAGS", "CPPFLAGS") + python.get_compile_flags()
            )
            linker = split_variables("LDSHARED") or [*split_variables("CC"), "-shared"]
            self.compiler.linker_so = linker + split_variables("LDFLAGS")
            ext.extra_link_args += python.get_link_flags()
        super().build_extension(ext)


class BuildWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        if not TARGET:
            return super().get_tag()
        python = TargetPython()
        return f"cp{python.version}", f"cp{python.abi}", TARGET

    def egg2dist(self, egginfo_path: str, distinfo_path: str) -> None:
        super().egg2dist(egginfo_path, distinfo_path)
        if LIBUV_PREFIX:
            shutil.copytree(
                Path(LIBUV_PREFIX, "licenses"), Path(distinfo_path, "licenses", "libuv")
            )


if sys.platform == "win32":
    sys.exit(
        "reactorloop cannot be built from source on Windows. Install its wheel, which is for "
        "64-bit x86: `make windows` builds that on Linux, as docs/installing.md says."
    )

excluded_suffix = "_posix.c" if WINDOWS else "_windows.c"
setup(
    cmdclass={"build_ext": BuildExtension, "bdist_wheel": BuildWheel},
    # Objects and extensions for different platforms need separate build directories.
    options={"build": {"build_base": f"build/{TARGET}-{TargetPython().abi}"}} if TARGET else {},
    ext_modules=[
        Extension(
            "reactorloop._core",
            sources=sorted(
                str(path)
                for path in Path("src").rglob("*.c")
                if not path.name.endswith(excluded_suffix)
            ),
            depends=["setup.py", *sorted(map(str, Path("src").rglob("*.h")))],
            include_dirs=["src"],
        )
    ],
)
