/* A listener accepts connections. The subclass in _net/servers.py handles TLS, logging and errors.
 *
 * As on the standard loop, a connection is accepted in one iteration, its protocol is created
 * in the next, and connection_made is called in the third. */
#include "net/net.h"
#include "transport/stream.h"

#define BURST_GAP_NS (10 * RL_MILLISECOND_NS)
#define MIN_ACCEPTS_PER_SLEEP 4
#define SHARING_SLEEP_NS (RL_MILLISECOND_NS / 2)
#define SLEEP_PENALTY_NS RL_SECOND_NS
#define MAX_PENALTY_NS (16 * SLEEP_PENALTY_NS)

typedef struct {
    PyObject_HEAD
    rl_loop *loop;
    PyObject *sock, *protocol_factory, *server, *context;
    int family, proto, backlog, uses_tls;
    rl_address_cache last_sockname;
    uint64_t last_accept_ns;
    uint64_t burst_count;      /* the number of accepts in the current burst */
    uint64_t next_sleep_count; /* the value of `burst_count` at which the listener next sleeps */
    uint64_t penalty_end_ns;   /* when the penalty from share_connections() expires */
} listener;

static PyObject *
listener_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    rl_state *state = rl_state_find(type);
    listener fields = {0};
    if (state == NULL || !PyArg_ParseTuple(args, "O!OOOiOp", state->types.loop, &fields.loop,
                                           &fields.sock, &fields.protocol_factory, &fields.server,
                                           &fields.backlog, &fields.context, &fields.uses_tls)) {
        return NULL;
    }
    fields.family = rl_socket_get_attribute(state, fields.sock, "family");
    fields.proto = fields.family < -1 ? -2 : rl_socket_get_attribute(state, fields.sock, "proto");
    if (fields.proto < -1) {
        return NULL;
    }
    listener *self = (listener *)type->tp_alloc(type, 0);
    if (self != NULL) {
        Py_INCREF(fields.loop);
        Py_INCREF(fields.sock);
        Py_INCREF(fields.protocol_factory);
        Py_INCREF(fields.server);
        Py_INCREF(fields.context);
        memcpy(&self->loop, &fields.loop, sizeof fields - offsetof(listener, loop));
    }
    return (PyObject *)self;
}

static rl_io_status
accept_natively(listener *self, int listening_fd, rl_transport **accepted_transport)
{
    rl_address peer = RL_EMPTY_ADDRESS;
    int fd = rl_socket_accept(listening_fd, &peer.any, &peer.size);
    rl_io_status io_status = rl_io_classify_syscall(fd);
    if (io_status != RL_DONE) {
        return io_status;
    }
    rl_transport *transport =
        rl_transport_new(self->loop, self->loop->state->types.stream, &rl_stream_kind, fd, NULL);
    *accepted_transport = transport;
    if (transport == NULL) {
        return RL_FAILED;
    }
    transport->family = (uint16_t)self->family;
    transport->proto = (uint16_t)self->proto;
    transport->raw_peer = peer.ipv4;
    if (peer.any.sa_family != AF_INET) {
        transport->peername = rl_address_to_object(&peer, NULL);
        if (transport->peername == NULL) {
            return RL_FAILED;
        }
    }
    transport->sockname = rl_socket_get_address(fd, false, &self->last_sockname);
    return transport->sockname == NULL ? RL_FAILED : RL_DONE;
}

static rl_io_status
accept_in_python(listener *self, rl_transport **accepted_transport)
{
    PyObject *sock = rl_call_hook(self->loop->state, _accept_socket, self);
    rl_io_status io_status = rl_io_classify_method(sock);
    if (io_status == RL_DONE) {
        *accepted_transport = rl_transport_from_socket(self->loop, self->loop->state->types.stream,
                                                       &rl_stream_kind, sock);
        Py_DECREF(sock);
    }
    return io_status == RL_DONE && *accepted_transport == NULL ? RL_FAILED : io_status;
}

static int
attach_to_server(listener *self, rl_transport *transport)
{
    if (self->server == Py_None) {
        return 0;
    }
    int status = rl_result_discard(PyObject_CallFunctionObjArgs(
        self->loop->state->stdlib.attach_to_server, self->server, transport, NULL));
    transport->server = status == 0 ? Py_NewRef(self->server) : NULL;
    return status;
}

/* Implements _set_up(transport, context). `context` is shared by the connection's callbacks, or
 * None. */
static PyObject *
set_up_connection(listener *self, PyObject *const *args, Py_ssize_t nargs)
{
    rl_transport *transport = nargs == 2 ? (rl_transport *)args[0] : NULL;
    if (transport == NULL || !Py_IS_TYPE(transport, self->loop->state->types.stream) ||
        transport->protocol.context != NULL || transport->closed) {
        return PyErr_Format(
            PyExc_TypeError,
            "_set_up() expects 2 arguments, a newly accepted transport and a context; "
            "got %zd arguments and transport=%R",
            nargs, nargs > 0 ? args[0] : Py_None);
    }
    PyObject *protocol = PyObject_CallNoArgs(self->protocol_factory), *lower_protocol = NULL;
    if (protocol != NULL && attach_to_server(self, transport) == 0) {
        lower_protocol = self->uses_tls
                             ? rl_call_hook(self->loop->state, _create_tls_protocol, self, protocol)
                             : Py_NewRef(protocol);
    }
    int status =
        lower_protocol == NULL ? -1 : rl_stream_start(transport, lower_protocol, NULL, args[1]);
    if (status < 0 && rl_transport_release(transport) < 0 && !rl_error_is_exit()) {
        PyObject *error = PyErr_GetRaisedException();
        status = rl_result_discard(rl_call_hook(self->loop->state, _handle_setup_error, self, error,
                                                protocol != NULL ? protocol : Py_None));
        Py_DECREF(error);
    }
    Py_XDECREF(lower_protocol);
    Py_XDECREF(protocol);
    return rl_status_to_none(status);
}

static int
schedule_connection_setup(listener *self, rl_transport *transport)
{
    static PyMethodDef method = {"_set_up", RL_METHOD(set_up_connection), METH_FASTCALL, NULL};
    if (self->loop->debug &&
        rl_result_discard(rl_call_hook(self->loop->state, _log_accepted_connection, self,
                                       (PyObject *)transport)) < 0) {
        return -1;
    }
    PyObject *context =
        self->context == Py_None ? Py_NewRef(Py_None) : PyContext_Copy(self->context);
    PyObject *callback = context == NULL ? NULL : PyCFunction_New(&method, (PyObject *)self);
    int status = callback == NULL
                     ? -1
                     : rl_loop_call_soon(self->loop, context, callback,
                                         (PyObject *[]){(PyObject *)transport, context}, 2);
    Py_XDECREF(callback);
    Py_XDECREF(context);
    return status;
}

/* Called before each accept. May sleep, to let other processes accept from `fd`. Returns 1 if it
 * did, 0 if not, or -1 on error. `new_count` is the number of accepts so far in this callback.
 *
 * The first worker to wake would otherwise accept a whole burst, and keep-alive would preserve the
 * imbalance. The sleep is inside the callback, so each connection is still accepted in the same
 * iteration as on asyncio. Sleeps become rarer as a burst goes on. A sleep in which the queue does
 * not shrink adds a penalty that expires with time, so a lone process sleeps once per
 * SLEEP_PENALTY_NS. A server whose connections have closed again causes no imbalance. */
static int
share_connections(listener *self, int fd, int new_count)
{
    uint64_t now_ns = rl_clock_now();
    if (now_ns - self->last_accept_ns > BURST_GAP_NS) {
        self->burst_count = 0;
        self->next_sleep_count = MIN_ACCEPTS_PER_SLEEP;
    }
    self->last_accept_ns = now_ns;
    uint64_t accepted_count = self->burst_count++;
    if (accepted_count < self->next_sleep_count || self->penalty_end_ns > now_ns + MAX_PENALTY_NS) {
        return 0;
    }
    self->next_sleep_count = accepted_count + MIN_ACCEPTS_PER_SLEEP + accepted_count / 8;
    Py_ssize_t client_count = rl_result_to_count(
        PyObject_CallOneArg(self->loop->state->stdlib.count_clients, self->server));
    if (client_count < 0 || client_count + new_count < MIN_ACCEPTS_PER_SLEEP) {
        return client_count < 0 ? -1 : 0;
    }
    PyThreadState *thread_state = PyEval_SaveThread();
    bool has_shrunk = rl_socket_yield_accept_queue(fd, SHARING_SLEEP_NS);
    PyEval_RestoreThread(thread_state);
    self->penalty_end_ns = has_shrunk ? 0 : Py_MAX(self->penalty_end_ns, now_ns) + SLEEP_PENALTY_NS;
    return 1;
}

static PyObject *
accept_connections(listener *self, PyObject *Py_UNUSED(unused))
{
    rl_state *state = self->loop->state;
    /* Creating a socket object raises an audit event, so an audit hook disables lazy creation. */
    bool is_native = rl_family_is_native(self->family) &&
                     rl_is_unpatched_socket(state, self->sock) && !rl_is_audited();
    int fd = rl_file_get_descriptor(state, self->sock), status = fd < -1 ? -1 : 0;
    for (int new_count = 0; status == 0; new_count++) {
        int slept = share_connections(self, fd, new_count);
        /* Another thread may close `sock` during the sleep. */
        if (slept < 0 || (slept > 0 && rl_file_get_descriptor(state, self->sock) != fd)) {
            return rl_status_to_none(PyErr_Occurred() ? -1 : 0);
        }
        rl_transport *transport = NULL;
        rl_io_status io_status =
            is_native ? accept_natively(self, fd, &transport) : accept_in_python(self, &transport);
        status = io_status == RL_DONE ? schedule_connection_setup(self, transport) : io_status;
        Py_XDECREF(transport);
        if (status < 0 && PyErr_ExceptionMatches(PyExc_ConnectionAbortedError)) {
            PyErr_Clear();
            status = 0;
        }
        if (status == 0 && (io_status == RL_WOULD_BLOCK || new_count >= self->backlog ||
                            !rl_socket_has_pending_connection(fd))) {
            Py_RETURN_NONE;
        }
    }
    PyObject *error = PyErr_GetRaisedException();
    PyObject *result = rl_call_hook(state, _handle_accept_error, self, error);
    Py_DECREF(error);
    return result;
}
static RL_LOCKED(accept_connections);

/* tp_clear is not needed: these fields are immutable, so any cycle includes a mutable object. */
static int
listener_traverse(listener *self, visitproc visit, void *arg)
{
    Py_VISIT(Py_TYPE(self));
    Py_VISIT(self->loop);
    Py_VISIT(self->sock);
    Py_VISIT(self->protocol_factory);
    Py_VISIT(self->server);
    Py_VISIT(self->context);
    return 0;
}

static void
listener_dealloc(listener *self)
{
    PyTypeObject *type = Py_TYPE(self);
    PyObject_GC_UnTrack(self);
    Py_DECREF(self->sock);
    Py_DECREF(self->protocol_factory);
    Py_DECREF(self->server);
    Py_DECREF(self->context);
    Py_XDECREF(self->last_sockname.object);
    Py_DECREF(self->loop);
    type->tp_free(self);
    Py_DECREF(type);
}

static PyMethodDef methods[] = {
    {"_accept_ready", accept_connections_locked, METH_NOARGS, NULL},
    {0},
};

static PyMemberDef members[] = {
    {"loop", T_OBJECT, offsetof(listener, loop), READONLY, NULL},
    {"server", T_OBJECT, offsetof(listener, server), READONLY, NULL},
    {"sock", T_OBJECT, offsetof(listener, sock), READONLY, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, listener_new},
    {Py_tp_dealloc, listener_dealloc},
    {Py_tp_traverse, listener_traverse},
    {Py_tp_methods, methods},
    {Py_tp_members, members},
    {0, NULL},
};

int
rl_listener_exec(PyObject *module)
{
    static PyType_Spec spec = {"reactorloop._core.ListenerCore", sizeof(listener), 0,
                               RL_TYPE_FLAGS | Py_TPFLAGS_BASETYPE, slots};
    rl_state *state = PyModule_GetState(module);
    return rl_add_type(module, &spec, NULL, &state->types.listener);
}
