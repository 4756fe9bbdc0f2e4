/* A method of the loop that defers to the standard loop's method once a tool has replaced that.
 *
 * GuardedMethod(guard, override). The guard's first name is the standard method. */
#include "python/guard.h"

typedef PyObject *(*keywords_function)(PyObject *, PyObject *const *, Py_ssize_t, PyObject *);

typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    rl_guard *guard;
    PyObject *override;
    PyMethodDef *native_method;       /* the definition of `override`, if that is a C method */
    atomic_uint checked_type_version; /* tags the last class that passed check_self_type */
} guarded_method;

static PyObject *
bind_replacement(guarded_method *self, PyObject *loop)
{
    return rl_call_hook(self->guard->state, _get_standard_method, loop, self->guard->names[0].name);
}

static PyObject *
guarded_get(guarded_method *self, PyObject *loop, PyObject *type)
{
    bool unbound = loop == NULL || loop == Py_None;
    if (!unbound && !rl_guard_is_unpatched(self->guard)) {
        return bind_replacement(self, loop);
    }
    PyObject *function = self->override;
    descrgetfunc bind = Py_TYPE(function)->tp_descr_get;
    return bind == NULL ? Py_NewRef(function) : bind(function, loop, type);
}

/* Returns whether `loop` is a valid `self`. Caches the walk through the bases that a method
 * descriptor makes on every call. */
static bool
check_self_type(guarded_method *self, PyObject *loop)
{
    unsigned version = Py_TYPE(loop)->tp_version_tag;
    if (version != 0 &&
        version == atomic_load_explicit(&self->checked_type_version, memory_order_relaxed)) {
        return true;
    }
    bool is_instance = PyObject_TypeCheck(loop, PyDescr_TYPE(self->override));
    self->checked_type_version = is_instance ? version : 0;
    return is_instance;
}

static PyObject *
guarded_call(PyObject *object, PyObject *const *args, size_t nargsf, PyObject *kwnames)
{
    guarded_method *self = (guarded_method *)object;
    Py_ssize_t nargs = PyVectorcall_NARGS(nargsf);
    if (RL_UNLIKELY(nargs == 0)) {
        return PyErr_Format(PyExc_TypeError, "%U() missing required argument: 'self'",
                            self->guard->names[0].name);
    }
    if (RL_UNLIKELY(!rl_guard_is_unpatched(self->guard))) {
        PyObject *method = bind_replacement(self, args[0]);
        PyObject *result =
            method ? PyObject_Vectorcall(method, args + 1, (size_t)nargs - 1, kwnames) : NULL;
        Py_XDECREF(method);
        return result;
    }
    PyMethodDef *native_method = self->native_method;
    if (native_method != NULL && check_self_type(self, args[0])) {
        if (native_method->ml_flags == (METH_FASTCALL | METH_KEYWORDS)) {
            return ((keywords_function)(void (*)(void))native_method->ml_meth)(args[0], args + 1,
                                                                               nargs - 1, kwnames);
        }
        if (native_method->ml_flags == METH_NOARGS && nargs == 1 && kwnames == NULL) {
            return native_method->ml_meth(args[0], NULL);
        }
    }
    return PyObject_Vectorcall(self->override, args, nargsf, kwnames);
}

static PyObject *
guarded_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    rl_state *state = PyType_GetModuleState(type);
    PyObject *guard, *override;
    if (!PyArg_ParseTuple(args, "O!O", state->types.guard, &guard, &override)) {
        return NULL;
    }
    if (Py_SIZE(guard) == 0) {
        return PyErr_Format(PyExc_ValueError,
                            "guard must name the standard method, got a guard with 0 names");
    }
    guarded_method *self = (guarded_method *)type->tp_alloc(type, 0);
    if (self != NULL) {
        self->vectorcall = guarded_call;
        self->guard = (rl_guard *)Py_NewRef(guard);
        self->override = Py_NewRef(override);
        self->native_method = Py_IS_TYPE(override, &PyMethodDescr_Type)
                                  ? ((PyMethodDescrObject *) override)->d_method
                                  : NULL;
    }
    return (PyObject *)self;
}

static int
guarded_traverse(guarded_method *self, visitproc visit, void *arg)
{
    Py_VISIT(Py_TYPE(self));
    Py_VISIT(self->guard);
    Py_VISIT(self->override);
    return 0;
}

static void
guarded_dealloc(guarded_method *self)
{
    PyTypeObject *type = Py_TYPE(self);
    PyObject_GC_UnTrack(self);
    Py_DECREF(self->guard);
    Py_DECREF(self->override);
    type->tp_free(self);
    Py_DECREF(type);
}

static PyMemberDef members[] = {
    {"__vectorcalloffset__", T_PYSSIZET, offsetof(guarded_method, vectorcall), READONLY, NULL},
    {"guard", T_OBJECT, offsetof(guarded_method, guard), READONLY, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, guarded_new},
    {Py_tp_call, PyVectorcall_Call},
    {Py_tp_descr_get, guarded_get},
    {Py_tp_members, members},
    {Py_tp_traverse, guarded_traverse},
    {Py_tp_dealloc, guarded_dealloc},
    {0, NULL},
};

int
rl_guarded_method_exec(PyObject *module)
{
    static PyType_Spec spec = {"reactorloop._core.GuardedMethod", sizeof(guarded_method), 0,
                               RL_TYPE_FLAGS | Py_TPFLAGS_IMMUTABLETYPE |
                                   Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR,
                               slots};
    rl_state *state = PyModule_GetState(module);
    return rl_add_type(module, &spec, NULL, &state->types.guarded_method);
}
