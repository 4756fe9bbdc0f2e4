/* The extension module. Each subsystem is initialized after the subsystems that it uses. */
#include "fs/fs.h"
#include "hashing/hashing.h"
#include "loop/loop.h"
#include "net/net.h"
#include "pool/pool.h"
#include "tls/tls.h"
#include "trace/gc_meter.h"
#include "trace/names.h"
#include "trace/recorder.h"
#include "trace/stacks.h"
#include "trace/steps.h"

/* There is no m_clear: the state stays valid while any object can reach it, and the types break the
 * cycles that pass through them. */
static void
module_free(void *module)
{
    rl_state *state = PyModule_GetState(module);
    rl_names_free(state);
    rl_guard_free(state);
    rl_state_free(state);
}

static PyModuleDef_Slot slots[] = {
    {Py_mod_exec, rl_state_exec},
    {Py_mod_exec, rl_guard_exec},
    {Py_mod_exec, rl_guarded_method_exec},
    {Py_mod_exec, rl_views_exec},
    {Py_mod_exec, rl_collections_exec},
    {Py_mod_exec, rl_gc_meter_exec},
    {Py_mod_exec, rl_names_exec},
    {Py_mod_exec, rl_recorder_exec},
    {Py_mod_exec, rl_stacks_exec},
    {Py_mod_exec, rl_steps_exec},
    {Py_mod_exec, rl_watchdog_exec},
    {Py_mod_exec, rl_loop_exec},
    {Py_mod_exec, rl_gil_priority_exec},
    {Py_mod_exec, rl_pool_exec},
    {Py_mod_exec, rl_stream_exec},
    {Py_mod_exec, rl_datagram_exec},
    {Py_mod_exec, rl_pipe_exec},
    {Py_mod_exec, rl_net_exec},
    {Py_mod_exec, rl_tls_exec},
    {Py_mod_exec, rl_hashing_exec},
    {Py_mod_exec, rl_fs_exec},
    {Py_mod_multiple_interpreters, Py_MOD_PER_INTERPRETER_GIL_SUPPORTED},
    {Py_mod_gil, Py_MOD_GIL_NOT_USED},
    {0, NULL},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "reactorloop._core",
    .m_doc = "The C core of reactorloop.",
    .m_size = sizeof(rl_state),
    .m_slots = slots,
    .m_traverse = rl_state_traverse,
    .m_free = module_free,
};

PyMODINIT_FUNC
PyInit__core(void)
{
    return PyModuleDef_Init(&definition);
}
