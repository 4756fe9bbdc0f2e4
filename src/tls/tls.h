/* tls.h: the record layer of the TLS transport: encryption, decryption and flow control.
 *
 * The transport wraps an ssl.SSLObject and two ssl.MemoryBIOs. Ciphertext from the lower transport
 * is written to `incoming` and decrypted for the protocol. write() encrypts into `outgoing`, which
 * is flushed to the lower transport. That may be any stream transport, including another TLS one.
 * The subclass in _net/tls.py performs the handshake and the shutdown.
 *
 * Methods run in a critical section on the transport, which each call to an ssl object suspends. */
#pragma once

#include "transport/transport.h"

typedef enum { TLS_CLOSED, TLS_HANDSHAKE, TLS_OPEN, TLS_DRAINING, TLS_SHUTDOWN } tls_phase;

typedef struct {
    PyObject_HEAD
    PyObject *extra; /* the slot of asyncio.BaseTransport */
    rl_loop *loop;
    rl_protocol protocol;
    PyObject *lower;
    PyObject *incoming, *outgoing;            /* ssl.MemoryBIO; set once */
    PyObject *write_incoming, *read_outgoing; /* incoming.write and outgoing.read */
    PyObject *ssl_object;                     /* NULL once the connection is lost */
    /* Methods of the C object inside `ssl_object`; NULL if `ssl_object` overrides them. */
    PyObject *raw_read, *raw_write;
    rl_write_queue backlog;        /* plaintext that is batched, or waits for a renegotiation */
    rl_flow write_flow, read_flow; /* these pause the protocol and `lower` respectively */
    _Atomic unsigned long owner_thread; /* the thread that is calling an ssl object, or 0 */
    int phase;
    char reading_paused;     /* the protocol called pause_reading */
    char lower_paused;       /* `lower` called pause_writing */
    bool has_partial_record; /* `ssl_object` may contain unread plaintext */
    bool is_batching;        /* `backlog` waits for the iteration to end */
} rl_tls;

/* Calls `method` of the SSL object or a BIO, excluding other threads. `method` may be NULL, and is
 * kept alive during the call. */
PyObject *rl_tls_call(rl_tls *self, PyObject *method, PyObject *const *args, size_t nargs);

/* Returns the number of bytes in `bio`, or 0 if it is NULL. */
Py_ssize_t rl_tls_get_pending_size(rl_tls *self, PyObject *bio);

/* Writes `outgoing` to `lower`, unless that is paused and `even_if_paused` is false. Then pauses or
 * resumes the protocol's writing. */
int rl_tls_flush(rl_tls *self, bool even_if_paused);

/* Concatenates the batched writes, encrypts them, and writes the ciphertext to `lower`. */
int rl_tls_flush_batch(rl_tls *self);

/* Closes the transport because of the current exception, and reports that unless it is an OSError.
 * An exception that does not derive from Exception propagates instead. */
int rl_tls_fail(rl_tls *self);

/* Pauses or resumes reading on `lower`, according to the size of `incoming`. */
int rl_tls_update_read_flow(rl_tls *self);

PyObject *rl_tls_write(rl_tls *self, PyObject *const *args, Py_ssize_t nargs, PyObject *kwnames);
PyObject *rl_tls_writelines(rl_tls *self, PyObject *const *args, Py_ssize_t nargs,
                            PyObject *kwnames);
PyObject *rl_tls_feed(rl_tls *self, PyObject *ciphertext);

/* Decrypts `incoming` for the protocol. Returns True if data may remain for a later call. */
PyObject *rl_tls_read(rl_tls *self, PyObject *unused);

int rl_tls_exec(PyObject *module);
