/* transport.h: the state and functions that stream, datagram and pipe transports share.
 *
 * Reading: each readiness event causes one read, whose bytes go to the protocol.
 * Writing: write() sends at once if the write queue is empty. What the kernel does not accept is
 * queued, and sent when the descriptor is writable. The protocol is paused above the high-water
 * mark. With batch_writes, the same queue buffers small writes until the iteration ends.
 * Closing: a transport goes from open to `closing` (no more reads), to `lost` (connection_lost is
 * scheduled, no more writes), to `closed` (no descriptor).
 *
 * Each method runs in a critical section on its transport. Any call into Python, and above all into
 * the protocol, may close or change the transport, so fields must be read again after it. */
#pragma once

#include "transport/flow.h"
#include "transport/io.h"
#include "transport/write_queue.h"
#include "python/views.h"

#define RL_DEFAULT_HIGH_WATER_BYTES ((size_t)64 * 1024)

typedef struct {
    PyMethodDef read_ready, write_ready;
    bool pipe;
    size_t chunk_overhead; /* bytes added to the buffer size for each queued chunk */
} rl_transport_kind;

typedef struct {
    PyObject *remote_address; /* the endpoint's remote_addr, or NULL */
    rl_address_cache last_sender, last_recipient;
} rl_datagram_addresses;

typedef struct rl_transport {
    PyObject_HEAD
    PyObject *extra; /* the slot of asyncio.BaseTransport; a dict or NULL */
    PyObject *dict, *weak_references;
    rl_transport_kind *kind;
    rl_loop *loop;
    rl_protocol protocol;
    PyObject *file; /* the socket or pipe object that owns `fd`; NULL if the transport owns `fd` */
    PyObject *server;
    PyObject *sockname, *peername;
    struct sockaddr_in raw_peer;     /* the source of `peername` while that is NULL */
    PyObject *sendfile_waiter;       /* a future during sendfile(), otherwise NULL */
    rl_datagram_addresses *datagram; /* NULL unless this is a datagram transport */
    rl_write_queue queue;
    rl_flow flow;
    int fd;
    uint16_t family, proto;
    bool last_read_was_large;
    bool reading_paused : 1;
    bool watching_reads : 1, watching_writes : 1;
    bool is_batching : 1; /* `queue` waits for the iteration to end, not for writability */
    bool fd_exposed : 1;  /* user code may use `fd` at any time, so no write is batched */
    bool eof_written : 1;
    bool closing : 1, lost : 1, closed : 1;
} rl_transport;

/* Returns a transport with no protocol. If `file` is NULL, takes ownership of `fd`, even on
 * failure. */
rl_transport *rl_transport_new(rl_loop *loop, PyTypeObject *type, rl_transport_kind *kind, int fd,
                               PyObject *file);

/* Returns a transport with no protocol for `sock`, with its family and addresses filled in. */
rl_transport *rl_transport_from_socket(rl_loop *loop, PyTypeObject *type, rl_transport_kind *kind,
                                       PyObject *sock);

/* Schedules connection_made, then the start of reading if `should_read` is set, then the result of
 * `waiter`. `waiter` and `context` may be NULL or None. */
int rl_transport_start(rl_transport *self, PyObject *protocol, PyObject *waiter, PyObject *context,
                       bool should_read);

/* Returns `self`, which may be NULL. If `status` is negative, releases it and returns NULL. */
PyObject *rl_transport_check_start(rl_transport *self, int status);

/* May run Python code, so call it before taking any pointer into the write queue. */
rl_endpoint rl_transport_get_endpoint(rl_transport *self);

int rl_transport_watch(rl_transport *self, rl_direction direction);
void rl_transport_unwatch(rl_transport *self, rl_direction direction);

/* Schedules `callback` in the connection's context and steals the reference. Fails if it is NULL.
 */
int rl_transport_call_soon(rl_transport *self, PyObject *callback, PyObject *argument);

/* In debug mode, logs `format` with the transport as its argument. */
int rl_transport_log(rl_transport *self, const char *level, const char *format);

size_t rl_transport_get_buffer_size(const rl_transport *self);
int rl_transport_pause_writer_if_full(rl_transport *self);
int rl_transport_resume_writer_if_drained(rl_transport *self);

int rl_transport_close(rl_transport *self);

/* Discards the write queue and schedules connection_lost(error). `error` may be None. */
int rl_transport_force_close(rl_transport *self, PyObject *error);

/* Closes the transport because of the current exception, and reports that unless it is an expected
 * OSError. SystemExit and KeyboardInterrupt propagate instead. */
int rl_transport_fail(rl_transport *self, const char *message);

/* Call when the write queue is empty. Stops watching for writability, and calls connection_lost if
 * the transport is closing. */
int rl_transport_finish_writing(rl_transport *self);

/* Closes the descriptor at once, without calling the protocol. */
int rl_transport_release(rl_transport *self);

/* stream_write.c. Call before any operation that must not overtake batched writes. */
int rl_transport_flush_batch(rl_transport *self);

/* transport_type.c */
typedef enum { RL_READS = 1, RL_WRITES = 2 } rl_directions;

/* Creates a transport type with the common methods and `methods`, which may be NULL. */
int rl_transport_add_type(PyObject *module, const char *name, PyObject *bases, unsigned directions,
                          PyMethodDef *methods, PyTypeObject **type);

/* extra_info.c. The socket object and the dict of extra info are created on first use. */
PyObject *rl_transport_get_extra_info(rl_transport *self, PyObject *const *args, Py_ssize_t nargs,
                                      PyObject *kwnames);
PyObject *rl_transport_get_socket(rl_transport *self);
PyObject *rl_transport_get_extra_dict(rl_transport *self);

int rl_datagram_exec(PyObject *module);
int rl_pipe_exec(PyObject *module);
int rl_stream_exec(PyObject *module);
