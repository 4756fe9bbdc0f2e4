/* counters.h: the counters behind loop.statistics(). The loop's thread writes; any thread reads. */
#pragma once

#include "trace/collections.h"

/* The histogram has eight buckets per power of two, from 256 ns to about four minutes. */
#define RL_BUSY_PERIOD_BUCKETS 248

typedef _Atomic uint64_t rl_counter;

/* Times are in nanoseconds. A busy period runs from the end of one poll to the start of the next.
 * `gil_wait_ns` and `gc_ns` are parts of the busy time. A collection on any thread counts only as
 * `gc_ns`. */
typedef struct {
    rl_counter iterations, callbacks, idle_ns;
    rl_counter traffic; /* counts events, sends and new watches; any thread may add */
    rl_counter max_busy_period_ns;
    rl_counter busy_time_histogram[RL_BUSY_PERIOD_BUCKETS]; /* indexed by the period's duration */
    rl_counter gil_wait_ns, gc_ns;
    rl_counter busy_start_ns, idle_start_ns, gil_wait_start_ns; /* 0 outside that state */
    const rl_gc_clock *gc_clock;
    _Atomic int64_t busy_start_gc_ns, gil_wait_start_gc_ns; /* `gc_clock` readings */
} rl_counters;

static inline uint64_t
rl_counter_get(const rl_counter *counter)
{
    return atomic_load_explicit(counter, memory_order_relaxed);
}

static inline void
rl_counter_set(rl_counter *counter, uint64_t value)
{
    atomic_store_explicit(counter, value, memory_order_relaxed);
}

static inline void
rl_counter_add(rl_counter *counter, uint64_t amount)
{
    rl_counter_set(counter, rl_counter_get(counter) + amount);
}

typedef enum { RL_STOPPED, RL_BUSY, RL_IDLE } rl_activity;

/* Ends the current busy or idle period at `now_ns`, and starts a period of kind `next_activity`. */
void rl_counters_switch(rl_counters *counters, rl_activity next_activity, uint64_t now_ns);

/* These calls bracket reacquiring the GIL after a poll. */
void rl_counters_begin_gil_wait(rl_counters *counters, uint64_t now_ns);
void rl_counters_end_gil_wait(rl_counters *counters, uint64_t now_ns);

/* Returns the counters as of `now_ns`, for read_statistics() in _observe/statistics.py. */
PyObject *rl_counters_read(const rl_counters *counters, uint64_t now_ns);
