#include "loop/methods.h"

#include <math.h>

static PyObject *
get_ready(rl_loop *loop)
{
    return rl_loop_read_field(loop, loop, offsetof(rl_loop, exported.ready));
}

static PyObject *
get_timers(rl_loop *loop)
{
    return rl_loop_read_field(loop, loop, offsetof(rl_loop, exported.timers));
}

/* Requires the loop's lock. Both containers are new, so appending runs no Python code. */
static int
copy_native_queues(rl_loop *loop, PyObject *ready, PyObject *timers)
{
    for (size_t i = 0; i < loop->ready.count; i++) {
        rl_handle *handle = *rl_ready_get_slot(&loop->ready, i);
        bool rescheduled = handle->timer && !handle->due;
        if (!rescheduled && rl_result_discard(rl_call_method(loop->state->names.append, ready,
                                                             (PyObject *)handle)) < 0) {
            return -1;
        }
        rl_handle_track(handle);
    }
    rl_timers_sort(&loop->timers); /* a sorted list is a valid heap for heapq */
    for (size_t i = 0; i < loop->timers.count; i++) {
        if (PyList_Append(timers, (PyObject *)loop->timers.heap[i].handle) < 0) {
            return -1;
        }
    }
    return 0;
}

/* Requires the loop's lock. `timers` already has a reference to every timer. */
static void
clear_native_timers(rl_loop *loop)
{
    while (loop->timers.count > 0) {
        rl_handle *timer = loop->timers.heap[loop->timers.count - 1].handle;
        rl_timers_remove(&loop->timers, timer);
        timer->in_exported_heap = true;
        rl_handle_release(timer);
    }
}

static int
export_queues(rl_loop *loop)
{
    if (loop->exported.active) {
        return 0;
    }
    PyObject *ready = PyObject_CallNoArgs(loop->state->stdlib.deque);
    PyObject *timers = ready == NULL ? NULL : PyList_New(0);
    int status = timers == NULL ? -1 : 0;
    rl_ready native_ready = {0};
    rl_lock(&loop->lock);
    if (status == 0 && !loop->exported.active) {
        status = copy_native_queues(loop, ready, timers);
        if (status == 0) {
            clear_native_timers(loop);
            native_ready = loop->ready;
            loop->ready = (rl_ready){0};
            /* The previous values are NULL or None, which need no decref. */
            loop->exported.ready = Py_NewRef(ready);
            loop->exported.timers = Py_NewRef(timers);
            loop->exported.active = true;
        }
    }
    rl_unlock(&loop->lock);
    while (native_ready.count > 0) {
        rl_handle_release(rl_ready_pop(&native_ready));
    }
    rl_ready_trim(&native_ready, 0);
    Py_XDECREF(ready);
    Py_XDECREF(timers);
    return status;
}

PyObject *
rl_exported_get(rl_loop *loop, void *offset)
{
    return export_queues(loop) < 0 ? NULL : rl_loop_read_field(loop, loop, (size_t)offset);
}

int
rl_exported_set(rl_loop *loop, PyObject *container, void *offset)
{
    PyObject **field = (PyObject **)((char *)loop + (size_t)offset);
    if (container == NULL) {
        PyErr_SetString(PyExc_AttributeError, "_ready and _scheduled cannot be deleted");
        return -1;
    }
    /* The first value is the empty container from BaseEventLoop.__init__, and is discarded. */
    rl_lock(&loop->lock);
    bool first_assignment = *field == NULL;
    if (first_assignment) {
        *field = Py_None;
    }
    rl_unlock(&loop->lock);
    if (first_assignment) {
        return 0;
    }
    if (export_queues(loop) < 0) {
        return -1;
    }
    rl_lock(&loop->lock);
    PyObject *previous = *field;
    *field = Py_NewRef(container);
    rl_unlock(&loop->lock);
    Py_XDECREF(previous);
    return 0;
}

int
rl_exported_append(rl_loop *loop, rl_handle *handle)
{
    rl_handle_track(handle);
    PyObject *ready = get_ready(loop);
    int status =
        rl_result_discard(rl_call_method(loop->state->names.append, ready, (PyObject *)handle));
    Py_DECREF(ready);
    return status;
}

int
rl_exported_schedule(rl_loop *loop, rl_handle *timer, double deadline)
{
    rl_handle_track(timer);
    rl_lock(&loop->lock);
    timer->when = deadline;
    timer->in_exported_heap = true;
    rl_unlock(&loop->lock);
    PyObject *timers = get_timers(loop);
    int status = rl_result_discard(
        PyObject_CallFunctionObjArgs(loop->state->stdlib.heappush, timers, timer, NULL));
    Py_DECREF(timers);
    return status;
}

int
rl_exported_flush(rl_loop *loop)
{
    int status = 0;
    while (status == 0) {
        rl_lock(&loop->lock);
        rl_handle *handle = loop->ready.count > 0 ? rl_ready_pop(&loop->ready) : NULL;
        rl_unlock(&loop->lock);
        if (handle == NULL) {
            break;
        }
        status = rl_exported_append(loop, handle);
        Py_DECREF(handle);
    }
    return status;
}

size_t
rl_exported_count_ready(rl_loop *loop)
{
    PyObject *ready = get_ready(loop);
    Py_ssize_t ready_count = PyObject_Size(ready);
    if (ready_count < 0) {
        PyErr_Clear();
    }
    Py_DECREF(ready);
    return ready_count < 0 ? 1 : (size_t)ready_count;
}

PyObject *
rl_exported_list_timers(rl_loop *loop)
{
    PyObject *timers = get_timers(loop);
    PyObject *snapshot = PySequence_Tuple(timers);
    PyObject *pending_timers = snapshot == NULL ? NULL : PyList_New(0);
    for (Py_ssize_t i = 0; pending_timers != NULL && i < PyTuple_GET_SIZE(snapshot); i++) {
        PyObject *timer = PyTuple_GET_ITEM(snapshot, i);
        int cancelled =
            rl_result_to_bool(PyObject_GetAttr(timer, loop->state->stdlib.HANDLE_CANCELLED));
        if (cancelled < 0 || (!cancelled && PyList_Append(pending_timers, timer) < 0)) {
            Py_CLEAR(pending_timers);
        }
    }
    Py_XDECREF(snapshot);
    Py_DECREF(timers);
    return pending_timers;
}

size_t
rl_exported_count_foreground_timers(rl_loop *loop)
{
    PyObject *timers = rl_exported_list_timers(loop);
    if (timers == NULL) {
        PyErr_Clear();
        return 1;
    }
    size_t foreground_count = 0;
    rl_lock(&loop->lock);
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(timers); i++) {
        PyObject *timer = PyList_GET_ITEM(timers, i);
        if (!Py_IS_TYPE(timer, loop->state->types.timer) || !((rl_handle *)timer)->background) {
            foreground_count++;
        }
    }
    rl_unlock(&loop->lock);
    Py_DECREF(timers);
    return foreground_count;
}

/* Returns `timer._when`. If `timer` is NULL or invalid, clears the exception and returns
 * -INFINITY. */
static double
read_deadline(rl_loop *loop, PyObject *timer)
{
    PyObject *when = timer == NULL ? NULL : PyObject_GetAttr(timer, loop->state->stdlib.TIMER_WHEN);
    double deadline = when == NULL ? -1 : PyFloat_AsDouble(when);
    Py_XDECREF(when);
    if (deadline == -1 && PyErr_Occurred()) {
        PyErr_Clear();
        return -INFINITY;
    }
    return deadline;
}

double
rl_exported_get_next_deadline(rl_loop *loop)
{
    PyObject *timers = get_timers(loop);
    Py_ssize_t timer_count = PyObject_Size(timers);
    PyObject *first_timer = timer_count > 0 ? PySequence_GetItem(timers, 0) : NULL;
    double deadline = timer_count == 0 ? INFINITY : read_deadline(loop, first_timer);
    Py_XDECREF(first_timer);
    Py_DECREF(timers);
    return deadline;
}

double
rl_exported_find_deadline_after(rl_loop *loop, double loop_time)
{
    PyObject *timers = rl_exported_list_timers(loop);
    if (timers == NULL) {
        PyErr_Clear();
        return loop_time;
    }
    double earliest_deadline = INFINITY;
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(timers); i++) {
        double deadline = read_deadline(loop, PyList_GET_ITEM(timers, i));
        if (deadline > loop_time) {
            earliest_deadline = fmin(earliest_deadline, deadline);
        }
    }
    Py_DECREF(timers);
    return earliest_deadline;
}
