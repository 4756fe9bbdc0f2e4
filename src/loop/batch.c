#include "loop/batch.h"

#include "os/clock.h"

#define MAX_BATCH_DELAY_NS RL_MILLISECOND_NS
#define MIN_ENTRY_CAPACITY 16

bool
rl_batch_add(rl_batch *batch, PyObject *transport, rl_flush_function *flush)
{
    if (batch->count == batch->capacity) {
        size_t capacity = Py_MAX(MIN_ENTRY_CAPACITY, 2 * batch->capacity);
        rl_batch_entry *entries = PyMem_Realloc(batch->entries, capacity * sizeof *entries);
        if (entries == NULL) {
            return false;
        }
        batch->entries = entries;
        batch->capacity = capacity;
    }
    if (batch->count == 0) {
        batch->first_write_ns = rl_clock_now();
    }
    batch->entries[batch->count++] = (rl_batch_entry){Py_NewRef(transport), flush};
    return true;
}

int
rl_batch_flush(rl_batch *batch)
{
    PyObject *error = PyErr_GetRaisedException();
    /* `open` is cleared so that the ciphertext that TLS flushes is sent at once. Sending can run
     * Python code that re-enters this function, so the list index is stored in `batch`. */
    bool was_open = atomic_exchange_explicit(&batch->open, false, memory_order_relaxed);
    while (batch->flushed_count < batch->count) {
        rl_batch_entry entry = batch->entries[batch->flushed_count++];
        Py_XDECREF(entry.flush(entry.transport, NULL));
        error = rl_error_keep_first(error);
        Py_DECREF(entry.transport);
    }
    batch->flushed_count = batch->count = 0;
    atomic_store_explicit(&batch->open, was_open, memory_order_relaxed);
    PyErr_SetRaisedException(error);
    return error == NULL ? 0 : -1;
}

int
rl_batch_flush_if_overdue(rl_batch *batch)
{
    return rl_clock_now() - batch->first_write_ns < MAX_BATCH_DELAY_NS ? 0 : rl_batch_flush(batch);
}
