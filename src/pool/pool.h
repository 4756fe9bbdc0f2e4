/* pool.h: a queue of jobs and the threads that run them. A kind of job needs only job.h.
 *
 * A pool has one FIFO queue, and workers that are ordinary Python threads, started on demand.
 * Submitting a job wakes one sleeping worker, unless an awake worker will check the queue soon.
 * That worker wakes the next if jobs remain. A worker acquires the GIL only for jobs that need it.
 * It appends each finished job to the completion queue of the job's loop, which sets the future's
 * result. For any other loop, or none, the worker delivers the result with the GIL.
 *
 * Locking: `mutex` guards the queue, the counts and the list of sleeping workers. It is acquired
 * with or without the GIL, and its holder neither waits for the GIL nor runs Python code. */
#pragma once

#include "pool/job.h"

/* A worker's state, which is allocated on its thread's stack. */
struct rl_worker {
    rl_pool *pool;
    PyObject *name;
    PyThreadState *saved_thread_state; /* NULL while the worker holds the GIL */
    unsigned fork_generation;
    rl_spinner spinner;
    uint64_t next_yield_ns;
    rl_condition wakeup;
    rl_worker *next_sleeping;
    bool may_wait, is_sleeping, is_searching;
};

struct rl_pool {
    PyObject_HEAD
    rl_state *state;
    PyObject *module;         /* keeps `state` valid */
    PyObject *worker_names;   /* a dict that only grows, so that jobs can borrow its keys */
    int idle_timeout_seconds; /* an idle worker exits after this; negative for no timeout */
    Py_ssize_t max_queued;    /* negative for no limit */
    int core_count;
    unsigned fork_generation; /* jobs and workers with a lower value belong to a parent process */
    atomic_bool abandoned;    /* the interpreter is exiting */

    rl_mutex mutex;
    rl_job *first_job, *last_job;
    _Atomic Py_ssize_t queued_count; /* spinning workers read this without the mutex */
    unsigned wait_count_at_submit;   /* rl_completions_get_wait_count() at the latest submit */
    rl_worker *sleeping_workers;     /* a stack, so that the longest-idle workers can time out */
    int max_workers, worker_count, busy_count, sleeping_count;
    /* Starting workers are not running yet, but count in `worker_count` and `searching_count`. */
    int starting_count;
    int searching_count; /* workers that are awake and will check the queue soon */
    bool spinning, closed;
    uint64_t completed_count, queued_time_ns, running_time_ns;
};

#define rl_pool_lock(pool) rl_mutex_spin_then_lock(&(pool)->mutex)
#define rl_pool_unlock(pool) rl_mutex_unlock(&(pool)->mutex)

/* These functions are in queue.c, and need the pool's mutex. */
void rl_pool_unlink_job(rl_pool *pool, rl_job *job);
void rl_pool_mark_awake(rl_pool *pool, rl_worker *worker);
void rl_pool_wake_one_if_needed(rl_pool *pool);
void rl_pool_wake_all(rl_pool *pool);

typedef enum { RL_DRAIN_CANCEL, RL_DRAIN_CANCEL_IF_NO_WORKERS, RL_DRAIN_REJECT } rl_drain_mode;

/* These functions are in queue.c, and need the GIL. An int result is 0, or -1 with an exception
 * set. */
int rl_pool_submit(rl_pool *pool, rl_job *job, bool reject_if_full);
void rl_pool_raise_rejection(rl_pool *pool, bool closed);
bool rl_pool_dequeue(rl_pool *pool, rl_job *job);
int rl_pool_add_workers(rl_pool *pool);
void rl_pool_drain_queue(rl_pool *pool, rl_drain_mode mode);

/* worker.c. Calls `initializer` unless it is NULL, and then runs jobs on the calling thread until
 * the pool closes or shrinks, or the idle timeout expires. If `may_wait` is false, this function
 * returns as soon as the queue is empty. */
void rl_pool_run_worker(rl_pool *pool, PyObject *name, bool may_wait, PyObject *initializer);

/* These functions are in job.c, and need the GIL. */
int rl_job_bind_loop(rl_job *job, PyObject *loop);
PyObject *rl_job_submit(rl_job *job, bool reject_if_full);
void rl_job_complete(rl_job *job);
int rl_job_exec(PyObject *module, rl_state *state);

/* These functions are in call.c, and implement methods of Pool. */
PyObject *rl_pool_call(rl_pool *pool, PyObject *const *args, Py_ssize_t nargs);
PyObject *rl_pool_call_for_loop(rl_pool *pool, PyObject *const *args, Py_ssize_t nargs);
PyObject *rl_pool_call_for_future(rl_pool *pool, PyObject *const *args, Py_ssize_t nargs);

/* pool.c. Adds the pool's types and functions to `module`. */
int rl_pool_exec(PyObject *module);
