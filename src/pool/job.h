/* job.h: one unit of work for a pool, and how its result reaches a future.
 *
 * Each kind of job is a struct that begins with rl_job. Starting a job steals one reference, which
 * keeps the job and everything it points to alive until the job is delivered or dequeued. In
 * between, only the job's worker accesses the fields of its kind.
 *
 *            submit          a worker takes it       run() returns         delivered
 *     NEW ----------> QUEUED ------------------> TAKEN ---------> FINISHED ----------> DONE
 *      |                |                         ^  |                                  ^
 *      |                +-------------------------+  +----------------------------------+
 *      |                   dequeued by cancel()            its future is released       |
 *      +--------------------------------------------------------------------------------+
 *                                    rejected by the pool
 *
 * The pool's mutex guards the QUEUED phase. A job that is cancelled after that phase still
 * finishes, with `stopped` set if it returned early. A job is delivered on its loop's thread, or by
 * its worker if it has no loop. */
#pragma once

#include "loop/loop.h"

typedef struct rl_job rl_job;
typedef struct rl_pool rl_pool;
typedef struct rl_worker rl_worker;

typedef struct {
    const char *name; /* NULL if the job is named after its callable */
    size_t size;
    bool needs_gil;
    /* Runs on a worker. Returns the job that the caller must finish: `job`, unless this function
     * took more jobs from the queue and finished `job` early. */
    rl_job *(*run)(rl_job *job, rl_worker *worker);
    /* Needs the GIL. Returns the job's result, or NULL with the job's exception set. */
    PyObject *(*result)(rl_job *job);
    /* Needs the GIL. Releases the job's references and buffers, and is idempotent. */
    void (*clear)(rl_job *job);
    int (*traverse)(rl_job *job, visitproc visit, void *arg); /* may be NULL */
} rl_job_kind;

typedef enum { RL_JOB_NEW, RL_JOB_QUEUED, RL_JOB_TAKEN, RL_JOB_FINISHED, RL_JOB_DONE } rl_job_phase;

struct rl_job {
    PyVarObject header;
    const rl_job_kind *kind;
    rl_pool *pool;
    PyObject *future;
    /* At most one loop is set. If both are NULL, `future` is a concurrent.futures.Future. */
    rl_loop *loop;
    PyObject *foreign_loop;
    PyObject *callable;    /* NULL for a native job; cleared in a critical section on the job */
    PyObject *worker_name; /* a borrowed reference into the pool's `worker_names` */
    rl_completion completion;
    rl_job *prev, *next; /* guarded by the pool's mutex */
    uint64_t queued_ns, started_ns, finished_ns;
    unsigned fork_generation;
    _Atomic rl_job_phase phase;
    atomic_bool cancelled;
    bool stopped;          /* the job has no result, so its future is cancelled */
    bool rejected;         /* the job never ran, and fails with the pool's rejection error */
    bool is_done_callback; /* the job is one of its future's done callbacks */
};

/* Returns a job with zeroed fields, or NULL with an exception set, as when `pool` is not a pool. */
void *rl_job_new(rl_state *state, PyObject *pool, const rl_job_kind *kind);

/* Queues `job` for the running loop and returns its future. Steals the reference to `job`. */
PyObject *rl_job_start(rl_job *job);

/* Worker thread. Returns true, and sets `job->stopped`, if the job was cancelled, its loop has
 * closed or the interpreter is exiting. The job must then return early. */
bool rl_job_should_stop(rl_job *job);

/* Returns whether a worker can run `candidate` with its current jobs. The pool's mutex is held. */
typedef bool rl_job_predicate(const rl_job *candidate, const void *argument);

/* Worker thread. Dequeues and returns a job that satisfies `predicate`. Returns NULL if there is no
 * such job, or if an idle worker could run it. Only the first job is tested unless `may_reorder`.
 */
rl_job *rl_worker_take_job(rl_worker *worker, rl_job_predicate *predicate, const void *argument,
                           bool may_reorder);

/* Worker thread. Moves up to `max_count` consecutive jobs that satisfy `predicate` from the front
 * of the queue to `jobs`, and returns their count. Moves none if there are under `min_count`. */
int rl_worker_take_batch(rl_worker *worker, rl_job_predicate *predicate, const void *argument,
                         rl_job **jobs, int min_count, int max_count);

/* Worker thread. Completes `job_count` jobs while the worker continues with its other jobs. */
void rl_worker_finish_early(rl_worker *worker, rl_job **jobs, int job_count);

/* Worker thread, between the steps of a long computation. Yields the CPU to a thread that is
 * waiting for this core, such as a loop with a request to answer. */
void rl_worker_yield_cpu(rl_worker *worker);

/* Worker thread. These acquire and release the GIL, and do nothing if that is already done. */
void rl_worker_attach(rl_worker *worker);
void rl_worker_detach(rl_worker *worker);
