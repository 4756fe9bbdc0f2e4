/* steps.h: names a traced callback after the application coroutine that it ran.
 *
 * A task's own coroutine is usually the server's, and an endpoint that never suspends is in no
 * suspended stack. So while a trace records, sys.monitoring reports each entry to and exit from an
 * application coroutine, and is disabled for all other code. A step takes the name of the coroutine
 * that it entered last, which is the innermost. If any of them ran for a millisecond without
 * entering or leaving another, the longest such run decides instead, so that a slow step is not
 * attributed to a short helper call. The state is per thread. Times are in nanoseconds. */
#pragma once

#include "python/compat.h"

/* `interpreter` is the current interpreter. */
void rl_step_begin(PyInterpreterState *interpreter, uint64_t now_ns);

/* Returns a new reference to the step's name, or NULL if it ran no application coroutine. */
PyObject *rl_step_end(PyInterpreterState *interpreter);

int rl_steps_exec(PyObject *module);
