/* These functions implement the write path of stream sockets and pipes. */
#include "transport/stream.h"

#define MAX_IOVEC_COUNT 1024
/* Copying a chunk of this size is faster than the kernel's handling of one more iovec. */
#define SMALL_CHUNK_BYTES 512

#define TYPE_ERROR_FORMAT "data argument must be a bytes, bytearray, or memoryview object, not %R"

static rl_io_status
send_vectors(rl_transport *self, rl_endpoint endpoint, struct iovec *vectors, int vector_count,
             bool use_sendmsg, size_t *sent_size)
{
    rl_counter_add(&self->loop->counters.traffic, 1);
    if (RL_UNLIKELY(rl_virtual_has_hooks(&self->loop->virtual))) {
        rl_virtual_record_send(self->loop, endpoint.fd);
    }
    return rl_send(endpoint, vectors, vector_count, use_sendmsg, sent_size);
}

/* Returns whether the standard loop would use sendmsg for the write queue and for writelines. */
static bool
uses_sendmsg(const rl_transport *self)
{
    return RL_HAS_SENDMSG && !self->kind->pipe;
}

/* socket.sendmsg raises an audit event, so the endpoint calls it while an audit hook is set. */
static rl_endpoint
get_sendmsg_endpoint(rl_transport *self)
{
    bool is_audited = uses_sendmsg(self) && !self->closed && rl_is_audited();
    if (is_audited) {
        Py_XDECREF(rl_transport_get_socket(self));
        PyErr_Clear();
    }
    rl_endpoint endpoint = rl_transport_get_endpoint(self);
    endpoint.custom = is_audited ? self->file : endpoint.custom;
    return endpoint;
}

static int
fail_with_write_error(rl_transport *self)
{
    return rl_transport_fail(self, self->kind->pipe ? "Fatal write error on pipe transport"
                                                    : "Fatal write error on socket transport");
}

static rl_io_status
send_queued_data(rl_transport *self)
{
    rl_endpoint endpoint = get_sendmsg_endpoint(self);
    struct iovec vectors[MAX_IOVEC_COUNT];
    int vector_count = (int)Py_MIN(self->queue.count, MAX_IOVEC_COUNT);
    for (int i = 0; i < vector_count; i++) {
        const rl_chunk *chunk = rl_write_queue_peek(&self->queue) + i;
        vectors[i] = (struct iovec){(void *)chunk->data, chunk->size};
    }
    size_t sent_size = 0;
    rl_io_status io_status = vector_count == 0 ? RL_DONE
                                               : send_vectors(self, endpoint, vectors, vector_count,
                                                              uses_sendmsg(self), &sent_size);
    rl_write_queue_consume(&self->queue, sent_size);
    return io_status;
}

static int
shut_down_writing(rl_transport *self)
{
    rl_endpoint endpoint = rl_transport_get_endpoint(self);
    if (endpoint.custom != NULL) {
        return rl_result_discard(PyObject_CallMethod(endpoint.custom, "shutdown", "i", SHUT_WR));
    }
    return rl_socket_shut_down(endpoint.fd) < 0 ? rl_socket_raise() : 0;
}

static int
wake_sendfile_waiter(rl_transport *self)
{
    PyObject *waiter = Py_XNewRef(self->sendfile_waiter);
    if (waiter == NULL) {
        return 0;
    }
    int status = rl_result_discard(PyObject_CallFunctionObjArgs(
        self->loop->state->stdlib.set_result_unless_cancelled, waiter, Py_None, NULL));
    Py_DECREF(waiter);
    return status;
}

static PyObject *
rl_stream_handle_writable(rl_transport *self, PyObject *Py_UNUSED(unused))
{
    if (self->queue.count > 0 && send_queued_data(self) == RL_FAILED) {
        return rl_status_to_none(fail_with_write_error(self));
    }
    bool may_resume = !self->kind->pipe || self->queue.count == 0;
    if (may_resume && rl_transport_resume_writer_if_drained(self) < 0) {
        return NULL;
    }
    if (self->queue.count > 0 || self->lost) {
        Py_RETURN_NONE;
    }
    if (wake_sendfile_waiter(self) < 0 || rl_transport_finish_writing(self) < 0) {
        return NULL;
    }
    return rl_status_to_none(self->eof_written && !self->closing ? shut_down_writing(self) : 0);
}
RL_LOCKED(rl_stream_handle_writable);

static int
check_writable(rl_transport *self, const char *method)
{
    if (RL_UNLIKELY(self->eof_written)) {
        PyErr_Format(PyExc_RuntimeError, "Cannot call %s() after write_eof()", method);
        return -1;
    }
    if (RL_UNLIKELY(self->sendfile_waiter != NULL)) {
        PyErr_Format(PyExc_RuntimeError, "unable to %s; sendfile is in progress", method);
        return -1;
    }
    return 0;
}

static bool
is_closed_for_writing(const rl_transport *self)
{
    return self->lost || (self->closing && self->kind->pipe);
}

static int
drop_write(rl_transport *self)
{
    return rl_flow_drop_write(&self->flow, self->loop->state,
                              self->kind->pipe
                                  ? "pipe closed by peer or os.write(pipe, data) raised exception."
                                  : "socket.send() raised exception.");
}

/* Call after appending to the write queue. Watches for writability and applies flow control. */
static int
send_when_writable(rl_transport *self)
{
    if (self->lost) { /* the send() of a socket subclass closed the transport */
        rl_write_queue_clear(&self->queue);
        return 0;
    }
    if (rl_transport_watch(self, RL_WRITER) < 0) {
        return self->loop->closed ? -1 : fail_with_write_error(self);
    }
    return rl_transport_pause_writer_if_full(self);
}

int
rl_transport_flush_batch(rl_transport *self)
{
    if (!self->is_batching) {
        return 0;
    }
    self->is_batching = false;
    bool has_small_chunks = self->queue.size <= (size_t)self->queue.count * SMALL_CHUNK_BYTES;
    if ((has_small_chunks && rl_write_queue_join(&self->queue) < 0) ||
        send_queued_data(self) == RL_FAILED) {
        return fail_with_write_error(self);
    }
    return self->queue.count > 0 ? send_when_writable(self) : 0;
}

static PyObject *
flush_batch(rl_transport *self, PyObject *Py_UNUSED(unused))
{
    return rl_status_to_none(rl_transport_flush_batch(self));
}
static RL_LOCKED(flush_batch);

static bool
can_batch(rl_transport *self, const Py_buffer *views, Py_ssize_t view_count)
{
    if (!rl_loop_is_batching(self->loop) || self->kind->pipe || self->fd_exposed) {
        return false;
    }
    /* A socket with overridden or patched methods may expect to see each write. */
    if (!self->is_batching &&
        (rl_transport_get_endpoint(self).custom != NULL || self->queue.count > 0)) {
        return false;
    }
    return !self->lost && self->queue.count + view_count <= MAX_IOVEC_COUNT &&
           rl_flow_can_batch(&self->flow, self->queue.size + rl_views_sum_sizes(views, view_count));
}

/* Returns 1 if `views` were added to this iteration's batch. Otherwise flushes the transport's
 * batched writes and returns 0, or -1 on failure. */
static int
add_to_batch(rl_transport *self, const Py_buffer *views, Py_ssize_t view_count)
{
    if (!can_batch(self, views, view_count)) {
        return rl_transport_flush_batch(self);
    }
    if (!self->is_batching) {
        self->is_batching = rl_batch_add(&self->loop->batch, (PyObject *)self, flush_batch_locked);
    }
    if (!self->is_batching) {
        return 0;
    }
    return rl_write_queue_extend(&self->queue, views, view_count) < 0 &&
                   fail_with_write_error(self) < 0
               ? -1
               : 1;
}

static int
write_view(rl_transport *self, const Py_buffer *view)
{
    if (view->len == 0) {
        return 0;
    }
    int batch_status = self->loop->batch.is_enabled ? add_to_batch(self, view, 1) : 0;
    if (batch_status != 0) {
        return batch_status;
    }
    if (RL_UNLIKELY(is_closed_for_writing(self))) {
        return drop_write(self);
    }
    size_t sent_size = 0, size = (size_t)view->len;
    if (self->queue.count == 0 &&
        send_vectors(self, rl_transport_get_endpoint(self), &(struct iovec){view->buf, size}, 1,
                     false, &sent_size) == RL_FAILED) {
        return fail_with_write_error(self);
    }
    if (sent_size == size) {
        return 0;
    }
    if (rl_write_queue_append(&self->queue, view, sent_size, NULL) < 0) {
        return fail_with_write_error(self); /* continuing would leave a gap in the stream */
    }
    return send_when_writable(self);
}

static PyObject *
write_method(rl_transport *self, PyObject *const *args, Py_ssize_t nargs, PyObject *kwnames)
{
    static const rl_signature signature = {"write", {"data"}, 1, false};
    PyObject *data;
    Py_buffer view;
    if (rl_parse_one_argument(&signature, args, nargs, kwnames, &data) < 0 ||
        rl_view_acquire_source(data, &view, TYPE_ERROR_FORMAT) < 0) {
        return NULL;
    }
    int status = check_writable(self, "write") < 0 ? -1 : write_view(self, &view);
    PyBuffer_Release(&view);
    return rl_status_to_none(status);
}

static int
write_views(rl_transport *self, const rl_views *views)
{
    if (check_writable(self, "writelines") < 0) {
        return -1;
    }
    if (views->count == 0) {
        return 0;
    }
    int batch_status =
        self->loop->batch.is_enabled ? add_to_batch(self, views->items, views->count) : 0;
    if (batch_status != 0) {
        return batch_status;
    }
    if (is_closed_for_writing(self)) {
        return drop_write(self);
    }
    size_t sent_size = 0;
    if (self->queue.count == 0) {
        struct iovec vectors[MAX_IOVEC_COUNT];
        int vector_count = (int)Py_MIN(views->count, MAX_IOVEC_COUNT);
        for (int i = 0; i < vector_count; i++) {
            vectors[i] = (struct iovec){views->items[i].buf, (size_t)views->items[i].len};
        }
        if (send_vectors(self, get_sendmsg_endpoint(self), vectors, vector_count,
                         uses_sendmsg(self), &sent_size) == RL_FAILED) {
            return fail_with_write_error(self);
        }
    }
    for (Py_ssize_t i = 0; i < views->count; i++) {
        size_t size = (size_t)views->items[i].len;
        if (sent_size < size &&
            rl_write_queue_append(&self->queue, &views->items[i], sent_size, NULL) < 0) {
            return fail_with_write_error(self);
        }
        sent_size -= Py_MIN(sent_size, size);
    }
    return self->queue.count > 0 ? send_when_writable(self) : 0;
}

static PyObject *
writelines(rl_transport *self, PyObject *const *args, Py_ssize_t nargs, PyObject *kwnames)
{
    rl_views views;
    if (rl_views_open(&views, args, nargs, kwnames) < 0) {
        return NULL;
    }
    int status = write_views(self, &views);
    rl_views_close(&views);
    return rl_status_to_none(status);
}

static PyObject *
write_eof(rl_transport *self, PyObject *Py_UNUSED(unused))
{
    if (self->kind->pipe) {
        return rl_status_to_none(rl_transport_close(self));
    }
    if (rl_transport_flush_batch(self) < 0) {
        return NULL;
    }
    if (self->closing || self->eof_written) {
        Py_RETURN_NONE;
    }
    self->eof_written = true;
    return rl_status_to_none(self->queue.count == 0 ? shut_down_writing(self) : 0);
}

static PyObject *
can_write_eof(PyObject *Py_UNUSED(self), PyObject *Py_UNUSED(unused))
{
    Py_RETURN_TRUE;
}

/* Rejects writes until end_sendfile. Returns a future that is done once the write queue is empty.
 */
static PyObject *
begin_sendfile(rl_transport *self, PyObject *Py_UNUSED(unused))
{
    PyObject *waiter =
        rl_transport_flush_batch(self) < 0 ? NULL : rl_loop_create_future(self->loop);
    if (waiter == NULL || check_writable(self, "sendfile") < 0) {
        Py_XDECREF(waiter);
        return NULL;
    }
    self->sendfile_waiter = Py_NewRef(waiter);
    if (self->queue.count == 0 && wake_sendfile_waiter(self) < 0) {
        Py_CLEAR(self->sendfile_waiter);
        Py_CLEAR(waiter);
    }
    return waiter;
}

static PyObject *
end_sendfile(rl_transport *self, PyObject *Py_UNUSED(unused))
{
    Py_CLEAR(self->sendfile_waiter);
    Py_RETURN_NONE;
}

static RL_LOCKED(begin_sendfile);
static RL_LOCKED(end_sendfile);
static RL_LOCKED(write_eof);
static RL_LOCKED_KEYWORDS(write_method);
static RL_LOCKED_KEYWORDS(writelines);

PyMethodDef rl_stream_write_methods[] = {
    {"_begin_sendfile", begin_sendfile_locked, METH_NOARGS, NULL},
    {"_end_sendfile", end_sendfile_locked, METH_NOARGS, NULL},
    {"can_write_eof", can_write_eof, METH_NOARGS, NULL},
    {"write", RL_METHOD(write_method_locked), METH_FASTCALL | METH_KEYWORDS, NULL},
    {"write_eof", write_eof_locked, METH_NOARGS, NULL},
    {"writelines", RL_METHOD(writelines_locked), METH_FASTCALL | METH_KEYWORDS, NULL},
    {0},
};
