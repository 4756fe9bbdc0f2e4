/* compat.h: one spelling of the C API for every supported build. Include this header first. */
#pragma once

#include <Python.h>
#include <structmember.h>

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define RL_UNLIKELY(condition) __builtin_expect(!!(condition), 0)
#define RL_METHOD(function) ((PyCFunction)(void (*)(void))(function))

/* A lock that replaces the GIL on free-threaded builds, and is a no-op on others. It is a leaf
 * lock: its holder must not run Python code, and so must not call Py_DECREF. */
#ifdef Py_GIL_DISABLED
#define RL_HAS_GIL false
typedef PyMutex rl_leaf_lock;
#define rl_lock(lock) PyMutex_Lock(lock)
#define rl_unlock(lock) PyMutex_Unlock(lock)
#else
#define RL_HAS_GIL true
typedef char rl_leaf_lock;
#define rl_lock(lock) ((void)(lock))
#define rl_unlock(lock) ((void)(lock))
#endif

/* Runs signal handlers, and raises an exception that PyThreadState_SetAsyncExc() has set. The
 * interpreter would raise it inside the next callback, where the loop would only log it. */
static inline int
rl_check_interrupts(PyThreadState *thread_state)
{
#if PY_VERSION_HEX < 0x030F0000 /* from 3.15, PyErr_CheckSignals() does this */
    if (RL_UNLIKELY(__atomic_load_n(&thread_state->async_exc, __ATOMIC_RELAXED) != NULL)) {
        PyObject *type = __atomic_exchange_n(&thread_state->async_exc, NULL, __ATOMIC_SEQ_CST);
        if (type != NULL) {
            PyErr_SetNone(type);
            Py_DECREF(type);
            return -1;
        }
    }
#endif
    (void)thread_state;
    return PyErr_CheckSignals();
}
