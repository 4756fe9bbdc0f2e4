/* virtual.h: the hooks through which reactorloop.testing controls a loop.
 *
 * `has_clock` is set while the loop has a virtual clock, and `perturbed` while exploration perturbs
 * its schedule. The two are independent, and an ordinary loop only tests the flags. Unless a
 * function says otherwise, it runs on the loop thread and fails with an exception set. */
#pragma once

#include "python/state.h"

struct rl_loop;

typedef struct {
    atomic_bool has_clock, perturbed;
    unsigned iteration_count;
    PyObject *send_records; /* dict: fd -> SendRecord. Its values cannot be part of a cycle. */
} rl_virtual;

static inline bool
rl_virtual_has_hooks(const rl_virtual *state)
{
    return state->has_clock || state->perturbed;
}

/* The next three functions require rl_virtual_has_hooks(). */
int rl_virtual_begin_iteration(struct rl_loop *loop);

/* Lowers `size` to the number of bytes that the next read of the socket `fd` may return. */
int rl_virtual_limit_read(struct rl_loop *loop, int fd, size_t *size);

/* Stores the current stack and task in `send_records`. Runs no Python code and never fails. */
void rl_virtual_record_send(struct rl_loop *loop, int fd);

/* Requires `has_clock`. Preserves an exception that is already set, and then returns -1. */
int rl_virtual_report_running(struct rl_loop *loop, bool running);

/* The remaining functions require `perturbed`. */

/* Lowers `timeout_seconds` so that the loop wakes for the next deferred event. */
int rl_virtual_limit_wait(struct rl_loop *loop, double *timeout_seconds);

/* Requires the loop's lock. Moves the ready handles from index `first_index` on to the empty list
 * `handles`, if memory allows. The caller allocates the list before it takes the lock. */
void rl_virtual_dequeue(struct rl_loop *loop, size_t first_index, PyObject *handles);

/* Steals `handles`. Lets the perturber edit the list, and then queues the handles in it. */
int rl_virtual_requeue(struct rl_loop *loop, PyObject *handles);

int rl_virtual_exec(PyObject *module);

/* clock.c. Returns 1 if neither a subclass nor the instance overrides `call_at`, 0 if one
 * does, or -1 on error. */
int rl_loop_has_native_call_at(struct rl_loop *loop);
