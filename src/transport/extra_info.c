/* These functions implement get_extra_info(). An accepted connection creates its socket object on
 * first use. */
#include "transport/transport.h"

PyObject *
rl_transport_get_socket(rl_transport *self)
{
    if (self->file != NULL) {
        return Py_NewRef(self->file);
    }
    /* A closed connection has no descriptor, so a new socket is created and closed in its place. */
    bool closed = self->closed;
    PyObject *type = self->loop->state->stdlib.socket;
    PyObject *sock =
        closed
            ? PyObject_CallFunction(type, "iii", self->family, SOCK_STREAM, self->proto)
            : PyObject_CallFunction(type, "iiii", self->family, SOCK_STREAM, self->proto, self->fd);
    if (sock == NULL) {
        return NULL;
    }
    if (self->file != NULL || closed != self->closed) { /* another thread changed the transport */
        int status =
            rl_result_discard(PyObject_CallMethod(sock, closed ? "close" : "detach", NULL));
        Py_DECREF(sock);
        return status < 0 ? NULL : rl_transport_get_socket(self);
    }
    self->file = Py_NewRef(sock);
    if (rl_result_discard(closed ? PyObject_CallMethod(sock, "close", NULL)
                                 : PyObject_CallMethod(sock, "setblocking", "O", Py_False)) < 0) {
        Py_CLEAR(sock);
    }
    return sock;
}

static PyObject *
get_peername(rl_transport *self)
{
    if (self->peername == NULL) {
        rl_address peer = {.size = sizeof self->raw_peer, .ipv4 = self->raw_peer};
        self->peername = rl_address_to_object(&peer, NULL);
    }
    return self->peername;
}

static PyObject *
build_extra_dict(rl_transport *self)
{
    if (self->kind->pipe) {
        return Py_BuildValue("{sO}", "pipe", self->file != NULL ? self->file : Py_None);
    }
    rl_state *state = self->loop->state;
    PyObject *sock = get_peername(self) == NULL ? NULL : rl_transport_get_socket(self);
    Py_XSETREF(sock, sock ? PyObject_CallOneArg(state->stdlib.TransportSocket, sock) : NULL);
    if (sock != NULL && self->loop->batch.is_enabled && self->datagram == NULL) {
        Py_SETREF(sock,
                  rl_call_hook(state, _wrap_batching_socket, self->loop, (PyObject *)self, sock));
    }
    return Py_BuildValue("{ONOOOO}", state->names.socket, sock, state->names.sockname,
                         self->sockname, state->names.peername, self->peername);
}

PyObject *
rl_transport_get_extra_dict(rl_transport *self)
{
    if (self->extra == NULL) {
        PyObject *extra = build_extra_dict(self);
        if (extra == NULL) {
            return NULL;
        }
        Py_XSETREF(self->extra, extra);
    }
    return Py_XNewRef(self->extra);
}

static bool
equals_string(PyObject *name, const char *text)
{
    return PyUnicode_CompareWithASCIIString(name, text) == 0;
}

PyObject *
rl_transport_get_extra_info(rl_transport *self, PyObject *const *args, Py_ssize_t nargs,
                            PyObject *kwnames)
{
    static const rl_signature signature = {"get_extra_info", {"name", "default"}, 1, false};
    PyObject *arguments[2];
    if (rl_parse_arguments(&signature, args, nargs, kwnames, arguments, NULL) < 0) {
        return NULL;
    }
    PyObject *name = arguments[0], *default_value = arguments[1] != NULL ? arguments[1] : Py_None;
    /* The standard transports inherit this method, so a patch of their base class must apply here.
     */
    rl_state *state = self->loop->state;
    PyObject *inherited_method =
        PyObject_GetAttr(state->stdlib.Transport, state->names.get_extra_info);
    if (inherited_method != state->stdlib.get_extra_info) {
        bool needs_binding = inherited_method != NULL && PyFunction_Check(inherited_method);
        Py_XSETREF(inherited_method, needs_binding
                                         ? PyMethod_New(inherited_method, (PyObject *)self)
                                         : Py_XNewRef(inherited_method));
        Py_XSETREF(inherited_method, inherited_method ? PyObject_Vectorcall(inherited_method, args,
                                                                            (size_t)nargs, kwnames)
                                                      : NULL);
        return inherited_method;
    }
    Py_DECREF(inherited_method);
    if (self->extra == NULL && !self->kind->pipe && PyUnicode_Check(name) &&
        !equals_string(name, "socket")) {
        if (equals_string(name, "peername")) {
            return Py_XNewRef(get_peername(self));
        }
        return Py_XNewRef(equals_string(name, "sockname") ? self->sockname : default_value);
    }
    PyObject *extra = rl_transport_get_extra_dict(self);
    PyObject *value = extra ? rl_call_method(state->names.get, extra, name, default_value) : NULL;
    Py_XDECREF(extra);
    return value;
}
