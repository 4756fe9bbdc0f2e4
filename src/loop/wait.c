#include "loop/methods.h"

#define CHECKS_PER_POLL 16 /* checking for a wake-up is much cheaper than a system call */
#define MIN_WAKEUP_NS 600

typedef struct {
    rl_loop *loop;
    unsigned check_count;
    int event_count;
    bool has_work;
} spin_state;

/* The spin continues until the GIL is free too: the thread that posted a result holds the GIL for a
 * few more microseconds, and blocking on it would cost a sleep. */
static bool
check_spin_finished(void *argument)
{
    spin_state *spin = argument;
    rl_loop *loop = spin->loop;
    if (!spin->has_work) {
        if (spin->check_count % CHECKS_PER_POLL == 0 && loop->watches.count > 0) {
            spin->event_count = rl_loop_wait_in_reactor(loop, 0);
        }
        spin->check_count++;
        spin->has_work = spin->event_count != 0 || loop->completions.wait_state == RL_AWAKE;
    }
    return spin->has_work && rl_gil_get_holder(loop->state->gil) == NULL;
}

/* Releasing the GIL wakes a waiting thread. If the loop reacquires the GIL before that thread runs,
 * the thread restarts its timeout, and so never requests the GIL. Only a release that wakes a
 * thread makes a system call, so the duration of the release shows when to pause. */
PyThreadState *
rl_loop_yield_gil(void)
{
    uint64_t calibration_start = rl_clock_now(), release_start = rl_clock_now();
    uint64_t clock_overhead = release_start - calibration_start;
    PyThreadState *thread_state = PyEval_SaveThread();
    if (RL_HAS_GIL && rl_clock_now() - release_start > MIN_WAKEUP_NS + 2 * clock_overhead) {
        rl_thread_back_off();
    }
    return thread_state;
}

bool
rl_loop_mark_sleeping(rl_loop *loop)
{
    rl_wait_state expected = RL_SPINNING;
    return atomic_compare_exchange_strong(&loop->completions.wait_state, &expected, RL_SLEEPING);
}

int
rl_loop_spin_or_sleep(rl_loop *loop, uint64_t timeout_ns, bool *slept)
{
    int event_count = 0;
    *slept = false;
    if (timeout_ns > RL_MAX_SPIN_NS && rl_spinner_try_begin(&loop->poller.spinner)) {
        /* The first poll is skipped: either the loop has just polled, or a job may finish first. */
        spin_state spin = {.loop = loop, .check_count = 1};
        rl_spin_until(&loop->poller.spinner, check_spin_finished, &spin);
        event_count = spin.event_count;
    }
    else if (rl_loop_mark_sleeping(loop)) {
        *slept = true;
        event_count = rl_loop_wait_in_reactor(loop, timeout_ns);
    }
    return event_count;
}
