"""Locates a libcrypto for the native hashing code.

This module does not import `hashlib`, because tuning calls it while `hashlib` is being imported.
"""

import os
import sys
from collections.abc import Iterator

from .. import _core

_MAJOR_VERSIONS = 3, 4


def _iterate_candidate_paths() -> Iterator[str | None]:
    """Yield library paths, the interpreter's copy first. None stands for the executable."""
    if sys.platform == "win32":
        # These are the python.org and conda layouts. Windows would search the current directory
        # for a bare file name.
        for pattern in (r"DLLs\libcrypto-{}.dll", r"Library\bin\libcrypto-{}-x64.dll"):
            for version in _MAJOR_VERSIONS:
                yield os.path.join(sys.base_prefix, pattern.format(version))
    else:
        # dlsym() on `_hashlib`, or on an executable that has it built in, also searches the
        # libraries that it links.
        yield getattr(sys.modules.get("_hashlib"), "__file__", None)
        # macOS has no system OpenSSL, and its dlopen() would search the current directory.
        if sys.platform != "darwin":
            for version in _MAJOR_VERSIONS:
                yield f"libcrypto.so.{version}"


def load_libcrypto() -> bool:
    """Load libcrypto, and return whether it may be used. Import `hashlib` first."""
    extension = sys.modules.get("_hashlib")
    if extension is not None and extension.get_fips_mode():
        return False  # Another copy of libcrypto would not be in FIPS mode.
    return any(map(_core.load_libcrypto, _iterate_candidate_paths()))
