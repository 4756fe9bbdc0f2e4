/* worker.c: the main loop of a worker thread.
 *
 * A worker is searching, busy or sleeping. It acquires the GIL before it dequeues a Python job, and
 * keeps the GIL across consecutive Python jobs. It never spins or sleeps with the GIL. */
#include "pool/pool.h"

/* The number of queued jobs that rl_worker_take_job() tests when it may reorder them. */
#define MAX_SCANNED_JOBS 64
/* After yielding the CPU, a worker runs for this multiple of the time that the yield took. */
#define RUN_TO_YIELD_RATIO 4
/* A callable written in C never releases the GIL, so the worker releases it at this interval. */
#define GIL_SLICE_NS 1000000

void
rl_worker_attach(rl_worker *worker)
{
    if (worker->saved_thread_state != NULL) {
        PyEval_RestoreThread(worker->saved_thread_state);
        worker->saved_thread_state = NULL;
        /* On free-threaded builds, an object that another thread releases is freed when the thread
         * that created it next runs Python code. A worker's jobs may never run any. */
        if (!RL_HAS_GIL && rl_result_discard(rl_call_hook(
                               worker->pool->state, _free_deferred_objects, worker->pool)) < 0) {
            PyErr_WriteUnraisable((PyObject *)worker->pool);
        }
    }
}

void
rl_worker_detach(rl_worker *worker)
{
    if (worker->saved_thread_state == NULL) {
        worker->saved_thread_state = PyEval_SaveThread();
    }
}

void
rl_worker_yield_cpu(rl_worker *worker)
{
    uint64_t yield_start_ns = rl_clock_now();
    if (yield_start_ns >= worker->next_yield_ns) {
        rl_thread_yield();
        /* Without this rate limit, a CPU-bound thread would get nearly all of the core. */
        uint64_t yield_end_ns = rl_clock_now();
        worker->next_yield_ns = yield_end_ns + RUN_TO_YIELD_RATIO * (yield_end_ns - yield_start_ns);
    }
}

/* Needs the mutex. Updates `searching_count`, and wakes a worker if the queue needs one. */
static void
set_searching(rl_worker *worker, bool is_searching)
{
    if (is_searching != worker->is_searching) {
        worker->pool->searching_count += is_searching ? 1 : -1;
    }
    worker->is_searching = is_searching;
    rl_pool_wake_one_if_needed(worker->pool);
}

/* Needs the mutex. Dequeues `job` for `worker`. */
static void
take_job(rl_worker *worker, rl_job *job, uint64_t now_ns)
{
    rl_pool_unlink_job(worker->pool, job);
    job->worker_name = worker->name;
    job->started_ns = now_ns;
    worker->pool->queued_time_ns += job->started_ns - job->queued_ns;
}

/* Needs the mutex. Adds `job` to the pool's totals. */
static void
mark_finished(rl_pool *pool, rl_job *job)
{
    if (!job->stopped) {
        pool->completed_count++;
    }
    pool->running_time_ns += job->finished_ns - job->started_ns;
    atomic_store_explicit(&job->phase, RL_JOB_FINISHED, memory_order_release);
}

rl_job *
rl_worker_take_job(rl_worker *worker, rl_job_predicate *predicate, const void *argument,
                   bool may_reorder)
{
    rl_pool *pool = worker->pool;
    if (pool->queued_count == 0) {
        return NULL;
    }
    rl_job *matching_job = NULL;
    rl_pool_lock(pool);
    if (pool->queued_count > pool->searching_count + pool->sleeping_count &&
        pool->worker_count <= pool->max_workers) {
        int scan_limit = may_reorder ? MAX_SCANNED_JOBS : 1;
        for (rl_job *job = pool->first_job; job != NULL && scan_limit > 0;
             job = job->next, scan_limit--) {
            if (predicate(job, argument)) {
                take_job(worker, job, rl_clock_now());
                matching_job = job;
                break;
            }
        }
    }
    rl_pool_unlock(pool);
    return matching_job;
}

int
rl_worker_take_batch(rl_worker *worker, rl_job_predicate *predicate, const void *argument,
                     rl_job **jobs, int min_count, int max_count)
{
    rl_pool *pool = worker->pool;
    if (pool->queued_count < min_count) {
        return 0;
    }
    int job_count = 0;
    rl_pool_lock(pool);
    for (rl_job *job = pool->first_job; job && job_count < max_count && predicate(job, argument);
         job = job->next) {
        jobs[job_count++] = job;
    }
    if (job_count < min_count) {
        job_count = 0;
    }
    uint64_t now_ns = rl_clock_now();
    for (int i = 0; i < job_count; i++) {
        take_job(worker, jobs[i], now_ns);
    }
    rl_pool_unlock(pool);
    return job_count;
}

/* Completes `job` on this thread, and returns with the GIL. The worker stops searching first,
 * because a callback or finalizer may submit another job and wait for it. */
static void
complete_with_gil(rl_worker *worker, rl_job *job)
{
    if (worker->is_searching) {
        rl_pool_lock(worker->pool);
        set_searching(worker, false);
        rl_pool_unlock(worker->pool);
    }
    rl_worker_attach(worker);
    rl_job_complete(job);
}

void
rl_worker_finish_early(rl_worker *worker, rl_job **jobs, int job_count)
{
    uint64_t now_ns = rl_clock_now();
    rl_pool_lock(worker->pool);
    for (int i = 0; i < job_count; i++) {
        jobs[i]->finished_ns = now_ns;
        mark_finished(worker->pool, jobs[i]);
    }
    rl_pool_unlock(worker->pool);
    for (int i = 0; i < job_count; i++) {
        if (jobs[i]->loop == NULL || !rl_completion_post(jobs[i]->loop, &jobs[i]->completion)) {
            complete_with_gil(worker, jobs[i]);
        }
    }
    rl_worker_detach(worker);
}

/* Completes the worker's last job. Returns true with the mutex held, or false in a forked child. */
static bool
finish_job(rl_worker *worker, rl_job *job)
{
    rl_pool *pool = worker->pool;
    if (worker->fork_generation != pool->fork_generation) {
        return false;
    }
    job->finished_ns = rl_clock_now();
    bool has_native_loop = job->loop != NULL;
    rl_pool_lock(pool);
    mark_finished(pool, job);
    pool->busy_count--;
    /* Start searching before the loop is notified, so that its next job wakes no other worker. */
    set_searching(worker, has_native_loop);
    bool keep_gil = pool->first_job != NULL && pool->first_job->kind->needs_gil;
    rl_pool_unlock(pool);

    if (has_native_loop) {
        if (!keep_gil) {
            rl_worker_detach(worker); /* The loop must find the GIL free when it wakes. */
        }
        if (rl_completion_post(job->loop, &job->completion)) {
            rl_pool_lock(pool);
            return true;
        }
    }
    complete_with_gil(worker, job);
    if (worker->fork_generation != pool->fork_generation) {
        return false;
    }
    rl_pool_lock(pool);
    set_searching(worker, true);
    return true;
}

/* Needs the mutex. Returns whether no worker is spinning and a core is free for this worker,
 * besides the submitting thread's core. */
static bool
may_spin(const rl_pool *pool)
{
    return !pool->spinning && pool->busy_count + 2 <= pool->core_count;
}

static bool
has_jobs(void *pool)
{
    return ((const rl_pool *)pool)->queued_count > 0;
}

static bool
has_loop_released_gil(void *previous_wait_count)
{
    return rl_completions_get_wait_count() != *(const unsigned *)previous_wait_count;
}

/* Spins until `is_done(argument)` or a timeout, if spinning is allowed. Needs the mutex, and
 * releases it while spinning. */
static void
spin_until(rl_worker *worker, bool (*is_done)(void *), void *argument)
{
    rl_pool *pool = worker->pool;
    if (worker->may_wait && may_spin(pool) && !is_done(argument) &&
        rl_spinner_try_begin(&worker->spinner)) {
        pool->spinning = true;
        rl_pool_unlock(pool);
        rl_spin_until(&worker->spinner, is_done, argument);
        rl_pool_lock(pool);
        pool->spinning = false;
    }
}

/* Needs the mutex. Returns false if the idle timeout expired and the queue is empty. */
static bool
sleep_until_woken(rl_worker *worker)
{
    rl_pool *pool = worker->pool;
    worker->next_sleeping = pool->sleeping_workers;
    worker->is_sleeping = true;
    pool->sleeping_workers = worker;
    pool->sleeping_count++;
    pool->searching_count--;
    uint64_t deadline_ns =
        pool->idle_timeout_seconds < 0
            ? RL_FOREVER
            : rl_clock_now() + (uint64_t)pool->idle_timeout_seconds * RL_SECOND_NS;
    while (worker->is_sleeping) {
        if (!rl_condition_wait(&worker->wakeup, &pool->mutex, deadline_ns) && worker->is_sleeping) {
            rl_pool_mark_awake(pool, worker);
            return pool->first_job != NULL;
        }
    }
    return true;
}

/* Needs the mutex. Returns the first queued job, or NULL if the worker must exit. On return the
 * worker holds the GIL if and only if that job needs it. */
static rl_job *
wait_for_job(rl_worker *worker, uint64_t *attached_at_ns)
{
    rl_pool *pool = worker->pool;
    bool has_spun = false;
    while (pool->worker_count <= pool->max_workers) {
        rl_job *job = pool->first_job;
        bool needs_gil = job != NULL && job->kind->needs_gil;
        if (worker->saved_thread_state == NULL && (!needs_gil || *attached_at_ns == 0)) {
            rl_pool_unlock(pool);
            rl_worker_detach(worker);
            rl_pool_lock(pool);
        }
        else if (worker->saved_thread_state != NULL && needs_gil) {
            /* Requesting the GIL while the loop holds it would put this thread to sleep. */
            if (RL_HAS_GIL && job->loop != NULL && pool->queued_count == 1) {
                spin_until(worker, has_loop_released_gil, &(unsigned){pool->wait_count_at_submit});
            }
            rl_pool_unlock(pool);
            rl_worker_attach(worker);
            *attached_at_ns = rl_clock_now();
            rl_pool_lock(pool);
        }
        else if (job != NULL) {
            return job;
        }
        else if (!pool->closed && !has_spun) {
            spin_until(worker, has_jobs, pool);
            has_spun = true;
        }
        else if (pool->closed || !worker->may_wait || !sleep_until_woken(worker)) {
            break;
        }
    }
    return NULL;
}

/* Needs the mutex, and returns with it released. */
static void
run_jobs(rl_worker *worker)
{
    rl_pool *pool = worker->pool;
    uint64_t attached_at_ns = rl_clock_now(); /* set to 0 when GIL_SLICE_NS has elapsed */
    for (;;) {
        rl_job *job = wait_for_job(worker, &attached_at_ns);
        if (job == NULL) {
            break;
        }
        take_job(worker, job, rl_clock_now());
        pool->busy_count++;
        set_searching(worker, false);
        rl_pool_unlock(pool);
        if (job->started_ns - attached_at_ns > GIL_SLICE_NS) {
            attached_at_ns = 0;
        }
        if (!finish_job(worker, job->kind->run(job, worker))) {
            return;
        }
    }
    pool->worker_count--;
    set_searching(worker, false);
    rl_pool_unlock(pool);
}

/* Needs the mutex. Returns true with the mutex held, or false in a forked child.
 * The worker is not searching meanwhile, so that no job waits for a slow `initializer`. */
static bool
run_initializer(rl_worker *worker, PyObject *initializer)
{
    rl_pool *pool = worker->pool;
    set_searching(worker, false);
    rl_pool_unlock(pool);
    if (rl_result_discard(PyObject_CallNoArgs(initializer)) < 0) {
        PyErr_WriteUnraisable(initializer);
    }
    if (worker->fork_generation != pool->fork_generation) {
        return false;
    }
    rl_pool_lock(pool);
    set_searching(worker, true);
    return true;
}

void
rl_pool_run_worker(rl_pool *pool, PyObject *name, bool may_wait, PyObject *initializer)
{
    rl_worker worker = {
        .pool = pool,
        .name = name,
        .fork_generation = pool->fork_generation,
        .is_searching = true,
    };
    /* A worker without a condition variable cannot sleep, but it can still empty the queue. */
    worker.may_wait = may_wait && rl_condition_init(&worker.wakeup) == 0;
    rl_pool_lock(pool);
    if (pool->starting_count == 0) {
        /* The pool treated this thread's start as failed, or another thread took its slot. */
        rl_pool_unlock(pool);
    }
    else {
        pool->starting_count--;
        if (initializer == NULL || run_initializer(&worker, initializer)) {
            run_jobs(&worker);
        }
        rl_worker_attach(&worker);
    }
    if (worker.may_wait) {
        rl_condition_destroy(&worker.wakeup);
    }
}
