#include "python/calls.h"

Py_ssize_t
rl_result_to_count(PyObject *result)
{
    Py_ssize_t count = result == NULL ? -1 : PyNumber_AsSsize_t(result, PyExc_OverflowError);
    Py_XDECREF(result);
    if (count < 0 && !PyErr_Occurred()) {
        PyErr_Format(PyExc_ValueError, "count must be non-negative, got %zd", count);
    }
    return count < 0 ? -1 : count;
}

int
rl_raise_errno(int error_code)
{
    errno = error_code;
    PyErr_SetFromErrno(PyExc_OSError);
    return -1;
}

static PyObject **
find_parameter(const rl_signature *signature, PyObject *keyword, PyObject **values,
               PyObject **context)
{
    if (context != NULL && PyUnicode_CompareWithASCIIString(keyword, "context") == 0) {
        return context;
    }
    for (int i = 0; signature->names[i] != NULL; i++) {
        if (PyUnicode_CompareWithASCIIString(keyword, signature->names[i]) == 0) {
            return &values[i];
        }
    }
    return NULL;
}

int
rl_parse_arguments(const rl_signature *signature, PyObject *const *args, Py_ssize_t nargs,
                   PyObject *kwnames, PyObject **values, PyObject **context)
{
    int parameter_count = 0;
    for (; signature->names[parameter_count] != NULL; parameter_count++) {
        values[parameter_count] = parameter_count < nargs ? args[parameter_count] : NULL;
    }
    if (context != NULL) {
        *context = NULL;
    }
    if (nargs > parameter_count && !signature->variadic) {
        PyErr_Format(PyExc_TypeError, "%s() takes at most %d arguments (%zd given)",
                     signature->function, parameter_count, nargs);
        return -1;
    }
    for (Py_ssize_t i = 0; kwnames != NULL && i < PyTuple_GET_SIZE(kwnames); i++) {
        PyObject *keyword = PyTuple_GET_ITEM(kwnames, i);
        PyObject **value = find_parameter(signature, keyword, values, context);
        if (value == NULL || *value != NULL) {
            PyErr_Format(PyExc_TypeError,
                         value == NULL ? "%s() got an unexpected keyword argument %R"
                                       : "%s() got multiple values for argument %R",
                         signature->function, keyword);
            return -1;
        }
        *value = args[nargs + i];
    }
    for (int i = 0; i < signature->required; i++) {
        if (values[i] == NULL) {
            PyErr_Format(PyExc_TypeError, "%s() missing required argument: '%s'",
                         signature->function, signature->names[i]);
            return -1;
        }
    }
    return 0;
}

int
rl_check_argument_count(Py_ssize_t nargs, Py_ssize_t expected_count)
{
    if (nargs != expected_count) {
        PyErr_Format(PyExc_TypeError, "expected %zd arguments, got %zd", expected_count, nargs);
        return -1;
    }
    return 0;
}

PyObject *
rl_error_keep_first(PyObject *first_error)
{
    PyObject *current_error = PyErr_GetRaisedException();
    if (first_error != NULL) {
        Py_XDECREF(current_error);
    }
    return first_error != NULL ? first_error : current_error;
}
