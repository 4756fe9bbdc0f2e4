/* This file defines the transports for the two ends of a pipe, a terminal, or a socket used as a
 * pipe. */
#include "transport/stream.h"

static int
handle_eof(rl_transport *self)
{
    if (rl_transport_log(self, "info", "%r was closed by peer") < 0) {
        return -1;
    }
    PyObject *protocol = Py_XNewRef(self->protocol.object),
             *name = self->loop->state->names.eof_received;
    int status =
        protocol ? rl_transport_call_soon(self, PyObject_GetAttr(protocol, name), NULL) : 0;
    Py_XDECREF(protocol);
    if (status < 0) {
        return rl_transport_fail(self, "Fatal error on pipe transport");
    }
    return rl_transport_force_close(self, Py_None);
}

static PyObject *
handle_readable(rl_transport *self, PyObject *Py_UNUSED(unused))
{
    PyObject *data;
    rl_io_status io_status = rl_read_bytes(self->loop, rl_transport_get_endpoint(self),
                                           RL_READ_SIZE, &self->last_read_was_large, NULL, &data);
    if (io_status != RL_DONE) {
        return rl_status_to_none(io_status == RL_FAILED
                                     ? rl_transport_fail(self, "Fatal read error on pipe transport")
                                     : 0);
    }
    int status =
        PyBytes_GET_SIZE(data) == 0
            ? handle_eof(self)
            : rl_result_discard(rl_invoke_method(
                  self->protocol.object, self->loop->state->names.data_received, data, NULL));
    Py_DECREF(data);
    return rl_status_to_none(status);
}
static RL_LOCKED(handle_readable);

/* The writing end is reported readable only when the reading end has closed. */
static PyObject *
handle_peer_close(rl_transport *self, PyObject *Py_UNUSED(unused))
{
    if (rl_transport_log(self, "info", "%r was closed by peer") < 0) {
        return NULL;
    }
    PyObject *error =
        self->queue.count > 0 ? PyObject_CallNoArgs(PyExc_BrokenPipeError) : Py_NewRef(Py_None);
    int status = error == NULL ? -1 : rl_transport_force_close(self, error);
    Py_XDECREF(error);
    return rl_status_to_none(status);
}
static RL_LOCKED(handle_peer_close);

static rl_transport_kind reading_kind = {
    .read_ready = {"_read_ready", handle_readable_locked, METH_NOARGS, NULL},
    .pipe = true,
};

static rl_transport_kind writing_kind = {
    .read_ready = {"_read_ready", handle_peer_close_locked, METH_NOARGS, NULL},
    .write_ready = {"_write_ready", rl_stream_handle_writable_locked, METH_NOARGS, NULL},
    .pipe = true,
};

/* Returns a read or write pipe transport. `args` is (loop, pipe, protocol, waiter). */
static PyObject *
create_pipe_transport(PyObject *module, PyObject *const *args, Py_ssize_t nargs, bool is_writer)
{
    rl_loop *loop = rl_loop_parse_argument(module, args, nargs, 4);
    int fd = loop == NULL ? -2 : rl_file_get_descriptor(loop->state, args[1]);
    if (fd < -1) {
        return NULL;
    }
    rl_pipe_kind pipe_kind = rl_pipe_prepare(fd);
    if (pipe_kind == RL_PIPE_FAILED) {
        return PyErr_SetFromErrno(PyExc_OSError);
    }
    if (pipe_kind == RL_NOT_A_PIPE) {
        PyErr_SetString(PyExc_ValueError,
                        is_writer
                            ? "Pipe transport is only for pipes, sockets and character devices"
                            : "Pipe transport is for pipes/sockets only.");
        return NULL;
    }
    rl_state *state = loop->state;
    rl_transport *self =
        rl_transport_new(loop, is_writer ? state->types.write_pipe : state->types.read_pipe,
                         is_writer ? &writing_kind : &reading_kind, fd, args[1]);
    bool watch_reads = !is_writer || pipe_kind == RL_PIPE;
    return rl_transport_check_start(
        self, self ? rl_transport_start(self, args[2], args[3], NULL, watch_reads) : -1);
}

static PyObject *
create_read_pipe_transport(PyObject *module, PyObject *const *args, Py_ssize_t nargs)
{
    return create_pipe_transport(module, args, nargs, false);
}

static PyObject *
create_write_pipe_transport(PyObject *module, PyObject *const *args, Py_ssize_t nargs)
{
    return create_pipe_transport(module, args, nargs, true);
}

static PyMethodDef functions[] = {
    {"create_read_pipe_transport", RL_METHOD(create_read_pipe_transport), METH_FASTCALL, NULL},
    {"create_write_pipe_transport", RL_METHOD(create_write_pipe_transport), METH_FASTCALL, NULL},
    {0},
};

int
rl_pipe_exec(PyObject *module)
{
    rl_state *state = PyModule_GetState(module);
    if (rl_transport_add_type(module, "reactorloop._core.ReadPipeTransport",
                              state->stdlib.ReadTransport, RL_READS, NULL,
                              &state->types.read_pipe) < 0 ||
        rl_transport_add_type(module, "reactorloop._core.WritePipeTransport",
                              state->stdlib.Transport, RL_WRITES, rl_stream_write_methods,
                              &state->types.write_pipe) < 0) {
        return -1;
    }
    return PyModule_AddFunctions(module, functions);
}
