"""The `hashlib` option. The unpatched `hashlib.pbkdf2_hmac` is the oracle."""

import asyncio
import concurrent.futures
import hashlib
import random
import sys
import threading
import types
from hashlib import pbkdf2_hmac

import pytest
from loop_helpers import check_python_output

from reactorloop import Executor, _core, hashing
from reactorloop._tuning.hashlib import patch

if _core.fetch_algorithm("sha256") is None:
    pytest.skip("libcrypto is not available", allow_module_level=True)

KERNELS = list(_core.get_kernel_widths())
LOGIN = "sha256", b"password", b"salt", 1000
LOGIN_KEY = pbkdf2_hmac(*LOGIN)


def get_chain_count():
    return _core.get_pbkdf2_statistics()["chain_count"]


def capture_result(*args, **kwargs):
    try:
        return pbkdf2_hmac(*args, **kwargs)
    except Exception as error:
        return type(error), str(error)


def generate_calls(seed, count, iteration_counts):
    generator = random.Random(seed)
    return [
        (
            generator.choice(["sha256", "sha512", "SHA256", "sha256", "sha1"]),
            generator.randbytes(generator.choice([0, 1, 64, 65, 128, 129, 1024, 1025])),
            generator.randbytes(generator.choice([0, 16, 51, 52, 200])),
            generator.choice(iteration_counts),
            generator.choice([None, None, None, 1, 33, 64, 200, 513, 1100]),
        )
        for _ in range(count)
    ]


@pytest.fixture(autouse=True)
def unpatched_hashlib():
    """Start and end each test unpatched."""
    _core.unpatch_pbkdf2(pbkdf2_hmac)
    yield
    _core.unpatch_pbkdf2(pbkdf2_hmac)


def test_patch_reaches_an_earlier_reference_until_it_is_undone():
    for _ in range(2):
        initial_count = get_chain_count()
        undo = patch(hashlib)
        assert (pbkdf2_hmac(*LOGIN), get_chain_count()) == (LOGIN_KEY, initial_count + 1)
        assert hashlib.pbkdf2_hmac is pbkdf2_hmac
        undo()
        assert (pbkdf2_hmac(*LOGIN), get_chain_count()) == (LOGIN_KEY, initial_count + 1)


def test_patch_applies_beneath_another_tools_wrapper(monkeypatch):
    monkeypatch.setattr(hashlib, "pbkdf2_hmac", lambda *args: pbkdf2_hmac(*args).hex())
    initial_count = get_chain_count()
    patch(hashlib)
    assert (hashlib.pbkdf2_hmac(*LOGIN), get_chain_count()) == (LOGIN_KEY.hex(), initial_count + 1)


@pytest.mark.parametrize("function", [None, len, sorted, lambda: None])
def test_patch_refuses_an_unknown_function(function):
    assert (
        patch(types.SimpleNamespace(_hashlib=types.SimpleNamespace(pbkdf2_hmac=function))) is None
    )


@pytest.mark.parametrize("method", [None, "serial", *KERNELS])
@pytest.mark.parametrize("core_count", [1, 3])
def test_concurrent_keys_match_hashlib(method, core_count):
    calls = generate_calls(f"{method}{core_count}", 100, [1, 15, 16, 17, 512, 513, 514, 1500])
    expected = [pbkdf2_hmac(*call) for call in calls]
    assert _core.patch_pbkdf2(pbkdf2_hmac, core_count, method)
    with concurrent.futures.ThreadPoolExecutor(24) as executor:
        assert list(executor.map(lambda call: pbkdf2_hmac(*call), calls)) == expected


@pytest.mark.parametrize(
    ("args", "kwargs"),
    [
        ((), dict(zip(["hash_name", "password", "salt", "iterations"], LOGIN, strict=True))),
        (LOGIN, {"dklen": 5}),
        (LOGIN, {"salt": b"duplicate"}),
        (LOGIN, {"unknown": 1}),
        (LOGIN[:3], {"dklen": 5}),
        ((*LOGIN, None, None), {}),
        (("sha256", bytearray(b"a"), memoryview(b"b"), 100, True), {}),
        (("sha256", memoryview(b"abcd")[::2], b"", 100), {}),
        (("sha256", "text", b"", 100), {}),
        (("sha256", b"", None, 100), {}),
        *[((name, b"", b"", 100), {}) for name in ("unknown", "sha256\0", "\ud800", b"sha256")],
        *[(("sha256", b"", b"", count), {}) for count in (0, -1, 100.0, 2**31, 2**70, None)],
        *[((*LOGIN, dklen), {}) for dklen in (0, -1, "1", 2**31, 2**70)],
    ],
)
def test_results_and_error_messages_match_hashlib(args, kwargs):
    expected = capture_result(*args, **kwargs)
    assert patch(hashlib)
    assert capture_result(*args, **kwargs) == expected


def test_buffers_are_released():
    patch(hashlib)
    for password in bytearray(5), bytearray(5000):
        pbkdf2_hmac("sha256", password, password, 100)
        with pytest.raises(TypeError):
            pbkdf2_hmac("sha256", password, None, 100)
        password.clear()  # This raises BufferError while a buffer is exported.


async def test_call_works_on_the_loop_thread_and_on_a_worker(reactor):
    patch(hashlib)
    initial_count = get_chain_count()
    with Executor(1) as executor:
        keys = [
            pbkdf2_hmac(*LOGIN),
            await executor.run(pbkdf2_hmac, *LOGIN),
            await asyncio.to_thread(pbkdf2_hmac, *LOGIN),
            await hashing.pbkdf2_hmac(*LOGIN),
        ]
    assert (keys, get_chain_count()) == ([LOGIN_KEY] * 4, initial_count + 3)


def test_undoing_the_patch_lets_calls_in_progress_finish():
    call = "sha512", b"password", b"salt", 5000
    expected = pbkdf2_hmac(*call)
    stopped = threading.Event()

    def derive_until_stopped():
        keys = {pbkdf2_hmac(*call)}
        while not stopped.is_set():
            keys.add(pbkdf2_hmac(*call))
        return keys

    with concurrent.futures.ThreadPoolExecutor(12) as executor:
        futures = [executor.submit(derive_until_stopped) for _ in range(12)]
        try:
            final_count = get_chain_count() + 30
            while get_chain_count() < final_count:
                undo = patch(hashlib)
                stopped.wait(0.002)
                undo()
        finally:
            stopped.set()
    assert [future.result() for future in futures] == [{expected}] * 12


# Leaves 20 daemon threads in calls that outlast the program: one running, and the rest parked.
SATURATED_PROGRAM = f"""
import atexit, hashlib, os, threading, time, warnings
from reactorloop import _core, hashing

def check_login():
    print(hashlib.pbkdf2_hmac(*{LOGIN}) == {LOGIN_KEY}, flush=True)

assert _core.patch_pbkdf2(hashlib.pbkdf2_hmac, 1, next(iter(_core.get_kernel_widths())))
for _ in range(20):
    arguments = "sha256", b"a", b"b", 2**31 - 1
    threading.Thread(target=hashlib.pbkdf2_hmac, args=arguments, daemon=True).start()
while _core.get_pbkdf2_statistics()["chain_count"] < 20:
    time.sleep(0.001)
"""
requires_kernel = pytest.mark.skipif(not KERNELS, reason="this processor has no vector kernel")


@requires_kernel
@pytest.mark.daemon
def test_short_call_shares_lanes_with_long_calls_also_at_exit():
    program = """
initial_count = _core.get_pbkdf2_statistics()["shared_batch_count"]
check_login()
print(_core.get_pbkdf2_statistics()["shared_batch_count"] > initial_count)
atexit.register(check_login)
"""
    assert check_python_output(SATURATED_PROGRAM + program) == "True\n" * 3


@requires_kernel
@pytest.mark.daemon
@pytest.mark.posix("fork")
def test_forked_child_does_not_wait_for_the_parents_threads():
    program = """
import signal
warnings.simplefilter("ignore", DeprecationWarning)
if os.fork() == 0:
    signal.alarm(30)
    check_login()
    print(_core.get_pbkdf2_statistics()["chain_count"], flush=True)
    os._exit(0)
os.wait()
check_login()
"""
    assert check_python_output(SATURATED_PROGRAM + program) == "True\n1\nTrue\n"


def test_patch_changes_nothing_in_fips_mode(tmp_path):
    config_path = tmp_path / "openssl.cnf"
    config_path.write_text(
        "openssl_conf = top\n[top]\nalg_section = all\n[all]\ndefault_properties = fips=yes\n"
    )
    program = "import hashlib\nfrom reactorloop._tuning.hashlib import patch\nprint(patch(hashlib))"
    assert check_python_output(program, environment={"OPENSSL_CONF": str(config_path)}) == "None\n"


@pytest.mark.skipif(sys.platform != "linux", reason="the test finds libcrypto through _hashlib")
def test_fips_mode_that_is_enabled_after_the_patch_is_honoured():
    program = f"""
        import _hashlib, ctypes, hashlib
        from reactorloop import _core
        from reactorloop._tuning.hashlib import patch
        assert patch(hashlib)
        libcrypto = ctypes.CDLL(getattr(_hashlib, "__file__", None))
        if not hasattr(libcrypto, "EVP_default_properties_enable_fips"):
            raise SystemExit
        libcrypto.EVP_default_properties_enable_fips(None, 1)
        try:
            hashlib.pbkdf2_hmac(*{LOGIN})
        except ValueError:
            pass  # No FIPS provider is installed.
        print(_core.get_pbkdf2_statistics()["chain_count"])
    """
    output = check_python_output(program)
    if not output:
        pytest.skip("this Python does not export the symbols of its libcrypto")
    assert output == "0\n"


@pytest.mark.parametrize(
    ("package", "setup", "login"),
    [
        (
            "django",
            "from django.contrib.auth.hashers import PBKDF2PasswordHasher\n"
            "hasher = PBKDF2PasswordHasher()\n"
            "stored = hasher.encode('secret', 'salt', 1000)",
            "hasher.verify('secret', stored)",
        ),
        (
            "werkzeug",
            "from werkzeug import security\n"
            "stored = security.generate_password_hash('secret', 'pbkdf2:sha256:1000')",
            "security.check_password_hash(stored, 'secret')",
        ),
        (
            "passlib",
            "from passlib.hash import pbkdf2_sha512\nstored = pbkdf2_sha512.hash('secret')",
            "pbkdf2_sha512.verify('secret', stored)",
        ),
    ],
    ids=["django", "werkzeug", "passlib"],
)
def test_library_imported_before_the_patch_uses_the_kernel(package, setup, login):
    pytest.importorskip(package)
    program = f"""{setup}
import hashlib
from reactorloop import _core
from reactorloop._tuning.hashlib import patch
patch(hashlib)
print({login}, _core.get_pbkdf2_statistics()["chain_count"])
"""
    assert check_python_output(program) == "True 1\n"
