/* The loop iteration, on the loop's thread, in the order of asyncio's _run_once():
 *
 * 1. Poll. Wait only if no handle is ready, and no longer than the next timer's deadline.
 * 2. Queue the handles of the ready descriptors, then the completed jobs, then the due timers.
 * 3. Run the handles that are queued at this point. Those that they schedule run in the next
 *    iteration.
 * 4. Send the batched writes.
 *
 * A callback may start a nested iteration, so no state is assumed to survive a callback. Once the
 * queues are exported (exported.h), the standard _run_once() drives the same steps through
 * rl_loop_select and rl_loop_run_handle. */
#include "loop/methods.h"
#include "trace/recorder.h"

#include <math.h>

/* Runs `handle` and counts the callback. Returns the same status as rl_handle_run(). */
static inline int
dispatch_handle(rl_loop *loop, rl_handle *handle)
{
    bool observed = loop->debug || loop->watchdog != NULL || rl_trace_is_active(loop->state);
    int status = RL_UNLIKELY(observed) ? rl_loop_run_observed(loop, handle) : rl_handle_run(handle);
    rl_counter_add(&loop->counters.callbacks, status != 0);
    return status;
}

static inline int
flush_overdue_writes(rl_loop *loop)
{
    return loop->batch.count > 0 ? rl_batch_flush_if_overdue(&loop->batch) : 0;
}

/* Sets `loop->batch.open`, and returns its previous value. */
static inline bool
set_batch_open(rl_loop *loop, bool is_open)
{
    bool was_open = atomic_load_explicit(&loop->batch.open, memory_order_relaxed);
    atomic_store_explicit(&loop->batch.open, is_open, memory_order_relaxed);
    return was_open;
}

/* Sends the batched writes even if `status` is an error. */
static inline int
end_batch(rl_loop *loop, bool was_open, int status)
{
    set_batch_open(loop, was_open);
    if (loop->batch.count > 0 && rl_batch_flush(&loop->batch) < 0) {
        return -1;
    }
    return status < 0 ? -1 : 0;
}

/* Finishes an iteration during which the queues were exported. */
static int
run_exported_handles(rl_loop *loop, size_t handle_count)
{
    PyObject *count_object = rl_exported_flush(loop) < 0 ? NULL : PyLong_FromSize_t(handle_count);
    if (count_object == NULL) {
        return -1;
    }
    int status =
        rl_result_discard(rl_call_hook(loop->state, _run_exported_handles, loop, count_object));
    Py_DECREF(count_object);
    return status;
}

static int
run_ready_handles(rl_loop *loop)
{
    int status = 0;
    bool was_open = set_batch_open(loop, loop->batch.is_enabled);
    for (size_t remaining_count = rl_loop_count_ready(loop); remaining_count > 0 && status >= 0;
         remaining_count--) {
        rl_lock(&loop->lock);
        bool has_handle = loop->ready.count > 0 && !loop->exported.active;
        rl_handle *handle = has_handle ? rl_ready_pop(&loop->ready) : NULL;
        rl_unlock(&loop->lock);
        /* A callback may have exported the ready queue, or drained it in a nested iteration. */
        if (RL_UNLIKELY(handle == NULL)) {
            status = loop->exported.active ? run_exported_handles(loop, remaining_count) : 0;
            break;
        }
        status = dispatch_handle(loop, handle);
        rl_handle_release(handle);
        if (status >= 0) {
            status = flush_overdue_writes(loop);
        }
    }
    return end_batch(loop, was_open, status);
}

/* Queues the I/O events and completed jobs. Sets `real_time_ns` to the time after the poll. */
static inline int
poll_events(rl_loop *loop, uint64_t max_timeout_ns, uint64_t *real_time_ns)
{
    if (RL_UNLIKELY(loop->last_fork_count != rl_fork_get_count())) {
        loop->last_fork_count = rl_fork_get_count();
        if (rl_result_discard(rl_call_hook(loop->state, _after_fork, loop)) < 0) {
            return -1;
        }
    }
    if (rl_poller_poll(loop, max_timeout_ns, real_time_ns) < 0 ||
        (RL_UNLIKELY(loop->exported.active) && rl_exported_flush(loop) < 0)) {
        return -1;
    }
    rl_counter_add(&loop->counters.iterations, 1);
    if (RL_UNLIKELY(loop->gil_stall.started_ns != 0) && rl_loop_report_gil_stall(loop) < 0) {
        return -1;
    }
    if (rl_check_interrupts(loop->thread_state) < 0) {
        return -1;
    }
    return loop->completions.has_completions ? rl_completions_drain(loop) : 0;
}

static int
run_iteration(rl_loop *loop)
{
    if (RL_UNLIKELY(loop->exported.active)) {
        bool was_open = set_batch_open(loop, loop->batch.is_enabled);
        int status = rl_result_discard(rl_call_hook(loop->state, _run_standard_iteration, loop));
        return end_batch(loop, was_open, status);
    }
    uint64_t real_time_ns;
    if (poll_events(loop, RL_FOREVER, &real_time_ns) < 0) {
        return -1;
    }
    double loop_time;
    if (rl_timers_get_next_deadline(loop) != INFINITY &&
        (rl_loop_get_time(loop, real_time_ns, &loop_time) < 0 ||
         rl_timers_queue_due(loop, loop_time) < 0)) {
        return -1;
    }
    return run_ready_handles(loop);
}

/* A stopped loop can become garbage, so the collector must track its handles. */
static void
track_handles(rl_loop *loop)
{
    const size_t *untracked_count = &loop->handles.untracked_count;
    for (size_t i = 0; *untracked_count > 0 && i < loop->ready.count; i++) {
        rl_handle_track(*rl_ready_get_slot(&loop->ready, i));
    }
    for (size_t i = loop->timers.count; *untracked_count > 0 && i > 0; i--) {
        rl_handle_track(loop->timers.heap[i - 1].handle);
    }
}

static int
mark_running(rl_loop *loop, PyObject *thread_id)
{
    PyObject *thread_name = rl_call_hook(loop->state, _get_thread_name, loop);
    if (thread_name == NULL) {
        return -1;
    }
    rl_lock(&loop->lock);
    bool is_rejected = loop->closed || loop->running;
    if (!is_rejected) {
        loop->thread = PyThread_get_thread_ident();
        loop->thread_id = Py_NewRef(thread_id);
        loop->thread_name = thread_name;
        loop->running = true;
    }
    rl_unlock(&loop->lock);
    if (is_rejected) {
        Py_DECREF(thread_name);
        PyErr_SetString(PyExc_RuntimeError, loop->closed ? "Event loop is closed"
                                                         : "This event loop is already running");
        return -1;
    }
    loop->poller.empty_poll_count = 0;
    rl_counters_switch(&loop->counters, RL_BUSY, rl_clock_now());
    return 0;
}

static void
mark_stopped(rl_loop *loop)
{
    rl_counters_switch(&loop->counters, RL_STOPPED, rl_clock_now());
    rl_gil_priority_end(loop);
    track_handles(loop);
    rl_lock(&loop->lock);
    PyObject *thread_id = loop->thread_id, *thread_name = loop->thread_name;
    loop->thread_id = loop->thread_name = NULL;
    loop->running = false;
    rl_unlock(&loop->lock);
    Py_DECREF(thread_id);
    Py_DECREF(thread_name);
}

/* The setter of `_thread_id`, which run_forever() sets on entry and resets to None on exit. A
 * nested run changes nothing, and neither a callback nor another thread can end a run. */
int
rl_loop_set_thread_id(rl_loop *loop, PyObject *thread_id, void *Py_UNUSED(closure))
{
    bool is_loop_thread = rl_loop_is_current_thread(loop);
    if (thread_id != NULL && thread_id != Py_None) {
        return is_loop_thread ? 0 : mark_running(loop, thread_id);
    }
    if (is_loop_thread && loop->call_depth == 0) {
        mark_stopped(loop);
    }
    return 0;
}

/* Brackets every call from Python into an iteration. Tools call _run_once() on a loop that is not
 * running, which then counts as running until leave_loop(). */
static int
enter_loop(rl_loop *loop, bool *marked_running)
{
    *marked_running = !rl_loop_is_current_thread(loop);
    if (*marked_running) {
        PyObject *thread_id = PyLong_FromUnsignedLong(PyThread_get_thread_ident());
        int status = thread_id == NULL ? -1 : mark_running(loop, thread_id);
        Py_XDECREF(thread_id);
        if (status < 0) {
            return -1;
        }
    }
    loop->thread_state = PyThreadState_Get();
    loop->call_depth++;
    return 0;
}

static PyObject *
leave_loop(rl_loop *loop, bool marked_running, int status)
{
    loop->call_depth--;
    if (marked_running) {
        mark_stopped(loop);
    }
    return rl_status_to_none(status);
}

/* Returns 1 unless a tool, a subclass or the instance has replaced _run_once(), or -1 on error. */
static inline int
has_native_run_once(rl_loop *loop)
{
    if (RL_UNLIKELY(!rl_guard_is_unpatched(loop->state->guards.iteration))) {
        return 0;
    }
    unsigned version = Py_TYPE(loop)->tp_version_tag;
    if (RL_UNLIKELY(version == 0 || version != loop->native_run_once_version)) {
        int overridden =
            rl_loop_is_overridden(loop, loop->state->stdlib.RUN_ONCE, RL_METHOD(rl_loop_run_once));
        if (overridden != 0) {
            return overridden < 0 ? -1 : 0;
        }
        loop->native_run_once_version = version;
    }
    return 1;
}

static int
run_until_stopped(rl_loop *loop)
{
    int status;
    do {
        status = has_native_run_once(loop);
        if (status > 0) {
            status = run_iteration(loop);
        }
        else if (status == 0) {
            status =
                rl_result_discard(rl_call_method(loop->state->stdlib.RUN_ONCE, (PyObject *)loop));
        }
    } while (status == 0 && !loop->stopping);
    return status;
}

static PyObject *
run_loop(rl_loop *loop, int (*run_function)(rl_loop *))
{
    bool marked_running;
    if (enter_loop(loop, &marked_running) < 0) {
        return NULL;
    }
    bool is_outermost = loop->call_depth == 1;
    int status = is_outermost && loop->virtual.has_clock ? rl_virtual_report_running(loop, true)
                                                         : 0;
    if (status == 0) {
        status = run_function(loop);
    }
    if (is_outermost && loop->virtual.has_clock) {
        status = rl_virtual_report_running(loop, false);
    }
    return leave_loop(loop, marked_running, status);
}

PyObject *
rl_loop_run_until_stopped(rl_loop *loop, PyObject *Py_UNUSED(unused))
{
    return run_loop(loop, run_until_stopped);
}

PyObject *
rl_loop_run_once(rl_loop *loop, PyObject *Py_UNUSED(unused))
{
    return run_loop(loop, run_iteration);
}

/* `_selector.select(timeout)`: polls, and appends the ready handles to `_ready`. */
PyObject *
rl_loop_select(rl_loop *loop, PyObject *timeout)
{
    double timeout_seconds = timeout == Py_None ? INFINITY : PyFloat_AsDouble(timeout);
    bool marked_running;
    if ((timeout_seconds == -1 && PyErr_Occurred()) || enter_loop(loop, &marked_running) < 0) {
        return NULL;
    }
    /* No write may stay batched while the loop waits. */
    bool was_open = set_batch_open(loop, false);
    int status = end_batch(loop, false, 0);
    uint64_t real_time_ns;
    if (status == 0) {
        status = poll_events(loop, rl_seconds_to_timeout(timeout_seconds), &real_time_ns);
    }
    set_batch_open(loop, was_open);
    return leave_loop(loop, marked_running, status);
}

/* `handle._run()`, by which Python code runs the handles that it takes from `_ready`. */
PyObject *
rl_loop_run_handle(rl_handle *handle, PyObject *Py_UNUSED(unused))
{
    rl_loop *loop = handle->loop;
    if (!loop->exported.active || !rl_loop_is_current_thread(loop)) {
        return PyObject_CallOneArg(loop->state->stdlib.run_handle, (PyObject *)handle);
    }
    bool marked_running;
    if (enter_loop(loop, &marked_running) < 0) {
        return NULL;
    }
    rl_lock(&loop->lock);
    handle->due = true;
    rl_unlock(&loop->lock);
    int status = dispatch_handle(loop, handle) < 0 ? -1 : flush_overdue_writes(loop);
    return leave_loop(loop, marked_running, status);
}

PyObject *
rl_loop_flush_batched_writes(rl_loop *loop, PyObject *Py_UNUSED(unused))
{
    return rl_status_to_none(rl_loop_is_current_thread(loop) ? rl_batch_flush(&loop->batch) : 0);
}
