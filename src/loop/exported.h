/* exported.h: the loop's queues after Python code has accessed `_ready` or `_scheduled`.
 *
 * Tools inspect and modify those attributes, and heapq works only on a real list. So the first
 * access moves every handle into a real deque and list. From then on the
 * standard _run_once() runs each iteration and calls back into C to poll. The export is permanent,
 * because Python code may keep a reference to either container. */
#pragma once

#include "loop/handle.h"

typedef struct {
    atomic_bool active; /* set once, under the loop's lock */
    PyObject *ready;    /* guarded by the loop's lock, as is `timers` */
    PyObject *timers;
} rl_exported;

/* The getter and setter of `_ready` and `_scheduled`. `offset` locates the field in the loop. */
PyObject *rl_exported_get(struct rl_loop *loop, void *offset);
int rl_exported_set(struct rl_loop *loop, PyObject *container, void *offset);

/* The remaining functions require `active`. */

int rl_exported_append(struct rl_loop *loop, rl_handle *handle);
int rl_exported_schedule(struct rl_loop *loop, rl_handle *timer, double deadline);

/* Moves the handles that a poll has put in the native ready queue to `_ready`. */
int rl_exported_flush(struct rl_loop *loop);

/* Returns a new list of the timers that have not been cancelled. */
PyObject *rl_exported_list_timers(struct rl_loop *loop);

/* These functions set no exception. If a container is invalid they report pending work, so that the
 * loop does not sleep and the standard _run_once() raises the error. */
size_t rl_exported_count_ready(struct rl_loop *loop);
size_t rl_exported_count_foreground_timers(struct rl_loop *loop);
double rl_exported_get_next_deadline(struct rl_loop *loop);
double rl_exported_find_deadline_after(struct rl_loop *loop, double loop_time);
