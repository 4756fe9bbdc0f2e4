/* gc_meter.h: the measurements that reactorloop/_tuning/gc.py paces the garbage collector by. */
#pragma once

#include "python/compat.h"

int rl_gc_meter_exec(PyObject *module);
