#include "transport/write_queue.h"

#define MIN_CHUNK_CAPACITY 4

static int
reserve_chunk(rl_write_queue *queue)
{
    if (queue->first_index + queue->count < queue->capacity) {
        return 0;
    }
    size_t capacity = Py_MAX(MIN_CHUNK_CAPACITY, 2 * (size_t)queue->count);
    rl_chunk *chunks = capacity > UINT32_MAX ? NULL : PyMem_New(rl_chunk, capacity);
    if (chunks == NULL) {
        PyErr_NoMemory();
        return -1;
    }
    if (queue->count > 0) {
        memcpy(chunks, rl_write_queue_peek(queue), queue->count * sizeof *chunks);
    }
    PyMem_Free(queue->chunks);
    queue->chunks = chunks;
    queue->first_index = 0;
    queue->capacity = (uint32_t)capacity;
    return 0;
}

int
rl_write_queue_append(rl_write_queue *queue, const Py_buffer *view, size_t offset,
                      PyObject *address)
{
    rl_chunk chunk = {view->obj, address, (char *)view->buf + offset, (size_t)view->len - offset};
    if (chunk.owner != NULL && PyMemoryView_Check(chunk.owner)) {
        chunk.owner = PyMemoryView_GET_BASE(chunk.owner);
    }
    if (chunk.owner != NULL && PyBytes_CheckExact(chunk.owner)) {
        Py_INCREF(chunk.owner);
    }
    else {
        chunk.owner = PyBytes_FromStringAndSize(chunk.data, (Py_ssize_t)chunk.size);
        chunk.data = chunk.owner == NULL ? NULL : PyBytes_AS_STRING(chunk.owner);
    }
    if (chunk.owner == NULL || reserve_chunk(queue) < 0) {
        Py_XDECREF(chunk.owner);
        return -1;
    }
    Py_XINCREF(address);
    queue->chunks[queue->first_index + queue->count++] = chunk;
    queue->size += chunk.size;
    return 0;
}

int
rl_write_queue_extend(rl_write_queue *queue, const Py_buffer *views, Py_ssize_t view_count)
{
    for (const Py_buffer *view = views; view < views + view_count; view++) {
        if (view->len > 0 && rl_write_queue_append(queue, view, 0, NULL) < 0) {
            return -1;
        }
    }
    return 0;
}

int
rl_write_queue_join(rl_write_queue *queue)
{
    if (queue->count <= 1) {
        return 0;
    }
    PyObject *joined = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)queue->size);
    if (joined == NULL) {
        return -1;
    }
    rl_chunk *chunks = rl_write_queue_peek(queue);
    char *end = PyBytes_AS_STRING(joined);
    for (const rl_chunk *chunk = chunks; chunk < chunks + queue->count; chunk++) {
        memcpy(end, chunk->data, chunk->size);
        end += chunk->size;
        Py_DECREF(chunk->owner);
    }
    *chunks = (rl_chunk){joined, NULL, PyBytes_AS_STRING(joined), queue->size};
    queue->count = 1;
    return 0;
}

void
rl_write_queue_pop(rl_write_queue *queue)
{
    rl_chunk chunk = *rl_write_queue_peek(queue);
    queue->size -= chunk.size;
    queue->first_index++;
    if (--queue->count == 0) {
        PyMem_Free(queue->chunks);
        queue->chunks = NULL;
        queue->first_index = queue->capacity = 0;
    }
    Py_DECREF(chunk.owner);
    Py_XDECREF(chunk.address);
}

void
rl_write_queue_consume(rl_write_queue *queue, size_t size)
{
    while (queue->count > 0 && size > 0) {
        rl_chunk *chunk = rl_write_queue_peek(queue);
        if (size < chunk->size) {
            chunk->data += size;
            chunk->size -= size;
            queue->size -= size;
            return;
        }
        size -= chunk->size;
        rl_write_queue_pop(queue);
    }
}

void
rl_write_queue_clear(rl_write_queue *queue)
{
    while (queue->count > 0) {
        rl_write_queue_pop(queue);
    }
}

int
rl_write_queue_traverse(const rl_write_queue *queue, visitproc visit, void *arg)
{
    for (uint32_t i = 0; i < queue->count; i++) {
        Py_VISIT(queue->chunks[queue->first_index + i].address);
    }
    return 0;
}
