#include "python/views.h"

int
rl_view_acquire_source(PyObject *data, Py_buffer *view, const char *error_format)
{
    if (PyObject_CheckBuffer(data)) {
        return PyObject_GetBuffer(data, view, PyBUF_SIMPLE);
    }
    PyObject *type_name = PyType_GetName(Py_TYPE(data));
    if (type_name != NULL) {
        PyErr_Format(PyExc_TypeError, error_format, type_name);
        Py_DECREF(type_name);
    }
    return -1;
}

int
rl_view_acquire_destination(PyObject *buffer, Py_buffer *view)
{
    if (PyObject_GetBuffer(buffer, view, PyBUF_WRITABLE) == 0) {
        return 0;
    }
    PyErr_Format(PyExc_TypeError,
                 "recv_into() argument 'buffer' must be read-write bytes-like object, not %s",
                 Py_TYPE(buffer)->tp_name);
    return -1;
}

int
rl_views_open(rl_views *views, PyObject *const *args, Py_ssize_t nargs, PyObject *kwnames)
{
    static const rl_signature signature = {"writelines", {"list_of_data"}, 1, false};
    PyObject *iterable;
    if (rl_parse_one_argument(&signature, args, nargs, kwnames, &iterable) < 0) {
        return -1;
    }
    PyObject *items = PySequence_Tuple(iterable);
    if (items == NULL) {
        return -1;
    }
    Py_ssize_t item_count = PyTuple_GET_SIZE(items);
    bool fits_inline = (size_t)item_count <= Py_ARRAY_LENGTH(views->inline_items);
    views->items = fits_inline ? views->inline_items : PyMem_New(Py_buffer, (size_t)item_count);
    views->count = 0;
    if (views->items == NULL) {
        Py_DECREF(items);
        PyErr_NoMemory();
        return -1;
    }
    while (views->count < item_count &&
           PyObject_GetBuffer(PyTuple_GET_ITEM(items, views->count), &views->items[views->count],
                              PyBUF_SIMPLE) == 0) {
        views->count++;
    }
    Py_DECREF(items);
    if (views->count < item_count) {
        rl_views_close(views);
        return -1;
    }
    return 0;
}

void
rl_views_close(rl_views *views)
{
    for (Py_ssize_t i = 0; i < views->count; i++) {
        PyBuffer_Release(&views->items[i]);
    }
    if (views->items != views->inline_items) {
        PyMem_Free(views->items);
    }
}

typedef struct {
    PyObject_HEAD
    char *data; /* NULL after rl_span_release */
    Py_ssize_t size;
    bool writable;
} span;

PyObject *
rl_span_new(rl_state *state, const char *data, Py_ssize_t size, bool writable)
{
    span *self = PyObject_New(span, state->types.span);
    if (self != NULL) {
        self->data = (char *)data;
        self->size = size;
        self->writable = writable;
    }
    return (PyObject *)self;
}

void
rl_span_release(PyObject *object)
{
    if (object != NULL) {
        ((span *)object)->data = NULL;
        Py_DECREF(object);
    }
}

static int
span_get_buffer(span *self, Py_buffer *view, int flags)
{
    if (self->data == NULL) {
        view->obj = NULL;
        PyErr_Format(PyExc_BufferError,
                     "cannot export a Span of size=%zd: its buffer has been released", self->size);
        return -1;
    }
    return PyBuffer_FillInfo(view, (PyObject *)self, self->data, self->size, !self->writable,
                             flags);
}

int
rl_views_exec(PyObject *module)
{
    static PyType_Slot slots[] = {{Py_bf_getbuffer, span_get_buffer}, {0, NULL}};
    static PyType_Spec spec = {"reactorloop._core.Span", sizeof(span), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE | RL_NOT_CONSTRUCTIBLE,
                               slots};
    rl_state *state = PyModule_GetState(module);
    return rl_add_type(module, &spec, NULL, &state->types.span);
}
