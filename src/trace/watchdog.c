#include "trace/watchdog.h"

#include "os/platform.h"
#include "python/calls.h"
#include "trace/stacks.h"

#define MIN_SAMPLE_PERIOD_NS RL_MILLISECOND_NS
#define MAX_THRESHOLD_SECONDS 1e9 /* A larger value would overflow a deadline. */
/* The sample period grows to the stall's duration divided by BACKOFF_DIVISOR. */
#define BACKOFF_DIVISOR 8

static int
create_mutex(rl_watchdog *self)
{
    int status = rl_mutex_init(&self->mutex);
    if (status < 0) {
        return rl_raise_errno(-status);
    }
    status = rl_condition_init(&self->threshold_changed);
    if (status < 0) {
        rl_mutex_destroy(&self->mutex);
        return rl_raise_errno(-status);
    }
    self->fork_count = rl_fork_get_count();
    return 0;
}

/* Needs the GIL. A forked child creates a new mutex, since a thread of the parent may hold
 * the inherited mutex. */
static int
lock_mutex(rl_watchdog *self)
{
    if (self->fork_count != rl_fork_get_count() && create_mutex(self) < 0) {
        return -1;
    }
    rl_mutex_lock(&self->mutex);
    return 0;
}

static PyObject *
watchdog_new(PyTypeObject *type, PyObject *Py_UNUSED(args), PyObject *Py_UNUSED(keywords))
{
    rl_watchdog *self = (rl_watchdog *)type->tp_alloc(type, 0);
    if (self != NULL) {
        self->gil = ((rl_state *)PyType_GetModuleState(type))->gil;
        self->fork_count = rl_fork_get_count() - 1; /* The first lock_mutex() creates the mutex. */
    }
    return (PyObject *)self;
}

static void
watchdog_dealloc(rl_watchdog *self)
{
    PyTypeObject *type = Py_TYPE(self);
    if (self->fork_count == rl_fork_get_count()) {
        rl_condition_destroy(&self->threshold_changed);
        rl_mutex_destroy(&self->mutex);
    }
    Py_XDECREF(self->context);
    Py_XDECREF(self->sample_tuple);
    type->tp_free(self);
    Py_DECREF(type);
}

/* Sets the threshold in seconds; 0 disables it. Returns the new generation, for wait(). */
static PyObject *
watchdog_set_threshold(rl_watchdog *self, PyObject *threshold)
{
    double threshold_seconds = PyFloat_AsDouble(threshold);
    if ((threshold_seconds == -1 && PyErr_Occurred()) || lock_mutex(self) < 0) {
        return NULL;
    }
    threshold_seconds = Py_MIN(threshold_seconds, MAX_THRESHOLD_SECONDS);
    self->threshold_ns = threshold_seconds > 0 ? (uint64_t)(threshold_seconds * 1e9) + 1 : 0;
    unsigned long generation = ++self->generation;
    uv_cond_broadcast(&self->threshold_changed);
    rl_mutex_unlock(&self->mutex);
    return PyLong_FromUnsignedLong(generation);
}

/* Called with the mutex and without the GIL. Waits until a sample is due, stores it and returns
 * true. Returns false once `generation` is out of date. */
static bool
wait_for_sample(rl_watchdog *self, unsigned long generation)
{
    uint64_t period_ns = Py_MAX(self->threshold_ns / 2, MIN_SAMPLE_PERIOD_NS);
    while (self->generation == generation) {
        uint64_t started_ns = self->activity_started_ns, now_ns = rl_clock_now(),
                 due_ns = RL_FOREVER;
        const rl_stall_sample *last_sample = &self->sample;
        if (started_ns != 0 && started_ns == last_sample->stall_started_ns) {
            due_ns = last_sample->sampled_ns +
                     Py_MAX(period_ns, (last_sample->sampled_ns - started_ns) / BACKOFF_DIVISOR);
        }
        else if (started_ns != 0) {
            due_ns = started_ns + period_ns;
        }
        if (now_ns >= due_ns) {
            self->sample = (rl_stall_sample){started_ns, now_ns, rl_gil_get_holder(self->gil)};
            return true;
        }
        rl_condition_wait(&self->threshold_changed, &self->mutex,
                          Py_MIN(due_ns, now_ns + period_ns));
    }
    return false;
}

/* Copies the context of the callback that began at `stall_started_ns`, if it is still running. The
 * callback may reset its variables before it returns, so a copy made afterwards would be wrong. */
static int
copy_stalled_context(rl_watchdog *self, uint64_t stall_started_ns)
{
    rl_lock(&self->handle_lock);
    bool needs_copy = self->activity_started_ns == stall_started_ns && !self->is_context_final;
    PyObject *handle = needs_copy ? Py_XNewRef(self->handle) : NULL;
    rl_unlock(&self->handle_lock);
    if (handle == NULL) {
        return 0;
    }
    PyObject *context = self->get_handle_context(handle);
    PyObject *copy = PyContext_CheckExact(context) ? PyContext_Copy(context) : NULL;
    int status = PyErr_Occurred() ? -1 : 0;
    rl_lock(&self->handle_lock);
    if (copy != NULL && self->activity_started_ns == stall_started_ns) {
        PyObject *previous = self->context;
        self->context = copy;
        self->is_context_final = rl_clock_now() - stall_started_ns >= self->threshold_ns;
        copy = previous;
    }
    rl_unlock(&self->handle_lock);
    Py_XDECREF(copy);
    Py_DECREF(context);
    Py_DECREF(handle);
    return status;
}

/* Returns (stall start, sample time, GIL holder's identifier or None, seconds spent waiting for
 * the GIL, stacks by thread, whether the stall is still in progress). */
static PyObject *
build_sample_tuple(rl_watchdog *self, const rl_stall_sample *sample)
{
    double gil_wait_seconds = (double)(rl_clock_now() - sample->sampled_ns) / 1e9;
    PyObject *stacks = rl_stacks_copy_threads();
    if (stacks == NULL) {
        return NULL;
    }
    bool is_ongoing = self->activity_started_ns == sample->stall_started_ns;
    PyObject *tuple = Py_BuildValue("KKNdNO", (unsigned long long)sample->stall_started_ns,
                                    (unsigned long long)sample->sampled_ns,
                                    rl_stacks_get_thread_id(sample->gil_holder), gil_wait_seconds,
                                    stacks, is_ongoing ? Py_True : Py_False);
    if (tuple != NULL && copy_stalled_context(self, sample->stall_started_ns) < 0) {
        Py_CLEAR(tuple);
    }
    return tuple;
}

/* Returns the latest sample as a tuple, or None before the first. The first thread that calls this
 * after a sample copies the stacks, and later callers get the same tuple. */
static PyObject *
watchdog_read_sample(rl_watchdog *self, PyObject *Py_UNUSED(unused))
{
    if (lock_mutex(self) < 0) {
        return NULL;
    }
    rl_stall_sample sample = self->sample;
    bool is_cached = sample.sampled_ns == self->sample_tuple_ns;
    PyObject *tuple = is_cached ? Py_XNewRef(self->sample_tuple) : NULL;
    rl_mutex_unlock(&self->mutex);
    if (is_cached) {
        return tuple != NULL ? tuple : Py_NewRef(Py_None);
    }
    tuple = build_sample_tuple(self, &sample);
    PyObject *previous = NULL;
    rl_mutex_lock(&self->mutex);
    if (tuple != NULL && sample.sampled_ns > self->sample_tuple_ns) {
        previous = self->sample_tuple;
        self->sample_tuple = Py_NewRef(tuple);
        self->sample_tuple_ns = sample.sampled_ns;
    }
    rl_mutex_unlock(&self->mutex);
    Py_XDECREF(previous);
    return tuple;
}

/* A pending call, which runs on the GIL's holder as its C call returns. By the time another thread
 * gets the GIL, the holder may be on a later line or have exited. Steals `watchdog`. */
static int
read_sample_on_gil_holder(void *watchdog)
{
    if (rl_result_discard(watchdog_read_sample(watchdog, NULL)) < 0) {
        PyErr_Clear(); /* The error is not the holder's, and the next reader retries. */
    }
    Py_DECREF(watchdog);
    return 0;
}

/* wait(generation): releases the GIL and returns the result of wait_for_sample(). */
static PyObject *
watchdog_wait(rl_watchdog *self, PyObject *generation_object)
{
    unsigned long generation = PyLong_AsUnsignedLong(generation_object);
    if (PyErr_Occurred() || lock_mutex(self) < 0) {
        return NULL;
    }
    PyInterpreterState *interpreter = PyInterpreterState_Get();
    bool has_sample, is_call_pending = false;
    Py_INCREF(self);
    Py_BEGIN_ALLOW_THREADS
    has_sample = wait_for_sample(self, generation);
    bool is_gil_held = has_sample && self->sample.gil_holder != NULL;
    rl_mutex_unlock(&self->mutex);
    if (is_gil_held) {
        rl_fork_lock(); /* A child forked now would inherit the pending calls' mutex locked. */
        is_call_pending = rl_gil_add_pending_call(interpreter, read_sample_on_gil_holder, self);
        rl_fork_unlock();
    }
    Py_END_ALLOW_THREADS
    if (!is_call_pending) {
        Py_DECREF(self);
    }
    return PyBool_FromLong(has_sample);
}

/* Returns the context that copy_stalled_context() saved for the current callback, or None. */
static PyObject *
watchdog_get_context(rl_watchdog *self, PyObject *Py_UNUSED(unused))
{
    rl_lock(&self->handle_lock);
    PyObject *context = Py_NewRef(self->context != NULL ? self->context : Py_None);
    rl_unlock(&self->handle_lock);
    return context;
}

static PyMethodDef methods[] = {
    {"get_context", RL_METHOD(watchdog_get_context), METH_NOARGS, NULL},
    {"read_sample", RL_METHOD(watchdog_read_sample), METH_NOARGS, NULL},
    {"set_threshold", RL_METHOD(watchdog_set_threshold), METH_O, NULL},
    {"wait", RL_METHOD(watchdog_wait), METH_O, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, watchdog_new},
    {Py_tp_dealloc, watchdog_dealloc},
    {Py_tp_methods, methods},
    {0, NULL},
};

static PyType_Spec spec = {"reactorloop._core.Watchdog", sizeof(rl_watchdog), 0, Py_TPFLAGS_DEFAULT,
                           slots};

int
rl_watchdog_exec(PyObject *module)
{
    rl_state *state = PyModule_GetState(module);
    return rl_add_type(module, &spec, NULL, &state->types.watchdog);
}
