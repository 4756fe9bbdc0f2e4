"""The types that mypy infers in a user's program."""

import re
from pathlib import Path

import pytest
from loop_helpers import run_python

PROGRAM = """
from typing import assert_type
from reactorloop import fs, hashing

async def main(any_mode: str) -> None:
    async with fs.open("a", "r+") as text, fs.open("b", "r+b") as binary:
        assert_type(text, fs.File[str])
        assert_type(await text.readlines(), list[str])
        assert_type([line async for line in binary], list[bytes])
        await text.write("")
        await binary.write(bytearray())
        await hashing.file_digest(binary, "md5")
        await text.write(b"")  # error
        await text.writelines([b""])  # error
        await text.peek()  # error
        await binary.write("")  # error
        await hashing.file_digest(text, "md5")  # error
    await (await fs.open("a")).write(b"")  # error
    await (await fs.open("a", any_mode)).write(b"")
    async with fs.TemporaryFile() as binary, fs.NamedTemporaryFile("w") as text:
        await binary.write("")  # error
        await text.write(b"")  # error
    assert_type(await fs.exists("a", executor=None), bool)
    await fs.mkdir("a", mode=0o700)
    await fs.rmtree("a", ignore_errors=True)
    await fs.rename("a")  # error
"""


def test_mypy_distinguishes_text_from_binary(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "program.py").write_text(PROGRAM)
    result = run_python(
        *["-m", "mypy", "--strict", "--follow-imports=silent", "program.py"],
        # mypy must not run under a sanitizer.
        environment={"MYPYPATH": str(Path(__file__).parents[2]), "LD_PRELOAD": ""},
        cwd=tmp_path,
    )
    flagged = {int(number) for number in re.findall(r"program.py:(\d+): error", result.stdout)}
    lines = enumerate(PROGRAM.splitlines(), 1)
    assert flagged == {number for number, line in lines if "# error" in line}, result.stdout
