"""Hashing when libcrypto or `hashlib` is restricted, incomplete or missing."""

import _hashlib
import os
import re
import shutil
import ssl
import subprocess
import sys

import pytest
from loop_helpers import check_python_output

from reactorloop import hashing

DERIVE_KEY_SOURCE = """
import reactorloop
from reactorloop import hashing
arguments = "sha256", b"a long password", bytes(16), 1000
assert reactorloop.run(hashing.pbkdf2_hmac(*arguments)) == hashlib.pbkdf2_hmac(*arguments)
"""


def test_replaced_pbkdf2_receives_exactly_the_callers_calls():
    program = """
import hashlib
original, iteration_counts = hashlib.pbkdf2_hmac, []
def derive_strictly(name, password, salt, rounds, size=None):
    iteration_counts.append(rounds)
    if rounds < 1000:
        raise ValueError("too few rounds")
    return original(name, password, salt, rounds, size)
hashlib.pbkdf2_hmac = derive_strictly
"""
    rejected_call = """
try:
    reactorloop.run(hashing.pbkdf2_hmac("sha256", b"", b"", 5))
except ValueError as error:
    print(error, iteration_counts)
"""
    assert (
        check_python_output(program + DERIVE_KEY_SOURCE + rejected_call)
        == "too few rounds [1000, 1000, 5]\n"
    )


def test_import_succeeds_when_hashlib_lacks_algorithms():
    program = "import hashlib\ndel hashlib.md5, hashlib.blake2b, hashlib.scrypt\n"
    assert check_python_output(program + DERIVE_KEY_SOURCE + "print('derived')") == "derived\n"


def test_fips_mode_falls_back_to_hashlib(tmp_path):
    config_path = tmp_path / "openssl.cnf"
    config_path.write_text(
        "openssl_conf = top\n[top]\nalg_section = all\n[all]\ndefault_properties = fips=yes\n"
    )
    program = """
        import hashlib, reactorloop
        from reactorloop import _core, hashing
        digest = reactorloop.run(hashing.digest("blake2b", bytes(9000)))
        print(_core.fetch_algorithm("sha256"), digest == hashlib.blake2b(bytes(9000)).digest())
    """
    assert (
        check_python_output(program, environment={"OPENSSL_CONF": str(config_path)})
        == "None True\n"
    )


def test_the_libcrypto_that_hashlib_loads_is_found():
    is_statically_linked = False
    if sys.platform == "linux":
        with open("/proc/self/maps") as maps:
            is_statically_linked = "libcrypto" not in maps.read()
    if is_statically_linked or ssl.OPENSSL_VERSION_INFO < (3,) or not hasattr(_hashlib, "__file__"):
        pytest.skip("this Python does not use a shared libcrypto 3 or later")
    assert hashing._get_algorithm("sha256").native is not None


OVERRIDE_LIBRARY_SOURCE = """
import hashlib, sys
from importlib.machinery import ExtensionFileLoader as Loader
original = Loader.exec_module
def exec_module(loader, module):
    original(loader, module)
    if module.__name__ == "reactorloop._core":
        load = module.load_libcrypto
        module.load_libcrypto = lambda path: load(sys.argv[1])
Loader.exec_module = exec_module
"""
PRINT_IS_NATIVE_SOURCE = "print(reactorloop._core.fetch_algorithm('sha256') is not None)"


@pytest.mark.parametrize("contents", [None, b"not a library"])
def test_missing_libcrypto_falls_back_to_hashlib(tmp_path, contents):
    if contents:
        (tmp_path / "library").write_bytes(contents)
    assert (
        check_python_output(
            OVERRIDE_LIBRARY_SOURCE + DERIVE_KEY_SOURCE + PRINT_IS_NATIVE_SOURCE,
            arguments=[tmp_path / "library"],
        )
        == "False\n"
    )


@pytest.mark.skipif(not shutil.which("cc"), reason="cc is not installed")
@pytest.mark.parametrize(("version", "missing_function"), [(1, ""), (5, ""), (3, "HMAC_CTX_new")])
def test_unsupported_libcrypto_is_never_called(request, tmp_path, version, missing_function):
    header = (request.config.rootpath / "src/hashing/libcrypto.h").read_text()
    version_function, *functions = re.findall(r"^ +X\([^,]+, (\w+),", header, re.MULTILINE)
    source = f"unsigned {version_function}(void) {{ return {version}; }}\n"
    source += "".join(
        f"void {n}(void) {{ __builtin_trap(); }}\n" for n in functions if n != missing_function
    )
    compiler = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "library"]
    subprocess.run(compiler, input=source, text=True, check=True, env={"PATH": os.environ["PATH"]})
    assert (
        check_python_output(
            OVERRIDE_LIBRARY_SOURCE + DERIVE_KEY_SOURCE + PRINT_IS_NATIVE_SOURCE,
            arguments=[tmp_path / "library"],
        )
        == "False\n"
    )


def test_no_libcrypto_is_loaded_when_hashlib_is_in_fips_mode():
    program = "import _hashlib, hashlib\n_hashlib.get_fips_mode = lambda: 1\n"
    assert check_python_output(program + DERIVE_KEY_SOURCE + PRINT_IS_NATIVE_SOURCE) == "False\n"
