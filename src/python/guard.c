#include "python/guard.h"

/* Returns whether `value` is the standard value, and stores that value when it is first seen. If a
 * tool patched the name before the import, that happens only when the patch is removed. */
static bool
match_standard_value(rl_guard *guard, rl_guarded_name *name, PyObject *value)
{
    if (name->standard == NULL &&
        rl_result_to_bool(PyObject_CallFunctionObjArgs(guard->state->stdlib.is_standard, name->name,
                                                       value, NULL)) > 0) {
        Py_BEGIN_CRITICAL_SECTION(guard);
        if (name->standard == NULL) {
            name->code = PyFunction_Check(value) ? Py_NewRef(PyFunction_GET_CODE(value)) : NULL;
            name->standard = Py_NewRef(value);
        }
        Py_END_CRITICAL_SECTION();
    }
    return value == name->standard &&
           (name->code == NULL || PyFunction_GET_CODE(value) == name->code);
}

_Atomic uint64_t rl_module_change_count = 1;

static int
count_change(PyDict_WatchEvent Py_UNUSED(event), PyObject *Py_UNUSED(globals),
             PyObject *Py_UNUSED(key), PyObject *Py_UNUSED(value))
{
    rl_module_change_count++;
    return 0;
}

/* Returns the owner's version, or 0 if a change to the owner would not be detected. */
static uint64_t
read_watched_version(rl_state *state, const rl_guarded_name *name)
{
    if (name->globals == NULL) {
        return rl_guarded_name_get_version(name);
    }
    uint64_t version = 0;
    /* A change is counted just before it is made, with this lock held. */
    Py_BEGIN_CRITICAL_SECTION(name->globals);
    if (state->has_dict_watcher && PyDict_Watch(state->dict_watcher_id, name->globals) == 0) {
        version = rl_guarded_name_get_version(name);
    }
    Py_END_CRITICAL_SECTION();
    return version;
}

bool
rl_guarded_name_refresh(rl_guard *guard, rl_guarded_name *name)
{
    PyObject *error = PyErr_GetRaisedException();
    /* The version is read first, so that a later change is not attributed to it. */
    uint64_t version = read_watched_version(guard->state, name);
    PyErr_Clear();
    PyObject *value = PyObject_GetAttr(name->owner, name->name);
    bool has_standard_value = value != NULL && match_standard_value(guard, name, value);
    Py_XDECREF(value);
    if (has_standard_value && version != 0) {
        name->version = version;
    }
    PyErr_SetRaisedException(error);
    return has_standard_value;
}

static int
init_guarded_name(rl_guarded_name *name, PyObject *pair)
{
    PyObject *owner, *attribute_name;
    name->version = RL_NO_VERSION;
    if (!PyTuple_Check(pair) || !PyArg_ParseTuple(pair, "OU", &owner, &attribute_name) ||
        !(PyType_Check(owner) || PyModule_Check(owner))) {
        PyErr_Format(PyExc_TypeError, "pair must be a tuple (class or module, str), got %R", pair);
        return -1;
    }
    name->owner = Py_NewRef(owner);
    name->globals = PyModule_Check(owner) ? PyModule_GetDict(owner) : NULL;
    name->name = Py_NewRef(attribute_name);
    PyUnicode_InternInPlace(&name->name);
    return 0;
}

/* Implements Guard(*pairs), where each pair is (owner, name). */
static PyObject *
guard_new(PyTypeObject *type, PyObject *pairs, PyObject *Py_UNUSED(keywords))
{
    rl_guard *guard = (rl_guard *)type->tp_alloc(type, PyTuple_GET_SIZE(pairs));
    if (guard == NULL) {
        return NULL;
    }
    guard->state = PyType_GetModuleState(type);
    for (Py_ssize_t i = 0; i < Py_SIZE(guard); i++) {
        if (init_guarded_name(&guard->names[i], PyTuple_GET_ITEM(pairs, i)) < 0) {
            Py_DECREF(guard);
            return NULL;
        }
        rl_guarded_name_refresh(guard, &guard->names[i]);
    }
    return (PyObject *)guard;
}

static PyObject *
guard_is_unpatched(rl_guard *guard, PyObject *Py_UNUSED(unused))
{
    return PyBool_FromLong(rl_guard_is_unpatched(guard));
}

/* tp_clear is not needed: a cycle through a guard also passes through a class or a module. */
static int
guard_traverse(rl_guard *guard, visitproc visit, void *arg)
{
    Py_VISIT(Py_TYPE(guard));
    for (Py_ssize_t i = 0; i < Py_SIZE(guard); i++) {
        PyObject *standard = guard->names[i].standard;
        Py_VISIT(guard->names[i].owner);
        Py_VISIT(standard);
    }
    return 0;
}

static void
guard_dealloc(rl_guard *guard)
{
    PyTypeObject *type = Py_TYPE(guard);
    PyObject_GC_UnTrack(guard);
    for (Py_ssize_t i = 0; i < Py_SIZE(guard); i++) {
        PyObject *standard = guard->names[i].standard;
        Py_XDECREF(guard->names[i].owner);
        Py_XDECREF(guard->names[i].name);
        Py_XDECREF(guard->names[i].code);
        Py_XDECREF(standard);
    }
    type->tp_free(guard);
    Py_DECREF(type);
}

/* PySys_Audit builds an event's arguments only if a hook is set, so this failure detects a hook. */
static PyObject *
fail_conversion(void *Py_UNUSED(unused))
{
    PyErr_SetNone(PyExc_LookupError);
    return NULL;
}

bool
rl_is_audited(void)
{
    bool audited = PySys_Audit("reactorloop", "O&", fail_conversion, NULL) < 0;
    if (audited) {
        PyErr_Clear();
    }
    return audited;
}

static PyObject *
is_audited(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    return PyBool_FromLong(rl_is_audited());
}

static PyMethodDef functions[] = {
    {"is_audited", is_audited, METH_NOARGS, "Return whether an audit hook is set."},
    {0},
};

static PyMethodDef methods[] = {
    {"is_unpatched", RL_METHOD(guard_is_unpatched), METH_NOARGS,
     "Return whether each name has its standard value."},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, guard_new},
    {Py_tp_methods, methods},
    {Py_tp_traverse, guard_traverse},
    {Py_tp_dealloc, guard_dealloc},
    {0, NULL},
};

static rl_guard *
create_guard(rl_state *state, const char *name)
{
    PyObject *pairs = PyMapping_GetItemString(state->stdlib.GUARDED_IN_C, name);
    PyObject *guard = pairs ? PyObject_CallObject((PyObject *)state->types.guard, pairs) : NULL;
    Py_XDECREF(pairs);
    return (rl_guard *)guard;
}

int
rl_guard_exec(PyObject *module)
{
    static PyType_Spec spec = {"reactorloop._core.Guard", sizeof(rl_guard), sizeof(rl_guarded_name),
                               RL_TYPE_FLAGS | Py_TPFLAGS_IMMUTABLETYPE, slots};
    rl_state *state = PyModule_GetState(module);
    /* An interpreter has few dict watchers. Without one, a module's name is looked up each time. */
    state->dict_watcher_id = PyDict_AddWatcher(count_change);
    state->has_dict_watcher = state->dict_watcher_id >= 0;
    PyErr_Clear();
    if (rl_add_type(module, &spec, NULL, &state->types.guard) < 0) {
        return -1;
    }
#define CREATE_GUARD(name)                           \
    state->guards.name = create_guard(state, #name); \
    if (state->guards.name == NULL) {                \
        return -1;                                   \
    }
    RL_GUARDS(CREATE_GUARD)
    return PyModule_AddFunctions(module, functions);
}

void
rl_guard_free(rl_state *state)
{
    PyObject *error = PyErr_GetRaisedException();
    if (state->has_dict_watcher) {
        state->has_dict_watcher = false;
        /* This call fails if the interpreter has already cleared the watcher. */
        (void)PyDict_ClearWatcher(state->dict_watcher_id);
    }
    PyErr_SetRaisedException(error);
}
