/* These functions create stream transports and implement their read path. */
#include "transport/stream.h"

#define READ_ERROR_MESSAGE "Fatal read error on socket transport"

static int
handle_eof(rl_transport *self)
{
    if (rl_transport_log(self, "debug", "%r received EOF") < 0) {
        return -1;
    }
    int keep_open = rl_result_to_bool(
        rl_invoke_method(self->protocol.object, self->loop->state->names.eof_received, NULL, NULL));
    if (keep_open < 0) {
        return rl_transport_fail(self, "Fatal error: protocol.eof_received() call failed.");
    }
    if (keep_open) {
        rl_transport_unwatch(self, RL_READER);
    }
    return keep_open ? 0 : rl_transport_close(self);
}

static int
read_into_bytes(rl_transport *self)
{
    PyObject *data;
    rl_io_status io_status = rl_read_bytes(self->loop, rl_transport_get_endpoint(self),
                                           RL_READ_SIZE, &self->last_read_was_large, NULL, &data);
    if (io_status != RL_DONE) {
        return io_status == RL_FAILED ? rl_transport_fail(self, READ_ERROR_MESSAGE) : 0;
    }
    int status = 0;
    if (PyBytes_GET_SIZE(data) == 0) {
        status = handle_eof(self);
    }
    else if (rl_result_discard(rl_invoke_method(
                 self->protocol.object, self->loop->state->names.data_received, data, NULL)) < 0) {
        status = rl_transport_fail(self, "Fatal error: protocol.data_received() call failed.");
    }
    Py_DECREF(data);
    return status;
}

static int
read_into_buffer(rl_transport *self)
{
    PyObject *buffer = rl_protocol_get_buffer(self->loop, &self->protocol, -1);
    if (buffer == NULL) {
        return rl_transport_fail(self, "Fatal error: protocol.get_buffer() call failed.");
    }
    Py_ssize_t received_size = 0;
    rl_io_status io_status =
        rl_read_into(self->loop, rl_transport_get_endpoint(self), buffer, &received_size);
    Py_DECREF(buffer);
    if (io_status != RL_DONE) {
        return io_status == RL_FAILED ? rl_transport_fail(self, READ_ERROR_MESSAGE) : 0;
    }
    if (received_size == 0) {
        return handle_eof(self);
    }
    int status = rl_result_discard(rl_invoke_method_with_int(
        self->protocol.object, self->loop->state->names.buffer_updated, received_size));
    return status < 0
               ? rl_transport_fail(self, "Fatal error: protocol.buffer_updated() call failed.")
               : 0;
}

static PyObject *
handle_readable(rl_transport *self, PyObject *Py_UNUSED(unused))
{
    return rl_status_to_none(self->protocol.buffered ? read_into_buffer(self)
                                                     : read_into_bytes(self));
}
static RL_LOCKED(handle_readable);

rl_transport_kind rl_stream_kind = {
    .read_ready = {"_read_ready", handle_readable_locked, METH_NOARGS, NULL},
    .write_ready = {"_write_ready", rl_stream_handle_writable_locked, METH_NOARGS, NULL},
};

/* Ignores OSError, because a stream socket that is not TCP rejects TCP_NODELAY. */
static int
disable_nagle(rl_endpoint endpoint)
{
    if (endpoint.custom == NULL) {
        setsockopt(endpoint.fd, IPPROTO_TCP, TCP_NODELAY, (const char *)&(int){1}, sizeof(int));
        return 0;
    }
    Py_XDECREF(
        PyObject_CallMethod(endpoint.custom, "setsockopt", "iii", IPPROTO_TCP, TCP_NODELAY, 1));
    if (PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_OSError)) {
        PyErr_Clear();
    }
    return PyErr_Occurred() ? -1 : 0;
}

int
rl_stream_start(rl_transport *self, PyObject *protocol, PyObject *waiter, PyObject *context)
{
    if (rl_family_is_ip(self->family) && disable_nagle(rl_transport_get_endpoint(self)) < 0) {
        return -1;
    }
    return rl_transport_start(self, protocol, waiter, context, true);
}

/* Implements create_socket_transport(loop, sock, protocol, waiter, context). */
static PyObject *
create_socket_transport(PyObject *module, PyObject *const *args, Py_ssize_t nargs)
{
    rl_loop *loop = rl_loop_parse_argument(module, args, nargs, 5);
    rl_transport *self =
        loop ? rl_transport_from_socket(loop, loop->state->types.stream, &rl_stream_kind, args[1])
             : NULL;
    return rl_transport_check_start(self,
                                    self ? rl_stream_start(self, args[2], args[3], args[4]) : -1);
}

static PyMethodDef functions[] = {
    {"create_socket_transport", RL_METHOD(create_socket_transport), METH_FASTCALL, NULL},
    {0},
};

int
rl_stream_exec(PyObject *module)
{
    rl_state *state = PyModule_GetState(module);
    if (rl_transport_add_type(module, "reactorloop._core.SocketTransport", state->stdlib.Transport,
                              RL_READS | RL_WRITES, rl_stream_write_methods,
                              &state->types.stream) < 0 ||
        rl_result_discard(PyObject_CallOneArg(state->stdlib.mark_socket_transport,
                                              (PyObject *)state->types.stream)) < 0) {
        return -1;
    }
    return PyModule_AddFunctions(module, functions);
}
