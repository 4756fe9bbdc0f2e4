/* This slow path runs a callback in debug mode, under a trace or with a watchdog. */
#include "loop/methods.h"
#include "trace/names.h"
#include "trace/recorder.h"
#include "trace/steps.h"

static void
begin_activity(rl_loop *loop, rl_loop_activity *activity)
{
    activity->gc_start_ns = rl_gc_clock_read(loop->counters.gc_clock, activity->started_ns);
    rl_watchdog_set_activity_start(loop->watchdog, activity->started_ns);
}

static bool
is_stall(rl_loop *loop, const rl_loop_activity *activity)
{
    uint64_t threshold_ns = rl_watchdog_get_threshold(loop->watchdog);
    return threshold_ns != 0 && activity->finished_ns - activity->started_ns >= threshold_ns;
}

static int
report_stall(rl_loop *loop, const rl_loop_activity *activity)
{
    uint64_t duration_ns = activity->finished_ns - activity->started_ns;
    uint64_t gc_ns = rl_gc_clock_get_elapsed(loop->counters.gc_clock, activity->gc_start_ns,
                                             activity->finished_ns);
    PyObject *timing_tuple =
        Py_BuildValue("Kdd", (unsigned long long)activity->started_ns, (double)duration_ns / 1e9,
                      (double)Py_MIN(gc_ns, duration_ns) / 1e9);
    if (timing_tuple == NULL) {
        return -1;
    }
    int status = rl_result_discard(rl_call_hook(loop->state, _report_stall, loop, activity->handle,
                                                activity->callback, timing_tuple));
    Py_DECREF(timing_tuple);
    return status;
}

/* Logs debug mode's warning if the callback took `slow_callback_duration` or longer. */
static int
warn_if_slow(rl_loop *loop, const rl_loop_activity *activity)
{
    double duration_seconds = (double)(activity->finished_ns - activity->started_ns) / 1e9;
    if (duration_seconds < loop->slow_callback_duration) {
        return 0;
    }
    PyObject *duration = PyFloat_FromDouble(duration_seconds);
    if (duration == NULL) {
        return -1;
    }
    int status = rl_result_discard(
        rl_call_hook(loop->state, _report_slow_callback, loop, activity->handle, duration));
    Py_DECREF(duration);
    return status;
}

static void
publish_running_callback(rl_loop *loop, PyObject *handle, PyObject *callback, uint64_t started_ns)
{
    rl_lock(&loop->lock);
    loop->running_callback.handle = handle;
    loop->running_callback.callback = callback;
    loop->running_callback.started_ns = started_ns;
    rl_unlock(&loop->lock);
}

/* Records `activity` in every trace. `deadline` is in seconds on the loop's clock. */
static void
record_callback(rl_loop *loop, const rl_loop_activity *activity, PyObject *name, bool is_timer,
                double deadline)
{
    uint64_t due_ns = activity->started_ns;
    if (is_timer && loop->on_real_time && deadline > 0 && deadline * 1e9 < (double)due_ns) {
        due_ns = (uint64_t)(deadline * 1e9);
    }
    rl_trace_record(loop->state, is_timer ? RL_TRACE_TIMER : RL_TRACE_CALLBACK, name,
                    loop->thread_name, due_ns, activity->started_ns, activity->finished_ns);
}

/* Returns the name of `callback`, or NULL on failure. Preserves the current exception. */
static PyObject *
try_get_name(rl_loop *loop, PyObject *callback)
{
    PyObject *error = PyErr_GetRaisedException();
    PyObject *name = rl_trace_get_name(loop->state, callback);
    PyErr_SetRaisedException(error);
    return name;
}

int
rl_loop_run_observed(rl_loop *loop, rl_handle *handle)
{
    rl_lock(&loop->lock);
    PyObject *callback = Py_NewRef(handle->callback != NULL ? handle->callback : Py_None);
    bool is_timer = handle->timer;
    double deadline = handle->when;
    rl_unlock(&loop->lock);
    /* With exported queues, the standard _run_once() logs slow callbacks. */
    bool is_debug = loop->debug && !loop->exported.active;
    bool is_traced = rl_trace_is_active(loop->state);
    PyInterpreterState *interpreter = loop->thread_state->interp;
    /* A job is named first, because it releases its function when it delivers the result. */
    bool is_job = Py_IS_TYPE(callback, loop->state->types.job);
    PyObject *name = is_traced && is_job ? try_get_name(loop, callback) : NULL;

    rl_loop_activity activity = {(PyObject *)handle, callback, .started_ns = rl_clock_now()};
    publish_running_callback(loop, activity.handle, callback, activity.started_ns);
    rl_watchdog_set_handle(loop->watchdog, activity.handle);
    begin_activity(loop, &activity);
    if (is_traced) {
        rl_step_begin(interpreter, activity.started_ns);
    }
    int status = rl_handle_run(handle);
    activity.finished_ns = rl_clock_now();
    rl_watchdog_set_activity_start(loop->watchdog, 0);
    publish_running_callback(loop, NULL, NULL, 0);

    PyObject *step_name = is_traced ? rl_step_end(interpreter) : NULL;
    if (status != 0 && is_traced) {
        if (step_name == NULL && !is_job) {
            name = try_get_name(loop, callback);
        }
        record_callback(loop, &activity, step_name != NULL ? step_name : name, is_timer, deadline);
    }
    if (status > 0 && is_stall(loop, &activity) && report_stall(loop, &activity) < 0) {
        status = -1;
    }
    if (status > 0 && is_debug && warn_if_slow(loop, &activity) < 0) {
        status = -1;
    }
    rl_watchdog_set_handle(loop->watchdog, NULL);
    Py_XDECREF(step_name);
    Py_XDECREF(name);
    Py_DECREF(callback);
    return status;
}

void
rl_loop_reacquire_gil(rl_loop *loop, PyThreadState *thread_state, uint64_t wait_start_ns)
{
    rl_loop_activity gil_wait = {Py_None, Py_None, .started_ns = wait_start_ns};
    rl_counters_begin_gil_wait(&loop->counters, wait_start_ns);
    begin_activity(loop, &gil_wait);
    rl_gil_priority_acquire(loop, thread_state, wait_start_ns);
    gil_wait.finished_ns = rl_clock_now();
    rl_counters_end_gil_wait(&loop->counters, gil_wait.finished_ns);
    rl_watchdog_set_activity_start(loop->watchdog, 0);
    if (is_stall(loop, &gil_wait)) {
        loop->gil_stall = gil_wait;
    }
}

int
rl_loop_report_gil_stall(rl_loop *loop)
{
    rl_loop_activity gil_wait = loop->gil_stall;
    loop->gil_stall.started_ns = 0;
    return report_stall(loop, &gil_wait);
}

/* Any thread. Returns the fields of RunningCallback in _loop/pending.py, or None. */
PyObject *
rl_loop_get_running_callback(rl_loop *loop, PyObject *Py_UNUSED(unused))
{
    rl_lock(&loop->lock);
    PyObject *handle = Py_XNewRef(loop->running_callback.handle);
    PyObject *callback = Py_XNewRef(loop->running_callback.callback);
    unsigned long long started_ns = loop->running_callback.started_ns;
    rl_unlock(&loop->lock);
    return handle == NULL ? Py_NewRef(Py_None) : Py_BuildValue("NNK", handle, callback, started_ns);
}

/* Returns the running handle in debug mode and None otherwise, as the standard loop does. */
PyObject *
rl_loop_get_current_handle(rl_loop *loop, void *Py_UNUSED(closure))
{
    return loop->debug ? rl_loop_read_field(loop, loop, offsetof(rl_loop, running_callback.handle))
                       : Py_NewRef(Py_None);
}

static PyObject *
get_handle_context(PyObject *handle)
{
    return rl_loop_read_field(((rl_handle *)handle)->loop, handle, offsetof(rl_handle, context));
}

/* Returns the loop's watchdog, which the first call creates. */
PyObject *
rl_loop_get_watchdog(rl_loop *loop, void *Py_UNUSED(closure))
{
    if (loop->watchdog == NULL) {
        rl_watchdog *expected = NULL;
        PyObject *watchdog = PyObject_CallNoArgs((PyObject *)loop->state->types.watchdog);
        if (watchdog == NULL) {
            return NULL;
        }
        ((rl_watchdog *)watchdog)->get_handle_context = get_handle_context;
        if (!atomic_compare_exchange_strong(&loop->watchdog, &expected, (rl_watchdog *)watchdog)) {
            Py_DECREF(watchdog);
        }
    }
    return Py_NewRef((rl_watchdog *)loop->watchdog);
}
