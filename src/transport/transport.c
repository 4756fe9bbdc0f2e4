/* These functions start a transport, watch its descriptor, apply flow control and close it. */
#include "transport/transport.h"

rl_transport *
rl_transport_new(rl_loop *loop, PyTypeObject *type, rl_transport_kind *kind, int fd, PyObject *file)
{
    rl_transport *self = (rl_transport *)type->tp_alloc(type, 0);
    if (self == NULL) {
        if (file == NULL) {
            rl_socket_close(fd);
        }
        return NULL;
    }
    self->kind = kind;
    self->loop = (rl_loop *)Py_NewRef(loop);
    self->file = Py_XNewRef(file);
    self->fd = fd;
    self->flow = rl_flow_new(RL_DEFAULT_HIGH_WATER_BYTES, false);
    return self;
}

/* Returns the peer's address if `is_peer` is set, otherwise the local one; None if it is unset. */
static PyObject *
get_address(rl_transport *self, bool is_peer)
{
    if (rl_family_is_native(self->family) &&
        rl_is_unpatched_socket(self->loop->state, self->file)) {
        return rl_socket_get_address(self->fd, is_peer, NULL);
    }
    PyObject *address =
        PyObject_CallMethod(self->file, is_peer ? "getpeername" : "getsockname", NULL);
    if (address == NULL && PyErr_ExceptionMatches(PyExc_OSError)) {
        PyErr_Clear();
        Py_RETURN_NONE;
    }
    return address;
}

rl_transport *
rl_transport_from_socket(rl_loop *loop, PyTypeObject *type, rl_transport_kind *kind, PyObject *sock)
{
    int fd = rl_file_get_descriptor(loop->state, sock);
    int family = fd < -1 ? -2 : rl_socket_get_attribute(loop->state, sock, "family");
    if (family < -1 || rl_watch_check_unowned(loop, fd, sock) < 0) {
        return NULL;
    }
    rl_transport *self = rl_transport_new(loop, type, kind, fd, sock);
    if (self == NULL) {
        return NULL;
    }
    self->family = (uint16_t)family;
    self->sockname = get_address(self, false);
    self->peername = self->sockname == NULL ? NULL : get_address(self, true);
    if (self->peername == NULL) {
        Py_CLEAR(self);
    }
    return self;
}

rl_endpoint
rl_transport_get_endpoint(rl_transport *self)
{
    rl_state *state = self->loop->state;
    bool pipe = self->kind->pipe;
    PyObject *custom = NULL;
    if (pipe) {
        custom = rl_guard_is_unpatched(state->guards.pipe) ? NULL : state->stdlib.os;
    }
    else if (self->file == NULL && !rl_guard_is_unpatched(state->guards.socket) && !self->closed) {
        Py_XDECREF(rl_transport_get_socket(self)); /* patched methods need a socket object */
        PyErr_Clear();
    }
    if (self->closed || self->file == NULL || pipe) {
        return (rl_endpoint){self->closed ? -1 : self->fd, pipe, custom};
    }
    rl_endpoint endpoint = rl_socket_get_endpoint(state, self->file);
    endpoint.fd = endpoint.fd == self->fd ? self->fd : -1;
    return endpoint;
}

static int
call_soon_in_context(PyObject *context, rl_transport *self, PyObject *callback, PyObject *argument)
{
    if (callback == NULL) {
        return -1;
    }
    int status = rl_loop_call_soon(self->loop, context, callback, &argument, argument != NULL);
    Py_DECREF(callback);
    return status;
}

int
rl_transport_call_soon(rl_transport *self, PyObject *callback, PyObject *argument)
{
    return call_soon_in_context(self->protocol.context, self, callback, argument);
}

static PyObject *
start_reading(rl_transport *self, PyObject *Py_UNUSED(unused))
{
    if (!self->closing && !self->reading_paused && rl_transport_watch(self, RL_READER) < 0) {
        return rl_status_to_none(rl_transport_fail(self, "Fatal error on transport"));
    }
    Py_RETURN_NONE;
}
static RL_LOCKED(start_reading);

int
rl_transport_start(rl_transport *self, PyObject *protocol, PyObject *waiter, PyObject *context,
                   bool should_read)
{
    static PyMethodDef method = {"_start_reading", start_reading_locked, METH_NOARGS, NULL};
    rl_state *state = self->loop->state;
    /* Python 3.14 passes no `context`. There connection_made runs in a separate copy, so later
     * callbacks do not see the variables that it sets. */
    bool has_context = context != NULL && context != Py_None;
    self->protocol.context = has_context ? Py_NewRef(context) : PyContext_CopyCurrent();
    if (self->protocol.context == NULL ||
        rl_protocol_set(self->loop, &self->protocol, &protocol, 1, NULL) < 0 ||
        (!self->kind->pipe && rl_watch_set_owner(self->loop, self->fd, (PyObject *)self) < 0) ||
        call_soon_in_context(context, self,
                             PyObject_GetAttr(protocol, state->names.connection_made),
                             (PyObject *)self) < 0) {
        return -1;
    }
    if ((should_read &&
         rl_transport_call_soon(self, PyCFunction_New(&method, (PyObject *)self), NULL) < 0) ||
        (waiter != NULL && waiter != Py_None &&
         rl_loop_call_soon(self->loop, NULL, state->stdlib.set_result_unless_cancelled,
                           (PyObject *[]){waiter, Py_None}, 2) < 0)) {
        return -1;
    }
    return 0;
}

PyObject *
rl_transport_check_start(rl_transport *self, int status)
{
    if (self != NULL && status < 0) {
        rl_transport_release(self);
        Py_CLEAR(self);
    }
    return (PyObject *)self;
}

static bool
is_watching(const rl_transport *self, rl_direction direction)
{
    return direction == RL_READER ? self->watching_reads : self->watching_writes;
}

static void
set_watching(rl_transport *self, rl_direction direction, bool enabled)
{
    if (direction == RL_READER) {
        self->watching_reads = enabled;
    }
    else {
        self->watching_writes = enabled;
    }
}

int
rl_transport_watch(rl_transport *self, rl_direction direction)
{
    if (is_watching(self, direction)) {
        return 0;
    }
    PyMethodDef *method =
        direction == RL_READER ? &self->kind->read_ready : &self->kind->write_ready;
    PyObject *callback = PyCFunction_New(method, (PyObject *)self);
    rl_handle *handle =
        callback ? rl_handle_new(self->loop, 0, self->protocol.context, callback, NULL, 0) : NULL;
    int status = handle ? rl_watch_add(self->loop, rl_transport_get_endpoint(self).fd, direction,
                                       handle, false, NULL)
                        : -1;
    if (status == 0) {
        set_watching(self, direction, true);
    }
    Py_XDECREF(handle);
    Py_XDECREF(callback);
    return status;
}

void
rl_transport_unwatch(rl_transport *self, rl_direction direction)
{
    if (is_watching(self, direction)) {
        set_watching(self, direction, false);
        rl_watch_remove(self->loop, self->fd, direction, (PyObject *)self);
    }
}

int
rl_transport_log(rl_transport *self, const char *level, const char *format)
{
    PyObject *logger = self->loop->state->stdlib.logger;
    return self->loop->debug
               ? rl_result_discard(PyObject_CallMethod(logger, level, "sO", format, self))
               : 0;
}

size_t
rl_transport_get_buffer_size(const rl_transport *self)
{
    return self->queue.size + self->queue.count * self->kind->chunk_overhead;
}

/* Calls pause_writing (if `should_pause`) or resume_writing, if the buffer size requires it. */
static int
notify_writer_if_needed(rl_transport *self, bool should_pause)
{
    if (rl_flow_should_pause(&self->flow, rl_transport_get_buffer_size(self)) != should_pause) {
        return 0;
    }
    return rl_flow_notify_writer(&self->flow, should_pause, self->loop, (PyObject *)self,
                                 &self->protocol);
}

int
rl_transport_pause_writer_if_full(rl_transport *self)
{
    return notify_writer_if_needed(self, true);
}

int
rl_transport_resume_writer_if_drained(rl_transport *self)
{
    return notify_writer_if_needed(self, false);
}

static int
detach_from_server(rl_transport *self)
{
    PyObject *server = self->server;
    if (server == NULL) {
        return 0;
    }
    self->server = NULL;
    int status = rl_result_discard(PyObject_CallFunctionObjArgs(
        self->loop->state->stdlib.detach_from_server, server, self, NULL));
    Py_DECREF(server);
    return status;
}

static void
fail_sendfile(rl_transport *self, PyObject *error)
{
    rl_state *state = self->loop->state;
    PyObject *waiter = Py_XNewRef(self->sendfile_waiter);
    if (waiter != NULL && rl_result_to_bool(rl_call_method(state->names.done, waiter)) == 0) {
        error =
            error != NULL && PyExceptionInstance_Check(error)
                ? Py_NewRef(error)
                : PyObject_CallFunction(PyExc_ConnectionError, "s", "Connection is closed by peer");
        if (error != NULL) {
            Py_XDECREF(rl_call_method(state->names.set_exception, waiter, error));
            Py_DECREF(error);
        }
    }
    Py_XDECREF(waiter);
}

static int
release_resources(rl_transport *self, PyObject *reason)
{
    PyObject *error = PyErr_GetRaisedException();
    if (!self->closed) {
        self->closing = self->lost = self->closed = true;
        rl_transport_unwatch(self, RL_READER);
        rl_transport_unwatch(self, RL_WRITER);
        rl_watch_clear_owner(self->loop, self->fd, (PyObject *)self);
        rl_write_queue_clear(&self->queue);
        if (self->file != NULL) {
            Py_XDECREF(rl_call_method(self->loop->state->names.close, self->file));
        }
        else {
            rl_socket_close(self->fd);
        }
        error = rl_error_keep_first(error);
        Py_CLEAR(self->protocol.object);
        Py_CLEAR(self->protocol.context);
        detach_from_server(self);
        error = rl_error_keep_first(error);
        fail_sendfile(self, reason);
        error = rl_error_keep_first(error);
    }
    PyErr_SetRaisedException(error);
    return error == NULL ? 0 : -1;
}

int
rl_transport_release(rl_transport *self)
{
    return release_resources(self, NULL);
}

static PyObject *
call_connection_lost(rl_transport *self, PyObject *error)
{
    if (!self->closed) {
        Py_XDECREF(rl_invoke_method(self->protocol.object, self->loop->state->names.connection_lost,
                                    error, NULL));
    }
    return rl_status_to_none(release_resources(self, error));
}
static RL_LOCKED(call_connection_lost);

static void
stop_reading(rl_transport *self)
{
    self->closing = true;
    rl_transport_unwatch(self, RL_READER);
    rl_watch_clear_owner(self->loop, self->fd, (PyObject *)self);
}

int
rl_transport_force_close(rl_transport *self, PyObject *error)
{
    static PyMethodDef method = {"_call_connection_lost", call_connection_lost_locked, METH_O,
                                 NULL};
    if (rl_transport_flush_batch(self) < 0) {
        return -1;
    }
    if (self->lost) {
        return 0;
    }
    /* Scheduling comes first, so that a failure leaves the transport unchanged for a retry. */
    if (rl_transport_call_soon(self, PyCFunction_New(&method, (PyObject *)self), error) < 0) {
        self->closing |= self->loop->closed;
        return -1;
    }
    self->lost = true;
    self->flow.lost_count++;
    stop_reading(self);
    rl_transport_unwatch(self, RL_WRITER);
    rl_write_queue_clear(&self->queue);
    return 0;
}

int
rl_transport_close(rl_transport *self)
{
    if (rl_transport_flush_batch(self) < 0) {
        return -1;
    }
    if (self->closing) {
        return 0;
    }
    if (self->queue.count == 0) {
        return rl_transport_force_close(self, Py_None);
    }
    if (self->kind->pipe) { /* a write pipe keeps its read watch, to detect that the peer closed */
        self->closing = true;
    }
    else {
        stop_reading(self);
    }
    return 0;
}

int
rl_transport_finish_writing(rl_transport *self)
{
    rl_transport_unwatch(self, RL_WRITER);
    if (!self->closing || self->lost) {
        return 0;
    }
    self->lost = true;
    self->flow.lost_count++;
    return rl_result_discard(call_connection_lost(self, Py_None));
}

static int
log_failure(rl_transport *self, const char *message, PyObject *error)
{
    if (!self->loop->debug) {
        return 0;
    }
    PyObject *message_object = PyUnicode_FromString(message);
    int status =
        message_object == NULL
            ? -1
            : rl_result_discard(rl_call_hook(self->loop->state, _log_transport_failure, self->loop,
                                             (PyObject *)self, message_object, error));
    Py_XDECREF(message_object);
    return status;
}

int
rl_transport_fail(rl_transport *self, const char *message)
{
    if (rl_error_is_exit()) {
        return -1;
    }
    PyObject *error = PyErr_GetRaisedException();
    bool is_expected = PyErr_GivenExceptionMatches(error, PyExc_OSError);
    if (is_expected && self->kind->write_ready.ml_meth == NULL) {
        /* On a read pipe, only EIO is expected: a terminal returns it after a hang-up. */
        Py_ssize_t error_code = rl_result_to_count(PyObject_GetAttrString(error, "errno"));
        is_expected = error_code == EIO;
        PyErr_Clear();
    }
    int status;
    if (is_expected) {
        status = log_failure(self, message, error);
    }
    else {
        PyErr_SetRaisedException(Py_NewRef(error));
        status = rl_report_error(self->loop, message, (PyObject *)self, self->protocol.object);
    }
    PyObject *reporting_error = PyErr_GetRaisedException();
    status |= rl_transport_force_close(self, error);
    PyErr_SetRaisedException(rl_error_keep_first(reporting_error));
    Py_DECREF(error);
    return status;
}
