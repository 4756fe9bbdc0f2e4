/* call.c: jobs that call a Python callable. */
#include "pool/pool.h"

typedef struct {
    rl_job base;
    PyObject *args, *keywords, *context; /* `keywords` and `context` may be NULL */
    PyObject *result, *error;
} call_job;

/* Returns 1 if the call must run, 0 if its future was cancelled, or -1 with an exception set. */
static int
mark_future_running(rl_job *job)
{
    rl_state *state = job->pool->state;
    if (job->loop == NULL && job->foreign_loop == NULL) {
        return rl_result_to_bool(
            rl_call_method(state->names.set_running_or_notify_cancel, job->future));
    }
    /* A cancelled future runs its callbacks in the next iteration, too late to dequeue the job. */
    int cancelled = rl_result_to_bool(rl_call_method(state->names.cancelled, job->future));
    return cancelled < 0 ? -1 : !cancelled;
}

static PyObject *
call_in_context(call_job *job)
{
    if (job->context != NULL && PyContext_Enter(job->context) < 0) {
        return NULL;
    }
    PyObject *result = PyObject_Call(job->base.callable, job->args, job->keywords);
    if (job->context != NULL && PyContext_Exit(job->context) < 0) {
        Py_CLEAR(result);
    }
    return result;
}

static rl_job *
call_run(rl_job *base, rl_worker *Py_UNUSED(worker))
{
    call_job *job = (call_job *)base;
    int should_run = mark_future_running(base);
    base->stopped = should_run == 0;
    if (should_run > 0) {
        job->result = call_in_context(job);
    }
    job->error = PyErr_GetRaisedException();
    return base;
}

static PyObject *
call_get_result(rl_job *base)
{
    call_job *job = (call_job *)base;
    if (job->result == NULL) {
        PyErr_SetRaisedException(Py_NewRef(job->error));
    }
    return Py_XNewRef(job->result);
}

static void
call_clear(rl_job *base)
{
    call_job *job = (call_job *)base;
    Py_CLEAR(job->args);
    Py_CLEAR(job->keywords);
    Py_CLEAR(job->context);
    Py_CLEAR(job->result);
    Py_CLEAR(job->error);
}

static int
call_traverse(rl_job *base, visitproc visit, void *arg)
{
    call_job *job = (call_job *)base;
    Py_VISIT(job->args);
    Py_VISIT(job->keywords);
    Py_VISIT(job->context);
    Py_VISIT(job->result);
    Py_VISIT(job->error);
    return 0;
}

static const rl_job_kind call_kind = {
    .size = sizeof(call_job),
    .needs_gil = true,
    .run = call_run,
    .result = call_get_result,
    .clear = call_clear,
    .traverse = call_traverse,
};

static call_job *
call_new(rl_pool *pool, PyObject *callable, PyObject *args, PyObject *keywords)
{
    if (!PyTuple_Check(args) || (keywords != NULL && !PyDict_Check(keywords))) {
        PyErr_Format(PyExc_TypeError, "args must be a tuple and keywords a dict, got %T and %T",
                     args, keywords != NULL ? keywords : Py_None);
        return NULL;
    }
    call_job *job = rl_job_new(pool->state, (PyObject *)pool, &call_kind);
    if (job != NULL) {
        job->base.callable = Py_NewRef(callable);
        job->args = Py_NewRef(args);
        if (keywords != NULL && PyDict_GET_SIZE(keywords) > 0) {
            job->keywords = Py_NewRef(keywords);
        }
    }
    return job;
}

/* Submits a job whose future reports cancellation only through a done callback. If `job->future`
 * is NULL, an exception must be set. Steals the reference to `job`. */
static PyObject *
submit_with_done_callback(rl_job *job, bool reject_if_full)
{
    PyObject *add_done_callback = job->pool->state->names.add_done_callback;
    if (job->future == NULL ||
        rl_result_discard(rl_call_method(add_done_callback, job->future, (PyObject *)job)) < 0) {
        Py_DECREF(job);
        return NULL;
    }
    job->is_done_callback = true;
    return rl_job_submit(job, reject_if_full);
}

/* Implements Pool.call(callable, args, keywords). */
PyObject *
rl_pool_call(rl_pool *pool, PyObject *const *args, Py_ssize_t nargs)
{
    if (rl_check_argument_count(nargs, 3) < 0) {
        return NULL;
    }
    call_job *job = call_new(pool, args[0], args[1], args[2]);
    if (job == NULL) {
        return NULL;
    }
    job->context = PyContext_CopyCurrent();
    if (job->context == NULL) {
        Py_DECREF(job);
        return NULL;
    }
    return rl_job_start(&job->base);
}

/* Implements Pool.call_for_loop(loop, callable, args). */
PyObject *
rl_pool_call_for_loop(rl_pool *pool, PyObject *const *args, Py_ssize_t nargs)
{
    if (rl_check_argument_count(nargs, 3) < 0) {
        return NULL;
    }
    call_job *job = call_new(pool, args[1], args[2], NULL);
    if (job == NULL) {
        return NULL;
    }
    if (rl_job_bind_loop(&job->base, args[0]) == 0) {
        job->base.future = rl_call_method(pool->state->names.create_future, args[0]);
    }
    return submit_with_done_callback(&job->base, false);
}

/* Implements Pool.call_for_future(future, callable, args, keywords, reject_if_full). */
PyObject *
rl_pool_call_for_future(rl_pool *pool, PyObject *const *args, Py_ssize_t nargs)
{
    if (rl_check_argument_count(nargs, 5) < 0) {
        return NULL;
    }
    call_job *job = call_new(pool, args[1], args[2], args[3]);
    if (job == NULL) {
        return NULL;
    }
    job->base.future = Py_NewRef(args[0]);
    return submit_with_done_callback(&job->base, args[4] == Py_True);
}
