#include "trace/stacks.h"

#include "python/gil.h"
#include "python/guard.h"

#include <frameobject.h>

#define MAX_STACK_FRAMES 256

/* No other thread runs Python code between pause_other_threads() and resume_other_threads(). The
 * former returns the argument for the latter, or -1 if the threads cannot be paused. */
#if !defined(Py_GIL_DISABLED)

static int
pause_other_threads(void)
{
    return PyGC_Disable(); /* A finalizer could release the GIL. */
}

static void
resume_other_threads(int gc_was_enabled)
{
    if (gc_was_enabled) {
        PyGC_Enable();
    }
}

#else

/* NOLINTBEGIN(bugprone-reserved-identifier): exported for _asyncio, which lists tasks with them */
PyAPI_FUNC(void) _PyEval_StopTheWorld(PyInterpreterState *interpreter);
PyAPI_FUNC(void) _PyEval_StartTheWorld(PyInterpreterState *interpreter);
/* NOLINTEND(bugprone-reserved-identifier) */

static int
pause_other_threads(void)
{
    if (rl_is_audited()) {
        return -1; /* Reading a frame runs the audit hooks, which might wait for a paused thread. */
    }
    _PyEval_StopTheWorld(PyInterpreterState_Get());
    return 0;
}

static void
resume_other_threads(int Py_UNUSED(unused))
{
    _PyEval_StartTheWorld(PyInterpreterState_Get());
}

#endif

static int
append_frame(PyObject *frames, PyFrameObject *frame)
{
    PyCodeObject *code = PyFrame_GetCode(frame);
    int line = PyFrame_GetLineNumber(frame);
    PyObject *entry = Py_BuildValue("OiO", code->co_filename,
                                    line > 0 ? line : code->co_firstlineno, code->co_qualname);
    int status = entry == NULL ? -1 : PyList_Append(frames, entry);
    Py_XDECREF(entry);
    Py_DECREF(code);
    return status;
}

/* Steals the list `frames`. Returns it as a tuple, or NULL if an exception is set. */
static PyObject *
finish_stack(PyObject *frames)
{
    PyObject *stack = PyErr_Occurred() ? NULL : PyList_AsTuple(frames);
    Py_XDECREF(frames);
    return stack;
}

static PyObject *
copy_thread_stack(PyThreadState *thread_state)
{
    PyObject *frames = PyList_New(0);
    PyFrameObject *frame = frames == NULL ? NULL : PyThreadState_GetFrame(thread_state);
    while (frame != NULL && PyList_GET_SIZE(frames) < MAX_STACK_FRAMES) {
        if (append_frame(frames, frame) < 0) {
            break;
        }
        Py_SETREF(frame, PyFrame_GetBack(frame));
    }
    Py_XDECREF(frame);
    return finish_stack(frames);
}

static int
add_thread_stack(PyObject *stacks, PyThreadState *thread_state)
{
    PyObject *stack = copy_thread_stack(thread_state);
    PyObject *thread_id = stack == NULL ? NULL : PyLong_FromUnsignedLong(thread_state->thread_id);
    int status = thread_id == NULL ? -1 : 0;
    if (status == 0 && PyTuple_GET_SIZE(stack) > 0) {
        status = PyDict_SetItem(stacks, thread_id, stack);
    }
    Py_XDECREF(thread_id);
    Py_XDECREF(stack);
    return status;
}

PyObject *
rl_stacks_copy_threads(void)
{
    PyObject *stacks = PyDict_New();
    if (stacks == NULL || !rl_thread_states_lock()) {
        return stacks;
    }
    int pause_state = pause_other_threads();
    PyThreadState *thread_state = PyInterpreterState_ThreadHead(PyInterpreterState_Get());
    for (; thread_state != NULL && stacks != NULL;
         thread_state = PyThreadState_Next(thread_state)) {
        if (add_thread_stack(stacks, thread_state) < 0) {
            Py_CLEAR(stacks);
        }
    }
    resume_other_threads(pause_state);
    rl_thread_states_unlock();
    return stacks;
}

PyObject *
rl_stacks_get_thread_id(const void *thread_state)
{
    if (thread_state == NULL || !rl_thread_states_lock()) {
        Py_RETURN_NONE;
    }
    PyThreadState *candidate = PyInterpreterState_ThreadHead(PyInterpreterState_Get());
    while (candidate != NULL && candidate != thread_state) {
        candidate = PyThreadState_Next(candidate);
    }
    PyObject *thread_id =
        candidate == NULL ? Py_NewRef(Py_None) : PyLong_FromUnsignedLong(candidate->thread_id);
    rl_thread_states_unlock();
    return thread_id;
}

typedef struct {
    const char *frame, *awaited;
} attribute_names;

/* Returns the attribute names for the type of `object`, or NULL if that type has no frame. */
static const attribute_names *
get_attribute_names(PyObject *object)
{
    static const attribute_names coroutine = {"cr_frame", "cr_await"};
    static const attribute_names generator = {"gi_frame", "gi_yieldfrom"};
    static const attribute_names async_generator = {"ag_frame", "ag_await"};
    if (PyCoro_CheckExact(object)) {
        return &coroutine;
    }
    if (PyGen_CheckExact(object)) {
        return &generator;
    }
    return PyAsyncGen_CheckExact(object) ? &async_generator : NULL;
}

/* A tp_traverse visitor. Stores the first referent that has a frame in `*result`. */
static int
visit_coroutine(PyObject *object, void *result)
{
    if (get_attribute_names(object) == NULL) {
        return 0;
    }
    *(PyObject **)result = Py_NewRef(object);
    return 1;
}

/* Steals `awaitable`. Returns it if it has a frame, else the coroutine that it wraps, else NULL.
 * The wrappers of `async for` and `__await__` expose their coroutine only through tp_traverse. */
static PyObject *
unwrap_awaitable(PyObject *awaitable)
{
    if (awaitable == NULL || get_attribute_names(awaitable) != NULL) {
        return awaitable;
    }
    PyObject *coroutine = NULL;
    if (PyObject_IS_GC(awaitable) && !PyType_HasFeature(Py_TYPE(awaitable), Py_TPFLAGS_HEAPTYPE)) {
        Py_TYPE(awaitable)->tp_traverse(awaitable, visit_coroutine, (void *)&coroutine);
    }
    Py_DECREF(awaitable);
    return coroutine;
}

static PyObject *
copy_coroutine_stack(PyObject *outermost_coroutine)
{
    PyObject *frames = PyList_New(0);
    PyObject *coroutine = frames == NULL ? NULL : unwrap_awaitable(Py_NewRef(outermost_coroutine));
    while (coroutine != NULL) {
        const attribute_names *names = get_attribute_names(coroutine);
        PyObject *frame = PyObject_GetAttrString(coroutine, names->frame);
        PyObject *awaited = NULL;
        if (frame != NULL && PyFrame_Check(frame) &&
            append_frame(frames, (PyFrameObject *)frame) == 0) {
            awaited = unwrap_awaitable(PyObject_GetAttrString(coroutine, names->awaited));
        }
        Py_XDECREF(frame);
        Py_SETREF(coroutine, awaited);
    }
    if (!PyErr_Occurred() && PyList_Reverse(frames) == 0) {
        PyList_SetSlice(frames, MAX_STACK_FRAMES, PY_SSIZE_T_MAX, NULL);
    }
    return finish_stack(frames);
}

/* Returns a list with the stack of each of `coroutines`. A finished coroutine's stack is empty. */
static PyObject *
copy_coroutine_stacks(PyObject *Py_UNUSED(module), PyObject *coroutines)
{
    if (!PyTuple_Check(coroutines)) {
        return PyErr_Format(PyExc_TypeError, "coroutines must be a tuple, got %T", coroutines);
    }
    PyObject *stacks = PyList_New(0);
    int pause_state = pause_other_threads();
    for (Py_ssize_t i = 0; stacks != NULL && i < PyTuple_GET_SIZE(coroutines); i++) {
        PyObject *coroutine = PyTuple_GET_ITEM(coroutines, i);
        PyObject *stack = pause_state < 0 ? PyTuple_New(0) : copy_coroutine_stack(coroutine);
        if (stack == NULL || PyList_Append(stacks, stack) < 0) {
            Py_CLEAR(stacks);
        }
        Py_XDECREF(stack);
    }
    if (pause_state >= 0) {
        resume_other_threads(pause_state);
    }
    return stacks;
}

static PyObject *
copy_thread_stacks(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    return rl_stacks_copy_threads();
}

static PyMethodDef functions[] = {
    {"copy_coroutine_stacks", copy_coroutine_stacks, METH_O, NULL},
    {"copy_thread_stacks", copy_thread_stacks, METH_NOARGS, NULL},
    {0},
};

int
rl_stacks_exec(PyObject *module)
{
    return PyModule_AddFunctions(module, functions);
}
