/* protocol.h: a transport's protocol. The caller is in a critical section on the transport. */
#pragma once

#include "loop/loop.h"

typedef struct {
    PyObject *object;  /* NULL before it is set and once the connection is lost */
    PyObject *context; /* the context in which callbacks run; NULL whenever `object` is */
    bool buffered;
} rl_protocol;

/* Parses and applies the arguments of set_protocol. */
int rl_protocol_set(rl_loop *loop, rl_protocol *protocol, PyObject *const *args, Py_ssize_t nargs,
                    PyObject *kwnames);

/* Calls method `name` of `target`, omitting NULL arguments. `target` may be NULL, and is kept alive
 * during the call. */
PyObject *rl_invoke_method(PyObject *target, PyObject *name, PyObject *first_argument,
                           PyObject *second_argument);
PyObject *rl_invoke_method_with_int(PyObject *target, PyObject *name, Py_ssize_t number);

/* Calls method `name` of `target` in `context`, or in the current context if it is NULL or None. */
PyObject *rl_call_in_context(PyObject *context, PyObject *target, PyObject *name);

/* Calls get_buffer(hint) and checks that the buffer is not empty. */
PyObject *rl_protocol_get_buffer(rl_loop *loop, rl_protocol *protocol, Py_ssize_t size_hint);

/* Passes the current exception to the loop's exception handler. SystemExit and KeyboardInterrupt
 * propagate instead. */
int rl_report_error(rl_loop *loop, const char *message, PyObject *transport, PyObject *protocol);
