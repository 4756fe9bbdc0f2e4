/* Passes the results of the standard clock functions through a Python callback.
 *
 * A module that has run `from time import monotonic` references the function object itself, so the
 * patch replaces the C function pointer in the method table. All interpreters of a process share
 * that table, hence the static variables. Only the main interpreter's calls reach the callback.
 * The caller of patch_clocks() serializes its calls. */
#include "python/clock_patch.h"
#include "python/calls.h"

#include <datetime.h>

#define NOARGS_FUNCTIONS(X) X(monotonic) X(monotonic_ns) X(time) X(time_ns) X(today) X(utcnow)
#define DECLARE_INDEX(name) INDEX_##name,
enum { NOARGS_FUNCTIONS(DECLARE_INDEX) INDEX_now, INDEX_sleep, FUNCTION_COUNT };

typedef PyObject *(*fastcall_function)(PyObject *, PyObject *const *, Py_ssize_t, PyObject *);

static struct {
    PyMethodDef *entry; /* NULL if this Python lacks the function or uses other calling flags */
    PyCFunction original;
} targets[FUNCTION_COUNT];

/* Any thread may be about to call the callback, so the reference to it is never released. */
static _Atomic(PyObject *) active_callback;
static PyObject *retained_callback;

static bool
is_main_interpreter(void)
{
    return PyInterpreterState_Get() == PyInterpreterState_Main();
}

/* Returns a borrowed reference, or NULL if the current call must get the real result. */
static PyObject *
get_callback(void)
{
    PyObject *callback = active_callback;
    return callback != NULL && is_main_interpreter() && Py_IsInitialized() ? callback : NULL;
}

/* Returns callback(name, real_result). Steals `real_result`, which may be NULL. */
static PyObject *
substitute_result(const char *name, PyObject *real_result)
{
    PyObject *callback = real_result == NULL ? NULL : get_callback();
    if (callback == NULL) {
        return real_result;
    }
    return PyObject_CallFunction(callback, "sN", name, real_result);
}

#define DEFINE_PATCH(name)                                                             \
    static PyObject *patched_##name(PyObject *self, PyObject *unused)                  \
    {                                                                                  \
        return substitute_result(#name, targets[INDEX_##name].original(self, unused)); \
    }
NOARGS_FUNCTIONS(DEFINE_PATCH)

static PyObject *
patched_now(PyObject *type, PyObject *const *args, Py_ssize_t nargs, PyObject *kwnames)
{
    fastcall_function original = (fastcall_function)(void (*)(void))targets[INDEX_now].original;
    return substitute_result("now", original(type, args, nargs, kwnames));
}

/* Calls callback("sleep", seconds) first. Unless that returns None, its result is called after a
 * completed sleep. */
static PyObject *
patched_sleep(PyObject *module, PyObject *seconds)
{
    PyObject *callback = get_callback();
    if (callback == NULL) {
        return targets[INDEX_sleep].original(module, seconds);
    }
    PyObject *on_wakeup = PyObject_CallFunction(callback, "sO", "sleep", seconds);
    if (on_wakeup == NULL) {
        return NULL;
    }
    int status = rl_result_discard(targets[INDEX_sleep].original(module, seconds));
    if (status == 0 && on_wakeup != Py_None) {
        status = rl_result_discard(PyObject_CallNoArgs(on_wakeup));
    }
    Py_DECREF(on_wakeup);
    return rl_status_to_none(status);
}

#define PATCH_ENTRY(name) {#name, patched_##name, METH_NOARGS, NULL},
static const PyMethodDef patches[FUNCTION_COUNT] = {
    NOARGS_FUNCTIONS(PATCH_ENTRY){"now", RL_METHOD(patched_now), METH_FASTCALL | METH_KEYWORDS,
                                  NULL},
    {"sleep", patched_sleep, METH_O, NULL},
};

static void
search_method_table(PyMethodDef *table)
{
    for (PyMethodDef *entry = table; entry != NULL && entry->ml_name != NULL; entry++) {
        for (int i = 0; i < FUNCTION_COUNT; i++) {
            if (targets[i].entry == NULL && strcmp(entry->ml_name, patches[i].ml_name) == 0 &&
                (entry->ml_flags & ~METH_CLASS) == patches[i].ml_flags) {
                targets[i].original = entry->ml_meth;
                targets[i].entry = entry;
            }
        }
    }
}

/* Searches the method tables, because a tool may have replaced the modules' attributes. */
static int
find_targets(void)
{
    PyObject *time_module = PyImport_ImportModule("time");
    PyModuleDef *definition = time_module == NULL ? NULL : PyModule_GetDef(time_module);
    Py_XDECREF(time_module);
    if (PyErr_Occurred()) {
        return -1;
    }
    PyDateTime_IMPORT;
    if (PyDateTimeAPI == NULL) {
        return -1;
    }
    if (definition != NULL) {
        search_method_table(definition->m_methods); /* first, because datetime has time() too */
        search_method_table(PyDateTimeAPI->DateTimeType->tp_methods);
        search_method_table(PyDateTimeAPI->DateType->tp_methods);
    }
    return 0;
}

/* patch_clocks(callback): None removes the patch. The first call records the original functions.
 * An entry that another tool, such as time-machine, has replaced since then is not modified. */
static PyObject *
patch_clocks(PyObject *Py_UNUSED(module), PyObject *callback)
{
    if (!is_main_interpreter()) {
        Py_RETURN_NONE;
    }
    if (targets[INDEX_monotonic].entry == NULL && find_targets() < 0) {
        return NULL;
    }
    bool enable = callback != Py_None;
    if (enable && callback != retained_callback) {
        retained_callback = Py_NewRef(callback);
    }
    active_callback = enable ? callback : NULL;
    for (int i = 0; i < FUNCTION_COUNT; i++) {
        PyCFunction expected = enable ? targets[i].original : patches[i].ml_meth;
        PyCFunction replacement = enable ? patches[i].ml_meth : targets[i].original;
        if (targets[i].entry != NULL && targets[i].entry->ml_meth == expected) {
            targets[i].entry->ml_meth = replacement;
        }
    }
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"patch_clocks", patch_clocks, METH_O, NULL},
    {0},
};

int
rl_clock_patch_exec(PyObject *module)
{
    return PyModule_AddFunctions(module, functions);
}
