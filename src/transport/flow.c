#include "transport/flow.h"

int
rl_flow_notify_writer(rl_flow *flow, bool should_pause, rl_loop *loop, PyObject *transport,
                      const rl_protocol *protocol)
{
    if (flow->paused == should_pause || protocol->object == NULL || protocol->object == Py_None) {
        return 0;
    }
    flow->paused = should_pause;
    PyObject *writer = Py_NewRef(protocol->object);
    PyObject *name =
        should_pause ? loop->state->names.pause_writing : loop->state->names.resume_writing;
    int status = rl_result_discard(rl_call_in_context(protocol->context, writer, name));
    if (status < 0) {
        status = rl_report_error(loop,
                                 should_pause ? "protocol.pause_writing() failed"
                                              : "protocol.resume_writing() failed",
                                 transport, writer);
    }
    Py_DECREF(writer);
    return status;
}

int
rl_flow_drop_write(rl_flow *flow, rl_state *state, const char *warning)
{
    Py_ssize_t threshold = rl_result_to_count(
        PyObject_GetAttrString(state->stdlib.constants, "LOG_THRESHOLD_FOR_CONNLOST_WRITES"));
    if (threshold < 0) {
        return -1;
    }
    if ((size_t)threshold > flow->lost_count) {
        flow->lost_count++;
        return 0;
    }
    return rl_result_discard(PyObject_CallMethod(state->stdlib.logger, "warning", "s", warning));
}

/* Accepts any real `number`, as the standard loop does. Infinity disables the limit. */
static int
parse_limit(PyObject *number, double *limit)
{
    *limit = PyFloat_AsDouble(number);
    return *limit == -1 && PyErr_Occurred() ? -1 : 0;
}

static size_t
clamp_to_size(double limit)
{
    return limit < (double)PY_SSIZE_T_MAX ? (size_t)limit : PY_SSIZE_T_MAX;
}

int
rl_flow_set_limits(rl_flow *flow, size_t default_high_water, PyObject *const *args,
                   Py_ssize_t nargs, PyObject *kwnames)
{
    static const rl_signature signature = {"set_write_buffer_limits", {"high", "low"}, 0, false};
    PyObject *arguments[2];
    if (rl_parse_arguments(&signature, args, nargs, kwnames, arguments, NULL) < 0) {
        return -1;
    }
    bool has_high = arguments[0] && arguments[0] != Py_None,
         has_low = arguments[1] && arguments[1] != Py_None;
    double high = (double)default_high_water, low = 0;
    if ((has_high && parse_limit(arguments[0], &high) < 0) ||
        (has_low && parse_limit(arguments[1], &low) < 0)) {
        return -1;
    }
    high = !has_high && has_low ? 4 * low : high;
    low = has_low ? low : floor(high / 4);
    if (!(high >= low && low >= 0)) {
        char message[128];
        PyOS_snprintf(message, sizeof message, "high (%.17g) must be >= low (%.17g) must be >= 0",
                      high, low);
        PyErr_SetString(PyExc_ValueError, message);
        return -1;
    }
    flow->high = clamp_to_size(high);
    flow->low = clamp_to_size(low);
    return 0;
}

PyObject *
rl_flow_get_limits(const rl_flow *flow)
{
    return Py_BuildValue("nn", (Py_ssize_t)flow->low, (Py_ssize_t)flow->high);
}
