#include "transport/protocol.h"

int
rl_protocol_set(rl_loop *loop, rl_protocol *protocol, PyObject *const *args, Py_ssize_t nargs,
                PyObject *kwnames)
{
    static const rl_signature signature = {"set_protocol", {"protocol"}, 1, false};
    PyObject *object;
    int buffered = rl_parse_one_argument(&signature, args, nargs, kwnames, &object) < 0
                       ? -1
                       : PyObject_IsInstance(object, loop->state->stdlib.BufferedProtocol);
    if (buffered < 0) {
        return -1;
    }
    protocol->buffered = buffered;
    Py_XSETREF(protocol->object, Py_NewRef(object));
    return 0;
}

PyObject *
rl_invoke_method(PyObject *target, PyObject *name, PyObject *first_argument,
                 PyObject *second_argument)
{
    target = Py_NewRef(target != NULL ? target : Py_None);
    PyObject *stack[] = {NULL, target, first_argument, second_argument};
    size_t argument_count = first_argument == NULL ? 1 : 2;
    if (second_argument != NULL) {
        argument_count++;
    }
    PyObject *result = PyObject_VectorcallMethod(
        name, stack + 1, argument_count | PY_VECTORCALL_ARGUMENTS_OFFSET, NULL);
    Py_DECREF(target);
    return result;
}

PyObject *
rl_invoke_method_with_int(PyObject *target, PyObject *name, Py_ssize_t number)
{
    PyObject *argument = PyLong_FromSsize_t(number);
    PyObject *result = argument == NULL ? NULL : rl_invoke_method(target, name, argument, NULL);
    Py_XDECREF(argument);
    return result;
}

PyObject *
rl_call_in_context(PyObject *context, PyObject *target, PyObject *name)
{
    if (context == NULL || !PyContext_CheckExact(context) ||
        context == PyThreadState_Get()->context) {
        return rl_call_method(name, target);
    }
    PyObject *entered_context = Py_NewRef(context);
    if (PyContext_Enter(entered_context) < 0) {
        /* `context` is already entered further up the stack, so the call runs in a copy. */
        PyErr_Clear();
        Py_SETREF(entered_context, PyContext_Copy(context));
        if (entered_context == NULL || PyContext_Enter(entered_context) < 0) {
            Py_XDECREF(entered_context);
            return NULL;
        }
    }
    PyObject *result = rl_call_method(name, target);
    if (PyContext_Exit(entered_context) < 0) {
        Py_CLEAR(result);
    }
    Py_DECREF(entered_context);
    return result;
}

PyObject *
rl_protocol_get_buffer(rl_loop *loop, rl_protocol *protocol, Py_ssize_t size_hint)
{
    PyObject *buffer =
        rl_invoke_method_with_int(protocol->object, loop->state->names.get_buffer, size_hint);
    Py_ssize_t length = buffer == NULL ? -1 : PyObject_Length(buffer);
    if (length == 0) {
        PyErr_SetString(PyExc_RuntimeError, "get_buffer() returned an empty buffer");
    }
    if (length <= 0) {
        Py_CLEAR(buffer);
    }
    return buffer;
}

int
rl_report_error(rl_loop *loop, const char *message, PyObject *transport, PyObject *protocol)
{
    if (rl_error_is_exit()) {
        return -1;
    }
    PyObject *error = PyErr_GetRaisedException();
    return rl_result_discard(PyObject_CallMethod(
        (PyObject *)loop, "call_exception_handler", "({sssNsOsO})", "message", message, "exception",
        error, "transport", transport, "protocol", protocol ? protocol : Py_None));
}
