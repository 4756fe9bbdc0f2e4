/* methods.h: the functions that this directory's files share, and the methods of LoopCore. */
#pragma once

#include "loop/loop.h"

#define RL_KEYWORD_PARAMETERS \
    rl_loop *loop, PyObject *const *args, Py_ssize_t nargs, PyObject *kwnames

static inline size_t
rl_loop_count_ready(rl_loop *loop)
{
    rl_lock(&loop->lock);
    size_t count = loop->ready.count;
    rl_unlock(&loop->lock);
    return RL_UNLIKELY(loop->exported.active) ? count + rl_exported_count_ready(loop) : count;
}

static inline bool
rl_loop_has_work(rl_loop *loop)
{
    return rl_loop_count_ready(loop) > 0 || loop->stopping || loop->completions.has_completions;
}

/* Loop thread, no GIL needed. Returns the number of events, or a negative errno value. */
static inline int
rl_loop_wait_in_reactor(rl_loop *loop, uint64_t timeout_ns)
{
    return loop->poller.backend->wait(loop->poller.reactor, timeout_ns);
}

/* Returns 0 if `status` is 0. For a negative errno value, returns -1 with OSError set, or with
 * RuntimeError if the loop is closed. */
static inline int
rl_loop_raise_status(rl_loop *loop, int status)
{
    if (status == 0) {
        return 0;
    }
    return rl_loop_check_open(loop) < 0 ? -1 : rl_raise_errno(-status);
}

/* loop.c */
PyObject *rl_loop_new(PyTypeObject *type, PyObject *args, PyObject *keywords);
PyObject *rl_loop_open(rl_loop *loop, PyObject *args);
int rl_loop_close(rl_loop *loop);
int rl_loop_traverse(rl_loop *loop, visitproc visit, void *arg);
int rl_loop_clear(rl_loop *loop);
void rl_loop_dealloc(rl_loop *loop);
int rl_loop_setattro(rl_loop *loop, PyObject *name, PyObject *value);

/* clock.c */
PyObject *rl_loop_time_method(rl_loop *loop, PyObject *unused);
int rl_loop_check_clock_overrides(rl_loop *loop);

/* Returns 1 if the loop's attribute `name` is not the native method `function`, or -1 on error. */
int rl_loop_is_overridden(rl_loop *loop, PyObject *name, PyCFunction function);

/* Converts seconds to a timeout in nanoseconds, rounding up. Infinity becomes RL_FOREVER. */
uint64_t rl_seconds_to_timeout(double seconds);

/* Returns 1 unless a subclass or the instance has replaced `time` or `call_at`, or -1 on error. */
static inline int
rl_loop_has_native_clock(rl_loop *loop)
{
    unsigned version = Py_TYPE(loop)->tp_version_tag;
    bool is_cached = version != 0 && version == loop->native_clock_version;
    return RL_UNLIKELY(!is_cached) ? rl_loop_check_clock_overrides(loop) : 1;
}

/* Loop thread. Sets `loop_time` to loop.time(). `real_time_ns` is a recent result of
 * rl_clock_now(). */
int rl_loop_get_time(rl_loop *loop, uint64_t real_time_ns, double *loop_time);

/* Loop thread. Sets `timeout_ns` to the real nanoseconds until the next timer, or RL_FOREVER. */
int rl_loop_compute_timeout(rl_loop *loop, uint64_t real_time_ns, uint64_t *timeout_ns);

/* pending.c */
bool rl_loop_is_idle(rl_loop *loop);
PyObject *rl_loop_count_pending(rl_loop *loop, PyObject *unused);

/* schedule.c */
PyObject *rl_loop_call_soon_method(RL_KEYWORD_PARAMETERS);
PyObject *rl_loop_call_soon_threadsafe(RL_KEYWORD_PARAMETERS);
PyObject *rl_loop_call_later(RL_KEYWORD_PARAMETERS);
PyObject *rl_loop_call_at(RL_KEYWORD_PARAMETERS);
PyObject *rl_loop_create_task(RL_KEYWORD_PARAMETERS);
PyObject *rl_loop_create_future_method(rl_loop *loop, PyObject *unused);
int rl_loop_queue_call(rl_loop *loop, PyObject *callback);

/* descriptors.c */
PyObject *rl_loop_add_reader(RL_KEYWORD_PARAMETERS);
PyObject *rl_loop_add_writer(RL_KEYWORD_PARAMETERS);
PyObject *rl_loop_add_background_reader(RL_KEYWORD_PARAMETERS);
PyObject *rl_loop_add_reader_unchecked(RL_KEYWORD_PARAMETERS);
PyObject *rl_loop_add_writer_unchecked(RL_KEYWORD_PARAMETERS);
PyObject *rl_loop_remove_reader(RL_KEYWORD_PARAMETERS);
PyObject *rl_loop_remove_writer(RL_KEYWORD_PARAMETERS);
PyObject *rl_loop_remove_reader_unchecked(RL_KEYWORD_PARAMETERS);
PyObject *rl_loop_remove_writer_unchecked(RL_KEYWORD_PARAMETERS);
PyObject *rl_loop_check_fd_unowned(rl_loop *loop, PyObject *file);

/* observed.c */
int rl_loop_run_observed(rl_loop *loop, rl_handle *handle); /* same status as rl_handle_run */
PyObject *rl_loop_get_running_callback(rl_loop *loop, PyObject *unused);
PyObject *rl_loop_get_current_handle(rl_loop *loop, void *closure);
PyObject *rl_loop_get_watchdog(rl_loop *loop, void *closure);

/* Calls PyEval_RestoreThread for a loop that has waited for the GIL since `wait_start_ns`. A long
 * wait is stored in `gil_stall`, and reported after the poll's events are queued, when Python code
 * may run. */
void rl_loop_reacquire_gil(rl_loop *loop, PyThreadState *thread_state, uint64_t wait_start_ns);
int rl_loop_report_gil_stall(rl_loop *loop);

/* iteration.c */
int rl_loop_set_thread_id(rl_loop *loop, PyObject *thread_id, void *closure);
PyObject *rl_loop_flush_batched_writes(rl_loop *loop, PyObject *unused);
PyObject *rl_loop_run_until_stopped(rl_loop *loop, PyObject *unused);
PyObject *rl_loop_run_once(rl_loop *loop, PyObject *unused);
PyObject *rl_loop_select(rl_loop *loop, PyObject *timeout);
PyObject *rl_loop_run_handle(rl_handle *handle, PyObject *unused);
