/* job.c: the Job type, which starts a job, cancels it, and delivers its result to its future. */
#include "pool/pool.h"

#include "trace/recorder.h"

#define NAMES(job) (job)->pool->state->names

void *
rl_job_new(rl_state *state, PyObject *pool, const rl_job_kind *kind)
{
    if (!PyObject_TypeCheck(pool, state->types.pool)) {
        return PyErr_Format(PyExc_TypeError, "pool must be a Pool, not %T", pool);
    }
    Py_ssize_t extra_size = (Py_ssize_t)(kind->size - sizeof(rl_job));
    rl_job *job = PyObject_GC_NewVar(rl_job, state->types.job, extra_size);
    if (job != NULL) {
        memset((char *)job + sizeof(PyVarObject), 0, kind->size - sizeof(PyVarObject));
        job->kind = kind;
        job->pool = (rl_pool *)Py_NewRef(pool);
    }
    return job;
}

bool
rl_job_should_stop(rl_job *job)
{
    if (job->cancelled || job->pool->abandoned || (job->loop != NULL && job->loop->closed)) {
        job->stopped = true;
    }
    return job->stopped;
}

/* Traces record a job on delivery, so this counts a finished job whose loop closed before that. */
static void
count_if_undelivered(rl_job *job)
{
    if (job->phase == RL_JOB_FINISHED && job->worker_name != NULL) {
        rl_trace_record(job->pool->state, RL_TRACE_JOB, NULL, NULL, 0, 0, job->finished_ns);
    }
}

/* Clears `job` and returns its reference to its future. Only the job's sole owner may call this,
 * and only when no worker is using the job. */
static PyObject *
detach_future(rl_job *job)
{
    PyObject *callable, *future;
    Py_BEGIN_CRITICAL_SECTION(job);
    callable = job->callable;
    future = job->future;
    job->callable = job->future = NULL;
    Py_END_CRITICAL_SECTION();
    count_if_undelivered(job);
    job->phase = RL_JOB_DONE;
    job->kind->clear(job);
    Py_XDECREF(callable);
    return future;
}

/* Releases the reference that rl_job_submit() stole. */
static void
release_job(rl_job *job)
{
    if (job->loop != NULL) {
        rl_completion_unregister(job->loop, &job->completion);
    }
    else {
        Py_DECREF(job);
    }
}

int
rl_job_bind_loop(rl_job *job, PyObject *loop)
{
    job->loop = rl_loop_cast(job->pool->state, loop);
    Py_INCREF(loop);
    if (job->loop == NULL) {
        job->foreign_loop = loop;
        return 0;
    }
    return rl_loop_check_open(job->loop);
}

/* Queues `job` and returns its future. Steals the reference to `job`. */
PyObject *
rl_job_submit(rl_job *job, bool reject_if_full)
{
    PyObject *future = Py_NewRef(job->future);
    PyObject_GC_Track(job);
    if (job->loop != NULL) {
        rl_completion_register(job->loop, &job->completion, (PyObject *)job);
    }
    else {
        Py_INCREF(job);
    }
    if (rl_pool_submit(job->pool, job, reject_if_full) < 0) {
        PyObject *error = PyErr_GetRaisedException();
        bool never_started = job->phase == RL_JOB_NEW;
        if (!never_started) {
            never_started = rl_pool_dequeue(job->pool, job);
        }
        if (never_started) {
            Py_XDECREF(detach_future(job));
            release_job(job);
        }
        /* Other queued jobs may depend on the worker that failed to start. */
        rl_pool_drain_queue(job->pool, RL_DRAIN_CANCEL_IF_NO_WORKERS);
        /* If another worker has taken the job, the failure to start a thread does not matter. */
        if (never_started || !PyErr_GivenExceptionMatches(error, PyExc_Exception)) {
            Py_CLEAR(future);
            PyErr_SetRaisedException(error);
        }
        else {
            Py_DECREF(error);
        }
    }
    Py_DECREF(job);
    return future;
}

/* Returns a future of the running loop whose cancel() method cancels `job`. */
static PyObject *
create_job_future(rl_job *job)
{
    PyObject *future = rl_call_hook(job->pool->state, _create_job_future, job->pool);
    if (future != NULL && PyObject_SetAttr(future, NAMES(job).job, (PyObject *)job) < 0) {
        Py_CLEAR(future);
    }
    return future;
}

PyObject *
rl_job_start(rl_job *job)
{
    PyObject *future = create_job_future(job);
    PyObject *loop = future == NULL ? NULL : rl_call_method(NAMES(job).get_loop, future);
    int status = loop == NULL ? -1 : rl_job_bind_loop(job, loop);
    Py_XDECREF(loop);
    if (status < 0) {
        Py_XDECREF(future);
        Py_DECREF(job);
        return NULL;
    }
    job->future = future;
    return rl_job_submit(job, false);
}

static PyObject *
job_get_name(rl_job *job, void *Py_UNUSED(closure))
{
    if (job->kind->name != NULL) {
        return PyUnicode_FromString(job->kind->name);
    }
    PyObject *callable;
    Py_BEGIN_CRITICAL_SECTION(job);
    callable = Py_NewRef(job->callable != NULL ? job->callable : Py_None);
    Py_END_CRITICAL_SECTION();
    PyObject *name = rl_call_hook(job->pool->state, _get_job_name, job->pool, callable);
    Py_DECREF(callable);
    return name;
}

static void
record_trace_event(rl_job *job)
{
    PyObject *name = job_get_name(job, NULL);
    if (name == NULL) {
        PyErr_WriteUnraisable((PyObject *)job);
    }
    rl_trace_record(job->pool->state, RL_TRACE_JOB, name, job->worker_name, job->queued_ns,
                    job->started_ns, job->finished_ns);
    Py_XDECREF(name);
}

static int
resolve_concurrent_future(rl_job *job, PyObject *future, PyObject *result, PyObject *error)
{
    rl_state *state = job->pool->state;
    if (job->rejected) {
        int running =
            rl_result_to_bool(rl_call_method(NAMES(job).set_running_or_notify_cancel, future));
        if (running <= 0) {
            return running;
        }
    }
    if (!job->stopped) {
        PyObject *setter = result != NULL ? state->names.set_result : state->names.set_exception;
        return rl_result_discard(rl_call_method(setter, future, result != NULL ? result : error));
    }
    if (job->worker_name != NULL) {
        return 0; /* The worker found the future cancelled, and notified its waiters. */
    }
    if (rl_result_discard(rl_call_method(state->names.cancel, future)) < 0) {
        return -1;
    }
    return rl_result_discard(rl_call_method(NAMES(job).set_running_or_notify_cancel, future));
}

static int
resolve_asyncio_future(rl_job *job, PyObject *future, PyObject *result, PyObject *error)
{
    rl_state *state = job->pool->state;
    int done = rl_result_to_bool(rl_call_method(state->names.done, future));
    if (done != 0) {
        return done < 0 ? -1 : 0;
    }
    if (job->is_done_callback && rl_result_discard(rl_call_method(NAMES(job).remove_done_callback,
                                                                  future, (PyObject *)job)) < 0) {
        return -1;
    }
    if (job->stopped) {
        return rl_result_discard(rl_call_method(state->names.cancel, future));
    }
    if (result == NULL) {
        return rl_result_discard(rl_call_hook(state, _fail_future, job->pool, future, error));
    }
    return rl_result_discard(rl_call_method(state->names.set_result, future, result));
}

static bool
has_loop(const rl_job *job)
{
    return job->loop != NULL || job->foreign_loop != NULL;
}

/* Resolves the job's future. Runs on the thread of the job's loop, if the job has a loop. */
static int
deliver_result(rl_job *job)
{
    rl_job_phase expected = RL_JOB_FINISHED;
    if (!atomic_compare_exchange_strong(&job->phase, &expected, RL_JOB_DONE)) {
        return 0;
    }
    if (job->worker_name != NULL && rl_trace_is_active(job->pool->state)) {
        record_trace_event(job);
    }
    PyObject *result = NULL;
    if (job->rejected) {
        rl_pool_raise_rejection(job->pool, true);
    }
    else if (!job->stopped) {
        result = job->kind->result(job);
    }
    PyObject *error = PyErr_GetRaisedException();
    PyObject *future = detach_future(job);
    int status = has_loop(job) ? resolve_asyncio_future(job, future, result, error)
                               : resolve_concurrent_future(job, future, result, error);
    Py_XDECREF(result);
    Py_XDECREF(error);
    Py_DECREF(future);
    return status;
}

static int
send_to_foreign_loop(rl_job *job)
{
    PyObject *loop = job->foreign_loop;
    if (rl_result_discard(rl_call_method(NAMES(job).call_soon_threadsafe, loop, (PyObject *)job)) ==
        0) {
        return 0;
    }
    PyObject *error = PyErr_GetRaisedException();
    int closed = rl_result_to_bool(rl_call_method(NAMES(job).is_closed, loop));
    if (closed == 0) {
        PyErr_SetRaisedException(error);
        return -1;
    }
    Py_DECREF(error);
    if (closed > 0) {
        Py_XDECREF(detach_future(job));
    }
    return closed > 0 ? 0 : -1;
}

/* Any thread. Delivers and releases a finished job that is in no completion queue. If `job->loop`
 * is set, that loop has closed, and the result is discarded. */
void
rl_job_complete(rl_job *job)
{
    if (job->loop != NULL) {
        Py_XDECREF(detach_future(job));
    }
    else {
        int status = job->foreign_loop != NULL ? send_to_foreign_loop(job) : deliver_result(job);
        if (status < 0) {
            PyErr_WriteUnraisable((PyObject *)job);
        }
    }
    release_job(job);
}

static PyObject *
job_cancel(rl_job *job, PyObject *Py_UNUSED(ignored))
{
    job->cancelled = true;
    if (!rl_pool_dequeue(job->pool, job)) {
        Py_RETURN_FALSE;
    }
    PyObject *future = detach_future(job);
    int status = 0;
    if (!has_loop(job)) {
        status = rl_result_discard(rl_call_method(NAMES(job).set_running_or_notify_cancel, future));
    }
    Py_XDECREF(future);
    release_job(job);
    return status < 0 ? NULL : Py_NewRef(Py_True);
}

/* A loop calls job() to deliver the result. The future calls job(future) as a done callback. */
static PyObject *
job_call(rl_job *job, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    if (PyTuple_GET_SIZE(args) == 0) {
        return rl_status_to_none(deliver_result(job));
    }
    if (job->phase != RL_JOB_QUEUED) {
        Py_RETURN_NONE;
    }
    int cancelled =
        rl_result_to_bool(rl_call_method(NAMES(job).cancelled, PyTuple_GET_ITEM(args, 0)));
    return cancelled > 0 ? job_cancel(job, NULL) : rl_status_to_none(cancelled);
}

static PyStructSequence_Field status_fields[] = {
    {"phase", "The value of rl_job_phase."},
    {"queued_at", "When the job was queued, in seconds on the monotonic clock."},
    {"pool", "The pool that the job was submitted to."},
    {"future", "The job's future, or None once the job has been delivered or dequeued."},
    {NULL, NULL},
};

static PyStructSequence_Desc status_description = {
    .name = "reactorloop._core.JobStatus",
    .fields = status_fields,
    .n_in_sequence = 4,
};

static PyObject *
job_get_status(rl_job *job, PyObject *Py_UNUSED(ignored))
{
    PyObject *future;
    Py_BEGIN_CRITICAL_SECTION(job);
    future = Py_NewRef(job->future != NULL ? job->future : Py_None);
    Py_END_CRITICAL_SECTION();
    rl_job_phase phase = job->phase;
    uint64_t queued_ns = phase == RL_JOB_NEW ? rl_clock_now() : job->queued_ns;
    return PyObject_CallFunction((PyObject *)job->pool->state->types.job_status, "((idON))", phase,
                                 (double)queued_ns / 1e9, job->pool, future);
}

static PyObject *
job_repr(rl_job *job)
{
    PyObject *name = job_get_name(job, NULL);
    PyObject *repr = name == NULL ? NULL : PyUnicode_FromFormat("<Job %S>", name);
    Py_XDECREF(name);
    return repr;
}

static int
job_traverse(rl_job *job, visitproc visit, void *arg)
{
    Py_VISIT(Py_TYPE(job));
    Py_VISIT(job->pool);
    Py_VISIT(job->future);
    Py_VISIT(job->loop);
    Py_VISIT(job->foreign_loop);
    Py_VISIT(job->callable);
    return job->kind->traverse != NULL ? job->kind->traverse(job, visit, arg) : 0;
}

static int
job_clear(rl_job *job)
{
    Py_XDECREF(detach_future(job));
    return 0;
}

static void
job_dealloc(rl_job *job)
{
    PyTypeObject *type = Py_TYPE(job);
    PyObject_GC_UnTrack(job);
    count_if_undelivered(job);
    job->kind->clear(job);
    Py_XDECREF(job->callable);
    Py_XDECREF(job->future);
    Py_XDECREF(job->loop);
    Py_XDECREF(job->foreign_loop);
    Py_DECREF(job->pool);
    type->tp_free(job);
    Py_DECREF(type);
}

static PyMethodDef job_methods[] = {
    {"cancel", RL_METHOD(job_cancel), METH_NOARGS,
     "Dequeue the job and return True. If it has started, ask it to stop and return False."},
    {"get_status", RL_METHOD(job_get_status), METH_NOARGS,
     "Return a JobStatus. This method is thread-safe."},
    {NULL, NULL, 0, NULL},
};

static PyGetSetDef job_getset[] = {
    {"name", (getter)job_get_name, NULL, "The name of the job's function or operation.", NULL},
    {NULL, NULL, NULL, NULL, NULL},
};

static PyType_Slot job_slots[] = {
    {Py_tp_call, job_call},       {Py_tp_repr, job_repr},
    {Py_tp_methods, job_methods}, {Py_tp_getset, job_getset},
    {Py_tp_clear, job_clear},     {Py_tp_traverse, job_traverse},
    {Py_tp_dealloc, job_dealloc}, {0, NULL},
};

static PyType_Spec job_spec = {
    .name = "reactorloop._core.Job",
    .basicsize = sizeof(rl_job),
    .itemsize = 1,
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_IMMUTABLETYPE |
             Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .slots = job_slots,
};

int
rl_job_exec(PyObject *module, rl_state *state)
{
    state->types.job_status = PyStructSequence_NewType(&status_description);
    if (state->types.job_status == NULL || PyModule_AddType(module, state->types.job_status) < 0) {
        return -1;
    }
    return rl_add_type(module, &job_spec, NULL, &state->types.job);
}
