/* gil.h: the interpreter's private state that a stall report needs: the GIL's holder, its pending
 * calls, and the lock on the list of thread states. */
#pragma once

#include "python/compat.h"

typedef struct rl_gil rl_gil;

/* Needs the GIL. Returns this interpreter's GIL, or NULL if there is none or it cannot be found. */
const rl_gil *rl_gil_find(void);

/* Any thread, no GIL needed. Returns the holder's thread state, or NULL. The pointer may be stale,
 * so compare it and never dereference it. */
const void *rl_gil_get_holder(const rl_gil *gil);

/* Any thread, no GIL needed. Makes the GIL's holder call `function` before it runs more bytecode,
 * or the next holder if the GIL is released first. Returns whether the call was queued. */
bool rl_gil_add_pending_call(PyInterpreterState *interpreter, int (*function)(void *),
                             void *argument);

/* Needs the GIL. Locks the list of thread states, which a thread may change without the GIL.
 * Returns false if the lock cannot be found, and on a free-threaded build. The caller must neither
 * run Python code nor release the GIL before rl_thread_states_unlock(). */
bool rl_thread_states_lock(void);
void rl_thread_states_unlock(void);
