/* wait.h: how an idle loop waits, by spinning briefly or by sleeping, and how a busy loop shares
 * the GIL. docs/architecture.md gives the measured gain of each heuristic. */
#pragma once

#include "python/compat.h"

struct rl_loop;

/* Calls PyEval_SaveThread for a busy loop, and ensures that a waiting thread gets the GIL. */
PyThreadState *rl_loop_yield_gil(void);

/* The remaining functions run on the loop's thread in the state RL_SPINNING, and need no GIL. */

/* Returns false if another thread has already woken the loop, which must then not sleep. */
bool rl_loop_mark_sleeping(struct rl_loop *loop);

/* Waits for at most `timeout_ns`. Returns the result of the reactor's wait, and sets `slept`. A
 * signal does not interrupt a spin, so the caller has to check for signals afterwards. */
int rl_loop_spin_or_sleep(struct rl_loop *loop, uint64_t timeout_ns, bool *slept);
