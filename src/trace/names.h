/* names.h: the names of callables in traces and reports. */
#pragma once

#include "python/state.h"

/* Returns the name of `callable` as a str, or NULL with an exception set. The name is never a repr,
 * which could expose arguments. */
PyObject *rl_trace_get_name(rl_state *state, PyObject *callable);

int rl_names_exec(PyObject *module);
void rl_names_free(rl_state *state);
