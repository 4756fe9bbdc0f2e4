/* pool.c: the Pool type. reactorloop/_pool/pool.py subclasses it and supplies the threads. */
#include "pool/pool.h"

static int
check_worker_count(long max_workers)
{
    if (max_workers < 1 || max_workers > INT_MAX) {
        if (!PyErr_Occurred()) {
            PyErr_Format(PyExc_ValueError, "max_workers must be between 1 and %d, got %ld", INT_MAX,
                         max_workers);
        }
        return -1;
    }
    return 0;
}

/* Implements Pool(max_workers, max_queued, core_count, idle_timeout_seconds). */
static PyObject *
pool_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    int max_workers, core_count, idle_timeout_seconds;
    Py_ssize_t max_queued;
    rl_state *state = rl_state_find(type);
    if (state == NULL ||
        !PyArg_ParseTuple(args, "inii", &max_workers, &max_queued, &core_count,
                          &idle_timeout_seconds) ||
        check_worker_count(max_workers) < 0) {
        return NULL;
    }
    rl_pool *pool = (rl_pool *)type->tp_alloc(type, 0);
    if (pool == NULL) {
        return NULL;
    }
    int status = rl_mutex_init(&pool->mutex);
    if (status < 0) {
        Py_DECREF(pool);
        return rl_status_to_none(rl_raise_errno(-status));
    }
    pool->state = state;
    pool->module = Py_XNewRef(PyType_GetModule(state->types.pool));
    pool->max_workers = max_workers;
    pool->max_queued = max_queued;
    pool->core_count = core_count;
    pool->idle_timeout_seconds = idle_timeout_seconds;
    pool->worker_names = pool->module == NULL ? NULL : PyDict_New();
    if (pool->worker_names == NULL) {
        Py_CLEAR(pool);
    }
    return (PyObject *)pool;
}

static PyObject *
pool_run_worker(rl_pool *pool, PyObject *args)
{
    PyObject *name, *initializer;
    int may_wait;
    if (!PyArg_ParseTuple(args, "UpO", &name, &may_wait, &initializer)) {
        return NULL;
    }
    PyObject *stored_name = PyDict_SetDefault(pool->worker_names, name, name);
    if (stored_name == NULL) {
        return NULL;
    }
    rl_pool_run_worker(pool, stored_name, may_wait, initializer == Py_None ? NULL : initializer);
    Py_RETURN_NONE;
}

static PyObject *
pool_resize(rl_pool *pool, PyObject *max_workers_object)
{
    long max_workers = PyLong_AsLong(max_workers_object);
    if (check_worker_count(max_workers) < 0) {
        return NULL;
    }
    rl_pool_lock(pool);
    pool->max_workers = (int)max_workers;
    if (pool->worker_count > max_workers) {
        rl_pool_wake_all(pool);
    }
    rl_pool_unlock(pool);
    return rl_status_to_none(rl_pool_add_workers(pool));
}

static PyObject *
pool_close(rl_pool *pool, PyObject *Py_UNUSED(ignored))
{
    rl_pool_lock(pool);
    pool->closed = true;
    rl_pool_wake_all(pool);
    rl_pool_unlock(pool);
    Py_RETURN_NONE;
}

static PyObject *
pool_abandon(rl_pool *pool, PyObject *Py_UNUSED(ignored))
{
    pool->abandoned = true;
    return pool_close(pool, NULL);
}

static PyObject *
pool_cancel_queued(rl_pool *pool, PyObject *Py_UNUSED(ignored))
{
    rl_pool_drain_queue(pool, RL_DRAIN_CANCEL);
    Py_RETURN_NONE;
}

static PyObject *
pool_reject_queued(rl_pool *pool, PyObject *Py_UNUSED(ignored))
{
    rl_pool_drain_queue(pool, RL_DRAIN_REJECT);
    Py_RETURN_NONE;
}

static PyStructSequence_Field counts_fields[] = {
    {"max_workers", "The limit on the number of workers."},
    {"workers", "The number of workers, including those that are starting."},
    {"busy", "The number of workers that are running a job."},
    {"queued", "The number of jobs that have not started."},
    {"completed", "The number of jobs that ended with a result or an exception."},
    {"queued_time", "Seconds spent in the queue, summed over jobs."},
    {"running_time", "Seconds spent running, summed over jobs."},
    {NULL, NULL},
};

static PyStructSequence_Desc counts_description = {
    .name = "reactorloop._core.PoolCounts",
    .fields = counts_fields,
    .n_in_sequence = 7,
};

static PyObject *
pool_get_counts(rl_pool *pool, PyObject *Py_UNUSED(ignored))
{
    rl_pool_lock(pool);
    int max_workers = pool->max_workers, worker_count = pool->worker_count,
        busy_count = pool->busy_count;
    Py_ssize_t queued_count = pool->queued_count;
    unsigned long long completed_count = pool->completed_count;
    double queued_seconds = (double)pool->queued_time_ns / 1e9;
    double running_seconds = (double)pool->running_time_ns / 1e9;
    rl_pool_unlock(pool);
    return PyObject_CallFunction((PyObject *)pool->state->types.pool_counts, "((iiinKdd))",
                                 max_workers, worker_count, busy_count, queued_count,
                                 completed_count, queued_seconds, running_seconds);
}

static PyObject *
pool_is_closed(rl_pool *pool, PyObject *Py_UNUSED(ignored))
{
    rl_pool_lock(pool);
    bool closed = pool->closed;
    rl_pool_unlock(pool);
    return PyBool_FromLong(closed);
}

static PyObject *
pool_has_starting_worker(rl_pool *pool, PyObject *Py_UNUSED(ignored))
{
    rl_pool_lock(pool);
    bool has_starting_worker = pool->starting_count > 0;
    rl_pool_unlock(pool);
    return PyBool_FromLong(has_starting_worker);
}

static PyObject *
pool_reset_after_fork(rl_pool *pool, PyObject *Py_UNUSED(ignored))
{
    /* Another thread of the parent may have been modifying the queue, so it is not traversed. */
    int status = rl_mutex_init(&pool->mutex);
    pool->fork_generation++;
    pool->first_job = pool->last_job = NULL;
    pool->sleeping_workers = NULL;
    pool->queued_count = 0;
    pool->worker_count = pool->busy_count = pool->sleeping_count = pool->starting_count =
        pool->searching_count = 0;
    pool->spinning = false;
    return rl_status_to_none(status < 0 ? rl_raise_errno(-status) : 0);
}

static int
pool_traverse(rl_pool *pool, visitproc visit, void *arg)
{
    Py_VISIT(Py_TYPE(pool));
    Py_VISIT(pool->module);
    return 0;
}

static void
pool_dealloc(rl_pool *pool)
{
    PyTypeObject *type = Py_TYPE(pool);
    PyObject_GC_UnTrack(pool);
    if (pool->state != NULL) {
        rl_mutex_destroy(&pool->mutex);
    }
    Py_XDECREF(pool->worker_names);
    Py_XDECREF(pool->module);
    type->tp_free(pool);
    Py_DECREF(type);
}

static PyMethodDef pool_methods[] = {
    {"call", RL_METHOD(rl_pool_call), METH_FASTCALL,
     "Queue a call in a copy of the current context, and return a future of the running loop."},
    {"call_for_loop", RL_METHOD(rl_pool_call_for_loop), METH_FASTCALL,
     "Queue a call, and return a future from loop.create_future()."},
    {"call_for_future", RL_METHOD(rl_pool_call_for_future), METH_FASTCALL,
     "Queue a call that resolves the given concurrent.futures.Future."},
    {"run_worker", RL_METHOD(pool_run_worker), METH_VARARGS,
     "Run jobs on this thread, as the worker that _start_worker() was called to start."},
    {"resize", RL_METHOD(pool_resize), METH_O, "Set max_workers."},
    {"close", RL_METHOD(pool_close), METH_NOARGS,
     "Reject new jobs. Workers exit when the queue is empty."},
    {"abandon", RL_METHOD(pool_abandon), METH_NOARGS,
     "Close the pool, and stop its interruptible jobs."},
    {"cancel_queued", RL_METHOD(pool_cancel_queued), METH_NOARGS, "Cancel every queued job."},
    {"reject_queued", RL_METHOD(pool_reject_queued), METH_NOARGS,
     "Fail every queued job with the error that _raise_rejection() raises."},
    {"get_counts", RL_METHOD(pool_get_counts), METH_NOARGS, "Return a PoolCounts."},
    {"is_closed", RL_METHOD(pool_is_closed), METH_NOARGS,
     "Return whether the pool rejects new jobs."},
    {"has_starting_worker", RL_METHOD(pool_has_starting_worker), METH_NOARGS,
     "Return whether a worker has been reserved but is not running yet."},
    {"reset_after_fork", RL_METHOD(pool_reset_after_fork), METH_NOARGS,
     "Discard the parent's workers and jobs in a forked child."},
    {NULL, NULL, 0, NULL},
};

static PyType_Slot pool_slots[] = {
    {Py_tp_new, pool_new},
    {Py_tp_methods, pool_methods},
    {Py_tp_traverse, pool_traverse},
    {Py_tp_dealloc, pool_dealloc},
    {0, NULL},
};

static PyType_Spec pool_spec = {
    .name = "reactorloop._core.Pool",
    .basicsize = sizeof(rl_pool),
    .flags =
        Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_IMMUTABLETYPE,
    .slots = pool_slots,
};

static PyObject *
get_usable_core_count(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *root = "";
    return PyArg_ParseTuple(args, "|s", &root) ? PyLong_FromLong(rl_cores_count_usable(root))
                                               : NULL;
}

static PyMethodDef functions[] = {
    {"usable_cores", get_usable_core_count, METH_VARARGS,
     "Return the number of cores that affinity and cgroup quotas allow this process."},
    {NULL, NULL, 0, NULL},
};

int
rl_pool_exec(PyObject *module)
{
    rl_state *state = PyModule_GetState(module);
    if (rl_job_exec(module, state) < 0 || PyModule_AddFunctions(module, functions) < 0) {
        return -1;
    }
    state->types.pool_counts = PyStructSequence_NewType(&counts_description);
    if (state->types.pool_counts == NULL ||
        PyModule_AddType(module, state->types.pool_counts) < 0) {
        return -1;
    }
    return rl_add_type(module, &pool_spec, NULL, &state->types.pool);
}
