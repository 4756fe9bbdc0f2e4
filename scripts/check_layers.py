"""Enforces the layers of docs/architecture.md. Prints each violation, and fails if there is any.

python scripts/check_layers.py [CHECKOUT]
"""

import ast
import asyncio
import re
import ssl
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

# Each layer may use the layers before it.
C_LAYERS = "python os reactor trace loop pool transport net tls fs hashing module.c".split()
PYTHON_LAYERS = [
    *"_core _cpython _pool _net _loop _observe _assembly _tuning".split(),
    *"fs hashing timers testing integrations _launcher __init__ __main__".split(),
]
PLATFORM_LAYERS = ("os", "reactor")
# These layers subclass asyncio's loop and transports, or adapt its private names for the others.
SUBCLASSING_LAYERS = ("_cpython", "_net", "_loop")

PLATFORM_TEST = re.compile(r"#\s*(el)?if.*(__linux|__APPLE|BSD__|_WIN32|RL_LINUX|RL_POSIX)")
PRIVATE_CALL = re.compile(r'(CallMethod|etAttrString)\([^;"]*"_[a-z]|\bX\(_[a-z]')
ASYNCIO_MODULES = {path.stem for path in Path(asyncio.__file__).parent.glob("*.py")}
ASYNCIO_MODULES -= {"subprocess"}


class Violation(NamedTuple):
    line_number: int
    message: str


def find_c_violations(text: str, layer: str) -> Iterator[Violation]:
    def create_violation(match: re.Match[str], message: str) -> Violation:
        return Violation(text.count("\n", 0, match.start()) + 1, message)

    for match in re.finditer(r'#\s*include "([^"/]+)', text):
        if match[1] not in C_LAYERS[: C_LAYERS.index(layer) + 1]:
            yield create_violation(match, f"{layer} may not include {match[1]}")
    if layer not in PLATFORM_LAYERS:
        for match in PLATFORM_TEST.finditer(text):
            yield create_violation(match, "a test of the platform belongs in src/os")
    for match in PRIVATE_CALL.finditer(text):
        message = "a private name must be reached through hooks.h or _cpython/names.py"
        yield create_violation(match, message)


def is_private(name: str) -> bool:
    return name.startswith("_") and not name.startswith("__") and name != "_"


def find_private_definitions(tree: ast.AST) -> set[str]:
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Attribute | ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.attr if isinstance(node, ast.Attribute) else node.id)
    return set(filter(is_private, names))


def find_restricted_names(root: Path) -> set[str]:
    """Return the private names of asyncio, ssl and subprocess that only some layers may use.

    The names that the loop inherits, and those of the C extension, are not restricted.
    """
    paths = [*Path(asyncio.__file__).parent.glob("*.py"), ssl.__file__, subprocess.__file__]
    trees = [ast.parse(Path(path).read_bytes()) for path in paths]
    allowed = [ast.parse(stub.read_text()) for stub in root.glob("*/*.pyi")]
    for tree in trees:
        allowed += [node for node in tree.body if getattr(node, "name", "") == "BaseEventLoop"]
    private_names = set().union(*map(find_private_definitions, trees))
    return private_names.difference(*map(find_private_definitions, allowed))


def list_imported_names(node: ast.AST, package: list[str]) -> list[list[str]]:
    """Return the parts of each dotted name that the statement `node` imports."""
    if isinstance(node, ast.Import):
        return [alias.name.split(".") for alias in node.names]
    if not isinstance(node, ast.ImportFrom):
        return []
    base = package[: len(package) - node.level + 1] if node.level else []
    base += node.module.split(".") if node.module else []
    return [[*base, alias.name] for alias in node.names]


def find_upward_imports(tree: ast.AST, package: list[str], layer: str) -> Iterator[Violation]:
    for node in ast.walk(tree):
        for top, *rest in list_imported_names(node, package):
            target = rest[0] if rest and rest[0] in PYTHON_LAYERS else "__init__"
            if top == "reactorloop" and PYTHON_LAYERS.index(target) > PYTHON_LAYERS.index(layer):
                yield Violation(node.lineno, f"{layer} may not import {target}")


def find_private_uses(tree: ast.AST, restricted: set[str]) -> Iterator[Violation]:
    """Yield each use of a restricted name. A class may define an attribute of the same name."""
    own_names = find_private_definitions(tree)
    for node in ast.walk(tree):
        names: set[str] = set()
        for top, *rest in list_imported_names(node, []):
            if top in ("asyncio", "ssl", "subprocess") and not getattr(node, "level", 0):
                names |= {name for name in rest if is_private(name) or name in ASYNCIO_MODULES}
        if isinstance(node, ast.Attribute):
            owner = ast.unparse(node.value)
            if owner in ("asyncio", "ssl", "subprocess") and is_private(node.attr):
                names.add(node.attr)
            names |= {node.attr} & restricted - (own_names if owner == "self" else set())
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("attr"):
            names |= {getattr(argument, "value", None) for argument in node.args[1:2]} & restricted
        for name in sorted(names):
            message = f"{name} is private to the standard library: see _cpython/"
            yield Violation(node.lineno, message)


def check_file(path: Path, root: Path, restricted: set[str]) -> Iterator[Violation]:
    is_python = path.suffix == ".py"
    relative_path = path.relative_to(root)
    parts = list((relative_path.with_suffix("") if is_python else relative_path).parts)
    layer = parts[1]
    if layer not in (PYTHON_LAYERS if is_python else C_LAYERS):
        yield Violation(1, f"{layer} is in no layer")
    elif is_python:
        tree = ast.parse(path.read_text())
        yield from find_upward_imports(tree, parts[:-1], layer)
        if layer not in SUBCLASSING_LAYERS:
            yield from find_private_uses(tree, restricted)
    else:
        yield from find_c_violations(path.read_text(), layer)


def main() -> int:
    root = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parents[1]
    restricted, exit_status = find_restricted_names(root), 0
    for path in sorted([*root.glob("src/**/*.[ch]"), *root.glob("reactorloop/**/*.py")]):
        for violation in check_file(path, root, restricted):
            print(f"{path.relative_to(root)}:{violation.line_number}: {violation.message}")
            exit_status = 1
    return exit_status


if __name__ == "__main__":
    sys.exit(main())
