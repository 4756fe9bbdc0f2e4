"""The text layer, over a `BinaryLayer`. Its methods raise `WouldBlock` and resume in the same way.

A real `TextIOWrapper` writes, seeks and computes positions. It cannot do the reading: when
interrupted it discards decoded text, which a pipe cannot supply again. So this layer decodes reads
itself, in the chunk sizes that `TextIOWrapper` would request.
"""

import codecs
import collections
import contextlib
import functools
import io
import operator
import os
import re
import struct
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from ._binary import BULK_READ_BYTES, BinaryLayer
from ._raw import WouldBlock

_CHUNK_BYTES = 8192
_ANY_ENDING = re.compile("\r\n?|\n")
_EXTRA_LINE_SEPARATORS = (
    "\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"  # extra separators of `str.splitlines`
)
# The cookie that `tell` returns: a byte offset, the decoder's flags there, the number of bytes to
# decode, the number of characters to skip, and whether those bytes end the file.
_COOKIE = struct.Struct("<QiiiB")


class TextOptions(NamedTuple):
    encoding: str | None
    errors: str | None
    newline: str | None


def _make_cookie(offset: int, flags: int) -> int:
    return offset % 2**64 + (int.from_bytes(flags.to_bytes(4, signed=True)) << 64)


class _Backlog(collections.deque[Callable[[], object]]):
    """The wrapper's buffer. It queues the writes that would block, as the wrapper cannot retry."""

    closed = False

    def __init__(self, binary: BinaryLayer) -> None:
        self._binary = binary
        raw = binary.raw
        self.readable, self.writable, self.seekable = raw.readable, raw.writable, raw.seekable
        self.fileno, self.isatty = raw.fileno, raw.isatty

    def run_pending(self) -> None:
        while self:
            step = self.popleft()
            try:
                step()
            except WouldBlock:
                self.appendleft(step)
                raise

    def _enqueue_step(self, step: Callable[[], object]) -> None:
        self.append(step)
        try:
            self.run_pending()
        except WouldBlock:
            return

    def write(self, data: bytes) -> None:
        self._enqueue_step(functools.partial(self._binary.write, data))

    def flush(self) -> None:
        self._enqueue_step(self._binary.flush)

    def seek(self, *args: int) -> Any:
        self.run_pending()
        return self._binary.seek(*args)

    def tell(self) -> Any:
        self.run_pending()
        return self._binary.tell()

    def close(self) -> None:
        self.closed = True


class _Replay(io.BytesIO):
    """Replays `chunks`, which ended at the byte `end_offset`, to a `TextIOWrapper`."""

    def __init__(self, chunks: list[bytes], end_offset: int) -> None:
        self._chunks, self._end_offset = filter(None, chunks), end_offset

    def writable(self) -> bool:
        return False  # The codec may have no encoder.

    def read1(self, size: int | None = -1) -> bytes:
        return next(self._chunks, b"")

    def seek(self, offset: int, whence: int = 0) -> int:
        return offset

    def tell(self) -> int:
        return self._end_offset


class TextLayer:
    def __init__(
        self, binary: BinaryLayer, options: TextOptions, line_buffering: bool, buffer_size: int
    ) -> None:
        self._binary = binary
        self._max_inline_write_chars = max(buffer_size, _CHUNK_BYTES)
        self.backlog = _Backlog(binary)
        buffer: Any = self.backlog
        self._wrapper = wrapper = io.TextIOWrapper(buffer, *options, line_buffering)
        self.encoding, self.errors = wrapper.encoding, wrapper.errors
        self.line_buffering = line_buffering
        self._newline = newline = options.newline
        self._line_ending = None if newline == "" else newline or "\n"
        self._decoder: Any = None
        if binary.raw.readable():
            self._decoder = codecs.getincrementaldecoder(wrapper.encoding)(wrapper.errors or "")
            if not newline:
                self._decoder = io.IncrementalNewlineDecoder(self._decoder, newline is None)
        # The last chunk's text, the number of characters consumed, and its bytes per character.
        self._text, self._consumed_chars, self._bytes_per_char = "", 0, 0.0
        # Lines split from `_text` and counted as consumed. Any thread may call `popleft`.
        self.lines: collections.deque[str] = collections.deque()
        # The decoder's pending bytes and flags before the last chunk, and that chunk's bytes.
        self._last_chunk: tuple[bytes, int, bytes] | None = None
        self._is_decoding = False  # whether a read has followed the last write
        # The read in progress: its text so far, and the state that `rollback` restores.
        self._parts: list[str] = []
        self._char_count = 0
        self._stream_lines: list[str] = []
        self._stream_length = 0
        self._saved_state: tuple[Any, ...] | None = None

    @property
    def newlines(self) -> Any:
        return getattr(self._decoder, "newlines", None)

    def _unread_lines(self) -> None:
        with contextlib.suppress(IndexError):  # Another thread may pop from the left meanwhile.
            while self.lines:
                self._consumed_chars -= len(self.lines.pop())

    def _begin_read(self) -> None:
        if self._saved_state is None:
            if self.lines:
                self._unread_lines()
            if not self._is_decoding:
                self._wrapper.read(0)  # flushes the wrapper's pending writes
                self._is_decoding = True
            self._saved_state = (
                (self._text, self._consumed_chars, self._bytes_per_char, self._last_chunk),
                self._decoder.getstate(),
            )
        if self.backlog:
            self.backlog.run_pending()

    def commit(self) -> None:
        self._binary.commit()
        self._parts, self._char_count, self._saved_state = [], 0, None
        self._stream_lines, self._stream_length = [], 0

    def rollback(self) -> None:
        self._binary.rollback()
        if self._saved_state is not None:
            (
                (self._text, self._consumed_chars, self._bytes_per_char, self._last_chunk),
                decoder_state,
            ) = self._saved_state
            self._decoder.setstate(decoder_state)
        self.commit()

    def _decode_bytes(self, data: bytes, final: bool) -> str:
        text = self._decoder.decode(data, final)
        if not isinstance(text, str):
            raise TypeError(f"decoder should return a string result, not {type(text).__name__!r}")
        return text

    def _decode_next_chunk(self, char_count: int) -> bool:
        """Decode the next chunk. Return False at the end of the file."""
        self._text, self._consumed_chars = "", 0
        data = self._binary.read1(max(_CHUNK_BYTES, int(max(self._bytes_per_char, 1) * char_count)))
        pending_bytes, flags = self._decoder.getstate()
        self._text = text = self._decode_bytes(data, not data)
        self._last_chunk = pending_bytes, flags, data
        self._bytes_per_char = len(data) / len(text) if text else 0
        return bool(data or text)

    def _find_line_end(self, start_index: int) -> int:
        """Return the end index of the line at `start_index`, or 0 if it ends in a later chunk."""
        if self._newline == "\r\n":  # the only line ending that can span two chunks
            if start_index > self._consumed_chars:
                start_index -= 1
            elif self._parts and self._parts[-1][-1] + self._text[:1] == "\r\n":
                return 1
        if self._line_ending is None:
            match = _ANY_ENDING.search(self._text, start_index)
            return match.end() if match else 0
        index = self._text.find(self._line_ending, start_index)
        return 0 if index < 0 else index + len(self._line_ending)

    def _read_text(self, max_chars: int, line_char_index: int | None, chunk_chars: int = 0) -> str:
        """Read up to `max_chars` characters, stopping after the line at `line_char_index`."""
        self._begin_read()
        while True:
            text, start_index, char_count = self._text, self._consumed_chars, self._char_count
            end_index = 0
            if (
                line_char_index is not None
                and line_char_index - char_count < len(text) - start_index
            ):
                end_index = self._find_line_end(start_index + max(line_char_index - char_count, 0))
            self._consumed_chars = min(end_index or len(text), start_index + max_chars - char_count)
            if self._consumed_chars > start_index:
                self._parts.append(text[start_index : self._consumed_chars])
                self._char_count += self._consumed_chars - start_index
            if end_index or (self._char_count == max_chars and (text or line_char_index is None)):
                break
            if not self._decode_next_chunk(
                max_chars - self._char_count if line_char_index is None else chunk_chars
            ):
                if line_char_index is not None:
                    self._last_chunk = None
                break
        return "".join(self._parts)

    def read(self, size: int) -> str:
        if size >= 0:
            return self._read_text(size, None)
        self._begin_read()
        text = self._decode_bytes(self._binary.read(-1), True)
        text = self._text[self._consumed_chars :] + text
        self._text, self._consumed_chars, self._last_chunk = "", 0, None
        return text

    def try_read(self, size: int | None) -> str:
        """Return `size` characters, or a line if `size` is negative, if already decoded."""
        if size is None:
            return ""
        if size < 0:
            return self._pop_line() if self.lines else self._split_next_lines()
        if self.lines:
            self._unread_lines()
        start_index = self._consumed_chars
        if start_index + size > len(self._text):
            return ""
        self._consumed_chars += size
        return self._text[start_index : self._consumed_chars]

    def _pop_line(self) -> str:
        try:
            return self.lines.popleft()
        except IndexError:  # Another thread took the last line.
            return ""

    def _split_next_lines(self) -> str:
        """Split the decoded text into `lines`, and return the first. Return "" if it has none."""
        start_index = self._consumed_chars
        if not 0 < self._find_line_end(start_index) - start_index < _CHUNK_BYTES:
            return ""
        text = self._text[start_index : start_index + _CHUNK_BYTES]
        lines = self._split_lines(text)
        self._consumed_chars += len(text) - len(lines.pop())  # The last line may be incomplete.
        first_line = lines.pop(0) if lines else ""
        self.lines.extend(lines)
        return first_line

    def readline(self, size: int) -> str:
        if size < 0 and self.lines and (line := self._pop_line()):
            return line
        return self._read_text(sys.maxsize if size < 0 else size, 0)

    def readlines(self, hint: int) -> list[str]:
        raw = self._binary.raw
        if raw.is_stream:  # A terminal's end of file may end only the current line.
            while not 0 < hint < self._stream_length and (line := self._read_text(sys.maxsize, 0)):
                self._stream_lines.append(line)
                self._stream_length += len(line)
                self._parts, self._char_count = [], 0
            return self._stream_lines
        if hint <= 0 and not raw.writable():  # A read-only file rolls back without side effects.
            try:
                return self._split_lines(self._read_text(sys.maxsize, sys.maxsize, BULK_READ_BYTES))
            except UnicodeError:  # Retry in small chunks, to stop where the built-in stops.
                self.rollback()
                if not raw.io_allowed:
                    raise WouldBlock from None
        return self._split_lines(self._read_text(sys.maxsize, hint if hint > 0 else sys.maxsize))

    def _split_lines(self, text: str) -> list[str]:
        if self._line_ending in (None, "\n") and not any(
            map(text.__contains__, _EXTRA_LINE_SEPARATORS)
        ):
            return text.splitlines(True)  # This is the fast path.
        if self._line_ending is None:
            return io.StringIO(text, "").readlines()
        *lines, last_line = text.split(self._line_ending)
        return [line + self._line_ending for line in lines] + ([last_line] if last_line else [])

    def _reset_decoder(self) -> None:
        self.lines.clear()
        self._text, self._consumed_chars, self._last_chunk, self._is_decoding = "", 0, None, False
        if self._decoder is not None:
            self._decoder.reset()

    def write(self, text: str) -> int:
        # Defer a write that is certain to block, so that it can still be cancelled whole.
        if (
            not self._binary.raw.io_allowed
            and isinstance(text, str)
            and (
                self.backlog
                or len(text) > self._max_inline_write_chars
                or (self.line_buffering and ("\n" in text or "\r" in text))
            )
        ):
            raise WouldBlock
        char_count = self._wrapper.write(text)
        if self._is_decoding:
            self._reset_decoder()
        return char_count

    def writelines(self, lines: list[str]) -> None:
        """Write `lines`. This is not resumable, so it requires `raw.io_allowed`."""
        self.write(lines[0])
        self._wrapper.writelines(lines[1:])

    def flush(self) -> None:
        self._wrapper.flush()
        self.backlog.run_pending()

    def truncate(self, size: int | None) -> Any:
        """Truncate the file. This is not resumable, so it requires `raw.io_allowed`."""
        self.flush()
        return self._binary.truncate(size)

    def tell(self) -> int:
        self._unread_lines()
        end_offset = self._wrapper.tell() % 2**64
        if self._last_chunk is None:
            return end_offset
        pending_bytes, flags, data = self._last_chunk
        start_cookie = _make_cookie(end_offset - len(pending_bytes) - len(data), flags)
        if not self._consumed_chars:
            return start_cookie
        options = self.encoding, self.errors, self._newline
        replay = io.TextIOWrapper(_Replay([pending_bytes, data], end_offset), *options)
        replay.seek(start_cookie)
        replay.read(self._consumed_chars)
        return replay.tell()

    def seek(self, position: int, whence: int) -> int:
        if operator.index(whence) == os.SEEK_CUR and position == 0:
            position, whence = self.tell(), os.SEEK_SET
        if whence != os.SEEK_SET or not isinstance(position, int) or position < 0:
            position = self._wrapper.seek(position, whence)  # seeks to the end, or raises
            self._reset_decoder()
            return position
        offset, flags, byte_count, skip_chars, is_final = _COOKIE.unpack(
            position.to_bytes(21, "little")
        )
        if skip_chars and not self._binary.raw.io_allowed:
            raise WouldBlock
        self._wrapper.seek(_make_cookie(offset, flags))
        self._reset_decoder()
        self._is_decoding = True
        # Zero is not a valid state of an ISO 2022 decoder, and `setstate` with zero crashes it.
        is_iso_2022 = "iso2022" in str(codecs.lookup(self.encoding).name)
        if self._decoder is not None and (flags or (offset and not is_iso_2022)):
            self._decoder.setstate((b"", flags))
        data = self._binary.file.read(byte_count) if skip_chars else b""
        text = self._decode_bytes(data, bool(is_final)) if skip_chars else ""
        if not 0 <= skip_chars <= len(text):
            raise OSError("can't restore logical file position")
        self._text, self._consumed_chars, self._last_chunk = text, skip_chars, (b"", flags, data)
        return position

    def close(self) -> None:
        self.lines.clear()
        self._text, self._consumed_chars = "", 0
        try:
            if not self._binary.raw.closed and self._binary.raw.writable():
                self.flush()
        finally:
            self.backlog.close()
            self._binary.close()
