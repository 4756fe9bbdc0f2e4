/* views.h: the buffers that users pass to transports and sockets, and C memory exposed as a
 * buffer. */
#pragma once

#include "python/state.h"

/* Acquires a view of `data`, which may be any contiguous buffer. `error_format` is the format of
 * the TypeError for any other object, and takes the type's name. */
int rl_view_acquire_source(PyObject *data, Py_buffer *view, const char *error_format);

/* Acquires a writable view of `buffer`. */
int rl_view_acquire_destination(PyObject *buffer, Py_buffer *view);

/* The views of the argument of writelines. Every item is validated before any is written. */
typedef struct {
    Py_buffer *items;
    Py_ssize_t count;
    Py_buffer inline_items[4];
} rl_views;

int rl_views_open(rl_views *views, PyObject *const *args, Py_ssize_t nargs, PyObject *kwnames);
void rl_views_close(rl_views *views);

static inline size_t
rl_views_sum_sizes(const Py_buffer *views, Py_ssize_t view_count)
{
    size_t total_size = 0;
    for (Py_ssize_t i = 0; i < view_count; i++) {
        total_size += (size_t)views[i].len;
    }
    return total_size;
}

/* Returns `data` as a buffer object, for one call of a C function that retains no view. Python code
 * gets a copy instead, because a view that it retained could not be revoked. */
PyObject *rl_span_new(rl_state *state, const char *data, Py_ssize_t size, bool writable);
void rl_span_release(PyObject *span); /* `span` may be NULL */

int rl_views_exec(PyObject *module);
