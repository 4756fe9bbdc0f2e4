/* watchdog.h: detects that one callback, or one wait for the GIL, is stalling a loop.
 *
 * The loop's thread publishes when its current activity started. The watchdog's thread sleeps
 * without the GIL or a reference to the loop, so it adds no overhead to the loop and can see which
 * thread holds the GIL. Once an activity has lasted half of the threshold, that thread takes
 * samples. A loop creates its watchdog on first use and then keeps it. Times are in nanoseconds. */
#pragma once

#include "os/threads.h"
#include "python/gil.h"
#include "python/state.h"

typedef struct {
    uint64_t stall_started_ns, sampled_ns;
    const void *gil_holder;
} rl_stall_sample;

typedef struct {
    PyObject_HEAD
    _Atomic uint64_t threshold_ns;        /* 0 while the loop has no stall listener */
    _Atomic uint64_t activity_started_ns; /* 0 between activities; the loop's thread writes it */
    const rl_gil *gil;
    PyObject *(*get_handle_context)(PyObject *handle); /* set by the loop; cannot fail */

    rl_leaf_lock handle_lock; /* guards the next three fields */
    PyObject *handle;         /* borrowed: the handle that is running, or NULL */
    PyObject *context;        /* a copy of that handle's context from a sample, or NULL */
    bool is_context_final;    /* the copy was made after the stall had reached the threshold */

    unsigned fork_count; /* rl_fork_get_count() when `mutex` and `threshold_changed` were created */
    rl_mutex mutex;      /* guards the remaining fields */
    rl_condition threshold_changed;
    unsigned long generation; /* incremented by set_threshold(), which ends earlier wait() calls */
    rl_stall_sample sample;   /* the latest sample; zeroed until a sample is taken */
    PyObject *sample_tuple;   /* describes the sample taken at `sample_tuple_ns`, or NULL */
    uint64_t sample_tuple_ns;
} rl_watchdog;

/* These functions accept a NULL `watchdog`. */

/* Loop thread, no GIL needed. `started_ns` is 0 when the activity ends. */
static inline void
rl_watchdog_set_activity_start(rl_watchdog *watchdog, uint64_t started_ns)
{
    if (watchdog != NULL) {
        atomic_store_explicit(&watchdog->activity_started_ns, started_ns, memory_order_relaxed);
    }
}

/* Loop thread. Publishes `handle`, which may be NULL, and releases the previous handle's context.
 */
static inline void
rl_watchdog_set_handle(rl_watchdog *watchdog, PyObject *handle)
{
    if (watchdog != NULL) {
        rl_lock(&watchdog->handle_lock);
        PyObject *context = watchdog->context;
        watchdog->handle = handle;
        watchdog->context = NULL;
        watchdog->is_context_final = false;
        rl_unlock(&watchdog->handle_lock);
        Py_XDECREF(context);
    }
}

static inline uint64_t
rl_watchdog_get_threshold(rl_watchdog *watchdog)
{
    return watchdog == NULL ? 0
                            : atomic_load_explicit(&watchdog->threshold_ns, memory_order_relaxed);
}

int rl_watchdog_exec(PyObject *module);
