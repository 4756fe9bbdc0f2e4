/* file_access.h: opening a file as the built-in open() does, and waiting for a stream.
 *
 * Unless noted, these run on a worker without the GIL and fail with a negative errno value. The
 * descriptors belong to the C library, for use with read(), write() and close(). */
#pragma once

#include "python/compat.h"

#include "os/platform.h"

#include <fcntl.h>
#include <unistd.h>

/* The flags that the built-in open() adds in every mode. */
#if RL_WINDOWS
#define RL_OPEN_FLAGS (O_BINARY | O_NOINHERIT)
#else
#define RL_OPEN_FLAGS O_CLOEXEC
#endif

typedef struct {
    int fd;
    bool positional; /* a regular file or a block device, not a stream */
    int64_t size;    /* 0 if unknown */
} rl_file;

/* Needs the GIL. Returns `name` as bytes in the system's encoding, or NULL with an exception. */
PyObject *rl_file_encode_name(PyObject *name);

/* Returns -EAGAIN where open() would wait for a FIFO's reader or for a lease. On POSIX, the
 * descriptor is non-blocking. */
int rl_file_open(rl_file *file, const char *encoded_name, int flags);

/* Returns whether `encoded_name` is a FIFO or a character device, without opening it. */
bool rl_file_is_stream(const char *encoded_name);

/* Clears the O_NONBLOCK flag that rl_file_open() or rl_file_open_cached() set. */
void rl_file_set_blocking(int fd);

/* Returns whether a stream became ready within `timeout_ms`. May return 0 early. */
int rl_file_wait(const rl_file *file, bool for_writing, int timeout_ms);
