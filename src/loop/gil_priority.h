/* gil_priority.h: the `gil` tuning option, which lets an awake loop run before other threads.
 *
 * A thread that needs the GIL normally waits one switch interval, 5 ms, before it asks the holder
 * to drop the GIL, and any waiter may then get it. Once a loop has seen a thread compute for
 * milliseconds, it asks at the end of each poll, and spins so that it wins. A budget keeps the
 * other threads from starving.
 *
 * A callback that releases the GIL waits for it as any thread does. If that has happened recently,
 * the switch interval is short while the loop is awake. It is otherwise left alone, because a short
 * interval also lets the other threads preempt the loop. */
#pragma once

#include "python/compat.h"

struct rl_loop;

/* Only the loop's thread uses these fields. */
typedef struct {
    uint64_t released_ns;
    unsigned long switch_count;     /* the GIL's count when the loop last acquired or released it */
    uint64_t traffic_count;         /* the loop's count when it last acquired the GIL */
    uint64_t contention_end_ns;     /* the loop requests priority only before this time */
    uint64_t budget_empty_ns;       /* the budget is a share of the time since this timestamp */
    uint64_t priority_start_ns;     /* 0 unless the loop has priority */
    uint64_t short_interval_end_ns; /* priority shortens the switch interval before this time */
    int loss_score;
    bool is_interval_short;
} rl_gil_priority;

/* Calls PyEval_RestoreThread, with priority if `gil` tuning is on. `now_ns` is the real time. */
void rl_gil_priority_acquire(struct rl_loop *loop, PyThreadState *thread_state, uint64_t now_ns);

/* Called with the GIL before a wait. A loop that has priority and has just done I/O polls briefly,
 * because a local server often replies sooner than the GIL can pass to a thread and back. Returns
 * the result of rl_loop_wait_in_reactor(). */
int rl_gil_priority_wait_for_reply(struct rl_loop *loop, uint64_t now_ns, uint64_t timeout_ns);

/* Restores the switch interval. Called before the loop releases the GIL, and when it stops. */
void rl_gil_priority_end(struct rl_loop *loop);

int rl_gil_priority_exec(PyObject *module);
