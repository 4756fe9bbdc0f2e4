/* Counts a loop's pending timers, watched descriptors, and work in other threads or processes.
 *
 * The counts come from the timer heap, the watch table, the completion queue and `external_work`.
 */
#include "loop/methods.h"

typedef struct {
    size_t timer_count, watches, work_count;
} pending_counts;

/* Counts only the entries that keep run_until_idle() running. */
static pending_counts
count_pending(rl_loop *loop)
{
    size_t external_count =
        loop->external_work != NULL ? (size_t)PyDict_Size(loop->external_work) : 0;
    size_t timer_count = rl_timers_count_foreground(loop);
    rl_lock(&loop->lock);
    pending_counts pending = {
        .timer_count = timer_count,
        .watches = loop->watches.count - loop->watches.background_count,
        .work_count = loop->completions.registered_count + external_count,
    };
    rl_unlock(&loop->lock);
    return pending;
}

bool
rl_loop_is_idle(rl_loop *loop)
{
    pending_counts pending = count_pending(loop);
    return pending.timer_count + pending.watches + pending.work_count == 0 &&
           !rl_loop_has_work(loop);
}

/* Returns the fields of PendingCounts in _loop/pending.py. */
PyObject *
rl_loop_count_pending(rl_loop *loop, PyObject *Py_UNUSED(unused))
{
    pending_counts pending = count_pending(loop);
    return Py_BuildValue("nnn", (Py_ssize_t)pending.timer_count, (Py_ssize_t)pending.watches,
                         (Py_ssize_t)pending.work_count);
}
