/* recorder.h: the ring buffers behind reactorloop.trace(). Every loop and pool writes to them all.
 *
 * Times are rl_clock_now() nanoseconds. Only names are kept, never arguments. Recording needs the
 * GIL and cannot fail: an event that does not fit, or cannot be named, is counted as dropped. */
#pragma once

#include "python/state.h"

typedef enum { RL_TRACE_CALLBACK, RL_TRACE_TIMER, RL_TRACE_WAIT, RL_TRACE_JOB } rl_trace_kind;

/* Any thread, no GIL needed. Returns whether any recorder is recording. */
static inline bool
rl_trace_is_active(const rl_state *state)
{
    return atomic_load_explicit(&state->recorders.count, memory_order_relaxed) > 0;
}

/* Records one event. `name` is a str, or NULL if the event has no name. `thread_name` is a
 * str. `due_ns` is when a job was queued or a timer was due. */
void rl_trace_record(rl_state *state, rl_trace_kind kind, PyObject *name, PyObject *thread_name,
                     uint64_t due_ns, uint64_t started_ns, uint64_t finished_ns);

int rl_recorder_exec(PyObject *module);
