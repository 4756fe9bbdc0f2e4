/* loop.h: the loop object, and the functions that other subsystems call on it.
 *
 * Threads: one thread runs the loop, but Python lets any thread call any method. `lock` guards the
 * ready queue, the timers, the watched descriptors and the fields of the loop's handles. Every
 * function here needs the GIL and, unless its comment says otherwise, fails with an exception
 * set. */
#pragma once

#include "loop/batch.h"
#include "loop/exported.h"
#include "loop/gil_priority.h"
#include "loop/completion_queue.h"
#include "loop/handle.h"
#include "loop/poller.h"
#include "loop/ready.h"
#include "loop/timers.h"
#include "loop/virtual.h"
#include "loop/wait.h"
#include "loop/watch.h"
#include "os/platform.h"
#include "python/guard.h"
#include "trace/counters.h"
#include "trace/watchdog.h"

/* The maximum size of one read, which equals the standard loop's. */
#define RL_READ_SIZE ((size_t)256 * 1024)

/* A period in which the loop cannot poll: a callback, or a wait for the GIL, for which `handle` and
 * `callback` are None. Times are in nanoseconds. */
typedef struct {
    PyObject *handle, *callback; /* borrowed references */
    uint64_t started_ns, finished_ns;
    int64_t gc_start_ns;
} rl_loop_activity;

typedef struct rl_loop {
    PyObject_HEAD
    rl_state *state;
    PyObject *module; /* keeps `state` valid */
    rl_leaf_lock lock;
    bool opened;
    atomic_bool closed; /* also true before _open_reactor() */
    atomic_bool running, stopping, debug;
    _Atomic unsigned long thread; /* the native ID of the loop's thread, while `running` */
    PyObject *thread_id;          /* that thread's threading.get_ident(), which tools replace */

    rl_ready ready;
    rl_timers timers;
    rl_exported exported;
    rl_watches watches;
    rl_completion_queue completions;
    rl_poller poller;
    rl_gil_priority gil_priority;
    rl_batch batch;
    rl_handle_cache handles;
    rl_counters counters;
    PyObject *external_work; /* a dict of the pending work that bypasses the completion queue */

    atomic_uint native_clock_version; /* the type's version when `time` and `call_at` were native */
    atomic_uint native_run_once_version; /* the type's version when `_run_once` was native */
    rl_virtual virtual;
    atomic_bool until_idle;
    atomic_bool serves_pipes; /* has named pipes, whose clients the reactor does not report */
    atomic_bool last_sock_recv_was_large;

    PyObject *task_factory;
    PyObject *loop_keyword; /* {"loop": self}, for creating futures and tasks */
    _Atomic(char *) scratch;
    double slow_callback_duration;
    _Atomic(rl_watchdog *) watchdog; /* set at most once */
    struct {
        PyObject *handle, *callback; /* borrowed references */
        uint64_t started_ns;
    } running_callback; /* the running callback, on the observed path; guarded by the lock */

    /* Only the loop's thread uses the remaining fields. */
    unsigned call_depth;         /* the number of nested calls into an iteration */
    PyThreadState *thread_state; /* valid while call_depth > 0 */
    bool on_real_time;           /* whether this iteration's timers use the real clock */
    unsigned last_fork_count;    /* rl_fork_get_count() in the previous iteration */
    PyObject *thread_name;       /* labels the loop's row in a trace; NULL unless running */
    rl_loop_activity gil_stall;  /* a stall to report, unless its `started_ns` is 0 */
} rl_loop;

/* Returns `object` as a reactorloop loop, or NULL with no exception if it has another type. */
static inline rl_loop *
rl_loop_cast(const rl_state *state, PyObject *object)
{
    return PyObject_TypeCheck(object, state->types.loop) ? (rl_loop *)object : NULL;
}

static inline int
rl_loop_check_open(rl_loop *loop)
{
    if (RL_UNLIKELY(loop->closed)) {
        PyErr_SetString(PyExc_RuntimeError, "Event loop is closed");
        return -1;
    }
    return 0;
}

static inline bool
rl_loop_is_current_thread(rl_loop *loop)
{
    return loop->running && loop->thread == PyThread_get_thread_ident();
}

/* Returns whether a write on this thread can be buffered until the iteration ends. */
static inline bool
rl_loop_is_batching(rl_loop *loop)
{
    return loop->batch.open && rl_loop_is_current_thread(loop);
}

/* Returns whether this is a forked child that still has its parent's reactor. */
static inline bool
rl_loop_is_inherited(const rl_loop *loop)
{
    return loop->poller.fork_count != rl_fork_get_count();
}

/* Returns a new reference to the object at `offset` in `owner`, or None if the field is NULL. The
 * loop's lock must be the one that guards the field. */
static inline PyObject *
rl_loop_read_field(rl_loop *loop, const void *owner, size_t offset)
{
    rl_lock(&loop->lock);
    PyObject *value = *(PyObject *const *)((const char *)owner + offset);
    value = Py_NewRef(value != NULL ? value : Py_None);
    rl_unlock(&loop->lock);
    return value;
}

/* These functions call the loop's methods by name, because a subclass or a tool may have replaced
 * them. A NULL `context` selects a copy of the current context. `nargs` is at most 2. */
PyObject *rl_loop_create_future(rl_loop *loop);
int rl_loop_call_soon(rl_loop *loop, PyObject *context, PyObject *callback, PyObject *const *args,
                      Py_ssize_t nargs);

/* Returns args[0] as a loop if `nargs` equals `expected_count`, and otherwise raises TypeError. */
rl_loop *rl_loop_parse_argument(PyObject *module, PyObject *const *args, Py_ssize_t nargs,
                                Py_ssize_t expected_count);

/* Returns a buffer of RL_READ_SIZE bytes, which the caller has exclusively until it releases the
 * buffer. Returns NULL with MemoryError set on failure. */
char *rl_loop_acquire_scratch(rl_loop *loop);
void rl_loop_release_scratch(rl_loop *loop, char *scratch);

int rl_loop_exec(PyObject *module);
