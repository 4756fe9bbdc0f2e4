/* calls.h: helpers for calling Python and for parsing calls from Python. All of them need the
 * GIL. */
#pragma once

#include "python/compat.h"

/* rl_call_method(name, self, arguments...) returns a new reference, or NULL. */
#define rl_call_method(name, ...)                                                          \
    PyObject_VectorcallMethod(name, (PyObject *[]){NULL, __VA_ARGS__} + 1,                 \
                              (sizeof((PyObject *[]){__VA_ARGS__}) / sizeof(PyObject *)) | \
                                  PY_VECTORCALL_ARGUMENTS_OFFSET,                          \
                              NULL)

/* Releases the result of a call. Returns 0, or -1 if the call raised. */
static inline int
rl_result_discard(PyObject *result)
{
    Py_XDECREF(result);
    return result == NULL ? -1 : 0;
}

/* Releases the result of a call. Returns its truth value, or -1 if the call raised. */
static inline int
rl_result_to_bool(PyObject *result)
{
    int is_true = result == NULL ? -1 : PyObject_IsTrue(result);
    Py_XDECREF(result);
    return is_true;
}

/* Releases the result of a call. Returns it as a count, or -1 with an exception set. */
Py_ssize_t rl_result_to_count(PyObject *result);

static inline PyObject *
rl_status_to_none(int status)
{
    return status < 0 ? NULL : Py_NewRef(Py_None);
}

/* Returns whether the current exception is SystemExit or KeyboardInterrupt, which asyncio never
 * catches. */
static inline bool
rl_error_is_exit(void)
{
    return PyErr_ExceptionMatches(PyExc_SystemExit) ||
           PyErr_ExceptionMatches(PyExc_KeyboardInterrupt);
}

/* Clears the current exception. Returns `first_error`, or the cleared exception if `first_error` is
 * NULL. */
PyObject *rl_error_keep_first(PyObject *first_error);

/* Raises the OSError for `error_code`, an errno value, and returns -1. */
int rl_raise_errno(int error_code);

/* Returns -1 with a TypeError set unless `nargs` equals `expected_count`. */
int rl_check_argument_count(Py_ssize_t nargs, Py_ssize_t expected_count);

/* The parameters of a METH_FASTCALL | METH_KEYWORDS function. */
typedef struct {
    const char *function;
    const char *names[4]; /* the positional-or-keyword parameters, then NULL */
    int required;         /* the number of `names` that have no default */
    bool variadic;        /* whether *args follows `names` */
} rl_signature;

/* Fills `values` with borrowed arguments, and NULL for omitted ones. Unless `context` is NULL, it
 * receives that keyword-only argument in the same way. On failure, returns -1 with TypeError
 * set. */
int rl_parse_arguments(const rl_signature *signature, PyObject *const *args, Py_ssize_t nargs,
                       PyObject *kwnames, PyObject **values, PyObject **context);

static inline int
rl_parse_one_argument(const rl_signature *signature, PyObject *const *args, Py_ssize_t nargs,
                      PyObject *kwnames, PyObject **value)
{
    if (RL_UNLIKELY(nargs != 1 || kwnames != NULL)) {
        return rl_parse_arguments(signature, args, nargs, kwnames, value, NULL);
    }
    *value = args[0];
    return 0;
}

/* Defines `name`_locked, which calls `name` in a critical section on its first argument. */
#define RL_DEFINE_LOCKED(name, parameters, ...)   \
    PyObject *name##_locked parameters            \
    {                                             \
        PyObject *result;                         \
        Py_BEGIN_CRITICAL_SECTION(self);          \
        result = name((void *)self, __VA_ARGS__); \
        Py_END_CRITICAL_SECTION();                \
        return result;                            \
    }
#define RL_LOCKED(name) RL_DEFINE_LOCKED(name, (PyObject * self, PyObject * arg), arg)
#define RL_LOCKED_KEYWORDS(name)                                                                   \
    RL_DEFINE_LOCKED(                                                                              \
        name, (PyObject * self, PyObject *const *args, Py_ssize_t nargs, PyObject *kwnames), args, \
        nargs, kwnames)
