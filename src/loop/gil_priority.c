#include "loop/methods.h"
#include "python/gil_control.h"

/* A switch interval other than these two was set by the program, and disables priority.
 * SHORT_INTERVAL_US is not a round number, so that no program's setting is mistaken for it. */
#define DEFAULT_INTERVAL_US 5000
#define SHORT_INTERVAL_US 49

/* After this time the loop yields the CPU, because the GIL's holder may be waiting for the core. */
#define YIELD_AFTER_NS 50000
/* After this time the loop stops spinning: the holder is in a C call that ignores drop requests. */
#define MAX_REQUEST_NS 500000
/* Threads that keep the GIL for less, on average, are faster to wait for than to preempt. */
#define MIN_COMPUTE_SLICE_NS (2 * RL_MILLISECOND_NS)
#define CONTENTION_TIMEOUT_NS RL_SECOND_NS
#define SHORT_INTERVAL_TIMEOUT_NS (5 * RL_SECOND_NS)
#define LOSS_WEIGHT 8 /* one loss of the GIL outweighs this many awake periods without a loss */
#define MAX_REPLY_WAIT_NS 250000
#define BUDGET_DIVISOR 2 /* the loop has priority for at most half of the time */
#define MAX_BUDGET_AGE_NS (200 * RL_MILLISECOND_NS)

static void
restore_interval(const rl_state *state)
{
    rl_gil_replace_interval(state->gil, SHORT_INTERVAL_US, DEFAULT_INTERVAL_US);
}

static bool
has_default_interval(const rl_state *state)
{
    unsigned long interval_us =
        rl_gil_replace_interval(state->gil, DEFAULT_INTERVAL_US, DEFAULT_INTERVAL_US);
    return interval_us == DEFAULT_INTERVAL_US || interval_us == SHORT_INTERVAL_US;
}

static void
preempt_holder(const rl_gil *gil, uint64_t start_ns)
{
    const void *requested_holder = NULL;
    uint64_t elapsed_ns = 0;
    while (elapsed_ns < MAX_REQUEST_NS && !rl_gil_request_drop(gil, &requested_holder)) {
        if (elapsed_ns > YIELD_AFTER_NS) {
            rl_thread_yield();
        }
        elapsed_ns = rl_clock_now() - start_ns;
    }
}

/* Requires the GIL, which another thread held when the loop's poll ended. */
static void
detect_computing_thread(rl_loop *loop)
{
    rl_gil_priority *priority = &loop->gil_priority;
    uint64_t now_ns = rl_clock_now();
    /* The count excludes the last switch, which gave the GIL to the loop. */
    uint64_t slice_count = rl_gil_get_switch_count(loop->state->gil) - priority->switch_count - 1;
    if (priority->released_ns != 0 &&
        now_ns - priority->released_ns >= slice_count * MIN_COMPUTE_SLICE_NS) {
        priority->contention_end_ns = now_ns + CONTENTION_TIMEOUT_NS;
    }
}

void
rl_gil_priority_acquire(rl_loop *loop, PyThreadState *thread_state, uint64_t now_ns)
{
    rl_state *state = loop->state;
    rl_gil_priority *priority = &loop->gil_priority;
    if (!state->gil_priority.enabled) {
        PyEval_RestoreThread(thread_state);
        return;
    }
    bool was_held = rl_gil_get_holder(state->gil) != NULL;
    /* The increment precedes a check of `enabled`, so set_gil_priority sees every request. */
    state->gil_priority.request_count++;
    bool has_priority = now_ns < priority->contention_end_ns &&
                        now_ns >= priority->budget_empty_ns && state->gil_priority.enabled &&
                        has_default_interval(state);
    if (has_priority) {
        priority->priority_start_ns = now_ns;
        preempt_holder(state->gil, now_ns);
        priority->is_interval_short =
            rl_gil_get_holder(state->gil) != NULL || now_ns < priority->short_interval_end_ns;
        if (priority->is_interval_short) {
            rl_gil_replace_interval(state->gil, DEFAULT_INTERVAL_US, SHORT_INTERVAL_US);
        }
    }
    else {
        state->gil_priority.request_count--;
    }
    PyEval_RestoreThread(thread_state);
    if (has_priority) {
        state->gil_priority.request_count--;
    }
    if (was_held) {
        detect_computing_thread(loop);
    }
    priority->switch_count = rl_gil_get_switch_count(state->gil);
    priority->traffic_count = rl_counter_get(&loop->counters.traffic);
}

int
rl_gil_priority_wait_for_reply(rl_loop *loop, uint64_t now_ns, uint64_t timeout_ns)
{
    rl_gil_priority *priority = &loop->gil_priority;
    if (priority->priority_start_ns == 0 ||
        priority->traffic_count == rl_counter_get(&loop->counters.traffic)) {
        return 0;
    }
    uint64_t end_ns = now_ns + Py_MIN(timeout_ns, MAX_REPLY_WAIT_NS);
    int event_count = 0;
    while (event_count == 0 && loop->completions.wait_state != RL_AWAKE &&
           rl_clock_now() < end_ns) {
        event_count = rl_loop_wait_in_reactor(loop, 0);
    }
    return event_count;
}

/* Requests the short switch interval once callbacks lose the GIL in many awake periods. */
static void
score_awake_period(rl_gil_priority *priority, bool has_lost_gil)
{
    priority->loss_score = Py_MAX(priority->loss_score + (has_lost_gil ? LOSS_WEIGHT : -1), 0);
    if (priority->loss_score > 2 * LOSS_WEIGHT) {
        priority->loss_score -= LOSS_WEIGHT;
        priority->short_interval_end_ns = priority->released_ns + SHORT_INTERVAL_TIMEOUT_NS;
    }
}

void
rl_gil_priority_end(rl_loop *loop)
{
    rl_gil_priority *priority = &loop->gil_priority;
    unsigned long initial_switch_count = priority->switch_count;
    if (loop->state->gil_priority.enabled) {
        priority->released_ns = rl_clock_now();
        priority->switch_count = rl_gil_get_switch_count(loop->state->gil);
    }
    uint64_t start_ns = priority->priority_start_ns;
    if (RL_UNLIKELY(start_ns != 0)) {
        priority->priority_start_ns = 0;
        restore_interval(loop->state);
        if (!priority->is_interval_short) {
            score_awake_period(priority, priority->switch_count != initial_switch_count);
        }
        if (priority->budget_empty_ns + MAX_BUDGET_AGE_NS < start_ns) {
            priority->budget_empty_ns = start_ns - MAX_BUDGET_AGE_NS;
        }
        priority->budget_empty_ns += (rl_clock_now() - start_ns) * BUDGET_DIVISOR;
    }
}

/* set_gil_priority(enabled) returns False if the interpreter has no GIL to give priority on.
 * Disabling waits for the requests in progress, after which the interpreter may finalize. */
static PyObject *
set_gil_priority(PyObject *module, PyObject *enabled)
{
    rl_state *state = PyModule_GetState(module);
    if (state->gil == NULL) {
        Py_RETURN_FALSE;
    }
    state->gil_priority.enabled = enabled == Py_True;
    while (!state->gil_priority.enabled && state->gil_priority.request_count > 0) {
        rl_thread_sleep_without_gil();
    }
    restore_interval(state);
    Py_RETURN_TRUE;
}

/* Resets `request_count` and the switch interval in a forked child, which has no other threads. */
static PyObject *
reset_gil_priority(PyObject *module, PyObject *Py_UNUSED(unused))
{
    rl_state *state = PyModule_GetState(module);
    state->gil_priority.request_count = 0;
    if (state->gil != NULL) {
        restore_interval(state);
    }
    Py_RETURN_NONE;
}

int
rl_gil_priority_exec(PyObject *module)
{
    static PyMethodDef functions[] = {
        {"reset_gil_priority", reset_gil_priority, METH_NOARGS, NULL},
        {"set_gil_priority", set_gil_priority, METH_O, NULL},
        {0},
    };
    return PyModule_AddFunctions(module, functions);
}
