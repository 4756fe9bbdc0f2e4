/* clock_patch.h: the module function that routes the standard clock functions through Python. */
#pragma once

#include "python/compat.h"

int rl_clock_patch_exec(PyObject *module);
