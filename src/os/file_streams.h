/* file_streams.h: non-blocking I/O on a blocking pipe, terminal, socket or device.
 *
 * O_NONBLOCK belongs to the open file description, which other processes may share, so the flag
 * cannot stay set. Polling first is not sufficient either: another user may take the data. */
#pragma once

#include "python/compat.h"

/* Needs the GIL. Makes one read() or write() call that does not wait for the peer. Returns the
 * byte count, -EAGAIN if the stream is not ready, or another negative errno value. */
Py_ssize_t rl_stream_transfer(int fd, void *buffer, size_t size, bool is_write);
