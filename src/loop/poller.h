/* poller.h: a loop's use of its reactor: when to poll, how to wait, and queueing the ready
 * handles. */
#pragma once

#include "os/spin.h"
#include "reactor/reactor.h"

struct rl_loop;

typedef struct {
    const rl_backend *backend;
    rl_reactor *reactor; /* changed under the loop's lock and the completion queue's mutex */
    unsigned fork_count; /* rl_fork_get_count() when the reactor was opened */

    /* Only the loop's thread uses these. Times are in nanoseconds. */
    rl_spinner spinner;
    unsigned empty_poll_count;
    uint64_t gil_acquired_ns, last_poll_ns, traffic_at_last_poll;
} rl_poller;

/* Loop thread. Waits for at most `max_timeout_ns` if no handle is ready, and queues the handles of
 * the ready descriptors. Sets `now_ns` to the real time after the poll. */
int rl_poller_poll(struct rl_loop *loop, uint64_t max_timeout_ns, uint64_t *now_ns);

/* Replaces the reactor with a new one that watches the same descriptors. */
int rl_poller_reopen(struct rl_loop *loop);

/* Requires the loop's lock. Closes the loop's reactor, and installs `reactor`, which may be
 * NULL. */
void rl_poller_replace(struct rl_loop *loop, rl_reactor *reactor);
