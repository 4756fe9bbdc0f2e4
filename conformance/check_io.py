"""CPython's own tests of `io`, with `fs.open` substituted for `open`."""

import asyncio
import inspect
import os
import re
import tempfile
import unittest

import pytest
from test.test_io import (
    test_bufferedio,
    test_file,
    test_general,
    test_largefile,
    test_textio,
    test_univnewlines,
)

import reactorloop
from reactorloop import fs

# From these classes, only the tests that call `open` run.
MIXED_TEST_CLASSES = [
    test_general.CIOTest,
    test_general.CMiscIOTest,
    test_bufferedio.CBufferedReaderTest,
    test_bufferedio.CBufferedWriterTest,
    test_bufferedio.CBufferedRandomTest,
    test_textio.CTextIOWrapperTest,
]
FILE_TEST_CLASSES = [
    test_file.CAutoFileTests,
    test_file.COtherFileTests,
    test_bufferedio.CBufferSizeTest,
    test_largefile.CLargeFileTest,
    *[cls for name, cls in vars(test_univnewlines).items() if re.fullmatch("CTest.+", name)],
]
# These tests read text from an in-memory buffer. Here they read a file with the same bytes.
IN_MEMORY_TEST_PATTERN = re.compile(
    r"test_(newlines|newlines_input|readlines|read_one_by_one|read_by_chunk|issue1395_\d|issue2282)"
)
NOT_APPLICABLE = {
    "test_attributes": "a File has no `buffer` or `raw`, whose calls would block",
    "test_closefd_attr": "a File has no `buffer` or `raw`",
    "testDefaultBufferSize": "a File has no `raw`",
    "test_telling": "`tell` works during iteration",
    "testReadinto_text": "a text file has `readinto`, which raises UnsupportedOperation",
    "test_threads_write": "a File is used from one loop at a time",
    "test_write_readline_races": "a File is used from one loop at a time",
    "test_unbounded_file": "the test needs a 32-bit address space",
    "test_large_read": "the test needs 5 GB of memory",
    "test_seek_readall": "the test needs 5 GB of memory",
    "testStdin": "the test covers only `sys.stdin`",
}
runner = asyncio.Runner(loop_factory=reactorloop.new_event_loop)


class BlockingFile:
    """A synchronous adapter for `fs.File`: each call runs the loop until the call completes."""

    _CHUNK_SIZE = 8192  # Tests read and set this attribute, which has no effect here.

    def __init__(self, *args, **options):
        self._file = runner.get_loop().run_until_complete(fs.open(*args, **options))

    def __getattr__(self, name):
        member = getattr(self._file, name)
        if not inspect.iscoroutinefunction(member):
            return member
        return lambda *args: runner.get_loop().run_until_complete(member(*args))

    def __enter__(self):
        self.__getattr__("__aenter__")()
        return self

    def __exit__(self, *exc_info):
        self.__getattr__("__aexit__")(*exc_info)

    def __iter__(self):
        aiter(self._file)
        return self

    def __next__(self):
        try:
            return self.__getattr__("__anext__")()
        except StopAsyncIteration:
            raise StopIteration from None


def copy_to_file(buffer, **options):
    with tempfile.NamedTemporaryFile() as file:
        file.write(buffer.read())
        file.flush()
        return BlockingFile(file.name, **options)


def generate_test_cases():
    for original in MIXED_TEST_CLASSES + FILE_TEST_CLASSES:
        file_test_class = type(original.__name__, (original,), {"open": BlockingFile})
        copy_test_class = type(
            original.__name__, (original,), {"TextIOWrapper": staticmethod(copy_to_file)}
        )
        for name in unittest.defaultTestLoader.getTestCaseNames(original):
            if name in NOT_APPLICABLE:
                continue
            if original is test_textio.CTextIOWrapperTest and IN_MEMORY_TEST_PATTERN.fullmatch(
                name
            ):
                yield copy_test_class(name)
            elif original in FILE_TEST_CLASSES or "self.open(" in inspect.getsource(
                getattr(original, name)
            ):
                yield file_test_class(name)


@pytest.fixture(scope="module", autouse=True)
def working_directory_and_loop(tmp_path_factory):
    os.chdir(tmp_path_factory.mktemp("io"))
    with runner:
        yield


@pytest.mark.parametrize(
    "case", generate_test_cases(), ids=lambda case: case.id().split(".", 2)[-1]
)
def test_io_case(case):
    result = unittest.TestResult()
    unittest.TestSuite([case]).run(result)
    tracebacks = [text for _, text in result.errors + result.failures]
    assert not tracebacks, tracebacks[0]
    assert (result.testsRun, result.skipped) == (1, [])
