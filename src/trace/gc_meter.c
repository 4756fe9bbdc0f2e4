/* GcMeter is an entry for gc.callbacks that totals the duration and freed objects of collections.
 *
 * A callback written in Python would run the signal handlers that became pending during the
 * collection, and the collector would discard their exceptions, KeyboardInterrupt included.
 * The GIL guards the counters: the pacer is not used on free-threaded builds. */
#include "trace/gc_meter.h"

#include "os/clock.h"
#include "python/state.h"

#include <uv.h>

typedef struct {
    PyObject_HEAD
    uint64_t reset_time_ns;
    uint64_t collection_start_ns; /* 0 between collections */
    double collection_seconds;
    Py_ssize_t collection_count, full_collection_count, collected_object_count;
    /* `alarm` is called once, after the collection that takes collection_seconds to
     * alarm_seconds. Its return value is stored in alarm_result. */
    PyObject *alarm, *alarm_result;
    double alarm_seconds;
    /* wait() sleeps on wakeup_lock, which is unlocked only while has_wakeup is set. */
    PyThread_type_lock wakeup_lock;
    bool has_wakeup, wakes_on_collection;
} gc_meter;

#define OLDEST_GENERATION 2
#define MEMORY_POLL_INTERVAL_US 5000

static double
get_seconds_since(uint64_t start_ns)
{
    return (double)(rl_clock_now() - start_ns) / (double)RL_SECOND_NS;
}

/* Stores info[key] in *value. Returns -1 with an exception set on failure. */
static int
read_info_field(PyObject *info, const char *key, Py_ssize_t *value)
{
    PyObject *item = PyMapping_GetItemString(info, key);
    if (item == NULL) {
        return -1;
    }
    *value = PyLong_AsSsize_t(item);
    Py_DECREF(item);
    return PyErr_Occurred() ? -1 : 0;
}

static void
wake_waiter(gc_meter *self)
{
    if (!self->has_wakeup) {
        self->has_wakeup = true;
        PyThread_release_lock(self->wakeup_lock);
    }
}

static void
fire_alarm(gc_meter *self)
{
    PyObject *alarm = self->alarm;
    self->alarm = NULL;
    PyObject *result = PyObject_CallNoArgs(alarm);
    Py_DECREF(alarm);
    if (result == NULL) {
        /* The alarm starts a thread. If the system refuses, the collector stays unpaced. */
        PyErr_Clear();
        return;
    }
    Py_XSETREF(self->alarm_result, result);
}

static PyObject *
meter_call(gc_meter *self, PyObject *args, PyObject *Py_UNUSED(kwargs))
{
    const char *phase;
    PyObject *info;
    if (!PyArg_ParseTuple(args, "sO", &phase, &info)) {
        return NULL;
    }
    if (strcmp(phase, "start") == 0) {
        self->collection_start_ns = rl_clock_now();
        Py_RETURN_NONE;
    }
    if (self->collection_start_ns == 0) { /* the meter was registered during this collection */
        Py_RETURN_NONE;
    }
    Py_ssize_t generation, collected_count;
    if (read_info_field(info, "generation", &generation) < 0 ||
        read_info_field(info, "collected", &collected_count) < 0) {
        return NULL;
    }
    self->collection_seconds += get_seconds_since(self->collection_start_ns);
    self->collection_start_ns = 0;
    self->collection_count++;
    self->collected_object_count += collected_count;
    if (generation == OLDEST_GENERATION) {
        self->full_collection_count++;
    }
    if (self->wakes_on_collection) {
        wake_waiter(self);
    }
    bool is_armed = self->alarm != NULL && self->alarm != Py_None;
    if (is_armed && self->collection_seconds >= self->alarm_seconds) {
        fire_alarm(self);
    }
    Py_RETURN_NONE;
}

static PyObject *
meter_reset(gc_meter *self, PyObject *Py_UNUSED(unused))
{
    self->reset_time_ns = rl_clock_now();
    self->collection_start_ns = 0;
    self->collection_seconds = 0;
    self->collection_count = self->full_collection_count = self->collected_object_count = 0;
    Py_RETURN_NONE;
}

static PyObject *
meter_wake(gc_meter *self, PyObject *Py_UNUSED(unused))
{
    wake_waiter(self);
    Py_RETURN_NONE;
}

/* Polls without the GIL. Taking the GIL for each poll cost the loop's thread 5% of its time. */
static PyObject *
meter_wait(gc_meter *self, PyObject *args)
{
    double timeout_seconds;
    unsigned long long limit_bytes;
    int until_collection;
    if (!PyArg_ParseTuple(args, "dKp", &timeout_seconds, &limit_bytes, &until_collection)) {
        return NULL;
    }
    if (until_collection && self->collection_count > 0) {
        Py_RETURN_NONE;
    }
    self->wakes_on_collection = until_collection;
    uint64_t start_ns = rl_clock_now();
    bool was_woken = false;
    PyThreadState *thread_state = PyEval_SaveThread();
    while (get_seconds_since(start_ns) < timeout_seconds) {
        was_woken = PyThread_acquire_lock_timed(self->wakeup_lock, MEMORY_POLL_INTERVAL_US, 0) ==
                    PY_LOCK_ACQUIRED;
        size_t resident_bytes;
        if (was_woken || uv_resident_set_memory(&resident_bytes) < 0 ||
            resident_bytes > limit_bytes) {
            break;
        }
    }
    PyEval_RestoreThread(thread_state);
    self->wakes_on_collection = false;
    if (was_woken) {
        self->has_wakeup = false;
    }
    Py_RETURN_NONE;
}

static PyObject *
meter_new(PyTypeObject *type, PyObject *args, PyObject *kwargs)
{
    gc_meter *self = (gc_meter *)PyType_GenericNew(type, args, kwargs);
    if (self == NULL) {
        return NULL;
    }
    self->wakeup_lock = PyThread_allocate_lock();
    if (self->wakeup_lock == NULL) {
        Py_DECREF(self);
        return PyErr_NoMemory();
    }
    PyThread_acquire_lock(self->wakeup_lock, NOWAIT_LOCK);
    return (PyObject *)self;
}

static PyObject *
meter_get_elapsed_seconds(gc_meter *self, void *Py_UNUSED(closure))
{
    return PyFloat_FromDouble(get_seconds_since(self->reset_time_ns));
}

static int
meter_traverse(gc_meter *self, visitproc visit, void *arg)
{
    Py_VISIT(Py_TYPE(self));
    Py_VISIT(self->alarm);
    Py_VISIT(self->alarm_result);
    return 0;
}

static int
meter_clear(gc_meter *self)
{
    Py_CLEAR(self->alarm);
    Py_CLEAR(self->alarm_result);
    return 0;
}

static void
meter_dealloc(gc_meter *self)
{
    PyTypeObject *type = Py_TYPE(self);
    PyObject_GC_UnTrack(self);
    meter_clear(self);
    if (self->wakeup_lock != NULL) {
        PyThread_free_lock(self->wakeup_lock);
    }
    type->tp_free(self);
    Py_DECREF(type);
}

#define MEMBER(name, type, flags)                          \
    {                                                      \
#name, type, offsetof(gc_meter, name), flags, NULL \
    }

static PyMemberDef members[] = {
    MEMBER(collection_seconds, T_DOUBLE, READONLY),
    MEMBER(collection_count, T_PYSSIZET, READONLY),
    MEMBER(full_collection_count, T_PYSSIZET, READONLY),
    MEMBER(collected_object_count, T_PYSSIZET, READONLY),
    MEMBER(alarm, T_OBJECT, 0),
    MEMBER(alarm_result, T_OBJECT, 0),
    MEMBER(alarm_seconds, T_DOUBLE, 0),
    {0},
};

static PyGetSetDef attributes[] = {
    {"elapsed_seconds", (getter)meter_get_elapsed_seconds, NULL, "Real time since reset().", NULL},
    {0},
};

static PyMethodDef methods[] = {
    {"reset", RL_METHOD(meter_reset), METH_NOARGS, "Set the totals and elapsed_seconds to zero."},
    {"wait", RL_METHOD(meter_wait), METH_VARARGS,
     "Sleep until timeout_seconds have passed, resident memory exceeds limit_bytes, wake() is "
     "called or, if until_collection is true, collection_count is positive."},
    {"wake", RL_METHOD(meter_wake), METH_NOARGS, "End the current or the next wait()."},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, meter_new},     {Py_tp_call, meter_call},       {Py_tp_members, members},
    {Py_tp_getset, attributes}, {Py_tp_methods, methods},       {Py_tp_traverse, meter_traverse},
    {Py_tp_clear, meter_clear}, {Py_tp_dealloc, meter_dealloc}, {0, NULL},
};

/* Keeps the GIL: the call takes microseconds, and reacquiring the GIL can take milliseconds. */
static PyObject *
get_resident_bytes(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    size_t size;
    if (uv_resident_set_memory(&size) < 0) {
        Py_RETURN_NONE;
    }
    return PyLong_FromSize_t(size);
}

static PyMethodDef functions[] = {
    {"get_resident_bytes", get_resident_bytes, METH_NOARGS,
     "Return the process's resident set size, or None if it cannot be read."},
    {0},
};

int
rl_gc_meter_exec(PyObject *module)
{
    static PyType_Spec spec = {"reactorloop._core.GcMeter", sizeof(gc_meter), 0,
                               RL_TYPE_FLAGS | Py_TPFLAGS_IMMUTABLETYPE, slots};
    PyObject *type = PyType_FromModuleAndSpec(module, &spec, NULL);
    if (type == NULL) {
        return -1;
    }
    int status = PyModule_AddType(module, (PyTypeObject *)type);
    Py_DECREF(type);
    return status < 0 ? -1 : PyModule_AddFunctions(module, functions);
}
