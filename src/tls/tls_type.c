/* This file defines the TlsCore type: its life cycle, settings and method table. */
#include "tls/tls.h"

#define DEFAULT_WRITE_LIMIT_BYTES ((size_t)512 * 1024)
#define DEFAULT_READ_LIMIT_BYTES ((size_t)256 * 1024)

/* Implements TlsCore(loop, ...). The subclass's __init__ parses the arguments after `loop`. */
static PyObject *
tls_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    rl_state *state = rl_state_find(type);
    rl_loop *loop = state == NULL ? NULL
                                  : rl_loop_parse_argument(PyType_GetModule(state->types.tls),
                                                           PySequence_Fast_ITEMS(args),
                                                           Py_MIN(PyTuple_GET_SIZE(args), 1), 1);
    rl_tls *self = loop == NULL ? NULL : (rl_tls *)type->tp_alloc(type, 0);
    if (self != NULL) {
        self->loop = (rl_loop *)Py_NewRef(loop);
        self->write_flow = rl_flow_new(DEFAULT_WRITE_LIMIT_BYTES, true);
        self->read_flow = rl_flow_new(DEFAULT_READ_LIMIT_BYTES, true);
    }
    return (PyObject *)self;
}

/* Implements _bind_ssl_objects(incoming, outgoing, ssl_object, raw_ssl_object). `raw_ssl_object` is
 * ssl_object._sslobj, or None. */
static PyObject *
bind_ssl_objects(rl_tls *self, PyObject *args)
{
    rl_state *state = self->loop->state;
    PyObject *incoming, *outgoing, *ssl_object, *raw_ssl_object;
    if (!PyArg_ParseTuple(args, "OOOO", &incoming, &outgoing, &ssl_object, &raw_ssl_object)) {
        return NULL;
    }
    if (self->incoming != NULL) {
        return PyErr_Format(PyExc_RuntimeError,
                            "cannot bind ssl_object=%R: the transport has already been initialized",
                            ssl_object);
    }
    self->incoming = Py_NewRef(incoming);
    self->outgoing = Py_NewRef(outgoing);
    self->ssl_object = Py_NewRef(ssl_object);
    self->write_incoming = PyObject_GetAttr(incoming, state->names.write);
    if (self->write_incoming == NULL) {
        return NULL;
    }
    self->read_outgoing = PyObject_GetAttr(outgoing, state->names.read);
    if (self->read_outgoing == NULL) {
        return NULL;
    }
    if (!Py_IS_TYPE(raw_ssl_object, (PyTypeObject *)state->stdlib.RawSSLObject)) {
        Py_RETURN_NONE;
    }
    self->raw_write = PyObject_GetAttr(raw_ssl_object, state->names.write);
    self->raw_read =
        self->raw_write == NULL ? NULL : PyObject_GetAttr(raw_ssl_object, state->names.read);
    return rl_status_to_none(self->raw_read == NULL ? -1 : 0);
}

static PyObject *
set_protocol(rl_tls *self, PyObject *const *args, Py_ssize_t nargs, PyObject *kwnames)
{
    return rl_status_to_none(rl_protocol_set(self->loop, &self->protocol, args, nargs, kwnames));
}

static PyObject *
get_protocol(rl_tls *self, PyObject *Py_UNUSED(unused))
{
    return Py_NewRef(self->protocol.object != NULL ? self->protocol.object : Py_None);
}

static PyObject *
flush_outgoing(rl_tls *self, PyObject *Py_UNUSED(unused))
{
    return rl_status_to_none(rl_tls_flush(self, false));
}

static PyObject *
discard_unsent_data(rl_tls *self, PyObject *Py_UNUSED(unused))
{
    rl_write_queue_clear(&self->backlog);
    self->write_flow.lost_count++;
    Py_CLEAR(self->raw_read);
    Py_CLEAR(self->raw_write);
    Py_CLEAR(self->ssl_object);
    return self->outgoing == NULL ? Py_NewRef(Py_None)
                                  : rl_tls_call(self, self->read_outgoing, NULL, 0);
}

static PyObject *
call_exclusively(rl_tls *self, PyObject *method)
{
    return rl_tls_call(self, method, NULL, 0);
}

static PyObject *
process_in_context(rl_tls *self, PyObject *Py_UNUSED(unused))
{
    return rl_call_in_context(self->protocol.context, (PyObject *)self,
                              self->loop->state->hooks._process_ciphertext);
}

static PyObject *
get_write_size(rl_tls *self, PyObject *Py_UNUSED(unused))
{
    Py_ssize_t size = rl_tls_get_pending_size(self, self->outgoing);
    return size < 0 ? NULL : PyLong_FromSize_t((size_t)size + self->backlog.size);
}

static PyObject *
get_write_limits(rl_tls *self, PyObject *Py_UNUSED(unused))
{
    return rl_flow_get_limits(&self->write_flow);
}

static PyObject *
set_write_limits(rl_tls *self, PyObject *const *args, Py_ssize_t nargs, PyObject *kwnames)
{
    int status =
        rl_flow_set_limits(&self->write_flow, DEFAULT_WRITE_LIMIT_BYTES, args, nargs, kwnames);
    return status < 0 ? NULL : flush_outgoing(self, NULL);
}

static PyObject *
get_read_size(rl_tls *self, PyObject *Py_UNUSED(unused))
{
    Py_ssize_t size = rl_tls_get_pending_size(self, self->incoming);
    return size < 0 ? NULL : PyLong_FromSsize_t(size);
}

static PyObject *
get_read_limits(rl_tls *self, PyObject *Py_UNUSED(unused))
{
    return rl_flow_get_limits(&self->read_flow);
}

static PyObject *
set_read_limits(rl_tls *self, PyObject *const *args, Py_ssize_t nargs, PyObject *kwnames)
{
    int status =
        rl_flow_set_limits(&self->read_flow, DEFAULT_READ_LIMIT_BYTES, args, nargs, kwnames);
    return rl_status_to_none(status < 0 ? -1 : rl_tls_update_read_flow(self));
}

static PyObject *
get_phase(rl_tls *self, void *Py_UNUSED(closure))
{
    return PyLong_FromLong(self->phase);
}

/* Batched writes were accepted in TLS_OPEN, so they are flushed before the phase changes. */
static PyObject *
enter_phase(rl_tls *self, PyObject *phase_object)
{
    Py_ssize_t phase = rl_result_to_count(Py_NewRef(phase_object != NULL ? phase_object : Py_None));
    if (phase < 0) {
        return NULL;
    }
    if (rl_tls_flush_batch(self) < 0) {
        if (phase != TLS_CLOSED || !PyErr_ExceptionMatches(PyExc_Exception)) {
            return rl_status_to_none(rl_tls_fail(self));
        }
        PyErr_Clear(); /* the connection is already closing because of an earlier error */
    }
    self->phase = (int)phase;
    Py_RETURN_NONE;
}
static RL_LOCKED(enter_phase);

static int
set_phase(PyObject *self, PyObject *phase_object, void *Py_UNUSED(closure))
{
    return rl_result_discard(enter_phase_locked(self, phase_object));
}

static RL_LOCKED(process_in_context);
static RL_LOCKED(bind_ssl_objects);
static RL_LOCKED(discard_unsent_data);
static RL_LOCKED(flush_outgoing);
static RL_LOCKED(get_protocol);
static RL_LOCKED(get_read_limits);
static RL_LOCKED(get_read_size);
static RL_LOCKED(get_write_limits);
static RL_LOCKED(get_write_size);
static RL_LOCKED(rl_tls_feed);
static RL_LOCKED(rl_tls_read);
static RL_LOCKED_KEYWORDS(rl_tls_write);
static RL_LOCKED_KEYWORDS(rl_tls_writelines);
static RL_LOCKED_KEYWORDS(set_protocol);
static RL_LOCKED_KEYWORDS(set_read_limits);
static RL_LOCKED_KEYWORDS(set_write_limits);

static int
tls_traverse(rl_tls *self, visitproc visit, void *arg)
{
    Py_VISIT(Py_TYPE(self));
    Py_VISIT(self->extra);
    Py_VISIT(self->loop);
    Py_VISIT(self->protocol.object);
    Py_VISIT(self->protocol.context);
    Py_VISIT(self->lower);
    Py_VISIT(self->incoming);
    Py_VISIT(self->outgoing);
    Py_VISIT(self->write_incoming);
    Py_VISIT(self->read_outgoing);
    Py_VISIT(self->ssl_object);
    Py_VISIT(self->raw_read);
    Py_VISIT(self->raw_write);
    return 0;
}

static int
tls_clear(rl_tls *self)
{
    Py_CLEAR(self->extra);
    Py_CLEAR(self->protocol.object);
    Py_CLEAR(self->protocol.context);
    Py_CLEAR(self->lower);
    return 0;
}

static void
tls_dealloc(rl_tls *self)
{
    PyTypeObject *type = Py_TYPE(self);
    PyObject_GC_UnTrack(self);
    tls_clear(self);
    rl_write_queue_clear(&self->backlog);
    Py_XDECREF(self->incoming);
    Py_XDECREF(self->outgoing);
    Py_XDECREF(self->write_incoming);
    Py_XDECREF(self->read_outgoing);
    Py_XDECREF(self->ssl_object);
    Py_XDECREF(self->raw_read);
    Py_XDECREF(self->raw_write);
    Py_DECREF(self->loop);
    type->tp_free(self);
    Py_DECREF(type);
}

#define FASTCALL_KEYWORDS (METH_FASTCALL | METH_KEYWORDS)

static PyMethodDef methods[] = {
    {"_process_in_context", process_in_context_locked, METH_NOARGS, NULL},
    {"_bind_ssl_objects", bind_ssl_objects_locked, METH_VARARGS, NULL},
    {"_call_exclusively", RL_METHOD(call_exclusively), METH_O, NULL},
    {"_discard_unsent_data", discard_unsent_data_locked, METH_NOARGS, NULL},
    {"_feed_ciphertext", rl_tls_feed_locked, METH_O, NULL},
    {"_flush_outgoing", flush_outgoing_locked, METH_NOARGS, NULL},
    {"_decrypt_incoming", rl_tls_read_locked, METH_NOARGS, NULL},
    {"get_protocol", get_protocol_locked, METH_NOARGS, NULL},
    {"get_read_buffer_limits", get_read_limits_locked, METH_NOARGS, NULL},
    {"get_read_buffer_size", get_read_size_locked, METH_NOARGS, NULL},
    {"get_write_buffer_limits", get_write_limits_locked, METH_NOARGS, NULL},
    {"get_write_buffer_size", get_write_size_locked, METH_NOARGS, NULL},
    {"set_protocol", RL_METHOD(set_protocol_locked), FASTCALL_KEYWORDS, NULL},
    {"set_read_buffer_limits", RL_METHOD(set_read_limits_locked), FASTCALL_KEYWORDS, NULL},
    {"set_write_buffer_limits", RL_METHOD(set_write_limits_locked), FASTCALL_KEYWORDS, NULL},
    {"write", RL_METHOD(rl_tls_write_locked), FASTCALL_KEYWORDS, NULL},
    {"writelines", RL_METHOD(rl_tls_writelines_locked), FASTCALL_KEYWORDS, NULL},
    {0},
};

static PyMemberDef members[] = {
    {"_connection_context", T_OBJECT, offsetof(rl_tls, protocol.context), 0, NULL},
    {"_loop", T_OBJECT, offsetof(rl_tls, loop), READONLY, NULL},
    {"_lower", T_OBJECT, offsetof(rl_tls, lower), 0, NULL},
    {"_lower_paused", T_BOOL, offsetof(rl_tls, lower_paused), 0, NULL},
    {"_protocol_paused", T_BOOL, offsetof(rl_tls, write_flow.paused), 0, NULL},
    {"_reader_paused", T_BOOL, offsetof(rl_tls, reading_paused), 0, NULL},
    {0},
};

static PyGetSetDef attributes[] = {
    {"_phase", (getter)get_phase, set_phase, NULL, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_getset, attributes},   {Py_tp_new, tls_new},
    {Py_tp_dealloc, tls_dealloc}, {Py_tp_traverse, tls_traverse},
    {Py_tp_clear, tls_clear},     {Py_tp_methods, methods},
    {Py_tp_members, members},     {0, NULL},
};

int
rl_tls_exec(PyObject *module)
{
    static PyType_Spec spec = {"reactorloop._core.TlsCore", sizeof(rl_tls), 0,
                               RL_TYPE_FLAGS | Py_TPFLAGS_BASETYPE, slots};
    rl_state *state = PyModule_GetState(module);
    if (PyModule_AddIntMacro(module, TLS_CLOSED) < 0 ||
        PyModule_AddIntMacro(module, TLS_HANDSHAKE) < 0 ||
        PyModule_AddIntMacro(module, TLS_OPEN) < 0 ||
        PyModule_AddIntMacro(module, TLS_DRAINING) < 0 ||
        PyModule_AddIntMacro(module, TLS_SHUTDOWN) < 0) {
        return -1;
    }
    return rl_add_type(module, &spec, state->stdlib.Transport, &state->types.tls);
}
