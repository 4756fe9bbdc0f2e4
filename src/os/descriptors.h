/* descriptors.h: checks and waits on descriptors, and pipe I/O. Any thread, no GIL needed.
 *
 * On failure, functions return -1 and set errno. */
#pragma once

#include "os/clock.h"
#include "os/sockets.h"

/* Returns 0 if `fd` is open. On Windows, `fd` must be a socket. */
int rl_descriptor_check(int fd);

/* The write end of an RL_PIPE becomes readable when the read end closes. An RL_DEVICE does not. */
typedef enum { RL_PIPE_FAILED = -1, RL_NOT_A_PIPE, RL_PIPE, RL_DEVICE } rl_pipe_kind;

/* Makes `fd` non-blocking if it is a pipe, a socket or a character device. */
rl_pipe_kind rl_pipe_prepare(int fd);

#if RL_WINDOWS
ssize_t rl_pipe_read(int fd, char *buffer, size_t size);
ssize_t rl_pipe_write(int fd, const struct iovec *vectors, int vector_count);
#else
#define rl_pipe_read read
#define rl_pipe_write writev

/* Returns 1 if `fd` became ready within `timeout_ns`, which may be RL_FOREVER, and 0 if
 * it did not or a signal arrived. On failure, this function returns a negative errno value. */
int rl_descriptor_wait(int fd, bool for_writing, uint64_t timeout_ns);
#endif
