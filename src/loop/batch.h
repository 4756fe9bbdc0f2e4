/* batch.h: the transports that buffer writes until the iteration ends. Loop thread only.
 *
 * The bytes are in each transport's write queue. This list only names the transports to flush, and
 * it is empty between iterations. */
#pragma once

#include "python/calls.h"

/* Sends the batched writes of `transport`, if any. Fails only with an error that stops the loop. */
typedef PyObject *rl_flush_function(PyObject *transport, PyObject *unused);

typedef struct {
    PyObject *transport;
    rl_flush_function *flush;
} rl_batch_entry;

typedef struct {
    atomic_bool is_enabled; /* by batch_writes, or later by tuning; never cleared */
    atomic_bool open;       /* true while an iteration's callbacks run, so a flush will follow */
    rl_batch_entry *entries;
    size_t flushed_count, count, capacity;
    uint64_t first_write_ns; /* when the first entry was added */
} rl_batch;

/* Returns false, with no exception, if memory is short: the caller then sends at once. */
bool rl_batch_add(rl_batch *batch, PyObject *transport, rl_flush_function *flush);

/* Flushes every transport. A current exception is preserved, and makes the result -1. */
int rl_batch_flush(rl_batch *batch);

/* Flushes every transport if the oldest write has waited 1 ms. Called between callbacks. */
int rl_batch_flush_if_overdue(rl_batch *batch);
