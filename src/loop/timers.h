/* timers.h: a 4-ary heap of timer handles, ordered by deadline and then by scheduling order.
 *
 * A cancelled timer is removed immediately, so the heap contains only pending timers. Functions
 * that take the heap require the loop's lock, and functions that take the loop acquire it. */
#pragma once

#include "loop/handle.h"

typedef struct {
    double deadline;
    uint64_t order;
    rl_handle *handle; /* a strong reference */
} rl_timer_entry;

typedef struct {
    rl_timer_entry *heap;
    size_t count, capacity;
    size_t background_count;
    uint64_t next_order;
} rl_timers;

/* Adds `handle`, or moves it if it is pending or due. Ignores a cancelled handle. Once the queues
 * are exported, `handle` must be new. */
int rl_timers_schedule(struct rl_loop *loop, rl_handle *handle, double when);

/* Returns the earliest deadline, or infinity if there is no timer. */
double rl_timers_get_next_deadline(struct rl_loop *loop);

/* Returns the earliest deadline that is later than `loop_time`, or infinity. */
double rl_timers_find_deadline_after(struct rl_loop *loop, double loop_time);

/* Returns the number of timers that keep run_until_idle() running. */
size_t rl_timers_count_foreground(struct rl_loop *loop);

/* Moves the timers that are due at `loop_time` to the ready queue. */
int rl_timers_queue_due(struct rl_loop *loop, double loop_time);

/* Removes `handle`, and transfers the heap's reference to the caller. */
void rl_timers_remove(rl_timers *timers, rl_handle *handle);
void rl_timers_sort(rl_timers *timers);
void rl_timers_set_background(rl_timers *timers, rl_handle *handle, bool background);

PyObject *rl_timers_list(struct rl_loop *loop, PyObject *unused);
