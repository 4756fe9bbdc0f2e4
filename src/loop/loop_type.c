/* This file defines the attributes and methods of LoopCore, which is a base class of
 * reactorloop.Loop. */
#include "loop/methods.h"

static PyObject *
loop_stop(rl_loop *loop, PyObject *Py_UNUSED(unused))
{
    loop->stopping = true;
    Py_RETURN_NONE;
}

static PyObject *
loop_is_running(rl_loop *loop, PyObject *Py_UNUSED(unused))
{
    return Py_NewRef(loop->running ? Py_True : Py_False);
}

static PyObject *
loop_is_closed(rl_loop *loop, PyObject *Py_UNUSED(unused))
{
    return Py_NewRef(loop->closed ? Py_True : Py_False);
}

static PyObject *
loop_get_debug(rl_loop *loop, PyObject *Py_UNUSED(unused))
{
    return Py_NewRef(loop->debug ? Py_True : Py_False);
}

static PyObject *
loop_get_iteration_count(rl_loop *loop, void *Py_UNUSED(closure))
{
    return PyLong_FromUnsignedLongLong(rl_counter_get(&loop->counters.iterations));
}

/* These functions get and set the loop's atomic_bool field at `offset`. */
static PyObject *
loop_get_flag(rl_loop *loop, void *offset)
{
    return PyBool_FromLong(*(atomic_bool *)((char *)loop + (size_t)offset));
}

static int
loop_set_flag(rl_loop *loop, PyObject *value, void *offset)
{
    int is_true = value == NULL ? 0 : PyObject_IsTrue(value);
    if (is_true >= 0) {
        *(atomic_bool *)((char *)loop + (size_t)offset) = is_true;
    }
    return is_true < 0 ? -1 : 0;
}

/* The standard close() sets `_closed` to True. A closed loop cannot be reopened. */
static int
loop_set_closed(rl_loop *loop, PyObject *value, void *Py_UNUSED(closure))
{
    return value == Py_True ? rl_loop_close(loop) : 0;
}

static int
loop_ignore_assignment(rl_loop *Py_UNUSED(loop), PyObject *Py_UNUSED(value),
                       void *Py_UNUSED(closure))
{
    return 0;
}

static PyObject *
loop_get_backend(rl_loop *loop, void *Py_UNUSED(closure))
{
    const rl_backend *backend = loop->poller.backend;
    return backend == NULL ? Py_NewRef(Py_None) : PyUnicode_FromString(backend->name);
}

static PyObject *
loop_wake(rl_loop *loop, PyObject *Py_UNUSED(unused))
{
    rl_loop_wake(loop);
    Py_RETURN_NONE;
}

/* Returns the loop's object field at `offset`, or None if the field is NULL. */
static PyObject *
loop_get_field(rl_loop *loop, void *offset)
{
    return rl_loop_read_field(loop, loop, (size_t)offset);
}

static int
loop_set_task_factory(rl_loop *loop, PyObject *factory, void *Py_UNUSED(closure))
{
    rl_lock(&loop->lock);
    PyObject *previous = loop->task_factory;
    loop->task_factory = factory == Py_None ? NULL : Py_XNewRef(factory);
    rl_unlock(&loop->lock);
    Py_XDECREF(previous);
    return 0;
}

static PyObject *
loop_read_counters(rl_loop *loop, PyObject *Py_UNUSED(unused))
{
    return rl_counters_read(&loop->counters, rl_clock_now());
}

static PyObject *
loop_read_traffic(rl_loop *loop, PyObject *Py_UNUSED(unused))
{
    return PyLong_FromUnsignedLongLong(rl_counter_get(&loop->counters.traffic));
}

#define KEYWORDS(name, function, parameters, doc)                 \
    {                                                             \
        name, RL_METHOD(function), METH_FASTCALL | METH_KEYWORDS, \
            name "($self, /, " parameters ")\n--\n\n" doc         \
    }
#define NO_ARGUMENTS(name, function, doc)                                     \
    {                                                                         \
        name, RL_METHOD(function), METH_NOARGS, name "($self, /)\n--\n\n" doc \
    }

static PyMethodDef loop_methods[] = {
    KEYWORDS("call_soon", rl_loop_call_soon_method, "callback, *args, context=None",
             "Run callback(*args) in the next iteration."),
    KEYWORDS("call_soon_threadsafe", rl_loop_call_soon_threadsafe, "callback, *args, context=None",
             "Like call_soon, from any thread."),
    KEYWORDS("call_later", rl_loop_call_later, "delay, callback, *args, context=None",
             "Run callback(*args) after delay seconds, never sooner."),
    KEYWORDS("call_at", rl_loop_call_at, "when, callback, *args, context=None",
             "Run callback(*args) once time() has reached when."),
    KEYWORDS("create_task", rl_loop_create_task, "coro, *, name=None, context=None, **kwargs",
             "Schedule a coroutine and return its task."),
    KEYWORDS("add_reader", rl_loop_add_reader, "fd, callback, *args",
             "Run callback(*args) whenever fd is readable."),
    KEYWORDS("add_writer", rl_loop_add_writer, "fd, callback, *args",
             "Run callback(*args) whenever fd is writable."),
    KEYWORDS("remove_reader", rl_loop_remove_reader, "fd", "Undo add_reader."),
    KEYWORDS("remove_writer", rl_loop_remove_writer, "fd", "Undo add_writer."),
    KEYWORDS("_add_background_reader", rl_loop_add_background_reader, "fd, callback, *args", ""),
    NO_ARGUMENTS("create_future", rl_loop_create_future_method,
                 "Return a new future of this loop."),
    NO_ARGUMENTS("get_debug", loop_get_debug, "Return whether debug mode is on."),
    NO_ARGUMENTS("is_closed", loop_is_closed, "Return whether the loop has been closed."),
    NO_ARGUMENTS("is_running", loop_is_running, "Return whether the loop is running."),
    NO_ARGUMENTS("stop", loop_stop, "Stop running at the end of this iteration."),
    NO_ARGUMENTS("time", rl_loop_time_method, "Return the time on the loop's clock, in seconds."),
    NO_ARGUMENTS("_count_pending", rl_loop_count_pending, ""),
    NO_ARGUMENTS("_list_jobs", rl_completions_list, ""),
    NO_ARGUMENTS("_list_timers", rl_timers_list, ""),
    NO_ARGUMENTS("_list_watches", rl_watch_list, ""),
    NO_ARGUMENTS("_read_counters", loop_read_counters, ""),
    NO_ARGUMENTS("_get_running_callback", rl_loop_get_running_callback, ""),
    NO_ARGUMENTS("_read_traffic", loop_read_traffic, ""),
    NO_ARGUMENTS("_run_until_stopped", rl_loop_run_until_stopped, ""),
    NO_ARGUMENTS("_flush_batched_writes", rl_loop_flush_batched_writes, ""),
    {"_select", RL_METHOD(rl_loop_select), METH_O, NULL},
    {"_open_reactor", RL_METHOD(rl_loop_open), METH_VARARGS, NULL},

    /* The standard loop's private methods, which inherited code calls. */
    KEYWORDS("_add_reader", rl_loop_add_reader_unchecked, "fd, callback, *args, context=None", ""),
    KEYWORDS("_add_writer", rl_loop_add_writer_unchecked, "fd, callback, *args, context=None", ""),
    KEYWORDS("_remove_reader", rl_loop_remove_reader_unchecked, "fd", ""),
    KEYWORDS("_remove_writer", rl_loop_remove_writer_unchecked, "fd", ""),
    NO_ARGUMENTS("_run_once", rl_loop_run_once, ""),
    NO_ARGUMENTS("_write_to_self", loop_wake, ""),
    {"_ensure_fd_no_transport", RL_METHOD(rl_loop_check_fd_unowned), METH_O, NULL},
    {0},
};

#define ATTRIBUTE(name, get, set, field)                                           \
    {                                                                              \
        name, (getter)(get), (setter)(set), NULL, (void *)offsetof(rl_loop, field) \
    }

static PyGetSetDef loop_attributes[] = {
    {"backend", (getter)loop_get_backend, NULL, "The name of the loop's back end.", NULL},
    ATTRIBUTE("_external_work", loop_get_field, NULL, external_work),
    {"_iteration_count", (getter)loop_get_iteration_count, NULL, NULL, NULL},
    ATTRIBUTE("_batches_writes", loop_get_flag, loop_set_flag, batch.is_enabled),
    ATTRIBUTE("_serves_pipes", loop_get_flag, loop_set_flag, serves_pipes),
    ATTRIBUTE("_until_idle", loop_get_flag, loop_set_flag, until_idle),
    {"_watchdog", (getter)rl_loop_get_watchdog, NULL, NULL, NULL},

    /* The standard loop's private attributes, which inherited code reads and sets. */
    ATTRIBUTE("_closed", loop_get_flag, loop_set_closed, closed),
    {"_current_handle", (getter)rl_loop_get_current_handle, (setter)loop_ignore_assignment, NULL,
     NULL},
    ATTRIBUTE("_debug", loop_get_flag, loop_set_flag, debug),
    ATTRIBUTE("_ready", rl_exported_get, rl_exported_set, exported.ready),
    ATTRIBUTE("_scheduled", rl_exported_get, rl_exported_set, exported.timers),
    ATTRIBUTE("_stopping", loop_get_flag, loop_set_flag, stopping),
    ATTRIBUTE("_task_factory", loop_get_field, loop_set_task_factory, task_factory),
    ATTRIBUTE("_thread_id", loop_get_field, rl_loop_set_thread_id, thread_id),
    {0},
};

static PyMemberDef loop_members[] = {
    {"slow_callback_duration", T_DOUBLE, offsetof(rl_loop, slow_callback_duration), 0,
     "Debug mode logs callbacks that take this many seconds."},
    {0},
};

static PyType_Slot loop_slots[] = {
    {Py_tp_new, rl_loop_new},
    {Py_tp_dealloc, rl_loop_dealloc},
    {Py_tp_traverse, rl_loop_traverse},
    {Py_tp_clear, rl_loop_clear},
    {Py_tp_setattro, rl_loop_setattro},
    {Py_tp_methods, loop_methods},
    {Py_tp_getset, loop_attributes},
    {Py_tp_members, loop_members},
    {0, NULL},
};

static PyType_Spec loop_spec = {"reactorloop._core.LoopCore", sizeof(rl_loop), 0,
                                RL_TYPE_FLAGS | Py_TPFLAGS_BASETYPE, loop_slots};

static int
add_backend_names(PyObject *module)
{
    PyObject *names = PyList_New(0);
    int status = names == NULL ? -1 : 0;
    for (const rl_backend *const *entry = rl_backends; status == 0 && *entry != NULL; entry++) {
        PyObject *name = PyUnicode_FromString((*entry)->name);
        status = name == NULL ? -1 : PyList_Append(names, name);
        Py_XDECREF(name);
    }
    status = status < 0 ? -1 : PyModule_AddObjectRef(module, "BACKENDS", names);
    Py_XDECREF(names);
    return status;
}

int
rl_loop_exec(PyObject *module)
{
    rl_state *state = PyModule_GetState(module);
    int error_code = rl_fork_start_counting();
    if (error_code != 0) {
        return rl_raise_errno(error_code);
    }
    if (rl_handle_exec(module) < 0 || add_backend_names(module) < 0 ||
        rl_virtual_exec(module) < 0) {
        return -1;
    }
    return rl_add_type(module, &loop_spec, NULL, &state->types.loop);
}
