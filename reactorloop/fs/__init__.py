"""Asynchronous file I/O, with the arguments, results and errors of `open`, `os` and `shutil`.

Every function takes `executor`, the `reactorloop.Executor` to run on. None selects the shared file
pool, or no pool for a read or `stat` that the kernel can serve from memory. Any other type raises
`TypeError`, and an executor that has been shut down raises `RuntimeError`.

When a cancelled call returns, it has taken effect or never will. A change that has not started is
dequeued. A change that has started is awaited, and its error replaces the `CancelledError`.

These coroutine functions take their namesakes' arguments, and `executor`:

| Module | Functions | Cancelling a started call |
|---|---|---|
| `os` | `chmod`, `link`, `symlink`, `utime`, `mkdir`, `makedirs` | Waits for the call |
| `os` | `remove`, `unlink`, `rmdir`, `rename`, `replace` | Waits for the call |
| `shutil` | `copy2`, `copyfile`, `copytree`, `move`, `rmtree` | Waits for the call |
| `os` | `access`, `readlink` | Discards the result |
| `os.path` | `exists`, `isdir`, `isfile`, `islink`, `samefile` | Discards the result |
| `glob` | `glob` | Discards the result |

`TemporaryFile` and `NamedTemporaryFile` take the arguments of their namesakes in `tempfile`, and
`executor`. Each returns an asynchronous context manager that gives a `File`. The file is closed on
exit, and deleted when `tempfile` would delete it, even if the task is cancelled.
"""

# An open file is a stack of layers (`_raw`, `_binary`, `_text`) whose calls can be resumed.
# `_driver` serializes the calls, and resumes them on a worker or when a stream is ready.

from . import _changes, _queries
from ._changes import *  # noqa: F403
from ._file import File
from ._open import open
from ._queries import *  # noqa: F403
from ._read_write import read_bytes, read_text, write_bytes, write_text
from ._temporary import NamedTemporaryFile, TemporaryDirectory, TemporaryFile

__all__ = ["File", "NamedTemporaryFile", "TemporaryDirectory", "TemporaryFile", "open"]
__all__ += ["read_bytes", "read_text", "write_bytes", "write_text"]
__all__ += _changes.__all__
__all__ += _queries.__all__
