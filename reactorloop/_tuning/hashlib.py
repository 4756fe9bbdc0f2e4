"""The `hashlib` option: `hashlib.pbkdf2_hmac` runs on the SHA-2 kernels of `src/hashing`."""

import functools
from collections.abc import Callable
from types import ModuleType

from .. import _core
from .._cpython.libcrypto import load_libcrypto


def patch(module: ModuleType) -> Callable[[], None] | None:
    """Replace the C function behind `pbkdf2_hmac`, which reaches existing references to it too.

    Args:
        module: The imported `hashlib`.

    Returns:
        A function that undoes the patch, and lets calls in progress finish. None, with nothing
        changed, if libcrypto is missing or uses a FIPS or other non-default provider.
    """
    # A tool may have wrapped `hashlib.pbkdf2_hmac`. Its wrapper still calls this function.
    function = getattr(getattr(module, "_hashlib", None), "pbkdf2_hmac", None)
    if not load_libcrypto() or _core.fetch_algorithm("sha256") is None:
        return None
    if not _core.patch_pbkdf2(function, _core.usable_cores()):
        return None
    return functools.partial(_core.unpatch_pbkdf2, function)
