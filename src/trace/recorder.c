#include "trace/recorder.h"

#include "os/clock.h"

#define INITIAL_EVENT_COUNT ((size_t)1024)
#define PREFETCH_OFFSET ((size_t)3)

/* `name` and `thread_name` are exact strings, so releasing them runs no Python code. */
typedef struct {
    PyObject *name, *thread_name;
    uint64_t due_ns, started_ns, finished_ns;
    rl_trace_kind kind;
} event;

/* A ring buffer of events in recording order, guarded by `state->recorders.lock`. A snapshot is
 * immutable and needs no lock. */
typedef struct rl_recorder {
    PyObject_HEAD
    rl_state *state;
    PyObject *module; /* keeps `state` valid */
    event *events;
    size_t first_index, count, allocated_count, capacity;
    uint64_t window_ns; /* retention time; with 0, events never expire and new ones are dropped */
    size_t dropped_count;
    uint64_t last_dropped_ns; /* when the last dropped event finished */
    bool is_snapshot;
} rl_recorder;

static event *
get_event(const rl_recorder *self, size_t offset)
{
    size_t index = self->first_index + offset;
    return &self->events[index < self->allocated_count ? index : index - self->allocated_count];
}

static bool
has_expired(const rl_recorder *self, uint64_t finished_ns, uint64_t now_ns)
{
    return self->window_ns != 0 && finished_ns + self->window_ns < now_ns;
}

static size_t
count_dropped(const rl_recorder *self, uint64_t now_ns)
{
    return has_expired(self, self->last_dropped_ns, now_ns) ? 0 : self->dropped_count;
}

static void
record_drop(rl_recorder *self, uint64_t finished_ns, uint64_t now_ns)
{
    self->dropped_count = count_dropped(self, now_ns) + 1;
    self->last_dropped_ns = Py_MAX(self->last_dropped_ns, finished_ns);
}

/* Returns a new array of the events from `offset` on, or NULL. */
static event *
copy_events(const rl_recorder *self, size_t offset)
{
    event *events = PyMem_RawMalloc((self->count - offset) * sizeof *events);
    for (size_t i = offset; events != NULL && i < self->count; i++) {
        events[i - offset] = *get_event(self, i);
    }
    return events;
}

/* Doubles the full buffer up to `capacity`. Leaves it unchanged if allocation fails. */
static void
grow_buffer(rl_recorder *self)
{
    size_t slot_count =
        Py_MIN(self->capacity, Py_MAX(INITIAL_EVENT_COUNT, 2 * self->allocated_count));
    size_t added_count = slot_count - self->allocated_count;
    event *events =
        added_count == 0 ? NULL : PyMem_RawRealloc(self->events, slot_count * sizeof *events);
    if (events == NULL) {
        return;
    }
    if (self->first_index > 0) { /* The ring has wrapped, so its older part moves to the end. */
        event *oldest = events + self->first_index;
        memmove(oldest + added_count, oldest,
                (self->allocated_count - self->first_index) * sizeof *events);
        self->first_index += added_count;
    }
    self->events = events;
    self->allocated_count = slot_count;
}

/* Appends `new_event`. If that overwrites the oldest event, moves the oldest to `evicted`. */
static void
append_event(rl_recorder *self, const event *new_event, event *evicted)
{
    uint64_t now_ns = new_event->finished_ns;
    bool is_oldest_expired =
        self->count > 0 && has_expired(self, get_event(self, 0)->finished_ns, now_ns);
    if (self->count == self->allocated_count && !is_oldest_expired) {
        grow_buffer(self);
    }
    bool has_capacity = self->count < self->allocated_count;
    if (new_event->name == NULL || (!has_capacity && (self->window_ns == 0 || self->count == 0))) {
        record_drop(self, now_ns, now_ns);
        return;
    }
    if (!has_capacity) {
        *evicted = *get_event(self, 0);
        self->first_index =
            self->first_index + 1 < self->allocated_count ? self->first_index + 1 : 0;
        self->count--;
        if (!is_oldest_expired) {
            record_drop(self, evicted->finished_ns, now_ns);
        }
    }
    Py_INCREF(new_event->name);
    Py_INCREF(new_event->thread_name);
    *get_event(self, self->count++) = *new_event;
    /* A full ring is larger than the CPU's caches, and this slot is soon overwritten. */
    __builtin_prefetch(get_event(self, Py_MIN(PREFETCH_OFFSET, self->count - 1)), 1, 0);
}

void
rl_trace_record(rl_state *state, rl_trace_kind kind, PyObject *name, PyObject *thread_name,
                uint64_t due_ns, uint64_t started_ns, uint64_t finished_ns)
{
    bool has_name = name != NULL && PyUnicode_CheckExact(name) && PyUnicode_CheckExact(thread_name);
    event new_event = {has_name ? name : NULL, thread_name, due_ns, started_ns, finished_ns, kind};
    event evicted[RL_MAX_RECORDERS];
    rl_lock(&state->recorders.lock);
    int recorder_count = state->recorders.count;
    for (int i = 0; i < recorder_count; i++) {
        evicted[i].name = evicted[i].thread_name = NULL;
        append_event(state->recorders.entries[i], &new_event, &evicted[i]);
    }
    rl_unlock(&state->recorders.lock);
    for (int i = 0; i < recorder_count; i++) {
        Py_XDECREF(evicted[i].name);
        Py_XDECREF(evicted[i].thread_name);
    }
}

static rl_recorder *
allocate_recorder(PyTypeObject *type)
{
    rl_recorder *self = (rl_recorder *)type->tp_alloc(type, 0);
    if (self != NULL) {
        self->module = Py_NewRef(PyType_GetModule(type));
        self->state = PyModule_GetState(self->module);
    }
    return self;
}

/* Recorder(capacity, window_seconds) starts recording immediately. */
static PyObject *
recorder_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    int capacity;
    double window_seconds;
    rl_recorder *self =
        PyArg_ParseTuple(args, "id", &capacity, &window_seconds) ? allocate_recorder(type) : NULL;
    if (self == NULL) {
        return NULL;
    }
    self->capacity = (size_t)Py_MAX(capacity, 0);
    self->window_ns = window_seconds > 0 ? (uint64_t)(Py_MIN(window_seconds, 1e9) * 1e9) + 1 : 0;
    rl_lock(&self->state->recorders.lock);
    bool is_at_limit = self->state->recorders.count == RL_MAX_RECORDERS;
    if (!is_at_limit) {
        self->state->recorders.entries[self->state->recorders.count++] = self;
    }
    rl_unlock(&self->state->recorders.lock);
    if (is_at_limit) {
        Py_DECREF(self);
        return PyErr_Format(PyExc_RuntimeError,
                            "%d traces are already recording, which is the limit",
                            RL_MAX_RECORDERS);
    }
    return (PyObject *)self;
}

static void
stop_recording(rl_recorder *self)
{
    rl_state *state = self->state;
    rl_lock(&state->recorders.lock);
    for (int i = 0; i < state->recorders.count; i++) {
        if (state->recorders.entries[i] == self) {
            state->recorders.entries[i] = state->recorders.entries[--state->recorders.count];
        }
    }
    rl_unlock(&state->recorders.lock);
}

static PyObject *
recorder_stop(rl_recorder *self, PyObject *Py_UNUSED(unused))
{
    stop_recording(self);
    Py_RETURN_NONE;
}

static void
recorder_dealloc(rl_recorder *self)
{
    PyTypeObject *type = Py_TYPE(self);
    stop_recording(self);
    for (size_t i = 0; i < self->count; i++) {
        Py_DECREF(get_event(self, i)->name);
        Py_DECREF(get_event(self, i)->thread_name);
    }
    PyMem_RawFree(self->events);
    Py_DECREF(self->module);
    type->tp_free(self);
    Py_DECREF(type);
}

/* Returns an immutable copy that contains the unexpired events. */
static PyObject *
recorder_create_snapshot(rl_recorder *self, PyObject *Py_UNUSED(unused))
{
    rl_recorder *copy = allocate_recorder(Py_TYPE(self));
    if (copy == NULL) {
        return NULL;
    }
    uint64_t now_ns = rl_clock_now();
    rl_lock(&self->state->recorders.lock);
    size_t expired_count = 0;
    while (expired_count < self->count &&
           has_expired(self, get_event(self, expired_count)->finished_ns, now_ns)) {
        expired_count++;
    }
    copy->events = copy_events(self, expired_count);
    copy->count = copy->allocated_count = copy->events == NULL ? 0 : self->count - expired_count;
    for (size_t i = 0; i < copy->count; i++) {
        Py_INCREF(copy->events[i].name);
        Py_INCREF(copy->events[i].thread_name);
    }
    copy->dropped_count = count_dropped(self, now_ns);
    rl_unlock(&self->state->recorders.lock);
    copy->is_snapshot = true;
    if (copy->events == NULL) {
        Py_DECREF(copy);
        return PyErr_NoMemory();
    }
    return (PyObject *)copy;
}

/* Returns the fields of Event in _observe/timeline.py. Only a snapshot can be indexed. */
static PyObject *
recorder_get_item(rl_recorder *self, Py_ssize_t offset)
{
    if (!self->is_snapshot || offset < 0 || (size_t)offset >= self->count) {
        return PyErr_Format(PyExc_IndexError, "index must be in range(%zu), got %zd",
                            self->is_snapshot ? self->count : 0, offset);
    }
    const event *entry = &self->events[offset];
    return Py_BuildValue("iOOddd", entry->kind, entry->name, entry->thread_name,
                         (double)entry->due_ns / 1e9, (double)entry->started_ns / 1e9,
                         (double)entry->finished_ns / 1e9);
}

static Py_ssize_t
recorder_get_length(rl_recorder *self)
{
    return self->is_snapshot ? (Py_ssize_t)self->count : 0;
}

static PyObject *
recorder_get_dropped(rl_recorder *self, void *Py_UNUSED(closure))
{
    rl_lock(&self->state->recorders.lock);
    size_t dropped_count = count_dropped(self, rl_clock_now());
    rl_unlock(&self->state->recorders.lock);
    return PyLong_FromSize_t(dropped_count);
}

static PyMethodDef methods[] = {
    {"snapshot", RL_METHOD(recorder_create_snapshot), METH_NOARGS, NULL},
    {"stop", RL_METHOD(recorder_stop), METH_NOARGS, NULL},
    {0},
};

static PyGetSetDef attributes[] = {
    {"dropped", (getter)recorder_get_dropped, NULL, NULL, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, recorder_new},
    {Py_tp_dealloc, recorder_dealloc},
    {Py_tp_methods, methods},
    {Py_tp_getset, attributes},
    {Py_tp_iter, PySeqIter_New},
    {Py_sq_item, recorder_get_item},
    {Py_sq_length, recorder_get_length},
    {0, NULL},
};

static PyType_Spec spec = {"reactorloop._core.Recorder", sizeof(rl_recorder), 0, Py_TPFLAGS_DEFAULT,
                           slots};

static PyObject *
get_real_time(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    return PyFloat_FromDouble((double)rl_clock_now() / 1e9);
}

static PyMethodDef functions[] = {
    {"get_real_time", get_real_time, METH_NOARGS, "Return the unpatched time.monotonic()."},
    {0},
};

int
rl_recorder_exec(PyObject *module)
{
    rl_state *state = PyModule_GetState(module);
    return PyModule_AddFunctions(module, functions) < 0
               ? -1
               : rl_add_type(module, &spec, NULL, &state->types.recorder);
}
