#include <pyconfig.h>

#ifndef Py_GIL_DISABLED
#define Py_BUILD_CORE_MODULE
#endif

#include "python/gil_control.h"

#ifdef Py_BUILD_CORE_MODULE
#pragma GCC diagnostic ignored "-Wunused-parameter"
#include <internal/pycore_ceval.h>
#include <internal/pycore_interp.h>
#endif

unsigned long
rl_gil_replace_interval(const rl_gil *gil, unsigned long expected_us, unsigned long desired_us)
{
#ifdef Py_BUILD_CORE_MODULE
    unsigned long *interval_us = &((struct _gil_runtime_state *)gil)->interval;
    if (__atomic_compare_exchange_n(interval_us, &expected_us, desired_us, false, __ATOMIC_RELAXED,
                                    __ATOMIC_RELAXED)) {
        return desired_us;
    }
#endif
    (void)gil, (void)desired_us;
    return expected_us;
}

unsigned long
rl_gil_get_switch_count(const rl_gil *gil)
{
#ifdef Py_BUILD_CORE_MODULE
    return ((const struct _gil_runtime_state *)gil)->switch_number;
#else
    (void)gil;
    return 0;
#endif
}

bool
rl_gil_request_drop(const rl_gil *gil, const void **requested_holder)
{
#if defined(Py_BUILD_CORE_MODULE) && defined(_POSIX_THREADS)
    struct _gil_runtime_state *state = (struct _gil_runtime_state *)gil;
    const void *holder = rl_gil_get_holder(gil);
    if (state == NULL) {
        return true;
    }
    if ((holder != NULL && holder == *requested_holder) ||
        pthread_mutex_trylock(&state->mutex) != 0) {
        return false;
    }
    /* These are the steps of take_gil() after a timeout. The mutex keeps `last_holder` alive. */
    bool is_free = __atomic_load_n(&state->locked, __ATOMIC_RELAXED) == 0;
    if (!is_free) {
        *requested_holder = state->last_holder;
        _Py_set_eval_breaker_bit(state->last_holder, _PY_GIL_DROP_REQUEST_BIT);
    }
    pthread_mutex_unlock(&state->mutex);
    return is_free;
#else
    (void)gil, (void)requested_holder;
    return true;
#endif
}
