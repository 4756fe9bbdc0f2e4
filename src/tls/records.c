#include "tls/tls.h"

#define MAX_RECORD_BYTES 16384
/* A memory BIO never shrinks, so a large write is flushed in chunks of this size. */
#define FLUSH_BYTES ((size_t)128 * 1024)

Py_ssize_t
rl_tls_get_pending_size(rl_tls *self, PyObject *bio)
{
    return bio == NULL
               ? 0
               : rl_result_to_count(PyObject_GetAttr(bio, self->loop->state->names.pending));
}

/* Clears the current exception and returns true if it only requests more ciphertext. */
static bool
clear_retry_error(rl_tls *self)
{
    bool is_retry = PyErr_ExceptionMatches(self->loop->state->stdlib.SSL_RETRY_ERRORS);
    if (is_retry) {
        PyErr_Clear();
    }
    return is_retry;
}

int
rl_tls_fail(rl_tls *self)
{
    if (!PyErr_ExceptionMatches(PyExc_Exception)) {
        return -1;
    }
    PyObject *error = PyErr_GetRaisedException();
    int status = rl_result_discard(rl_call_hook(self->loop->state, _fatal_error, self, error));
    Py_DECREF(error);
    return status;
}

/* The ssl module releases the GIL inside OpenSSL, whose objects are not thread-safe. This waits
 * only in a program that uses the transport from several threads. */
PyObject *
rl_tls_call(rl_tls *self, PyObject *method, PyObject *const *args, size_t nargs)
{
    method = Py_NewRef(method != NULL ? method : Py_None);
    unsigned long thread_id = PyThread_get_thread_ident(), previous_owner = 0;
    while (!atomic_compare_exchange_strong(&self->owner_thread, &previous_owner, thread_id) &&
           previous_owner != thread_id) {
        rl_thread_sleep_without_gil();
        previous_owner = 0;
    }
    PyObject *result = PyObject_Vectorcall(method, args, nargs, NULL);
    atomic_store_explicit(&self->owner_thread, previous_owner, memory_order_release);
    Py_DECREF(method);
    return result;
}

/* Returns whether `raw_read` and `raw_write` can be used, which avoids copying the data. */
static bool
can_use_raw_methods(rl_tls *self)
{
    return rl_guard_is_unpatched(self->loop->state->guards.tls) && self->raw_read != NULL;
}

/* Calls method `name` of `ssl_object`. Steals `argument`, and fails if it is NULL. */
static PyObject *
call_ssl_method(rl_tls *self, PyObject *name, PyObject *argument)
{
    PyObject *object = Py_NewRef(self->ssl_object != NULL ? self->ssl_object : Py_None);
    PyObject *method = argument == NULL ? NULL : PyObject_GetAttr(object, name);
    PyObject *result = method == NULL ? NULL : rl_tls_call(self, method, &argument, 1);
    Py_XDECREF(method);
    Py_XDECREF(argument);
    Py_DECREF(object);
    return result;
}

/* The next functions implement the write path. */

static int
write_to_lower(rl_tls *self)
{
    rl_state *state = self->loop->state;
    PyObject *ciphertext = rl_tls_call(self, self->read_outgoing, NULL, 0);
    int status = ciphertext == NULL ? -1 : PyObject_IsTrue(ciphertext);
    if (status > 0 && self->lower != NULL && self->lower != Py_None) {
        status =
            rl_result_discard(rl_invoke_method(self->lower, state->names.write, ciphertext, NULL));
    }
    Py_XDECREF(ciphertext);
    return status < 0 ? -1 : 0;
}

int
rl_tls_flush(rl_tls *self, bool even_if_paused)
{
    Py_ssize_t unflushed_size = self->lower_paused && !even_if_paused
                                    ? rl_tls_get_pending_size(self, self->outgoing)
                                    : write_to_lower(self);
    if (unflushed_size < 0) {
        return -1;
    }
    bool should_pause =
        rl_flow_should_pause(&self->write_flow, self->backlog.size + (size_t)unflushed_size);
    return rl_flow_notify_writer(&self->write_flow, should_pause, self->loop, (PyObject *)self,
                                 &self->protocol);
}

static Py_ssize_t
encrypt_chunk(rl_tls *self, const char *data, Py_ssize_t size)
{
    rl_state *state = self->loop->state;
    if (can_use_raw_methods(self)) {
        PyObject *span = rl_span_new(state, data, size, false);
        Py_ssize_t written_size =
            span ? rl_result_to_count(rl_tls_call(self, self->raw_write, &span, 1)) : -1;
        rl_span_release(span);
        return written_size;
    }
    return rl_result_to_count(
        call_ssl_method(self, state->names.write, PyBytes_FromStringAndSize(data, size)));
}

/* Returns the number of bytes of `data` that were encrypted, or -1. */
static Py_ssize_t
encrypt_data(rl_tls *self, const char *data, size_t size, bool may_flush)
{
    size_t encrypted_size = 0, unflushed_size = 0;
    while (encrypted_size < size) {
        size_t chunk_size = Py_MIN(size - encrypted_size, FLUSH_BYTES);
        Py_ssize_t written_size =
            encrypt_chunk(self, data + encrypted_size, (Py_ssize_t)chunk_size);
        if (written_size <= 0) {
            return written_size == 0 || clear_retry_error(self) ? (Py_ssize_t)encrypted_size : -1;
        }
        encrypted_size += Py_MIN((size_t)written_size, chunk_size);
        unflushed_size += (size_t)written_size;
        if (may_flush && unflushed_size >= FLUSH_BYTES && encrypted_size < size) {
            unflushed_size = 0;
            if (write_to_lower(self) < 0) {
                return -1;
            }
        }
    }
    return (Py_ssize_t)encrypted_size;
}

static int
encrypt_backlog(rl_tls *self)
{
    while (self->backlog.count > 0 && !self->is_batching) {
        rl_chunk chunk = *rl_write_queue_peek(&self->backlog);
        Py_INCREF(chunk.owner);
        Py_ssize_t encrypted_size = encrypt_data(self, chunk.data, chunk.size, false);
        Py_DECREF(chunk.owner);
        if (encrypted_size <= 0) {
            return (int)encrypted_size;
        }
        rl_write_queue_consume(&self->backlog, (size_t)encrypted_size);
    }
    return 0;
}

int
rl_tls_flush_batch(rl_tls *self)
{
    if (!self->is_batching) {
        return 0;
    }
    self->is_batching = false;
    bool encrypted = rl_write_queue_join(&self->backlog) == 0 && encrypt_backlog(self) == 0;
    return encrypted ? rl_tls_flush(self, true) : -1;
}

static PyObject *
flush_batch(rl_tls *self, PyObject *Py_UNUSED(unused))
{
    return rl_status_to_none(rl_tls_flush_batch(self) < 0 ? rl_tls_fail(self) : 0);
}
static RL_LOCKED(flush_batch);

/* Returns whether the lower transport is a socket transport whose descriptor is not exposed. */
static bool
is_socket_private(const rl_tls *self)
{
    return self->lower != NULL && Py_IS_TYPE(self->lower, self->loop->state->types.stream) &&
           !((rl_transport *)self->lower)->fd_exposed;
}

static bool
can_batch(rl_tls *self, size_t size)
{
    return rl_loop_is_batching(self->loop) && self->phase == TLS_OPEN && !self->lower_paused &&
           is_socket_private(self) && (self->is_batching || self->backlog.count == 0) &&
           rl_flow_can_batch(&self->write_flow, self->backlog.size + size);
}

/* Returns 1 if `views` were added to this iteration's batch. Otherwise flushes the transport's
 * batched writes and returns 0, or -1 on failure. */
static int
add_to_batch(rl_tls *self, const Py_buffer *views, Py_ssize_t view_count)
{
    if (!can_batch(self, rl_views_sum_sizes(views, view_count))) {
        return rl_tls_flush_batch(self);
    }
    if (!self->is_batching) {
        self->is_batching = rl_batch_add(&self->loop->batch, (PyObject *)self, flush_batch_locked);
    }
    if (!self->is_batching) {
        return 0;
    }
    return rl_write_queue_extend(&self->backlog, views, view_count) < 0 ? -1 : 1;
}

static int
write_views(rl_tls *self, const Py_buffer *views, Py_ssize_t view_count)
{
    int batch_status = self->loop->batch.is_enabled ? add_to_batch(self, views, view_count) : 0;
    if (batch_status != 0) {
        return batch_status < 0 ? rl_tls_fail(self) : 0;
    }
    if (self->phase != TLS_OPEN && self->phase != TLS_HANDSHAKE) {
        return rl_flow_drop_write(&self->write_flow, self->loop->state, "SSL connection is closed");
    }
    /* As on the standard loop, a write that starts to flush is flushed whole, even if `lower`
     * pauses. */
    bool is_open = self->phase == TLS_OPEN && self->ssl_object != NULL;
    bool may_flush = !self->lower_paused;
    if (is_open && encrypt_backlog(self) < 0) {
        return rl_tls_fail(self);
    }
    for (const Py_buffer *view = views; view < views + view_count; view++) {
        Py_ssize_t encrypted_size =
            is_open && self->backlog.count == 0
                ? encrypt_data(self, view->buf, (size_t)view->len, may_flush)
                : 0;
        if (encrypted_size < 0 ||
            (encrypted_size < view->len &&
             rl_write_queue_append(&self->backlog, view, (size_t)encrypted_size, NULL) < 0)) {
            return rl_tls_fail(self);
        }
    }
    return is_open && rl_tls_flush(self, may_flush) < 0 ? rl_tls_fail(self) : 0;
}

PyObject *
rl_tls_write(rl_tls *self, PyObject *const *args, Py_ssize_t nargs, PyObject *kwnames)
{
    static const rl_signature signature = {"write", {"data"}, 1, false};
    PyObject *data;
    Py_buffer view;
    if (rl_parse_one_argument(&signature, args, nargs, kwnames, &data) < 0 ||
        rl_view_acquire_source(data, &view, "data: expecting a bytes-like instance, got %U") < 0) {
        return NULL;
    }
    int status = view.len == 0 ? 0 : write_views(self, &view, 1);
    PyBuffer_Release(&view);
    return rl_status_to_none(status);
}

PyObject *
rl_tls_writelines(rl_tls *self, PyObject *const *args, Py_ssize_t nargs, PyObject *kwnames)
{
    rl_views views;
    if (rl_views_open(&views, args, nargs, kwnames) < 0) {
        return NULL;
    }
    int status = write_views(self, views.items, views.count);
    rl_views_close(&views);
    return rl_status_to_none(status);
}

/* The remaining functions implement the read path. */

typedef enum { READ_FAILED = -1, READ_ALL, READ_FILLED, READ_CLOSE_NOTIFY } read_status;

/* Returns the number of bytes written to `buffer`, or -1. */
static Py_ssize_t
decrypt_record(rl_tls *self, char *buffer, Py_ssize_t capacity)
{
    rl_state *state = self->loop->state;
    PyObject *size = PyLong_FromSsize_t(Py_MIN(capacity, MAX_RECORD_BYTES));
    Py_ssize_t decrypted_size = -1;
    if (size != NULL && can_use_raw_methods(self)) {
        PyObject *args[] = {size, rl_span_new(state, buffer, capacity, true)};
        decrypted_size =
            args[1] ? rl_result_to_count(rl_tls_call(self, self->raw_read, args, 2)) : -1;
        rl_span_release(args[1]);
        Py_DECREF(size);
        return decrypted_size;
    }
    PyObject *data = call_ssl_method(self, state->names.read, size);
    Py_buffer view;
    if (data != NULL && PyObject_GetBuffer(data, &view, PyBUF_SIMPLE) == 0) {
        if (view.len > capacity) {
            PyErr_Format(PyExc_ValueError, "SSLObject.read() returned %zd bytes; the limit is %zd",
                         view.len, capacity);
        }
        else {
            decrypted_size = view.len;
            if (decrypted_size > 0) {
                memcpy(buffer, view.buf, (size_t)decrypted_size);
            }
        }
        PyBuffer_Release(&view);
    }
    Py_XDECREF(data);
    return decrypted_size;
}

/* Stops as soon as `incoming` is empty, because the exception that a further read would raise costs
 * more than decrypting a small record. */
static read_status
decrypt_into(rl_tls *self, char *buffer, Py_ssize_t size, Py_ssize_t *filled_size)
{
    for (*filled_size = 0;;) {
        Py_ssize_t capacity = size - *filled_size;
        Py_ssize_t decrypted_size = decrypt_record(self, buffer + *filled_size, capacity);
        self->has_partial_record = decrypted_size >= capacity;
        if (decrypted_size == 0) {
            return READ_CLOSE_NOTIFY;
        }
        if (decrypted_size < 0) {
            return clear_retry_error(self) ? READ_ALL : READ_FAILED;
        }
        *filled_size += Py_MIN(decrypted_size, capacity);
        if (*filled_size == size) {
            return READ_FILLED;
        }
        Py_ssize_t remaining_size = rl_tls_get_pending_size(self, self->incoming);
        if (remaining_size <= 0) {
            return remaining_size < 0 ? READ_FAILED : READ_ALL;
        }
    }
}

static read_status
deliver_bytes(rl_tls *self, Py_ssize_t ciphertext_size)
{
    /* `ssl_object` may already contain part of a record. */
    Py_ssize_t size = ciphertext_size + MAX_RECORD_BYTES + 1, filled_size;
    rl_read_buffer read_buffer;
    if (rl_read_buffer_open(&read_buffer, self->loop, (size_t)size,
                            ciphertext_size >= RL_LARGE_READ_BYTES) < 0) {
        return READ_FAILED;
    }
    read_status read_result = decrypt_into(self, read_buffer.buffer, size, &filled_size);
    bool has_data = read_result != READ_FAILED && filled_size > 0;
    PyObject *data = rl_read_buffer_close(&read_buffer, self->loop, has_data ? filled_size : -1);
    if (has_data &&
        (data == NULL ||
         rl_result_discard(rl_invoke_method(
             self->protocol.object, self->loop->state->names.data_received, data, NULL)) < 0)) {
        read_result = READ_FAILED;
    }
    Py_XDECREF(data);
    return read_result;
}

static read_status
deliver_into_buffer(rl_tls *self, Py_ssize_t ciphertext_size)
{
    rl_state *state = self->loop->state;
    PyObject *buffer = rl_protocol_get_buffer(self->loop, &self->protocol, ciphertext_size);
    Py_buffer view;
    int status = buffer == NULL ? -1 : rl_view_acquire_destination(buffer, &view);
    Py_XDECREF(buffer);
    if (status < 0) {
        return READ_FAILED;
    }
    Py_ssize_t filled_size;
    read_status read_result = decrypt_into(self, view.buf, view.len, &filled_size);
    PyBuffer_Release(&view);
    if (read_result != READ_FAILED && filled_size > 0 &&
        rl_result_discard(rl_invoke_method_with_int(
            self->protocol.object, state->names.buffer_updated, filled_size)) < 0) {
        read_result = READ_FAILED;
    }
    return read_result;
}

int
rl_tls_update_read_flow(rl_tls *self)
{
    Py_ssize_t pending_size = rl_tls_get_pending_size(self, self->incoming);
    bool should_pause = rl_flow_should_pause(&self->read_flow, (size_t)pending_size);
    if (pending_size < 0 || should_pause == self->read_flow.paused || self->lower == NULL ||
        self->lower == Py_None) {
        return pending_size < 0 ? -1 : 0;
    }
    self->read_flow.paused = should_pause;
    rl_state *state = self->loop->state;
    return rl_result_discard(rl_invoke_method(
        self->lower, should_pause ? state->names.pause_reading : state->names.resume_reading, NULL,
        NULL));
}

/* Returns 1 if the buffer filled before all data was read, 0 if not, or -1. */
static int
deliver_plaintext(rl_tls *self)
{
    Py_ssize_t pending_size = rl_tls_get_pending_size(self, self->incoming);
    if (pending_size < 0 || (pending_size == 0 && !self->has_partial_record)) {
        return (int)pending_size;
    }
    read_status read_result = self->protocol.buffered ? deliver_into_buffer(self, pending_size)
                                                      : deliver_bytes(self, pending_size);
    if (read_result == READ_CLOSE_NOTIFY) {
        return rl_result_discard(rl_call_hook(self->loop->state, _handle_close_notify, self));
    }
    if (read_result == READ_FILLED &&
        rl_result_discard(rl_call_hook(self->loop->state, _schedule_processing, self)) < 0) {
        return -1;
    }
    return read_result;
}

/* A read may complete a renegotiation, which unblocks `backlog`, or produce a reply to send. */
static int
flush_after_read(rl_tls *self)
{
    Py_ssize_t pending_size =
        encrypt_backlog(self) < 0 ? -1 : rl_tls_get_pending_size(self, self->outgoing);
    return pending_size > 0 ? rl_tls_flush(self, false) : (int)pending_size;
}

PyObject *
rl_tls_read(rl_tls *self, PyObject *Py_UNUSED(unused))
{
    if ((self->phase != TLS_OPEN && self->phase != TLS_DRAINING) || self->ssl_object == NULL) {
        Py_RETURN_FALSE;
    }
    int has_more_data = 1;
    if (!self->reading_paused) {
        has_more_data = deliver_plaintext(self);
        if (has_more_data >= 0 && flush_after_read(self) < 0) {
            has_more_data = -1;
        }
    }
    if (has_more_data < 0 ||
        ((has_more_data > 0 || self->read_flow.paused) && rl_tls_update_read_flow(self) < 0)) {
        return rl_tls_fail(self) < 0 ? NULL : Py_NewRef(Py_False);
    }
    return PyBool_FromLong(has_more_data);
}

PyObject *
rl_tls_feed(rl_tls *self, PyObject *ciphertext)
{
    rl_state *state = self->loop->state;
    if (rl_result_discard(rl_tls_call(self, self->write_incoming, &ciphertext, 1)) < 0) {
        return NULL;
    }
    return self->phase == TLS_OPEN ? rl_tls_read(self, NULL)
                                   : rl_call_hook(state, _process_ciphertext, self);
}
