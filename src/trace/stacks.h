/* stacks.h: atomic copies of the stacks of threads and coroutines.
 *
 * A stack is a tuple of (filename, line, qualified name), innermost frame first. Python code cannot
 * make the copy: a frame keeps running while it is read, which gives a wrong line number with a GIL
 * and can crash without a GIL. */
#pragma once

#include "python/compat.h"

/* Returns {thread identifier: stack} for each thread that is running Python code. The dict is empty
 * on a free-threaded build, where the copy would have to pause every thread. */
PyObject *rl_stacks_copy_threads(void);

/* Returns the identifier of the thread that owns `thread_state`, or None if it has exited. */
PyObject *rl_stacks_get_thread_id(const void *thread_state);

int rl_stacks_exec(PyObject *module);
