/* stream.h: the transport for TCP and Unix stream sockets. Write pipes share its write path. */
#pragma once

#include "transport/transport.h"

extern rl_transport_kind rl_stream_kind;

/* Disables Nagle's algorithm, then calls rl_transport_start. */
int rl_stream_start(rl_transport *self, PyObject *protocol, PyObject *waiter, PyObject *context);

/* stream_write.c */
extern PyMethodDef rl_stream_write_methods[];
PyObject *rl_stream_handle_writable_locked(PyObject *self, PyObject *unused);
