/* Uses the interpreter's internal headers, as gil_control.c does. A patch release may move a field,
 * so each structure is validated against a value from the public API before it is used. If the
 * validation fails, stall reports lack the GIL's holder or the stacks, and nothing else changes. */
#include <pyconfig.h>

#ifndef Py_GIL_DISABLED
#define Py_BUILD_CORE_MODULE
#endif

#include "python/gil.h"

#ifdef Py_BUILD_CORE_MODULE

#pragma GCC diagnostic ignored "-Wunused-parameter"
#include <internal/pycore_ceval.h>
#include <internal/pycore_interp.h>
#include <internal/pycore_runtime.h>

const void *
rl_gil_get_holder(const rl_gil *gil)
{
    const struct _gil_runtime_state *state = (const struct _gil_runtime_state *)gil;
    if (state == NULL || __atomic_load_n((const int *)&state->locked, __ATOMIC_RELAXED) != 1) {
        return NULL;
    }
    return __atomic_load_n((void *const *)&state->last_holder, __ATOMIC_RELAXED);
}

const rl_gil *
rl_gil_find(void)
{
    const rl_gil *own_gil = (const rl_gil *)&PyInterpreterState_Get()->_gil;
    const rl_gil *main_gil = (const rl_gil *)&PyInterpreterState_Main()->_gil;
    const void *caller = PyThreadState_Get();
    if (rl_gil_get_holder(own_gil) == caller) {
        return own_gil;
    }
    return rl_gil_get_holder(main_gil) == caller ? main_gil : NULL;
}

/* The public Py_AddPendingCall() reaches only the main thread. */
bool
rl_gil_add_pending_call(PyInterpreterState *interpreter, int (*function)(void *), void *argument)
{
    return _PyEval_AddPendingCall(interpreter, function, argument, 0) == _Py_ADD_PENDING_SUCCESS;
}

bool
rl_thread_states_lock(void)
{
    if (_PyRuntime.interpreters.main != PyInterpreterState_Main()) {
        return false;
    }
    /* Spin, because PyMutex_Lock() releases the GIL to wait and can then own the mutex without the
     * GIL. That deadlocks with the interpreter, which waits for this mutex with the GIL held. */
    while (!PyMutex_LockFast(&_PyRuntime.interpreters.mutex)) {
    }
    return true;
}

void
rl_thread_states_unlock(void)
{
    PyMutex_Unlock(&_PyRuntime.interpreters.mutex);
}

#else

const void *
rl_gil_get_holder(const rl_gil *Py_UNUSED(gil))
{
    return NULL;
}

const rl_gil *
rl_gil_find(void)
{
    return NULL;
}

bool
rl_gil_add_pending_call(PyInterpreterState *Py_UNUSED(interpreter), int (*function)(void *),
                        void *Py_UNUSED(argument))
{
    (void)function;
    return false;
}

bool
rl_thread_states_lock(void)
{
    return false;
}

void
rl_thread_states_unlock(void)
{
}

#endif
