/* guard.h: detecting that a tool has replaced a name in the standard library.
 *
 * A fast path replaces standard code that looks names up each time it runs. The path's guard lists
 * those names, and the path is taken only while each name has its standard value.
 * reactorloop/_cpython/patches.py has the lists. Every function here needs the GIL. */
#pragma once

#include "python/state.h"

/* An attribute of a class or a module. */
typedef struct {
    PyObject *owner, *name;
    PyObject *globals;            /* a module's dict, borrowed; NULL for a class */
    _Atomic(PyObject *) standard; /* the standard value, once it has been seen; set once */
    PyObject *code;               /* the code of `standard`, which some tools swap instead */
    _Atomic uint64_t version;     /* the owner's version at the last match, or RL_NO_VERSION */
} rl_guarded_name;

#define RL_NO_VERSION UINT64_MAX

typedef struct rl_guard {
    PyVarObject header;
    rl_state *state;
    rl_guarded_name names[];
} rl_guard;

bool rl_guarded_name_refresh(rl_guard *guard, rl_guarded_name *name);

/* Counts the changes to all guarded modules, since a dict has no version. */
extern _Atomic uint64_t rl_module_change_count;

static inline uint64_t
rl_guarded_name_get_version(const rl_guarded_name *name)
{
    if (name->globals == NULL) {
        return ((PyTypeObject *)name->owner)->tp_version_tag;
    }
    return atomic_load_explicit(&rl_module_change_count, memory_order_relaxed);
}

static inline bool
rl_guarded_name_is_unchanged(const rl_guarded_name *name)
{
    return atomic_load_explicit(&name->version, memory_order_acquire) ==
               rl_guarded_name_get_version(name) &&
           (name->code == NULL || PyFunction_GET_CODE(name->standard) == name->code);
}

/* Returns whether every name has its standard value. Cannot fail, and preserves the current
 * exception. Runs Python code only after an owner has changed. */
static inline bool
rl_guard_is_unpatched(rl_guard *guard)
{
    for (rl_guarded_name *name = guard->names; name < guard->names + Py_SIZE(guard); name++) {
        if (RL_UNLIKELY(!rl_guarded_name_is_unchanged(name)) &&
            !rl_guarded_name_refresh(guard, name)) {
            return false;
        }
    }
    return true;
}

/* Returns whether an audit hook is set. Raises no audit event. No exception may be set. */
bool rl_is_audited(void);

int rl_guard_exec(PyObject *module);
void rl_guard_free(rl_state *state);

/* guarded_method.c */
int rl_guarded_method_exec(PyObject *module);
