#include "trace/names.h"

#define MAX_WRAPPER_DEPTH 8

/* Returns a new reference to the attribute, or NULL with no exception set. */
static PyObject *
get_optional_attribute(PyObject *object, PyObject *name)
{
    PyObject *value;
    PyObject_GetOptionalAttr(object, name, &value);
    PyErr_Clear();
    return value;
}

/* Returns the function of a partial or the coroutine of a task's method, and otherwise NULL. */
static PyObject *
unwrap_callable(rl_state *state, PyObject *callable)
{
    if (PyObject_TypeCheck(callable, (PyTypeObject *)state->stdlib.partial)) {
        return get_optional_attribute(callable, state->names.func);
    }
    if (PyFunction_Check(callable) || PyCoro_CheckExact(callable)) {
        return NULL;
    }
    PyObject *owner = get_optional_attribute(callable, state->names.__self__), *coroutine = NULL;
    if (owner != NULL && PyObject_TypeCheck(owner, (PyTypeObject *)state->stdlib.Task)) {
        coroutine = rl_call_method(state->names.get_coro, owner);
        PyErr_Clear();
    }
    Py_XDECREF(owner);
    return coroutine;
}

static PyObject *
resolve_name(rl_state *state, PyObject *callable)
{
    Py_INCREF(callable);
    for (int depth = 0; depth < MAX_WRAPPER_DEPTH; depth++) {
        PyObject *inner = unwrap_callable(state, callable);
        if (inner == NULL) {
            break;
        }
        Py_SETREF(callable, inner);
    }
    PyObject *name = get_optional_attribute(callable, state->names.__qualname__);
    if (name == NULL || !PyUnicode_CheckExact(name)) {
        Py_XSETREF(name, get_optional_attribute(callable, state->names.name)); /* Jobs have this. */
    }
    if (name == NULL || !PyUnicode_CheckExact(name)) {
        Py_XSETREF(name, PyType_GetQualName(Py_TYPE(callable)));
    }
    Py_DECREF(callable);
    return name;
}

/* Returns whether `callable` is a C method whose name depends only on its definition and class. */
static bool
has_fixed_name(rl_state *state, PyObject *callable)
{
    PyObject *owner = PyCFunction_Check(callable) ? PyCFunction_GET_SELF(callable) : NULL;
    return owner != NULL &&
           (Py_IS_TYPE(owner, state->types.stream) ||
            (PyType_HasFeature(Py_TYPE(owner), Py_TPFLAGS_IMMUTABLETYPE) && !PyType_Check(owner) &&
             !PyObject_TypeCheck(owner, (PyTypeObject *)state->stdlib.Task)));
}

/* Most of a server's callbacks are a few C methods, such as a transport's reader and set.discard.
 * Python builds a new __qualname__ for each access, and a trace would retain every copy. */
static PyObject *
get_cached_name(rl_state *state, PyObject *callable)
{
    rl_named_method entry = {((PyCFunctionObject *)callable)->m_ml,
                             Py_TYPE(PyCFunction_GET_SELF(callable)), NULL};
    rl_named_method *slots = state->named_methods.entries;
    rl_lock(&state->named_methods.lock);
    for (int i = 0; i < RL_NAME_CACHE_SIZE && entry.name == NULL; i++) {
        if (slots[i].method == entry.method && slots[i].type == entry.type) {
            entry.name = Py_NewRef(slots[i].name);
        }
    }
    rl_unlock(&state->named_methods.lock);
    if (entry.name != NULL) {
        return entry.name;
    }
    entry.name = resolve_name(state, callable);
    if (entry.name == NULL) {
        return NULL;
    }
    Py_INCREF(entry.name);
    rl_lock(&state->named_methods.lock);
    rl_named_method *oldest = &slots[state->named_methods.added_count++ % RL_NAME_CACHE_SIZE];
    PyObject *evicted_name = oldest->name;
    *oldest = entry;
    rl_unlock(&state->named_methods.lock);
    Py_XDECREF(evicted_name);
    return entry.name;
}

PyObject *
rl_trace_get_name(rl_state *state, PyObject *callable)
{
    if (PyUnicode_CheckExact(callable)) {
        return Py_NewRef(callable);
    }
    return has_fixed_name(state, callable) ? get_cached_name(state, callable)
                                           : resolve_name(state, callable);
}

void
rl_names_free(rl_state *state)
{
    for (int slot = 0; slot < RL_NAME_CACHE_SIZE; slot++) {
        state->named_methods.entries[slot].method = NULL;
        Py_CLEAR(state->named_methods.entries[slot].name);
    }
}

static PyObject *
get_callable_name(PyObject *module, PyObject *callable)
{
    return rl_trace_get_name(PyModule_GetState(module), callable);
}

static PyMethodDef functions[] = {
    {"get_callable_name", get_callable_name, METH_O, NULL},
    {0},
};

int
rl_names_exec(PyObject *module)
{
    return PyModule_AddFunctions(module, functions);
}
