/* queue.c: adding jobs to a pool's queue, and waking or starting workers to run them.
 *
 * One worker is woken at a time, and wakes the next if jobs remain. A burst of short jobs
 * therefore costs a few wake-ups, and long jobs still spread over every worker. */
#include "pool/pool.h"

static void
append_job(rl_pool *pool, rl_job *job)
{
    job->prev = pool->last_job;
    if (pool->last_job != NULL) {
        pool->last_job->next = job;
    }
    else {
        pool->first_job = job;
    }
    pool->last_job = job;
    job->fork_generation = pool->fork_generation;
    atomic_store_explicit(&job->phase, RL_JOB_QUEUED, memory_order_relaxed);
    atomic_store_explicit(&pool->queued_count, pool->queued_count + 1, memory_order_relaxed);
}

void
rl_pool_unlink_job(rl_pool *pool, rl_job *job)
{
    rl_job **forward_link = job->prev != NULL ? &job->prev->next : &pool->first_job;
    rl_job **backward_link = job->next != NULL ? &job->next->prev : &pool->last_job;
    *forward_link = job->next;
    *backward_link = job->prev;
    job->prev = job->next = NULL;
    atomic_store_explicit(&job->phase, RL_JOB_TAKEN, memory_order_relaxed);
    atomic_store_explicit(&pool->queued_count, pool->queued_count - 1, memory_order_relaxed);
}

void
rl_pool_mark_awake(rl_pool *pool, rl_worker *worker)
{
    rl_worker **link = &pool->sleeping_workers;
    while (*link != worker) {
        link = &(*link)->next_sleeping;
    }
    *link = worker->next_sleeping;
    worker->is_sleeping = false;
    pool->sleeping_count--;
    pool->searching_count++;
}

static void
wake_latest_worker(rl_pool *pool)
{
    rl_worker *worker = pool->sleeping_workers;
    rl_pool_mark_awake(pool, worker);
    rl_condition_signal(&worker->wakeup);
}

void
rl_pool_wake_one_if_needed(rl_pool *pool)
{
    if (pool->first_job != NULL && pool->searching_count == 0 && pool->sleeping_workers != NULL) {
        wake_latest_worker(pool);
    }
}

void
rl_pool_wake_all(rl_pool *pool)
{
    while (pool->sleeping_workers != NULL) {
        wake_latest_worker(pool);
    }
}

/* Needs the mutex. If the queue needs a new worker, adds that worker to the counts and returns
 * true. The caller must then start the worker. */
static bool
reserve_worker(rl_pool *pool)
{
    if (pool->queued_count <= pool->searching_count + pool->sleeping_count ||
        pool->worker_count >= pool->max_workers) {
        return false;
    }
    pool->worker_count++;
    pool->starting_count++;
    pool->searching_count++;
    return true;
}

static int
start_reserved_worker(rl_pool *pool)
{
    if (rl_result_discard(rl_call_hook(pool->state, _start_worker, pool)) == 0) {
        return 0;
    }
    rl_pool_lock(pool);
    /* If Thread.start() was interrupted, the thread may be running and have decremented
     * `starting_count`. */
    if (pool->starting_count > 0) {
        pool->worker_count--;
        pool->starting_count--;
        pool->searching_count--;
        rl_pool_wake_one_if_needed(pool);
    }
    rl_pool_unlock(pool);
    return -1;
}

int
rl_pool_add_workers(rl_pool *pool)
{
    for (;;) {
        rl_pool_lock(pool);
        bool reserved = reserve_worker(pool);
        rl_pool_unlock(pool);
        if (!reserved) {
            return 0;
        }
        if (start_reserved_worker(pool) < 0) {
            return -1;
        }
    }
}

static bool
is_full(const rl_pool *pool)
{
    int free_worker_count = Py_MAX(pool->max_workers - pool->busy_count, 0);
    return pool->max_queued >= 0 && pool->queued_count - free_worker_count >= pool->max_queued;
}

void
rl_pool_raise_rejection(rl_pool *pool, bool closed)
{
    Py_XDECREF(rl_call_hook(pool->state, _raise_rejection, pool, closed ? Py_True : Py_False));
    if (!PyErr_Occurred()) {
        PyErr_Format(PyExc_RuntimeError, "%T rejected a job because it is %s", pool,
                     closed ? "closed" : "full");
    }
}

/* On failure `job` may still be queued, and the caller must dequeue it. */
int
rl_pool_submit(rl_pool *pool, rl_job *job, bool reject_if_full)
{
    job->queued_ns = rl_clock_now();
    rl_pool_lock(pool);
    bool closed = pool->closed;
    bool rejected = closed || (reject_if_full && is_full(pool));
    bool reserved = false;
    if (!rejected) {
        append_job(pool, job);
        pool->wait_count_at_submit = rl_completions_get_wait_count();
        rl_pool_wake_one_if_needed(pool);
        reserved = reserve_worker(pool);
    }
    rl_pool_unlock(pool);
    if (rejected) {
        rl_pool_raise_rejection(pool, closed);
        return -1;
    }
    return reserved ? start_reserved_worker(pool) : 0;
}

bool
rl_pool_dequeue(rl_pool *pool, rl_job *job)
{
    rl_pool_lock(pool);
    bool was_queued = job->phase == RL_JOB_QUEUED && job->fork_generation == pool->fork_generation;
    if (was_queued) {
        rl_pool_unlink_job(pool, job);
    }
    rl_pool_unlock(pool);
    return was_queued;
}

void
rl_pool_drain_queue(rl_pool *pool, rl_drain_mode mode)
{
    /* Unlink every job first, or workers would take jobs while done callbacks run. */
    rl_pool_lock(pool);
    if (mode == RL_DRAIN_CANCEL_IF_NO_WORKERS && pool->worker_count > 0) {
        rl_pool_unlock(pool);
        return;
    }
    rl_job *job = pool->first_job;
    for (rl_job *queued_job = job; queued_job != NULL; queued_job = queued_job->next) {
        queued_job->phase = RL_JOB_TAKEN;
    }
    pool->first_job = pool->last_job = NULL;
    pool->queued_count = 0;
    rl_pool_unlock(pool);

    while (job != NULL) {
        rl_job *next = job->next;
        job->rejected = mode == RL_DRAIN_REJECT;
        job->stopped = !job->rejected;
        job->phase = RL_JOB_FINISHED;
        if (job->loop == NULL || !rl_completion_post(job->loop, &job->completion)) {
            rl_job_complete(job);
        }
        job = next;
    }
}
