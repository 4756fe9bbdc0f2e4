#include "python/state.h"

static _Atomic(PyModuleDef *) definition; /* all interpreters share this definition */

rl_state *
rl_state_find(PyTypeObject *type)
{
    PyObject *module = PyType_GetModuleByDef(type, definition);
    return module == NULL ? NULL : PyModule_GetState(module);
}

int
rl_add_type(PyObject *module, PyType_Spec *spec, PyObject *base, PyTypeObject **type)
{
    *type = (PyTypeObject *)PyType_FromModuleAndSpec(module, spec, base);
    return *type == NULL ? -1 : PyModule_AddType(module, *type);
}

/* Stores `value` in `field`, and returns -1 from the calling function if `value` is NULL. */
#define STORE(field, value) \
    (field) = (value);      \
    if ((field) == NULL) {  \
        return -1;          \
    }

static int
load_objects(rl_state *state, PyObject *stdlib)
{
#define INTERN(name) STORE(state->names.name, PyUnicode_InternFromString(#name))
#define INTERN_HOOK(type, name) STORE(state->hooks.name, PyUnicode_InternFromString(#name))
#define IMPORT(name) STORE(state->stdlib.name, PyObject_GetAttrString(stdlib, #name))
    RL_NAMES(INTERN)
    RL_HOOKS(INTERN_HOOK)
    RL_IMPORTS(IMPORT)
    return 0;
}

int
rl_state_exec(PyObject *module)
{
    definition = PyModule_GetDef(module);
    rl_state *state = PyModule_GetState(module);
    state->gil = rl_gil_find();
    PyObject *stdlib = PyImport_ImportModule("reactorloop._cpython.names");
    if (stdlib == NULL) {
        return -1;
    }
    int status = load_objects(state, stdlib);
    Py_DECREF(stdlib);
    return status;
}

int
rl_state_traverse(PyObject *module, visitproc visit, void *arg)
{
    rl_state *state = PyModule_GetState(module);
#define VISIT_IMPORT(name) Py_VISIT(state->stdlib.name);
#define VISIT_GUARD(name) Py_VISIT(state->guards.name);
#define VISIT_TYPE(name) Py_VISIT(state->types.name);
    RL_IMPORTS(VISIT_IMPORT)
    RL_GUARDS(VISIT_GUARD)
    RL_TYPES(VISIT_TYPE)
    return 0;
}

void
rl_state_free(rl_state *state)
{
#define CLEAR_NAME(name) Py_CLEAR(state->names.name);
#define CLEAR_HOOK(type, name) Py_CLEAR(state->hooks.name);
#define CLEAR_IMPORT(name) Py_CLEAR(state->stdlib.name);
#define CLEAR_GUARD(name) Py_CLEAR(state->guards.name);
#define CLEAR_TYPE(name) Py_CLEAR(state->types.name);
    RL_NAMES(CLEAR_NAME)
    RL_HOOKS(CLEAR_HOOK)
    RL_IMPORTS(CLEAR_IMPORT)
    RL_GUARDS(CLEAR_GUARD)
    RL_TYPES(CLEAR_TYPE)
}
