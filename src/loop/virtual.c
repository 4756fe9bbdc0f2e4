#include "loop/watch_table.h"
#include "os/process_state.h"
#include "python/clock_patch.h"

/* ITERATIONS_PER_REPORT must equal the constant in testing/clock/virtual_clock.py. */
#define ITERATIONS_PER_REPORT 100
#define MAX_STOP_ATTEMPTS 8

int
rl_virtual_begin_iteration(rl_loop *loop)
{
    if (loop->virtual.has_clock) {
        loop->virtual.iteration_count++;
        if (loop->virtual.iteration_count % ITERATIONS_PER_REPORT == 0 &&
            rl_result_discard(rl_call_hook(loop->state, _report_iterations, loop)) < 0) {
            return -1;
        }
    }
    if (loop->virtual.perturbed) {
        return rl_result_discard(rl_call_hook(loop->state, _begin_perturbed_iteration, loop));
    }
    return 0;
}

int
rl_virtual_report_running(rl_loop *loop, bool running)
{
    /* A signal handler can raise in the hook before the hook has removed the clock patch. Stopping
     * is idempotent, so it is retried. */
    int max_attempts = running ? 1 : MAX_STOP_ATTEMPTS;
    PyObject *error = PyErr_GetRaisedException();
    int status = -1;
    for (int attempt = 0; status < 0 && attempt < max_attempts; attempt++) {
        status = rl_result_discard(
            rl_call_hook(loop->state, _report_running, loop, running ? Py_True : Py_False));
        error = rl_error_keep_first(error);
    }
    PyErr_SetRaisedException(error);
    return error == NULL ? 0 : -1;
}

int
rl_virtual_limit_wait(rl_loop *loop, double *timeout_seconds)
{
    uint64_t callback_count = rl_counter_get(&loop->counters.callbacks);
    PyObject *timeout_object = PyFloat_FromDouble(*timeout_seconds);
    PyObject *count_object =
        timeout_object == NULL ? NULL : PyLong_FromUnsignedLongLong(callback_count);
    PyObject *result = count_object == NULL ? NULL
                                            : rl_call_hook(loop->state, _limit_wait, loop,
                                                           timeout_object, count_object);
    Py_XDECREF(timeout_object);
    Py_XDECREF(count_object);
    if (result == NULL) {
        return -1;
    }
    *timeout_seconds = PyFloat_AsDouble(result);
    Py_DECREF(result);
    return PyErr_Occurred() ? -1 : 0;
}

int
rl_virtual_limit_read(rl_loop *loop, int fd, size_t *size)
{
    PyObject *fd_object = PyLong_FromLong(fd);
    if (fd_object == NULL) {
        return -1;
    }
    Py_ssize_t max_size =
        rl_result_to_count(rl_call_hook(loop->state, _get_read_limit, loop, fd_object));
    Py_DECREF(fd_object);
    if (max_size > 0) {
        *size = Py_MIN(*size, (size_t)max_size);
    }
    return max_size < 0 ? -1 : 0;
}

/* Returns the calling thread's (filename, line, function) tuples, innermost frame first. */
static PyObject *
get_current_stack(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    PyObject *stack = PyList_New(0);
    PyFrameObject *frame = PyThreadState_GetFrame(PyThreadState_Get());
    while (stack != NULL && frame != NULL) {
        PyCodeObject *code = PyFrame_GetCode(frame);
        rl_list_append_or_clear(&stack,
                                Py_BuildValue("OiO", code->co_filename,
                                              PyFrame_GetLineNumber(frame), code->co_qualname));
        Py_DECREF(code);
        Py_SETREF(frame, PyFrame_GetBack(frame));
    }
    Py_XDECREF(frame);
    return stack;
}

/* Returns a weak reference to the task that the loop is running, or None. */
static PyObject *
get_task_reference(rl_loop *loop)
{
    PyObject *asyncio_module = PyMapping_GetItemString(PyImport_GetModuleDict(), "_asyncio");
    PyObject *task = asyncio_module == NULL
                         ? NULL
                         : PyObject_CallMethod(asyncio_module, "current_task", "O", loop);
    Py_XDECREF(asyncio_module);
    if (task != NULL && task != Py_None) {
        Py_SETREF(task, PyWeakref_NewRef(task, NULL));
    }
    return task;
}

void
rl_virtual_record_send(rl_loop *loop, int fd)
{
    PyObject *key = loop->virtual.send_records == NULL ? NULL : PyLong_FromLong(fd);
    PyObject *stack = key == NULL ? NULL : get_current_stack(NULL, NULL);
    PyObject *task = stack == NULL ? NULL : get_task_reference(loop);
    PyObject *record = task == NULL
                           ? NULL
                           : PyObject_CallMethod(loop->module, "SendRecord", "((OO))", stack, task);
    if (record == NULL || PyDict_SetItem(loop->virtual.send_records, key, record) < 0) {
        PyErr_Clear();
    }
    Py_XDECREF(key);
    Py_XDECREF(stack);
    Py_XDECREF(task);
    Py_XDECREF(record);
}

void
rl_virtual_dequeue(rl_loop *loop, size_t first_index, PyObject *handles)
{
    rl_ready *ready = &loop->ready;
    size_t moved_count = 0;
    while (first_index + moved_count < ready->count &&
           PyList_Append(handles,
                         (PyObject *)*rl_ready_get_slot(ready, first_index + moved_count)) == 0) {
        rl_handle_track(*rl_ready_get_slot(ready, first_index + moved_count++));
    }
    for (size_t i = first_index; i < first_index + moved_count; i++) {
        Py_DECREF(*rl_ready_get_slot(ready, i)); /* `handles` keeps the handle alive */
    }
    for (size_t i = first_index + moved_count; i < ready->count; i++) {
        *rl_ready_get_slot(ready, i - moved_count) = *rl_ready_get_slot(ready, i);
    }
    ready->count -= moved_count;
}

static bool
is_own_handle(rl_loop *loop, PyObject *object)
{
    return (Py_IS_TYPE(object, loop->state->types.handle) ||
            Py_IS_TYPE(object, loop->state->types.timer)) &&
           ((rl_handle *)object)->loop == loop;
}

int
rl_virtual_requeue(rl_loop *loop, PyObject *handles)
{
    /* The handles are queued even after an exception, because a timer would otherwise be lost. */
    int status = PyErr_Occurred() ? -1 : 0;
    if (status == 0 && PyList_GET_SIZE(handles) > 0) {
        status = rl_result_discard(rl_call_hook(loop->state, _perturb_ready, loop, handles));
    }
    PyObject *snapshot = PyList_AsTuple(handles);
    Py_DECREF(handles);
    if (snapshot == NULL) {
        return -1;
    }
    rl_lock(&loop->lock);
    bool reserved = rl_ready_reserve(&loop->ready, (size_t)PyTuple_GET_SIZE(snapshot)) == 0;
    for (Py_ssize_t i = 0; reserved && i < PyTuple_GET_SIZE(snapshot); i++) {
        if (is_own_handle(loop, PyTuple_GET_ITEM(snapshot, i))) {
            rl_ready_push(&loop->ready, (rl_handle *)Py_NewRef(PyTuple_GET_ITEM(snapshot, i)));
        }
    }
    rl_unlock(&loop->lock);
    Py_DECREF(snapshot);
    return reserved ? status : rl_raise_errno(ENOMEM);
}

/* set_test_hooks(loop, has_clock, is_perturbed): sets the flags, and returns `send_records`. */
static PyObject *
set_test_hooks(PyObject *module, PyObject *const *args, Py_ssize_t nargs)
{
    rl_loop *loop = rl_loop_parse_argument(module, args, nargs, 3);
    PyObject *send_records = loop == NULL ? NULL : PyDict_New();
    if (send_records == NULL) {
        return NULL;
    }
    rl_lock(&loop->lock);
    if (loop->virtual.send_records == NULL) {
        loop->virtual.send_records = Py_NewRef(send_records);
    }
    rl_unlock(&loop->lock);
    Py_DECREF(send_records);
    loop->virtual.has_clock = args[1] == Py_True;
    loop->virtual.perturbed = args[2] == Py_True;
    return Py_NewRef(loop->virtual.send_records);
}

/* has_only_timers(loop) returns whether the process has one thread, and the loop has no ready
 * callback, job or watched descriptor. The thread count is read first, because a thread may post a
 * callback as it exits. */
static PyObject *
has_only_timers(PyObject *module, PyObject *argument)
{
    rl_loop *loop = rl_loop_parse_argument(module, &argument, 1, 1);
    if (loop == NULL) {
        return NULL;
    }
    bool has_external_work = loop->external_work != NULL && PyDict_Size(loop->external_work) > 0;
    return PyBool_FromLong(loop->watches.count == 0 && !has_external_work &&
                           rl_process_count_threads() == 1 && !rl_loop_has_work(loop));
}

/* find_deadline_after(loop, time) returns the earliest timer deadline after `time`, or infinity. */
static PyObject *
find_deadline_after(PyObject *module, PyObject *const *args, Py_ssize_t nargs)
{
    rl_loop *loop = rl_loop_parse_argument(module, args, nargs, 2);
    double loop_time = loop == NULL ? -1 : PyFloat_AsDouble(args[1]);
    if (PyErr_Occurred()) {
        return NULL;
    }
    return PyFloat_FromDouble(rl_timers_find_deadline_after(loop, loop_time));
}

/* mute_watch(loop, fd, mute_reads, mute_writes): stops the reactor from reporting those events,
 * until the next call or until the descriptor's handles change. */
static PyObject *
mute_watch(PyObject *module, PyObject *const *args, Py_ssize_t nargs)
{
    rl_loop *loop = rl_loop_parse_argument(module, args, nargs, 4);
    int fd = loop == NULL ? -1 : PyObject_AsFileDescriptor(args[1]);
    if (fd < 0) {
        return NULL;
    }
    rl_lock(&loop->lock);
    rl_watch *watch = rl_watch_get_entry(loop, fd);
    if (watch != NULL) {
        rl_handle *reader = watch->handles[RL_READER], *writer = watch->handles[RL_WRITER];
        watch->handles[RL_READER] = args[2] == Py_True ? NULL : reader;
        watch->handles[RL_WRITER] = args[3] == Py_True ? NULL : writer;
        rl_watch_synchronize(loop, fd, watch); /* fails if the descriptor has been closed */
        watch->handles[RL_READER] = reader;
        watch->handles[RL_WRITER] = writer;
    }
    rl_unlock(&loop->lock);
    Py_RETURN_NONE;
}

static PyStructSequence_Field send_record_fields[] = {{"stack", NULL}, {"task", NULL}, {0}};

static PyStructSequence_Desc send_record_description = {"reactorloop._core.SendRecord", NULL,
                                                        send_record_fields, 2};

static PyMethodDef functions[] = {
    {"find_deadline_after", RL_METHOD(find_deadline_after), METH_FASTCALL, NULL},
    {"get_current_stack", get_current_stack, METH_NOARGS, NULL},
    {"has_only_timers", has_only_timers, METH_O, NULL},
    {"mute_watch", RL_METHOD(mute_watch), METH_FASTCALL, NULL},
    {"set_test_hooks", RL_METHOD(set_test_hooks), METH_FASTCALL, NULL},
    {0},
};

int
rl_virtual_exec(PyObject *module)
{
    if (rl_clock_patch_exec(module) < 0 || rl_process_state_exec(module) < 0 ||
        rl_add_named_tuple(module, &send_record_description) < 0) {
        return -1;
    }
    return PyModule_AddFunctions(module, functions);
}
