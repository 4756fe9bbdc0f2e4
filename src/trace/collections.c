#include "trace/collections.h"

#include "os/clock.h"
#include "python/state.h"

/* A gc.callbacks entry, called with (phase, info). Collections never overlap. */
static PyObject *
record_collection(PyObject *module, PyObject *const *args, Py_ssize_t nargs)
{
    if (rl_check_argument_count(nargs, 2) < 0) {
        return NULL;
    }
    rl_gc_clock *clock = &((rl_state *)PyModule_GetState(module))->gc_clock;
    bool is_start =
        PyUnicode_Check(args[0]) && PyUnicode_CompareWithASCIIString(args[0], "start") == 0;
    uint64_t now_ns = rl_clock_now();
    int64_t total_ns = rl_gc_clock_read(clock, now_ns);
    *clock = is_start ? 2 * (total_ns - (int64_t)now_ns) + 1 : 2 * total_ns;
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"record_collection", RL_METHOD(record_collection), METH_FASTCALL,
     "Time the garbage collector."},
    {0},
};

int
rl_collections_exec(PyObject *module)
{
    return PyModule_AddFunctions(module, functions);
}
