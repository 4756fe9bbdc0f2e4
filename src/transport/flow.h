/* flow.h: flow control for all transports: water marks, and writes after the connection is lost.
 *
 * The caller is in a critical section on the transport. */
#pragma once

#include "transport/protocol.h"

/* Above this size, copying a batch costs more than the system calls that batching saves. */
#define RL_MAX_BATCH_BYTES ((size_t)64 * 1024)

typedef struct {
    size_t high, low;
    unsigned lost_count; /* 1 when the connection is lost, plus 1 per dropped write */
    bool pauses_at_high; /* asyncio's TLS pauses at `high`, other transports above it */
    bool paused;
} rl_flow;

static inline rl_flow
rl_flow_new(size_t high, bool pauses_at_high)
{
    return (rl_flow){.high = high, .low = high / 4, .pauses_at_high = pauses_at_high};
}

/* Returns whether the producer should be paused when `size` bytes are buffered. */
static inline bool
rl_flow_should_pause(const rl_flow *flow, size_t size)
{
    if (flow->paused) {
        return size > flow->low;
    }
    return size > flow->high || (flow->pauses_at_high && size > 0 && size == flow->high);
}

/* Returns whether a write that brings the queue to `size` bytes may be batched. Batching must never
 * pause a writer. */
static inline bool
rl_flow_can_batch(const rl_flow *flow, size_t size)
{
    return size <= RL_MAX_BATCH_BYTES && !flow->paused && !rl_flow_should_pause(flow, size);
}

/* Calls pause_writing or resume_writing if `should_pause` differs from `flow->paused`. Errors go to
 * the exception handler, except SystemExit and KeyboardInterrupt. */
int rl_flow_notify_writer(rl_flow *flow, bool should_pause, rl_loop *loop, PyObject *transport,
                          const rl_protocol *protocol);

/* Counts a write on a lost connection, and logs `warning` past asyncio's threshold. */
int rl_flow_drop_write(rl_flow *flow, rl_state *state, const char *warning);

/* Parses and applies the arguments of set_write_buffer_limits. */
int rl_flow_set_limits(rl_flow *flow, size_t default_high_water, PyObject *const *args,
                       Py_ssize_t nargs, PyObject *kwnames);
PyObject *rl_flow_get_limits(const rl_flow *flow);
