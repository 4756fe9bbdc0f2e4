/* This file defines the methods and slots that the transport types share. */
#include "transport/transport.h"

static PyObject *
set_protocol(rl_transport *self, PyObject *const *args, Py_ssize_t nargs, PyObject *kwnames)
{
    return rl_status_to_none(rl_protocol_set(self->loop, &self->protocol, args, nargs, kwnames));
}

static PyObject *
get_protocol(rl_transport *self, PyObject *Py_UNUSED(unused))
{
    return Py_NewRef(self->protocol.object != NULL ? self->protocol.object : Py_None);
}

static PyObject *
is_closing(rl_transport *self, PyObject *Py_UNUSED(unused))
{
    return PyBool_FromLong(self->closing);
}

static PyObject *
close_method(rl_transport *self, PyObject *Py_UNUSED(unused))
{
    return rl_status_to_none(rl_transport_close(self));
}

static PyObject *
force_close(rl_transport *self, PyObject *error)
{
    if (self->sendfile_waiter != NULL && !self->closed) {
        /* sendfile() uses a duplicate descriptor, which closing `fd` would not interrupt. */
        shutdown(rl_transport_get_endpoint(self).fd, SHUT_RDWR);
    }
    return rl_status_to_none(rl_transport_force_close(self, error != NULL ? error : Py_None));
}

static PyObject *
is_reading(rl_transport *self, PyObject *Py_UNUSED(unused))
{
    return PyBool_FromLong(!self->closing && !self->reading_paused);
}

static PyObject *
pause_reading(rl_transport *self, PyObject *Py_UNUSED(unused))
{
    if (self->closing || self->reading_paused) {
        Py_RETURN_NONE;
    }
    self->reading_paused = true;
    rl_transport_unwatch(self, RL_READER);
    return rl_status_to_none(rl_transport_log(self, "debug", "%r pauses reading"));
}

static PyObject *
resume_reading(rl_transport *self, PyObject *Py_UNUSED(unused))
{
    if (self->closing || !self->reading_paused) {
        Py_RETURN_NONE;
    }
    if (rl_transport_watch(self, RL_READER) < 0) {
        return NULL;
    }
    self->reading_paused = false;
    return rl_status_to_none(rl_transport_log(self, "debug", "%r resumes reading"));
}

static PyObject *
get_buffer_size(rl_transport *self, PyObject *Py_UNUSED(unused))
{
    return PyLong_FromSize_t(rl_transport_get_buffer_size(self));
}

static PyObject *
get_write_limits(rl_transport *self, PyObject *Py_UNUSED(unused))
{
    return rl_flow_get_limits(&self->flow);
}

static PyObject *
set_write_limits(rl_transport *self, PyObject *const *args, Py_ssize_t nargs, PyObject *kwnames)
{
    int status = rl_flow_set_limits(&self->flow, RL_DEFAULT_HIGH_WATER_BYTES, args, nargs, kwnames);
    status = status < 0 ? -1 : rl_transport_flush_batch(self);
    return rl_status_to_none(status < 0 ? -1 : rl_transport_pause_writer_if_full(self));
}

static PyObject *
format_repr(rl_transport *self, PyObject *Py_UNUSED(unused))
{
    const char *name = strrchr(Py_TYPE(self)->tp_name, '.');
    name = name != NULL ? name + 1 : Py_TYPE(self)->tp_name;
    const char *phase = self->closing ? " closing" : "";
    if (self->closed) {
        phase = " closed";
    }
    const char *read_state = self->watching_reads ? "polling" : "idle";
    const char *write_state = self->watching_writes ? "polling" : "idle";
    size_t size = rl_transport_get_buffer_size(self);
    const char *format = "<%s%s fd=%d>";
    if (self->closed || self->loop->closed) {
        format = self->kind->pipe && !self->closed ? "<%s%s fd=%d open>" : format;
        return PyUnicode_FromFormat(format, name, phase, self->fd);
    }
    if (!self->kind->pipe) {
        format = "<%s%s fd=%d read=%s write=<%s, bufsize=%zu>>";
        return PyUnicode_FromFormat(format, name, phase, self->fd, read_state, write_state, size);
    }
    if (self->kind->write_ready.ml_meth == NULL) {
        return PyUnicode_FromFormat("<%s%s fd=%d %s>", name, phase, self->fd, read_state);
    }
    return PyUnicode_FromFormat("<%s%s fd=%d %s bufsize=%zu>", name, phase, self->fd, write_state,
                                size);
}

/* The caller can use the socket unobserved from now on, so this ends batching. */
static PyObject *
expose_socket(rl_transport *self, PyObject *Py_UNUSED(unused))
{
    self->fd_exposed = true;
    if (rl_loop_is_batching(self->loop) && rl_batch_flush(&self->loop->batch) < 0) {
        return NULL;
    }
    return self->closed ? Py_NewRef(Py_None) : rl_transport_get_socket(self);
}

static PyObject *
get_extra_dict(rl_transport *self, PyObject *Py_UNUSED(unused))
{
    return rl_transport_get_extra_dict(self);
}

static PyObject *
get_writer_paused(rl_transport *self, PyObject *Py_UNUSED(unused))
{
    return PyBool_FromLong(self->flow.paused);
}

static PyObject *
get_context(rl_transport *self, PyObject *Py_UNUSED(unused))
{
    return Py_NewRef(self->protocol.context != NULL ? self->protocol.context : Py_None);
}

static RL_LOCKED(close_method);
static RL_LOCKED(get_context);
static RL_LOCKED(format_repr);
static RL_LOCKED(force_close);
static RL_LOCKED(get_buffer_size);
static RL_LOCKED(get_extra_dict);
static RL_LOCKED(get_write_limits);
static RL_LOCKED(get_protocol);
static RL_LOCKED(expose_socket);
static RL_LOCKED(get_writer_paused);
static RL_LOCKED(is_closing);
static RL_LOCKED(is_reading);
static RL_LOCKED(pause_reading);
static RL_LOCKED(resume_reading);
static RL_LOCKED_KEYWORDS(rl_transport_get_extra_info);
static RL_LOCKED_KEYWORDS(set_write_limits);
static RL_LOCKED_KEYWORDS(set_protocol);

static PyObject *
transport_repr(PyObject *self)
{
    return format_repr_locked(self, NULL);
}

static void
transport_finalize(rl_transport *self)
{
    if (self->closed) {
        return;
    }
    PyObject *error = PyErr_GetRaisedException();
    bool was_in_use = self->protocol.object != NULL;
    if (was_in_use &&
        PyErr_ResourceWarning((PyObject *)self, 1, "unclosed transport %R", self) < 0) {
        PyErr_WriteUnraisable((PyObject *)self);
    }
    /* If the transport never started, the caller still owns the socket or pipe object. */
    if ((was_in_use || self->file == NULL) && rl_transport_release(self) < 0) {
        PyErr_WriteUnraisable((PyObject *)self);
    }
    PyErr_SetRaisedException(error);
}

static int
transport_traverse(rl_transport *self, visitproc visit, void *arg)
{
    Py_VISIT(Py_TYPE(self));
    Py_VISIT(self->extra);
    Py_VISIT(self->dict);
    Py_VISIT(self->loop);
    Py_VISIT(self->protocol.object);
    Py_VISIT(self->protocol.context);
    Py_VISIT(self->file);
    Py_VISIT(self->server);
    Py_VISIT(self->sendfile_waiter);
    Py_VISIT(self->datagram != NULL ? self->datagram->remote_address : NULL);
    return rl_write_queue_traverse(&self->queue, visit, arg);
}

static int
transport_clear(rl_transport *self)
{
    self->closing = self->lost = self->closed = true;
    Py_CLEAR(self->extra);
    Py_CLEAR(self->dict);
    Py_CLEAR(self->protocol.object);
    Py_CLEAR(self->protocol.context);
    Py_CLEAR(self->file);
    Py_CLEAR(self->server);
    Py_CLEAR(self->sendfile_waiter);
    if (self->datagram != NULL) {
        Py_CLEAR(self->datagram->remote_address);
    }
    rl_write_queue_clear(&self->queue);
    return 0;
}

static void
transport_dealloc(rl_transport *self)
{
    if (!self->closed && PyObject_CallFinalizerFromDealloc((PyObject *)self) < 0) {
        return;
    }
    PyTypeObject *type = Py_TYPE(self);
    PyObject_GC_UnTrack(self);
    rl_watch_clear_owner(self->loop, self->fd, (PyObject *)self);
    PyObject_ClearWeakRefs((PyObject *)self);
    transport_clear(self);
    if (self->datagram != NULL) {
        Py_XDECREF(self->datagram->last_sender.object);
        Py_XDECREF(self->datagram->last_recipient.object);
        PyMem_Free(self->datagram);
    }
    Py_XDECREF(self->sockname);
    Py_XDECREF(self->peername);
    Py_DECREF(self->loop);
    type->tp_free(self);
    Py_DECREF(type);
}

#define FASTCALL_KEYWORDS (METH_FASTCALL | METH_KEYWORDS)

/* The methods have no docstrings, so inspect.getdoc uses those of asyncio's base classes. */
static PyMethodDef common_methods[] = {
    {"close", close_method_locked, METH_NOARGS, NULL},
    {"get_extra_info", RL_METHOD(rl_transport_get_extra_info_locked), FASTCALL_KEYWORDS, NULL},
    {"get_protocol", get_protocol_locked, METH_NOARGS, NULL},
    {"is_closing", is_closing_locked, METH_NOARGS, NULL},
    {"set_protocol", RL_METHOD(set_protocol_locked), FASTCALL_KEYWORDS, NULL},
    {0},
};

static PyMethodDef reading_methods[] = {
    {"is_reading", is_reading_locked, METH_NOARGS, NULL},
    {"pause_reading", pause_reading_locked, METH_NOARGS, NULL},
    {"resume_reading", resume_reading_locked, METH_NOARGS, NULL},
    {0},
};

static PyMethodDef writing_methods[] = {
    {"_force_close", force_close_locked, METH_O, NULL},
    {"abort", force_close_locked, METH_NOARGS, NULL},
    {"get_write_buffer_limits", get_write_limits_locked, METH_NOARGS, NULL},
    {"get_write_buffer_size", get_buffer_size_locked, METH_NOARGS, NULL},
    {"set_write_buffer_limits", RL_METHOD(set_write_limits_locked), FASTCALL_KEYWORDS, NULL},
    {0},
};

static PyGetSetDef attributes[] = {
    {"__dict__", PyObject_GenericGetDict, PyObject_GenericSetDict, NULL, NULL},
    {"_connection_context", (getter)get_context_locked, NULL, NULL, NULL},

    /* Some libraries read these private attributes of the standard transports. */
    {"_extra", (getter)get_extra_dict_locked, NULL, NULL, NULL},
    {"_protocol", (getter)get_protocol_locked, NULL, NULL, NULL},
    {"_protocol_paused", (getter)get_writer_paused_locked, NULL, NULL, NULL},
    {"_sock", (getter)expose_socket_locked, NULL, NULL, NULL},
    {0},
};

static PyMemberDef members[] = {
    {"__dictoffset__", T_PYSSIZET, offsetof(rl_transport, dict), READONLY, NULL},
    {"__weaklistoffset__", T_PYSSIZET, offsetof(rl_transport, weak_references), READONLY, NULL},
    {"_loop", T_OBJECT, offsetof(rl_transport, loop), READONLY, NULL},
    {0},
};

static int
add_methods(PyTypeObject *type, PyMethodDef *methods)
{
    int status = 0;
    for (; status == 0 && methods->ml_name != NULL; methods++) {
        PyObject *method = PyDescr_NewMethod(type, methods);
        status = method ? PyObject_SetAttrString((PyObject *)type, methods->ml_name, method) : -1;
        Py_XDECREF(method);
    }
    return status;
}

int
rl_transport_add_type(PyObject *module, const char *name, PyObject *bases, unsigned directions,
                      PyMethodDef *methods, PyTypeObject **type)
{
    PyType_Slot slots[] = {
        {Py_tp_dealloc, transport_dealloc},
        {Py_tp_finalize, transport_finalize},
        {Py_tp_traverse, transport_traverse},
        {Py_tp_clear, transport_clear},
        {Py_tp_repr, transport_repr},
        {Py_tp_methods, common_methods},
        {Py_tp_getset, attributes},
        {Py_tp_members, members},
        {0, NULL},
    };
    PyType_Spec spec = {name, sizeof(rl_transport), 0, RL_TYPE_FLAGS | RL_NOT_CONSTRUCTIBLE, slots};
    if (rl_add_type(module, &spec, bases, type) < 0 ||
        (directions & RL_READS && add_methods(*type, reading_methods) < 0) ||
        (directions & RL_WRITES && add_methods(*type, writing_methods) < 0)) {
        return -1;
    }
    return methods == NULL ? 0 : add_methods(*type, methods);
}
