/* collections.h: a clock that advances only during garbage collections, on any thread.
 *
 * The clock stays at zero until _core.record_collection is added to gc.callbacks. */
#pragma once

#include "python/compat.h"

/* Stores 2 * total, or 2 * (total - start time) + 1 during a collection. The encoding fits one
 * word, so a reader never sees a partial update. */
typedef _Atomic int64_t rl_gc_clock;

/* Any thread, no GIL needed. Returns the nanoseconds spent collecting up to `now_ns`. */
static inline int64_t
rl_gc_clock_read(const rl_gc_clock *clock, uint64_t now_ns)
{
    int64_t word = atomic_load_explicit(clock, memory_order_relaxed);
    return word & 1 ? (word - 1) / 2 + (int64_t)now_ns : word / 2;
}

/* Returns the nanoseconds spent collecting since rl_gc_clock_read() returned `start_reading_ns`. */
static inline uint64_t
rl_gc_clock_get_elapsed(const rl_gc_clock *clock, int64_t start_reading_ns, uint64_t now_ns)
{
    int64_t elapsed_ns = rl_gc_clock_read(clock, now_ns) - start_reading_ns;
    return elapsed_ns > 0 ? (uint64_t)elapsed_ns : 0;
}

int rl_collections_exec(PyObject *module);
