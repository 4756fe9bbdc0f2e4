/* The Python types of handles. They inherit repr and comparisons from asyncio's classes, which read
 * the attributes defined here. */
#include "loop/methods.h"

static int
handle_traverse(rl_handle *self, visitproc visit, void *arg)
{
    Py_VISIT(Py_TYPE(self));
    Py_VISIT(self->loop);
    Py_VISIT(self->callback);
    Py_VISIT(self->context);
    Py_VISIT(self->source_traceback);
    for (int i = 0; i < RL_INLINE_ARGUMENTS; i++) {
        Py_VISIT(self->args[i]);
    }
    return 0;
}

static rl_handle
copy_handle_state(rl_handle *self)
{
    rl_handle copy;
    rl_lock(&self->loop->lock);
    memcpy(&copy.loop, &self->loop, sizeof copy - offsetof(rl_handle, loop));
    rl_unlock(&self->loop->lock);
    return copy;
}

/* Another thread must see a call_soon_threadsafe callback as either not started or finished. */
static void
wait_while_running(rl_handle *self)
{
    while (Py_IS_TYPE(self, self->loop->state->types.threadsafe_handle) &&
           copy_handle_state(self).running && !rl_loop_is_current_thread(self->loop)) {
        rl_thread_sleep_without_gil();
    }
}

static PyObject *
handle_cancel(rl_handle *self, PyObject *Py_UNUSED(unused))
{
    wait_while_running(self);
    bool was_exported = RL_UNLIKELY(self->loop->exported.active) && copy_handle_state(self).timer &&
                        !copy_handle_state(self).cancelled;
    rl_handle_cancel(self);
    if (was_exported) { /* the standard _run_once() compacts its heap by this count */
        return rl_call_method(self->loop->state->stdlib.TIMER_HANDLE_CANCELLED,
                              (PyObject *)self->loop, (PyObject *)self);
    }
    Py_RETURN_NONE;
}

static PyObject *
get_cancelled(rl_handle *self, void *Py_UNUSED(closure))
{
    return PyBool_FromLong(copy_handle_state(self).cancelled);
}

static PyObject *
handle_is_cancelled(rl_handle *self, PyObject *Py_UNUSED(unused))
{
    wait_while_running(self);
    return get_cancelled(self, NULL);
}

/* Returns the handle's field at `offset`, or None if the field is NULL. */
static PyObject *
get_field(rl_handle *self, void *offset)
{
    return rl_loop_read_field(self->loop, self, (size_t)offset);
}

static PyObject *
get_context(rl_handle *self, void *Py_UNUSED(closure))
{
    PyObject *empty_context = PyContext_New();
    if (empty_context == NULL) {
        return NULL;
    }
    rl_lock(&self->loop->lock);
    if (self->context == NULL) {
        self->context = Py_NewRef(empty_context);
    }
    PyObject *context = Py_NewRef(self->context);
    rl_unlock(&self->loop->lock);
    Py_DECREF(empty_context);
    return context;
}

static PyObject *
get_args(rl_handle *self, void *Py_UNUSED(closure))
{
    PyObject *args[RL_INLINE_ARGUMENTS] = {NULL};
    Py_ssize_t argument_count = 0;
    rl_lock(&self->loop->lock);
    for (; argument_count < RL_INLINE_ARGUMENTS && self->args[argument_count] != NULL;
         argument_count++) {
        args[argument_count] = Py_NewRef(self->args[argument_count]);
    }
    bool is_cleared = self->callback == NULL, is_packed = self->packed && argument_count == 1;
    rl_unlock(&self->loop->lock);
    PyObject *result;
    if (is_cleared || is_packed) {
        result = Py_NewRef(is_cleared ? Py_None : args[0]);
    }
    else {
        result = PyTuple_Pack(argument_count, args[0], args[1], args[2]);
    }
    while (argument_count > 0) {
        Py_DECREF(args[--argument_count]);
    }
    return result;
}

static PyObject *
get_when(rl_handle *self, void *Py_UNUSED(closure))
{
    return PyFloat_FromDouble(copy_handle_state(self).when);
}

static PyObject *
get_scheduled(rl_handle *self, void *Py_UNUSED(closure))
{
    rl_handle state = copy_handle_state(self);
    return PyBool_FromLong(state.heap_position != 0 || state.in_exported_heap);
}

static int
set_scheduled(rl_handle *self, PyObject *value, void *Py_UNUSED(closure))
{
    rl_lock(&self->loop->lock);
    self->in_exported_heap = value == Py_True;
    rl_unlock(&self->loop->lock);
    return 0;
}

static PyObject *
get_background(rl_handle *self, void *Py_UNUSED(closure))
{
    return PyBool_FromLong(copy_handle_state(self).background);
}

static PyObject *
timer_set_background(rl_handle *self, PyObject *is_background)
{
    rl_lock(&self->loop->lock);
    rl_timers_set_background(&self->loop->timers, self, is_background == Py_True);
    rl_unlock(&self->loop->lock);
    Py_RETURN_NONE;
}

/* Returns False if the timer cannot be moved, because heapq keeps no index of its entries. */
static PyObject *
timer_move(rl_handle *self, PyObject *deadline)
{
    double when = PyFloat_AsDouble(deadline);
    if (when == -1 && PyErr_Occurred()) {
        return NULL;
    }
    if (self->loop->exported.active) {
        Py_RETURN_FALSE;
    }
    return rl_timers_schedule(self->loop, self, when) < 0 ? NULL : Py_NewRef(Py_True);
}

/* Returns a no-op `_lock` for asyncio's methods: wait_while_running() replaces that lock. */
static PyObject *
get_lock(rl_handle *self, void *Py_UNUSED(closure))
{
    return PyObject_CallNoArgs(self->loop->state->stdlib.nullcontext);
}

#define FIELD(name, field)                                                      \
    {                                                                           \
        name, (getter)get_field, NULL, NULL, (void *)offsetof(rl_handle, field) \
    }

static PyGetSetDef attributes[] = {
    {"_when", (getter)get_when, NULL, NULL, NULL},
    {"_scheduled", (getter)get_scheduled, (setter)set_scheduled, NULL, NULL},
#define TIMER_ONLY_ATTRIBUTES 2
    {"_args", (getter)get_args, NULL, NULL, NULL},
    {"_background", (getter)get_background, NULL, NULL, NULL},
    {"_cancelled", (getter)get_cancelled, NULL, NULL, NULL},
    {"_context", (getter)get_context, NULL, NULL, NULL},
    {"_lock", (getter)get_lock, NULL, NULL, NULL},
    FIELD("_callback", callback),
    FIELD("_loop", loop),
    FIELD("_repr", repr),
    FIELD("_source_traceback", source_traceback),
    {0},
};

static PyMethodDef methods[] = {
    {"when", RL_METHOD(get_when), METH_NOARGS, "Return the deadline, on the loop's clock."},
    {"_move", RL_METHOD(timer_move), METH_O, NULL},
    {"_set_background", RL_METHOD(timer_set_background), METH_O, NULL},
#define TIMER_ONLY_METHODS 3
    {"_run", RL_METHOD(rl_loop_run_handle), METH_NOARGS, NULL},
    {"cancel", RL_METHOD(handle_cancel), METH_NOARGS, "Keep the callback from running."},
    {"cancelled", RL_METHOD(handle_is_cancelled), METH_NOARGS, "Return whether it was cancelled."},
    {0},
};

/* `base_size` is the offset at which the slots of `base` end. */
static int
add_type(PyObject *module, const char *name, PyObject *base, size_t base_size, PyTypeObject **type)
{
    bool is_timer = base_size == offsetof(rl_handle, loop);
    if (!PyType_Check(base) || (size_t)((PyTypeObject *)base)->tp_basicsize != base_size ||
        ((PyTypeObject *)base)->tp_weaklistoffset % (Py_ssize_t)sizeof(PyObject *) != 0) {
        PyErr_Format(PyExc_ImportError,
                     "base=%R has an unsupported layout: expected a class of %zu bytes", base,
                     base_size);
        return -1;
    }
    PyType_Slot slots[] = {
        {Py_tp_dealloc, rl_handle_dealloc},
        {Py_tp_traverse, handle_traverse},
        {Py_tp_clear, rl_handle_clear},
        {Py_tp_getset, is_timer ? attributes : attributes + TIMER_ONLY_ATTRIBUTES},
        {Py_tp_methods, is_timer ? methods : methods + TIMER_ONLY_METHODS},
        {0, NULL},
    };
    PyType_Spec spec = {name, sizeof(rl_handle), 0, RL_TYPE_FLAGS | RL_NOT_CONSTRUCTIBLE, slots};
    return rl_add_type(module, &spec, base, type);
}

int
rl_handle_exec(PyObject *module)
{
    rl_state *state = PyModule_GetState(module);
    if (add_type(module, "reactorloop._core.Handle", state->stdlib.Handle,
                 offsetof(rl_handle, unused_slots[0]), &state->types.handle) < 0 ||
        add_type(module, "reactorloop._core._ThreadSafeHandle", state->stdlib.ThreadSafeHandle,
                 offsetof(rl_handle, unused_slots[1]), &state->types.threadsafe_handle) < 0) {
        return -1;
    }
    return add_type(module, "reactorloop._core.TimerHandle", state->stdlib.TimerHandle,
                    offsetof(rl_handle, loop), &state->types.timer);
}
