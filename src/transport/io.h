/* io.h: non-blocking reads and writes, for transports and the sock_* calls. */
#pragma once

#include "loop/loop.h"
#include "os/address.h"
#include "os/descriptors.h"

/* The status of an I/O attempt. RL_FAILED means that an exception is set. */
typedef enum { RL_FAILED = -1, RL_WOULD_BLOCK = 0, RL_DONE = 1 } rl_io_status;

/* Returns the status of a system call that returned `result`, raising OSError if it failed. */
static inline rl_io_status
rl_io_classify_syscall(ssize_t result)
{
    if (result >= 0) {
        return RL_DONE;
    }
    bool would_block = errno == EAGAIN || errno == EWOULDBLOCK || errno == EINTR;
    return would_block ? RL_WOULD_BLOCK : rl_socket_raise();
}

/* Returns the status of a socket method that returned `result`, clearing BlockingIOError. */
rl_io_status rl_io_classify_method(PyObject *result);

/* The target of a read or a write. */
typedef struct {
    int fd; /* -1 after closing, so that system calls fail */
    bool pipe;
    /* A borrowed reference, or NULL. If set, its methods replace the system calls. It is a
     * subclassed or patched socket, or for a pipe the patched `os` module. */
    PyObject *custom;
} rl_endpoint;

static inline bool
rl_is_exact_socket(const rl_state *state, PyObject *sock)
{
    return Py_IS_TYPE(sock, (PyTypeObject *)state->stdlib.socket);
}

/* Returns whether the methods of `sock` are the standard ones, which only make system calls. */
static inline bool
rl_is_unpatched_socket(const rl_state *state, PyObject *sock)
{
    return rl_is_exact_socket(state, sock) && rl_guard_is_unpatched(state->guards.socket);
}

/* Reads the descriptor from `sock` each time, because a cached number may have been reused. */
rl_endpoint rl_socket_get_endpoint(rl_state *state, PyObject *sock);

/* From this size, copying out of the shared buffer costs more than over-allocating. */
#define RL_LARGE_READ_BYTES ((Py_ssize_t)64 * 1024)

/* Memory for a read of unknown size: the loop's shared buffer, or the resulting bytes object. */
typedef struct {
    char *buffer;
    PyObject *bytes;
} rl_read_buffer;

int rl_read_buffer_open(rl_read_buffer *read_buffer, rl_loop *loop, size_t size, bool is_large);

/* Returns the first `count` bytes, or NULL with an exception set. If `count` is negative, frees
 * the memory and returns NULL without setting an exception. */
PyObject *rl_read_buffer_close(rl_read_buffer *read_buffer, rl_loop *loop, Py_ssize_t count);

/* Reads at most `size` bytes into a new bytes object. `is_large` records whether the previous read
 * was large, and selects only the allocation strategy. `sender` is filled in unless it is NULL or
 * `source.custom` is set. */
rl_io_status rl_read_bytes(rl_loop *loop, rl_endpoint source, size_t size, bool *is_large,
                           rl_address *sender, PyObject **data);
rl_io_status rl_read_into(rl_loop *loop, rl_endpoint source, PyObject *buffer,
                          Py_ssize_t *received_size);

/* Sets `sent_size` to the byte count, which is 0 unless the status is RL_DONE. `use_sendmsg`
 * selects the method of `target.custom` that the standard loop would call. */
rl_io_status rl_send(rl_endpoint target, struct iovec *vectors, int vector_count, bool use_sendmsg,
                     size_t *sent_size);

/* Returns file.fileno(), which is -1 for a closed socket, or -2 with an exception set. */
int rl_file_get_descriptor(rl_state *state, PyObject *file);

/* Returns the integer attribute `name` of `sock`, or -2 with an exception set. It skips the enum
 * conversion that socket.socket performs. */
int rl_socket_get_attribute(rl_state *state, PyObject *sock, const char *name);
