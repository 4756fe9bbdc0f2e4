/* The datagram transport. Like asyncio's, it reads one datagram per iteration. */
#include "transport/transport.h"

#define WRITE_ERROR_MESSAGE "Fatal write error on datagram transport"

/* Passes the current exception to error_received if it is an OSError. Any other is fatal. */
static int
handle_error(rl_transport *self, const char *message)
{
    if (!PyErr_ExceptionMatches(PyExc_OSError)) {
        return rl_transport_fail(self, message);
    }
    PyObject *error = PyErr_GetRaisedException();
    int status = rl_result_discard(rl_invoke_method(
        self->protocol.object, self->loop->state->names.error_received, error, NULL));
    Py_DECREF(error);
    return status;
}

static rl_io_status
receive_datagram(rl_transport *self, PyObject **data, PyObject **sender)
{
    rl_endpoint endpoint = rl_transport_get_endpoint(self);
    if (rl_family_is_native(self->family) && endpoint.custom == NULL) {
        rl_address address = RL_EMPTY_ADDRESS;
        rl_io_status io_status =
            rl_read_bytes(self->loop, endpoint, RL_READ_SIZE, &(bool){false}, &address, data);
        if (io_status != RL_DONE) {
            return io_status;
        }
        *sender = rl_address_to_object(&address, &self->datagram->last_sender);
        return *sender == NULL ? RL_FAILED : RL_DONE;
    }
    PyObject *pair = PyObject_CallMethod(self->file, "recvfrom", "n", (Py_ssize_t)RL_READ_SIZE);
    rl_io_status io_status = rl_io_classify_method(pair);
    if (io_status == RL_DONE) {
        *data = PySequence_GetItem(pair, 0);
        *sender = *data == NULL ? NULL : PySequence_GetItem(pair, 1);
        Py_DECREF(pair);
    }
    return io_status == RL_DONE && *sender == NULL ? RL_FAILED : io_status;
}

static PyObject *
handle_readable(rl_transport *self, PyObject *Py_UNUSED(unused))
{
    PyObject *data = NULL, *sender = NULL, *name = self->loop->state->names.datagram_received;
    rl_io_status io_status = receive_datagram(self, &data, &sender);
    if (RL_RESETS_UNCONNECTED_SOCKETS && io_status == RL_FAILED && self->peername == Py_None &&
        PyErr_ExceptionMatches(PyExc_ConnectionResetError)) {
        PyErr_Clear(); /* one unreachable peer is not an error for an unconnected socket */
        io_status = RL_WOULD_BLOCK;
    }
    int status = 0;
    if (io_status == RL_DONE) {
        status = rl_result_discard(rl_invoke_method(self->protocol.object, name, data, sender));
    }
    else if (io_status == RL_FAILED) {
        status = handle_error(self, "Fatal read error on datagram transport");
    }
    Py_XDECREF(data);
    Py_XDECREF(sender);
    return rl_status_to_none(status);
}
static RL_LOCKED(handle_readable);

static rl_io_status
send_datagram(rl_transport *self, const char *data, size_t size, PyObject *recipient)
{
    int connected = PyObject_IsTrue(self->peername);
    rl_endpoint endpoint = rl_transport_get_endpoint(self);
    rl_address_cache *cache = &self->datagram->last_recipient;
    rl_counter_add(&self->loop->counters.traffic, 1);
    if (connected != 0) {
        struct iovec vector = {(void *)data, size};
        return connected < 0 ? RL_FAILED : rl_send(endpoint, &vector, 1, false, &(size_t){0});
    }
    if (endpoint.custom == NULL && !rl_is_audited() &&
        rl_address_from_object(recipient, self->family, cache)) {
        return rl_io_classify_syscall(
            rl_socket_send_to(endpoint.fd, data, size, &cache->address.any, cache->address.size));
    }
    PyObject *result = PyObject_CallMethod(self->file != NULL ? self->file : Py_None, "sendto",
                                           "y#O", data, (Py_ssize_t)size, recipient);
    rl_io_status io_status = rl_io_classify_method(result);
    Py_XDECREF(result);
    return io_status;
}

static PyObject *
handle_writable(rl_transport *self, PyObject *Py_UNUSED(unused))
{
    rl_io_status io_status = RL_DONE;
    while (io_status == RL_DONE && self->queue.count > 0) {
        rl_chunk chunk = *rl_write_queue_peek(&self->queue);
        Py_INCREF(chunk.owner); /* sending may run Python code that empties the write queue */
        Py_INCREF(chunk.address);
        io_status = send_datagram(self, chunk.data, chunk.size, chunk.address);
        if (io_status != RL_WOULD_BLOCK && self->queue.count > 0) {
            rl_write_queue_pop(&self->queue);
        }
        Py_DECREF(chunk.owner);
        Py_DECREF(chunk.address);
    }
    if (io_status == RL_FAILED) {
        return rl_status_to_none(handle_error(self, WRITE_ERROR_MESSAGE));
    }
    if (rl_transport_resume_writer_if_drained(self) < 0) {
        return NULL;
    }
    return rl_status_to_none(self->queue.count == 0 ? rl_transport_finish_writing(self) : 0);
}
static RL_LOCKED(handle_writable);

static int
check_recipient(PyObject *remote_address, PyObject *recipient)
{
    int is_allowed =
        recipient == Py_None ? 1 : PyObject_RichCompareBool(recipient, remote_address, Py_EQ);
    if (is_allowed == 0) {
        PyErr_Format(PyExc_ValueError, "Invalid address: must be None or %S", remote_address);
    }
    return is_allowed > 0 ? 0 : -1;
}

static int
send_view(rl_transport *self, const Py_buffer *view, PyObject *recipient)
{
    PyObject *remote_address = self->datagram->remote_address;
    if (remote_address != NULL && check_recipient(remote_address, recipient) < 0) {
        return -1;
    }
    recipient = remote_address != NULL ? remote_address : recipient;
    if (self->closed || (self->lost && remote_address != NULL)) {
        return rl_flow_drop_write(&self->flow, self->loop->state,
                                  "socket.send() raised exception.");
    }
    rl_io_status io_status = self->queue.count > 0
                                 ? RL_WOULD_BLOCK
                                 : send_datagram(self, view->buf, (size_t)view->len, recipient);
    if (io_status != RL_WOULD_BLOCK || self->lost) {
        return io_status == RL_FAILED ? handle_error(self, WRITE_ERROR_MESSAGE) : 0;
    }
    if (rl_transport_watch(self, RL_WRITER) < 0 ||
        rl_write_queue_append(&self->queue, view, 0, recipient) < 0) {
        return -1;
    }
    return rl_transport_pause_writer_if_full(self);
}

static PyObject *
sendto_method(rl_transport *self, PyObject *const *args, Py_ssize_t nargs, PyObject *kwnames)
{
    static const rl_signature signature = {"sendto", {"data", "addr"}, 1, false};
    PyObject *arguments[2];
    Py_buffer view;
    if (rl_parse_arguments(&signature, args, nargs, kwnames, arguments, NULL) < 0 ||
        rl_view_acquire_source(arguments[0], &view,
                               "data argument must be a bytes-like object, not %R") < 0) {
        return NULL;
    }
    int status = send_view(self, &view, arguments[1] != NULL ? arguments[1] : Py_None);
    PyBuffer_Release(&view);
    return rl_status_to_none(status);
}
static RL_LOCKED_KEYWORDS(sendto_method);

static rl_transport_kind kind = {
    .read_ready = {"_read_ready", handle_readable_locked, METH_NOARGS, NULL},
    .write_ready = {"_sendto_ready", handle_writable_locked, METH_NOARGS, NULL},
    .chunk_overhead = 8, /* the size of a UDP header */
};

static int
start_transport(rl_transport *self, PyObject *protocol, PyObject *waiter, PyObject *address)
{
    int has_peer = PyObject_IsTrue(address);
    if (has_peer < 0) {
        return -1;
    }
    self->datagram = PyMem_Calloc(1, sizeof *self->datagram);
    if (self->datagram == NULL) {
        PyErr_NoMemory();
        return -1;
    }
    self->datagram->remote_address = has_peer ? Py_NewRef(address) : NULL;
    return rl_transport_start(self, protocol, waiter, NULL, true);
}

/* Implements create_datagram_transport(loop, sock, protocol, waiter, address). */
static PyObject *
create_datagram_transport(PyObject *module, PyObject *const *args, Py_ssize_t nargs)
{
    rl_loop *loop = rl_loop_parse_argument(module, args, nargs, 5);
    rl_transport *self =
        loop ? rl_transport_from_socket(loop, loop->state->types.datagram, &kind, args[1]) : NULL;
    return rl_transport_check_start(self,
                                    self ? start_transport(self, args[2], args[3], args[4]) : -1);
}

static PyMethodDef methods[] = {
    {"sendto", RL_METHOD(sendto_method_locked), METH_FASTCALL | METH_KEYWORDS, NULL},
    {0},
};

static PyMethodDef functions[] = {
    {"create_datagram_transport", RL_METHOD(create_datagram_transport), METH_FASTCALL, NULL},
    {0},
};

int
rl_datagram_exec(PyObject *module)
{
    rl_state *state = PyModule_GetState(module);
    PyObject *bases = PyTuple_Pack(2, state->stdlib.Transport, state->stdlib.DatagramTransport);
    int status = bases == NULL
                     ? -1
                     : rl_transport_add_type(module, "reactorloop._core.DatagramTransport", bases,
                                             RL_READS | RL_WRITES, methods, &state->types.datagram);
    Py_XDECREF(bases);
    return status < 0 ? -1 : PyModule_AddFunctions(module, functions);
}
