/* The loop's clock: time.monotonic(), read directly unless a tool or a subclass has replaced it. */
#include "loop/methods.h"

#include <math.h>

#define MAX_WAIT_SECONDS (24 * 3600.0)

PyObject *
rl_loop_time_method(rl_loop *Py_UNUSED(loop), PyObject *Py_UNUSED(unused))
{
    return PyFloat_FromDouble((double)rl_clock_now() / 1e9);
}

int
rl_loop_is_overridden(rl_loop *loop, PyObject *name, PyCFunction function)
{
    PyObject *method = PyObject_GetAttr((PyObject *)loop, name);
    if (method == NULL) {
        return -1;
    }
    bool is_native = PyCFunction_Check(method) && PyCFunction_GET_FUNCTION(method) == function &&
                     PyCFunction_GET_SELF(method) == (PyObject *)loop;
    Py_DECREF(method);
    return !is_native;
}

int
rl_loop_has_native_call_at(rl_loop *loop)
{
    int overridden =
        rl_loop_is_overridden(loop, loop->state->names.call_at, RL_METHOD(rl_loop_call_at));
    return overridden < 0 ? -1 : !overridden;
}

int
rl_loop_check_clock_overrides(rl_loop *loop)
{
    rl_state *state = loop->state;
    int overridden = rl_loop_is_overridden(loop, state->names.time, RL_METHOD(rl_loop_time_method));
    if (overridden == 0) {
        overridden = rl_loop_is_overridden(loop, state->names.call_at, RL_METHOD(rl_loop_call_at));
    }
    loop->native_clock_version = overridden == 0 ? Py_TYPE(loop)->tp_version_tag : 0;
    return overridden < 0 ? -1 : !overridden;
}

/* Converts `result` to seconds, with None as infinity. Steals `result`, which may be NULL. */
static int
convert_to_seconds(PyObject *result, double *seconds)
{
    if (result == NULL) {
        return -1;
    }
    *seconds = result == Py_None ? INFINITY : PyFloat_AsDouble(result);
    Py_DECREF(result);
    return *seconds == -1 && PyErr_Occurred() ? -1 : 0;
}

int
rl_loop_get_time(rl_loop *loop, uint64_t real_time_ns, double *loop_time)
{
    int is_native =
        rl_guard_is_unpatched(loop->state->guards.clock) ? rl_loop_has_native_clock(loop) : 0;
    if (is_native < 0) {
        return -1;
    }
    loop->on_real_time = is_native;
    if (RL_UNLIKELY(!is_native)) {
        return convert_to_seconds(rl_call_method(loop->state->names.time, (PyObject *)loop),
                                  loop_time);
    }
    *loop_time = (double)real_time_ns / 1e9;
    return 0;
}

static int
get_virtual_timeout(rl_loop *loop, double next_deadline, double *timeout_seconds)
{
    PyObject *when = PyFloat_FromDouble(next_deadline);
    PyObject *callback_count =
        when ? PyLong_FromUnsignedLongLong(rl_counter_get(&loop->counters.callbacks)) : NULL;
    PyObject *result =
        callback_count ? rl_call_hook(loop->state, _get_wait_timeout, loop, when, callback_count)
                       : NULL;
    Py_XDECREF(when);
    Py_XDECREF(callback_count);
    return convert_to_seconds(result, timeout_seconds);
}

int
rl_loop_compute_timeout(rl_loop *loop, uint64_t real_time_ns, uint64_t *timeout_ns)
{
    double next_deadline = rl_timers_get_next_deadline(loop);
    double timeout_seconds = INFINITY, loop_time;
    if (RL_UNLIKELY(loop->virtual.has_clock)) {
        if (get_virtual_timeout(loop, next_deadline, &timeout_seconds) < 0) {
            return -1;
        }
    }
    else if (next_deadline != INFINITY) {
        if (rl_loop_get_time(loop, real_time_ns, &loop_time) < 0) {
            return -1;
        }
        timeout_seconds = next_deadline - loop_time;
    }
    if (RL_UNLIKELY(loop->virtual.perturbed) && rl_virtual_limit_wait(loop, &timeout_seconds) < 0) {
        return -1;
    }
    *timeout_ns = rl_seconds_to_timeout(timeout_seconds);
    return 0;
}

uint64_t
rl_seconds_to_timeout(double seconds)
{
    if (seconds == INFINITY) {
        return RL_FOREVER;
    }
    return seconds > 0 ? (uint64_t)(fmin(seconds, MAX_WAIT_SECONDS) * 1e9) + 1 : 0;
}
