#include "loop/methods.h"
#include "trace/recorder.h"

/* Releasing the GIL is a large part of a short iteration, and a thread that computes then keeps the
 * GIL for a switch interval. So a loop that has work releases the GIL only once per interval. */
#define GIL_YIELD_INTERVAL_NS RL_MILLISECOND_NS
#define PRIORITY_YIELD_INTERVAL_NS (4 * RL_MILLISECOND_NS) /* under the default switch interval */
#define MAX_IDLE_RING_CAPACITY 16384
/* A poll is half of an iteration that only steps a task. After this many empty polls, with no write
 * or new watch in between, the loop polls once per POLL_INTERVAL_NS. */
#define MAX_UNTHROTTLED_EMPTY_POLLS 1024
#define POLL_INTERVAL_NS 10000

void
rl_poller_replace(rl_loop *loop, rl_reactor *reactor)
{
    bool inherited = rl_loop_is_inherited(loop);
    /* A thread that does not exist in a forked child may have been waking the reactor. */
    bool intact = !inherited || rl_mutex_trylock(&loop->completions.mutex) == 0;
    if (!intact) {
        rl_mutex_init(&loop->completions.mutex);
    }
    if (!inherited || !intact) {
        rl_mutex_lock(&loop->completions.mutex);
    }
    rl_reactor *previous = loop->poller.reactor;
    loop->poller.reactor = reactor;
    loop->poller.fork_count = rl_fork_get_count();
    rl_mutex_unlock(&loop->completions.mutex);
    if (previous != NULL && intact) {
        rl_reactor_close(previous, inherited);
    }
}

int
rl_poller_reopen(rl_loop *loop)
{
    rl_reactor *reactor = NULL;
    rl_lock(&loop->lock);
    int status = loop->closed ? -ESHUTDOWN : rl_reactor_open(loop->poller.backend, &reactor);
    if (status == 0) {
        rl_poller_replace(loop, reactor);
        rl_watch_register_all(loop);
    }
    rl_unlock(&loop->lock);
    return rl_loop_raise_status(loop, status);
}

/* The functions below return a number of events, or -1 with an exception set. */

static int
check_event_count(int event_count)
{
    return event_count < 0 ? rl_raise_errno(-event_count) : event_count;
}

/* Must precede each wait, with the GIL and after any Python code, which may have forked. */
static int
prepare_reactor(rl_loop *loop)
{
    if (RL_UNLIKELY(rl_loop_is_inherited(loop)) && rl_poller_reopen(loop) < 0) {
        return -1;
    }
    rl_reactor *reactor = loop->poller.reactor;
    size_t required_capacity = atomic_load_explicit(&loop->watches.count, memory_order_relaxed) + 1;
    if (RL_UNLIKELY(required_capacity > reactor->capacity)) {
        rl_reactor_reserve(reactor, required_capacity);
    }
    return reactor->backend->commit == NULL ? 0
                                            : check_event_count(reactor->backend->commit(reactor));
}

/* Returns whether to poll at `now_ns`, and records the poll. Returns false if no descriptor is
 * watched, or if the last of many empty polls was recent. */
static bool
try_begin_poll(rl_loop *loop, uint64_t now_ns)
{
    rl_poller *poller = &loop->poller;
    if (atomic_load_explicit(&loop->watches.count, memory_order_relaxed) == 0) {
        return false;
    }
    uint64_t traffic = rl_counter_get(&loop->counters.traffic);
    if (traffic != poller->traffic_at_last_poll || loop->virtual.has_clock) {
        poller->traffic_at_last_poll = traffic;
        poller->empty_poll_count = 0;
    }
    if (poller->empty_poll_count < MAX_UNTHROTTLED_EMPTY_POLLS) {
        poller->empty_poll_count++;
    }
    else {
        /* The poll is skipped only if an iteration as long as the previous would end in time. */
        uint64_t last_iteration_ns = now_ns - rl_counter_get(&loop->counters.busy_start_ns);
        if (now_ns + last_iteration_ns - poller->last_poll_ns < POLL_INTERVAL_NS) {
            return false;
        }
    }
    poller->last_poll_ns = now_ns;
    return true;
}

static void
yield_gil_if_due(rl_loop *loop, uint64_t now_ns)
{
    bool has_priority = loop->gil_priority.priority_start_ns != 0;
    uint64_t interval_ns = has_priority ? PRIORITY_YIELD_INTERVAL_NS : GIL_YIELD_INTERVAL_NS;
    if (now_ns - loop->poller.gil_acquired_ns >= interval_ns) {
        rl_gil_priority_end(loop);
        PyThreadState *thread_state = rl_loop_yield_gil();
        rl_loop_reacquire_gil(loop, thread_state, rl_clock_now());
        loop->poller.gil_acquired_ns = rl_clock_now();
    }
}

static int
poll_without_waiting(rl_loop *loop, uint64_t now_ns)
{
    int event_count = prepare_reactor(loop);
    if (event_count == 0 && try_begin_poll(loop, now_ns)) {
        event_count = check_event_count(rl_loop_wait_in_reactor(loop, 0));
    }
    if (event_count >= 0) {
        yield_gil_if_due(loop, now_ns);
    }
    return event_count;
}

/* Waits in the selector class that a tool such as gevent has installed, which runs its own work. */
static int
wait_in_selector(rl_loop *loop, uint64_t timeout_ns)
{
    PyObject *fd = PyLong_FromLong(loop->poller.reactor->fd);
    if (fd == NULL) {
        return -1;
    }
    PyObject *seconds = timeout_ns == RL_FOREVER ? Py_NewRef(Py_None)
                                                 : PyFloat_FromDouble((double)timeout_ns / 1e9);
    int status =
        seconds ? rl_result_discard(rl_call_hook(loop->state, _wait_in_selector, loop, fd, seconds))
                : -1;
    Py_DECREF(fd);
    Py_XDECREF(seconds);
    int event_count = status < 0 ? -1 : prepare_reactor(loop);
    return event_count != 0 ? event_count : check_event_count(rl_loop_wait_in_reactor(loop, 0));
}

/* An iteration either spins or sleeps. After a spin that times out, the next iteration sleeps. */
static int
wait_without_gil(rl_loop *loop, uint64_t timeout_ns)
{
    bool slept;
    rl_gil_priority_end(loop);
    PyThreadState *thread_state = PyEval_SaveThread();
    rl_completions_record_wait(loop);
    int event_count = rl_loop_spin_or_sleep(loop, timeout_ns, &slept);
    loop->completions.wait_state = RL_AWAKE;
    uint64_t wakeup_ns = rl_clock_now();
    rl_counters_switch(&loop->counters, RL_BUSY, wakeup_ns);
    rl_loop_reacquire_gil(loop, thread_state, wakeup_ns);
    loop->poller.gil_acquired_ns = rl_clock_now();
    if (slept) {
        loop->poller.empty_poll_count = 0;
    }
    return slept || event_count != 0 ? check_event_count(event_count)
                                     : poll_without_waiting(loop, loop->poller.gil_acquired_ns);
}

/* Sleeps for `timeout_ns` unless work arrives first. */
static int
wait_for_events(rl_loop *loop, uint64_t now_ns, uint64_t timeout_ns, bool native_selector)
{
    /* The state is set before the last check, so a thread that adds work later wakes the loop. */
    loop->completions.wait_state = RL_SPINNING;
    int event_count = prepare_reactor(loop);
    if (event_count != 0 || rl_loop_has_work(loop)) {
        loop->completions.wait_state = RL_AWAKE;
        return event_count != 0 ? event_count : poll_without_waiting(loop, now_ns);
    }
    /* Events that are already there need no wait, and so no release of the GIL. */
    if (native_selector && loop->watches.count > 0 && loop->completions.registered_count == 0) {
        event_count = check_event_count(rl_loop_wait_in_reactor(loop, 0));
    }
    if (native_selector && event_count == 0) {
        event_count = check_event_count(rl_gil_priority_wait_for_reply(loop, now_ns, timeout_ns));
    }
    if (event_count != 0) {
        loop->completions.wait_state = RL_AWAKE;
        if (event_count > 0) {
            yield_gil_if_due(loop, now_ns);
        }
        return event_count;
    }
    rl_lock(&loop->lock);
    rl_ready_trim(&loop->ready, MAX_IDLE_RING_CAPACITY);
    rl_unlock(&loop->lock);
    rl_counters_switch(&loop->counters, RL_IDLE, now_ns);
    event_count = native_selector
                      ? wait_without_gil(loop, timeout_ns)
                      : wait_in_selector(loop, rl_loop_mark_sleeping(loop) ? timeout_ns : 0);
    loop->completions.wait_state = RL_AWAKE;
    if (!native_selector) {
        rl_counters_switch(&loop->counters, RL_BUSY, rl_clock_now());
    }
    if (RL_UNLIKELY(rl_trace_is_active(loop->state))) {
        rl_trace_record(loop->state, RL_TRACE_WAIT, loop->state->names.wait, loop->thread_name,
                        now_ns, now_ns, rl_counter_get(&loop->counters.busy_start_ns));
    }
    return event_count;
}

/* Called when no handle is ready. Sets `timeout_ns`, unless a poll finds events. */
static int
compute_timeout(rl_loop *loop, uint64_t now_ns, uint64_t *timeout_ns)
{
    /* The loop may stop as idle, or jump in time, only if it has no I/O event to handle. */
    if (loop->until_idle || loop->virtual.has_clock) {
        int event_count = poll_without_waiting(loop, now_ns);
        if (event_count != 0 || rl_loop_has_work(loop)) {
            return event_count;
        }
    }
    if (loop->until_idle && rl_loop_is_idle(loop)) {
        loop->stopping = true;
        return 0;
    }
    return rl_check_interrupts(loop->thread_state) < 0
               ? -1
               : rl_loop_compute_timeout(loop, now_ns, timeout_ns);
}

int
rl_poller_poll(rl_loop *loop, uint64_t max_timeout_ns, uint64_t *now_ns)
{
    if (RL_UNLIKELY(loop->serves_pipes) &&
        rl_result_discard(rl_call_hook(loop->state, _accept_pipes, loop)) < 0) {
        return -1;
    }
    bool native_selector = rl_guard_is_unpatched(loop->state->guards.selector);
    bool is_busy = max_timeout_ns == 0 || rl_loop_has_work(loop);
    if (RL_UNLIKELY(rl_virtual_has_hooks(&loop->virtual))) {
        if (rl_virtual_begin_iteration(loop) < 0) {
            return -1;
        }
        is_busy = max_timeout_ns == 0 || rl_loop_has_work(loop);
    }
    uint64_t timeout_ns = 0;
    *now_ns = rl_clock_now();
    int event_count = is_busy ? 0 : compute_timeout(loop, *now_ns, &timeout_ns);
    timeout_ns = Py_MIN(timeout_ns, max_timeout_ns);
    if (event_count == 0 && timeout_ns != 0) {
        event_count = wait_for_events(loop, *now_ns, timeout_ns, native_selector);
    }
    else if (event_count == 0) {
        event_count =
            native_selector ? poll_without_waiting(loop, *now_ns) : wait_in_selector(loop, 0);
    }
    if (event_count < 0 || (event_count > 0 && rl_watch_queue_events(loop, event_count) < 0)) {
        return -1;
    }
    rl_counter_add(&loop->counters.traffic, (uint64_t)event_count);
    if (rl_counter_get(&loop->counters.busy_start_ns) < *now_ns) { /* else a wait has set it */
        rl_counters_switch(&loop->counters, RL_BUSY, *now_ns);
    }
    /* Only a system call or a wait for the GIL takes long enough to justify a new clock reading. */
    if (!is_busy || !native_selector || loop->poller.last_poll_ns == *now_ns ||
        loop->poller.gil_acquired_ns >= *now_ns) {
        *now_ns = rl_clock_now();
    }
    return 0;
}
