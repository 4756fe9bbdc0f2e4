"""The lint enforces the layers, and both C and the stub declare each hook."""

import ast
import re
from pathlib import Path

import pytest
from loop_helpers import run_python

import reactorloop
from reactorloop._net.servers import _Listener
from reactorloop._net.tls import SSLTransport
from reactorloop._pool.pool import Pool

ROOT = Path(__file__).parents[1]
IMPLEMENTERS = {
    "LoopCore": reactorloop.Loop,
    "Pool": Pool,
    "ListenerCore": _Listener,
    "TlsCore": SSLTransport,
}


@pytest.mark.parametrize(
    ("name", "text", "expected_error"),
    [
        ("src/loop/a.c", '#include "pool/pool.h"', "loop may not include pool"),
        ("src/net/a.c", "#ifdef __linux__", "belongs in src/os"),
        ("src/net/a.c", 'PyObject_CallMethod(loop,\n "_hook", NULL);', "through hooks.h"),
        ("src/other/a.c", "", "in no layer"),
        ("reactorloop/_net/a.py", "from .._loop import loop", "_net may not import _loop"),
        ("reactorloop/_pool/a.py", "def f():\n from .. import fs", "_pool may not import fs"),
        ("reactorloop/fs/a.py", "from reactorloop import Loop", "fs may not import __init__"),
        ("reactorloop/fs/a.py", "task._fut_waiter", "_fut_waiter is private"),
        ("reactorloop/fs/a.py", "self._callbacks = task._callbacks", "_callbacks is private"),
        ("reactorloop/fs/a.py", "getattr(thing, '_sslobj')", "_sslobj is private"),
        ("reactorloop/fs/a.py", "from asyncio import base_events", "base_events is private"),
        ("reactorloop/fs/a.py", "subprocess._USE_VFORK", "_USE_VFORK is private"),
        ("reactorloop/_net/a.py", "transport._force_close(None)", None),
        ("reactorloop/fs/a.py", "loop._check_closed()", None),
        ("reactorloop/_cpython/a.py", "task._fut_waiter", None),
        ("reactorloop/fs/a.py", "from .._pool import pool\nself._callbacks = []", None),
    ],
)
def test_lint_reports_each_kind_of_layer_violation(tmp_path, name, text, expected_error):
    (tmp_path / name).parent.mkdir(parents=True)
    (tmp_path / name).write_text(text)
    result = run_python(ROOT / "scripts" / "check_layers.py", tmp_path)
    assert (result.returncode, result.stderr) == (int(bool(expected_error)), "")
    assert expected_error in result.stdout if expected_error else result.stdout == ""


def test_each_hook_is_declared_on_both_sides_and_is_called_and_implemented():
    header = (ROOT / "src/python/hooks.h").read_text()
    c_hooks = set(re.findall(r"X\((\w+), (\w+)\)", header))
    stub_hooks = {
        (owner.name, method.name)
        for owner in ast.parse((ROOT / "reactorloop/_core.pyi").read_text()).body
        if isinstance(owner, ast.ClassDef)
        for method in owner.body
        if "abstractmethod" in map(ast.unparse, getattr(method, "decorator_list", ()))
    }
    sources = "".join(path.read_text() for path in ROOT.glob("src/**/*.c"))
    called = set(re.findall(r"rl_call_hook\([^,]+,\s+(\w+)", sources))
    assert (stub_hooks, called) == (c_hooks, {name for _, name in c_hooks})
    assert [name for owner, name in c_hooks if not hasattr(IMPLEMENTERS[owner], name)] == []
