/* write_queue.h: a FIFO queue of unsent bytes.
 *
 * The caller is in a critical section on the transport that owns the write queue. */
#pragma once

#include "python/compat.h"

typedef struct {
    PyObject *owner;   /* an exact bytes object, so releasing it runs no Python code */
    PyObject *address; /* the recipient of a datagram, or NULL */
    const char *data;
    size_t size;
} rl_chunk;

typedef struct {
    rl_chunk *chunks; /* NULL while empty */
    uint32_t first_index, count, capacity;
    size_t size;
} rl_write_queue;

/* Appends `view` from `offset`. The data is copied unless it belongs to an immutable bytes object.
 */
int rl_write_queue_append(rl_write_queue *queue, const Py_buffer *view, size_t offset,
                          PyObject *address);

/* Appends each non-empty view in `views`. */
int rl_write_queue_extend(rl_write_queue *queue, const Py_buffer *views, Py_ssize_t view_count);

/* Concatenates all chunks into one. */
int rl_write_queue_join(rl_write_queue *queue);

static inline rl_chunk *
rl_write_queue_peek(const rl_write_queue *queue)
{
    return &queue->chunks[queue->first_index];
}

/* These remove data from the front. Releasing a chunk's `address` may run Python code. */
void rl_write_queue_pop(rl_write_queue *queue);
void rl_write_queue_consume(rl_write_queue *queue, size_t size);
void rl_write_queue_clear(rl_write_queue *queue);
int rl_write_queue_traverse(const rl_write_queue *queue, visitproc visit, void *arg);
