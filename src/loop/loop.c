/* These functions create, open, close and garbage-collect a loop. */
#include "loop/methods.h"

PyObject *
rl_loop_new(PyTypeObject *type, PyObject *Py_UNUSED(args), PyObject *Py_UNUSED(keywords))
{
    rl_state *state = rl_state_find(type);
    rl_loop *loop = state == NULL ? NULL : (rl_loop *)type->tp_alloc(type, 0);
    if (loop == NULL) {
        return NULL;
    }
    loop->state = state;
    loop->module = Py_NewRef(PyType_GetModule(state->types.loop));
    loop->closed = true;
    loop->counters.gc_clock = &state->gc_clock;
    loop->poller.fork_count = loop->last_fork_count = rl_fork_get_count();
    int status = rl_mutex_init(&loop->completions.mutex);
    if (status < 0) {
        rl_raise_errno(-status);
    }
    else {
        loop->external_work = PyDict_New();
    }
    if (loop->external_work == NULL) {
        Py_CLEAR(loop);
    }
    return (PyObject *)loop;
}

/* Returns the back end called `name`, or NULL with an exception set. */
static const rl_backend *
find_backend(const char *name)
{
    for (const rl_backend *const *entry = rl_backends; *entry != NULL; entry++) {
        if (strcmp(name, (*entry)->name) == 0) {
            return *entry;
        }
    }
    PyErr_Format(PyExc_ValueError, "backend_name must be in _core.BACKENDS, got '%s'", name);
    return NULL;
}

/* Implements _open_reactor(backend_name, batch_writes). */
PyObject *
rl_loop_open(rl_loop *loop, PyObject *args)
{
    const char *backend_name;
    int batch_writes;
    const rl_backend *backend = PyArg_ParseTuple(args, "sp", &backend_name, &batch_writes)
                                    ? find_backend(backend_name)
                                    : NULL;
    if (backend == NULL) {
        return NULL;
    }
    PyObject *loop_keyword = PyDict_New();
    if (loop_keyword == NULL ||
        PyDict_SetItem(loop_keyword, loop->state->names.loop, (PyObject *)loop) < 0) {
        Py_XDECREF(loop_keyword);
        return NULL;
    }
    rl_lock(&loop->lock);
    int status = loop->opened ? -EALREADY : rl_reactor_open(backend, &loop->poller.reactor);
    if (status == 0) {
        loop->loop_keyword = Py_NewRef(loop_keyword);
        loop->batch.is_enabled = batch_writes;
        loop->poller.backend = backend;
        loop->poller.fork_count = rl_fork_get_count();
        loop->opened = loop->completions.open = true;
        loop->closed = false;
    }
    rl_unlock(&loop->lock);
    Py_DECREF(loop_keyword);
    if (status == -EALREADY) {
        return PyErr_Format(PyExc_RuntimeError,
                            "the loop has already been initialized with backend_name='%s'",
                            loop->poller.backend->name);
    }
    return rl_status_to_none(status < 0 ? rl_raise_errno(-status) : 0);
}

static rl_handle *
pop_scheduled_handle(rl_loop *loop)
{
    rl_handle *handle = NULL;
    rl_lock(&loop->lock);
    if (loop->ready.count > 0) {
        handle = rl_ready_pop(&loop->ready);
    }
    else if (loop->timers.count > 0) {
        handle = loop->timers.heap[loop->timers.count - 1].handle;
        rl_timers_remove(&loop->timers, handle);
    }
    else {
        rl_ready_trim(&loop->ready, 0);
        PyMem_Free(loop->timers.heap);
        loop->timers = (rl_timers){0};
    }
    rl_unlock(&loop->lock);
    return handle;
}

int
rl_loop_close(rl_loop *loop)
{
    rl_lock(&loop->lock);
    bool running = loop->running;
    bool should_close = false;
    if (!running) {
        should_close = !atomic_exchange(&loop->closed, true);
    }
    PyObject *loop_keyword = should_close ? loop->loop_keyword : NULL;
    if (should_close) {
        loop->loop_keyword = NULL;
    }
    rl_unlock(&loop->lock);
    if (running) {
        PyErr_SetString(PyExc_RuntimeError, "Cannot close a running event loop");
        return -1;
    }
    if (should_close) {
        rl_watch_close(loop);
        rl_completions_close(loop);
        rl_handle *handle = pop_scheduled_handle(loop);
        while (handle != NULL) {
            rl_handle_release(handle);
            handle = pop_scheduled_handle(loop);
        }
        rl_handle_cache_clear(&loop->handles);
        rl_loop_release_scratch(loop, NULL);
        Py_XDECREF(loop_keyword);
    }
    return 0;
}

int
rl_loop_traverse(rl_loop *loop, visitproc visit, void *arg)
{
    Py_VISIT(Py_TYPE(loop));
    Py_VISIT(loop->module);
    Py_VISIT(loop->task_factory);
    Py_VISIT(loop->loop_keyword);
    Py_VISIT(loop->external_work);
    Py_VISIT(loop->exported.ready);
    Py_VISIT(loop->exported.timers);
    if (loop->running) { /* a running loop is reachable, so its handles need no visit */
        return 0;
    }
    for (size_t i = 0; i < loop->ready.count; i++) {
        Py_VISIT(*rl_ready_get_slot(&loop->ready, i));
    }
    for (size_t i = 0; i < loop->timers.count; i++) {
        Py_VISIT(loop->timers.heap[i].handle);
    }
    int status = rl_watch_traverse(loop, visit, arg);
    return status != 0 ? status : rl_completions_traverse(loop, visit, arg);
}

int
rl_loop_clear(rl_loop *loop)
{
    loop->running = false; /* a forked child may inherit a loop that no thread runs */
    rl_loop_close(loop);
    Py_CLEAR(loop->thread_id);
    Py_CLEAR(loop->thread_name);
    Py_CLEAR(loop->exported.ready);
    Py_CLEAR(loop->exported.timers);
    Py_CLEAR(loop->external_work);
    Py_CLEAR(loop->task_factory);
    return 0;
}

void
rl_loop_dealloc(rl_loop *loop)
{
    PyTypeObject *type = Py_TYPE(loop);
    PyObject_GC_UnTrack(loop);
    rl_loop_clear(loop);
    PyMem_Free(loop->batch.entries);
    PyMem_RawFree(loop->scratch);
    Py_XDECREF((rl_watchdog *)loop->watchdog);
    Py_XDECREF(loop->virtual.send_records);
    Py_XDECREF(loop->module);
    type->tp_free(loop);
    Py_DECREF(type);
}

int
rl_loop_setattro(rl_loop *loop, PyObject *name, PyObject *value)
{
    int status = PyObject_GenericSetAttr((PyObject *)loop, name, value);
    /* The assignment may override a method, so the cached checks for overrides are reset. */
    loop->native_clock_version = loop->native_run_once_version = 0;
    return status;
}

rl_loop *
rl_loop_parse_argument(PyObject *module, PyObject *const *args, Py_ssize_t nargs,
                       Py_ssize_t expected_count)
{
    if (rl_check_argument_count(nargs, expected_count) < 0) {
        return NULL;
    }
    rl_loop *loop = rl_loop_cast(PyModule_GetState(module), args[0]);
    if (loop == NULL) {
        PyErr_Format(PyExc_TypeError, "loop must be a reactorloop.Loop, got %T", args[0]);
    }
    return loop;
}

char *
rl_loop_acquire_scratch(rl_loop *loop)
{
    char *scratch = atomic_exchange(&loop->scratch, NULL);
    if (scratch == NULL) {
        scratch = PyMem_RawMalloc(RL_READ_SIZE);
        if (scratch == NULL) {
            PyErr_NoMemory();
        }
    }
    return scratch;
}

void
rl_loop_release_scratch(rl_loop *loop, char *scratch)
{
    scratch = atomic_exchange(&loop->scratch, scratch);
    if (scratch != NULL) {
        PyMem_RawFree(scratch);
    }
}
