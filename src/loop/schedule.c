/* These methods schedule callbacks and timers, and create futures and tasks. */
#include "loop/methods.h"

#include <math.h>

/* Compares `keyword` by its characters, because Task and Future pass a non-interned string. */
static inline bool
is_context_keyword(PyObject *keyword)
{
    static const char name[] = "context";
    return PyUnicode_IS_COMPACT_ASCII(keyword) &&
           PyUnicode_GET_LENGTH(keyword) == sizeof name - 1 &&
           memcmp(PyUnicode_DATA(keyword), name, sizeof name) == 0;
}

/* Parses the required arguments and `context`. Returns how many positional arguments that consumed,
 * or -1. */
static inline Py_ssize_t
parse_callback_arguments(const rl_signature *signature, PyObject *const *args, Py_ssize_t nargs,
                         PyObject *kwnames, PyObject **values, PyObject **context)
{
    int required_count = signature->required;
    bool only_context = kwnames != NULL && PyTuple_GET_SIZE(kwnames) == 1 &&
                        is_context_keyword(PyTuple_GET_ITEM(kwnames, 0));
    if (RL_UNLIKELY(nargs < required_count || (kwnames != NULL && !only_context))) {
        int status = rl_parse_arguments(signature, args, nargs, kwnames, values, context);
        return status < 0 ? -1 : Py_MIN(nargs, required_count);
    }
    for (int i = 0; i < required_count; i++) {
        values[i] = args[i];
    }
    *context = only_context ? args[nargs] : NULL;
    return required_count;
}

static int
check_in_debug_mode(rl_loop *loop, PyObject *callback, const char *method, bool is_threadsafe)
{
    PyObject *name = PyUnicode_FromString(method);
    int status = name == NULL
                     ? -1
                     : rl_result_discard(rl_call_hook(loop->state, _check_call, loop, callback,
                                                      name, is_threadsafe ? Py_True : Py_False));
    Py_XDECREF(name);
    return status;
}

static inline int
check_callback(rl_loop *loop, PyObject *callback, const char *method, bool is_threadsafe)
{
    if (rl_loop_check_open(loop) < 0) {
        return -1;
    }
    return RL_UNLIKELY(loop->debug) ? check_in_debug_mode(loop, callback, method, is_threadsafe)
                                    : 0;
}

/* Handles the cases in which the native ready queue has not accepted `handle`. */
static int
enqueue_slow_path(rl_loop *loop, rl_handle *handle)
{
    if (rl_loop_check_open(loop) < 0) {
        return -1;
    }
    if (loop->exported.active) {
        return rl_exported_append(loop, handle);
    }
    PyErr_NoMemory();
    return -1;
}

/* Queues `handle`, which may be NULL, and returns the caller's reference to it, or NULL. */
static inline PyObject *
enqueue_handle(rl_loop *loop, rl_handle *handle)
{
    if (handle == NULL) {
        return NULL;
    }
    rl_lock(&loop->lock);
    bool queued = !loop->closed && !loop->exported.active && rl_ready_reserve(&loop->ready, 1) == 0;
    if (queued) {
        rl_ready_push(&loop->ready, (rl_handle *)Py_NewRef(handle));
    }
    rl_unlock(&loop->lock);
    if (RL_UNLIKELY(!queued) && enqueue_slow_path(loop, handle) < 0) {
        Py_CLEAR(handle);
    }
    return (PyObject *)handle;
}

int
rl_loop_queue_call(rl_loop *loop, PyObject *callback)
{
    return rl_result_discard(
        enqueue_handle(loop, rl_handle_new(loop, RL_HANDLE_SCHEDULED, NULL, callback, NULL, 0)));
}

int
rl_loop_call_soon(rl_loop *loop, PyObject *context, PyObject *callback, PyObject *const *args,
                  Py_ssize_t nargs)
{
    PyObject *stack[5] = {(PyObject *)loop, callback};
    for (Py_ssize_t i = 0; i < nargs; i++) {
        stack[2 + i] = args[i];
    }
    stack[2 + nargs] = Py_NewRef(context != NULL ? context : Py_None);
    int status = rl_result_discard(PyObject_VectorcallMethod(loop->state->names.call_soon, stack,
                                                             2 + (size_t)nargs,
                                                             loop->state->stdlib.CONTEXT_KEYWORD));
    Py_DECREF(stack[2 + nargs]);
    return status;
}

static inline rl_handle *
create_callback_handle(const rl_signature *signature, bool is_threadsafe, RL_KEYWORD_PARAMETERS)
{
    PyObject *callback, *context;
    Py_ssize_t parsed_count =
        parse_callback_arguments(signature, args, nargs, kwnames, &callback, &context);
    if (parsed_count < 0 ||
        check_callback(loop, callback, signature->function, is_threadsafe) < 0) {
        return NULL;
    }
    unsigned options = is_threadsafe ? RL_HANDLE_THREADSAFE : 0;
    return rl_handle_new(loop, RL_HANDLE_SCHEDULED | options, context, callback,
                         args + parsed_count, nargs - parsed_count);
}

PyObject *
rl_loop_call_soon_method(RL_KEYWORD_PARAMETERS)
{
    static const rl_signature signature = {"call_soon", {"callback"}, 1, true};
    return enqueue_handle(loop,
                          create_callback_handle(&signature, false, loop, args, nargs, kwnames));
}

PyObject *
rl_loop_call_soon_threadsafe(RL_KEYWORD_PARAMETERS)
{
    static const rl_signature signature = {"call_soon_threadsafe", {"callback"}, 1, true};
    PyObject *result =
        enqueue_handle(loop, create_callback_handle(&signature, true, loop, args, nargs, kwnames));
    rl_loop_wake(loop);
    return result;
}

static PyObject *
create_timer(rl_loop *loop, double deadline, PyObject *context, PyObject *callback,
             PyObject *const *args, Py_ssize_t nargs)
{
    if (check_callback(loop, callback, "call_at", false) < 0) {
        return NULL;
    }
    rl_handle *handle =
        rl_handle_new(loop, RL_HANDLE_TIMER | RL_HANDLE_SCHEDULED, context, callback, args, nargs);
    if (handle != NULL && rl_timers_schedule(loop, handle, deadline) < 0) {
        Py_CLEAR(handle);
    }
    return (PyObject *)handle;
}

static int
convert_to_seconds(PyObject *number, const char *none_message, double *seconds)
{
    if (number == Py_None) {
        PyErr_SetString(PyExc_TypeError, none_message);
        return -1;
    }
    *seconds = PyLong_CheckExact(number) ? PyLong_AsDouble(number) : PyFloat_AsDouble(number);
    return *seconds == -1 && PyErr_Occurred() ? -1 : 0;
}

PyObject *
rl_loop_call_at(RL_KEYWORD_PARAMETERS)
{
    static const rl_signature signature = {"call_at", {"when", "callback"}, 2, true};
    PyObject *values[2], *context;
    double when;
    Py_ssize_t parsed_count =
        parse_callback_arguments(&signature, args, nargs, kwnames, values, &context);
    if (parsed_count < 0 || convert_to_seconds(values[0], "when cannot be None", &when) < 0) {
        return NULL;
    }
    return create_timer(loop, when, context, values[1], args + parsed_count, nargs - parsed_count);
}

static PyObject *
call_standard_method(PyObject *name, RL_KEYWORD_PARAMETERS)
{
    PyObject *method = rl_call_hook(loop->state, _get_standard_method, loop, name);
    PyObject *result = method ? PyObject_Vectorcall(method, args, (size_t)nargs, kwnames) : NULL;
    Py_XDECREF(method);
    return result;
}

/* A virtual clock stops exactly at the deadline, where rounding could make the elapsed time less
 * than `delay_seconds`. A real clock always overshoots. */
static int
compute_virtual_deadline(rl_loop *loop, double delay_seconds, double *deadline)
{
    PyObject *time_object = rl_call_method(loop->state->names.time, (PyObject *)loop);
    double loop_time = time_object == NULL ? -1 : PyFloat_AsDouble(time_object);
    Py_XDECREF(time_object);
    if (loop_time == -1 && PyErr_Occurred()) {
        return -1;
    }
    *deadline = loop_time + delay_seconds;
    *deadline = *deadline - loop_time < delay_seconds ? nextafter(*deadline, INFINITY) : *deadline;
    return 0;
}

PyObject *
rl_loop_call_later(RL_KEYWORD_PARAMETERS)
{
    static const rl_signature signature = {"call_later", {"delay", "callback"}, 2, true};
    bool has_virtual_clock = RL_UNLIKELY(loop->virtual.has_clock);
    int is_native =
        has_virtual_clock ? rl_loop_has_native_call_at(loop) : rl_loop_has_native_clock(loop);
    if (RL_UNLIKELY(is_native <= 0)) {
        PyObject *name = loop->state->names.call_later;
        return is_native < 0 ? NULL : call_standard_method(name, loop, args, nargs, kwnames);
    }
    PyObject *values[2], *context;
    double delay_seconds;
    Py_ssize_t parsed_count =
        parse_callback_arguments(&signature, args, nargs, kwnames, values, &context);
    if (parsed_count < 0 ||
        convert_to_seconds(values[0], "delay must not be None", &delay_seconds) < 0) {
        return NULL;
    }
    double when = (double)rl_clock_now() / 1e9 + delay_seconds;
    if (has_virtual_clock && compute_virtual_deadline(loop, delay_seconds, &when) < 0) {
        return NULL;
    }
    return create_timer(loop, when, context, values[1], args + parsed_count, nargs - parsed_count);
}

PyObject *
rl_loop_create_future(rl_loop *loop)
{
    return rl_call_method(loop->state->names.create_future, (PyObject *)loop);
}

PyObject *
rl_loop_create_future_method(rl_loop *loop, PyObject *Py_UNUSED(unused))
{
    PyObject *future_type = loop->state->stdlib.Future;
    rl_lock(&loop->lock);
    PyObject *keywords = Py_XNewRef(loop->loop_keyword);
    rl_unlock(&loop->lock);
    if (RL_UNLIKELY(keywords == NULL)) {
        keywords = Py_BuildValue("{sO}", "loop", loop);
        if (keywords == NULL) {
            return NULL;
        }
    }
    PyObject *empty_args = PyTuple_New(0);
    PyObject *future = Py_TYPE(future_type)->tp_call(future_type, empty_args, keywords);
    Py_DECREF(empty_args);
    Py_DECREF(keywords);
    return future;
}

/* Returns the keywords for Task(). Returns NULL with an exception set on failure, or with none if
 * the standard method must handle the call. */
static PyObject *
build_task_keywords(rl_loop *loop, PyObject *const *values, PyObject *kwnames)
{
    rl_lock(&loop->lock);
    PyObject *shared_keywords = loop->task_factory == NULL ? Py_XNewRef(loop->loop_keyword) : NULL;
    rl_unlock(&loop->lock);
    PyObject *keywords = shared_keywords;
    for (Py_ssize_t i = 0; keywords && kwnames && i < PyTuple_GET_SIZE(kwnames); i++) {
        PyObject *name = PyTuple_GET_ITEM(kwnames, i);
        if (name != loop->state->names.name && name != loop->state->names.context) {
            Py_CLEAR(keywords);
        }
        else if (values[i] != Py_None) {
            if (keywords == shared_keywords) {
                Py_SETREF(keywords, PyDict_Copy(shared_keywords));
            }
            if (keywords != NULL && PyDict_SetItem(keywords, name, values[i]) < 0) {
                Py_CLEAR(keywords);
            }
        }
    }
    return keywords;
}

PyObject *
rl_loop_create_task(RL_KEYWORD_PARAMETERS)
{
    PyObject *task = NULL, *positional_args = NULL;
    PyObject *keywords =
        nargs == 1 && !loop->debug ? build_task_keywords(loop, args + nargs, kwnames) : NULL;
    if (keywords != NULL) {
        PyObject *task_type = loop->state->stdlib.Task;
        positional_args = PyTuple_Pack(1, args[0]);
        if (positional_args != NULL) {
            task = Py_TYPE(task_type)->tp_call(task_type, positional_args, keywords);
        }
    }
    /* A task factory's arguments differ between releases, so the standard method calls it. */
    else if (!PyErr_Occurred()) {
        task = call_standard_method(loop->state->names.create_task, loop, args, nargs, kwnames);
    }
    Py_XDECREF(keywords);
    Py_XDECREF(positional_args);
    return task;
}
