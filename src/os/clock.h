/* clock.h: the clock of time.monotonic(), in nanoseconds. Any thread may read it without the
 * GIL. */
#pragma once

#include "python/compat.h"

#define RL_MILLISECOND_NS UINT64_C(1000000)
#define RL_SECOND_NS UINT64_C(1000000000)
#define RL_FOREVER UINT64_MAX

static inline uint64_t
rl_clock_now(void)
{
    PyTime_t now;
    (void)PyTime_MonotonicRaw(&now); /* cannot fail: Python checks the clock at startup */
    return (uint64_t)now;
}
