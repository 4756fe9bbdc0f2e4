/* process_state.h: what the kernel reports about this process's threads, children and descriptors.
 *
 * The virtual clock uses these module functions to decide whether anything but a timer can wake a
 * loop. They are in C so that a test's mocks of `os` and `time` cannot affect them. */
#pragma once

#include "python/calls.h"

/* Returns the number of threads in the process, or -1 if the system does not report it. */
int rl_process_count_threads(void);

/* thread_waits.c */
int rl_thread_waits_exec(PyObject *module);

/* Adds a named tuple type to `module`. */
int rl_add_named_tuple(PyObject *module, PyStructSequence_Desc *description);

/* Appends `item`, which is stolen and may be NULL, to `*list`. Clears `*list` on failure. */
void rl_list_append_or_clear(PyObject **list, PyObject *item);

int rl_process_state_exec(PyObject *module);
