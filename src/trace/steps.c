#include "trace/steps.h"

#include "os/clock.h"
#include "python/calls.h"

#include <frameobject.h>

#define MIN_DECISIVE_RUN_NS RL_MILLISECOND_NS
#define MAX_CACHED_FILE_COUNT 4096

/* Indexes in the `self` tuple of a monitoring callback. */
enum { IS_APPLICATION_FILE, DISABLE, APPLICATION_FILES };

typedef struct {
    PyInterpreterState *interpreter; /* NULL between steps; one thread can run several */
    PyObject *name;
    uint64_t last_event_ns;
    uint64_t max_run_ns; /* 0 until a run reaches MIN_DECISIVE_RUN_NS */
} step_state;

static _Thread_local step_state current_step;

void
rl_step_begin(PyInterpreterState *interpreter, uint64_t now_ns)
{
    Py_XDECREF(rl_step_end(interpreter)); /* A nested loop replaces the outer loop's step. */
    current_step = (step_state){.interpreter = interpreter, .last_event_ns = now_ns};
}

PyObject *
rl_step_end(PyInterpreterState *interpreter)
{
    /* Another interpreter's string must not be released here. */
    PyObject *name = current_step.interpreter == interpreter ? current_step.name : NULL;
    current_step = (step_state){0};
    return name;
}

/* Returns 1 if `code` is a coroutine in an application file, 0 if not, or -1 on error. */
static int
is_application_coroutine(PyObject *self, PyCodeObject *code)
{
    if (!(code->co_flags & CO_COROUTINE)) {
        return 0;
    }
    /* Only application code is reported more than once, so only its files need to be cached. */
    PyObject *known_files = PyTuple_GET_ITEM(self, APPLICATION_FILES);
    int status = PySet_Contains(known_files, code->co_filename);
    if (status != 0) {
        return status;
    }
    PyObject *predicate = PyTuple_GET_ITEM(self, IS_APPLICATION_FILE);
    status = rl_result_to_bool(PyObject_CallOneArg(predicate, code->co_filename));
    if (PySet_GET_SIZE(known_files) >= MAX_CACHED_FILE_COUNT) {
        PySet_Clear(known_files);
    }
    return status > 0 && PySet_Add(known_files, code->co_filename) < 0 ? -1 : status;
}

/* Names the step after the innermost application coroutine among the current frame's callers.
 * Returns 1 if there is such a caller, 0 if not, or -1 on error. */
static int
name_step_after_caller(PyObject *self)
{
    PyFrameObject *current_frame = PyEval_GetFrame();
    PyFrameObject *frame = current_frame == NULL ? NULL : PyFrame_GetBack(current_frame);
    int status = 0;
    while (frame != NULL && status == 0) {
        PyCodeObject *code = PyFrame_GetCode(frame);
        status = is_application_coroutine(self, code);
        if (status > 0) {
            Py_XSETREF(current_step.name, Py_NewRef(code->co_qualname));
        }
        Py_DECREF(code);
        Py_SETREF(frame, PyFrame_GetBack(frame));
    }
    Py_XDECREF(frame);
    return status;
}

/* The time since the previous event belongs to the caller on entry, and to args[0] on exit. */
static PyObject *
record_event(PyObject *self, PyObject *const *args, Py_ssize_t nargs, bool is_entry)
{
    if (nargs < 1 || !PyCode_Check(args[0])) {
        return PyErr_Format(PyExc_TypeError, "code must be a code object, got %T",
                            nargs < 1 ? Py_None : args[0]);
    }
    PyCodeObject *code = (PyCodeObject *)args[0];
    int status = is_application_coroutine(self, code);
    if (status <= 0) {
        return status < 0 ? NULL : Py_NewRef(PyTuple_GET_ITEM(self, DISABLE));
    }
    if (current_step.interpreter != PyInterpreterState_Get()) {
        Py_RETURN_NONE;
    }
    uint64_t now_ns = rl_clock_now(), run_ns = now_ns - current_step.last_event_ns;
    current_step.last_event_ns = now_ns;
    if (run_ns >= MIN_DECISIVE_RUN_NS && run_ns > current_step.max_run_ns) {
        if (is_entry) {
            status = name_step_after_caller(self);
        }
        else {
            Py_XSETREF(current_step.name, Py_NewRef(code->co_qualname));
        }
        if (status > 0) {
            current_step.max_run_ns = run_ns;
        }
    }
    if (is_entry && current_step.max_run_ns == 0) {
        Py_XSETREF(current_step.name, Py_NewRef(code->co_qualname));
    }
    return rl_status_to_none(status);
}

static PyObject *
record_entry(PyObject *self, PyObject *const *args, Py_ssize_t nargs)
{
    return record_event(self, args, nargs, true);
}

static PyObject *
record_exit(PyObject *self, PyObject *const *args, Py_ssize_t nargs)
{
    return record_event(self, args, nargs, false);
}

/* create_step_callbacks(is_application_file, DISABLE) returns the entry and exit callbacks. */
static PyObject *
create_step_callbacks(PyObject *Py_UNUSED(module), PyObject *args)
{
    static PyMethodDef on_entry = {"record_entry", RL_METHOD(record_entry), METH_FASTCALL, NULL};
    static PyMethodDef on_exit = {"record_exit", RL_METHOD(record_exit), METH_FASTCALL, NULL};
    PyObject *predicate, *disable;
    PyObject *self = PyArg_ParseTuple(args, "OO", &predicate, &disable)
                         ? Py_BuildValue("OON", predicate, disable, PySet_New(NULL))
                         : NULL;
    if (self == NULL) {
        return NULL;
    }
    PyObject *callbacks =
        Py_BuildValue("NN", PyCFunction_New(&on_entry, self), PyCFunction_New(&on_exit, self));
    Py_DECREF(self);
    return callbacks;
}

static PyMethodDef functions[] = {
    {"create_step_callbacks", create_step_callbacks, METH_VARARGS, NULL},
    {0},
};

int
rl_steps_exec(PyObject *module)
{
    return PyModule_AddFunctions(module, functions);
}
