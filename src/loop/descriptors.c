/* These functions implement add_reader, add_writer, remove_reader and remove_writer. */
#include "loop/methods.h"

/* PUBLIC rejects a descriptor that a transport owns. PRIVATE, like the standard loop's private
 * methods, skips that check, takes a context and returns the handle. BACKGROUND is like PUBLIC, but
 * its handle does not keep run_until_idle() running. */
typedef enum { PUBLIC, PRIVATE, BACKGROUND } watch_mode;

/* Returns the descriptor of `file`, which is an integer or a file object, or -1. */
static int
resolve_descriptor(rl_loop *loop, PyObject *file, watch_mode mode)
{
    PyObject *fd_object =
        PyLong_Check(file) ? Py_NewRef(file) : rl_call_method(loop->state->names.fileno, file);
    Py_XSETREF(fd_object, fd_object == NULL ? NULL : PyNumber_Long(fd_object));
    if (fd_object == NULL) {
        if (PyErr_ExceptionMatches(PyExc_AttributeError) ||
            PyErr_ExceptionMatches(PyExc_TypeError) || PyErr_ExceptionMatches(PyExc_ValueError)) {
            PyErr_Clear();
            PyErr_Format(PyExc_ValueError, "Invalid file object: %R", file);
        }
        return -1;
    }
    int fd = -1;
    if (PyArg_Parse(fd_object, "i", &fd) && fd < 0) {
        fd = rl_watch_find_file(loop, file); /* `file` may have been closed while it was watched */
        if (fd < 0) {
            PyErr_Format(PyExc_ValueError, "Invalid file descriptor: %R", fd_object);
        }
    }
    Py_DECREF(fd_object);
    return fd < 0 || (mode != PRIVATE && rl_watch_check_unowned(loop, fd, file) < 0) ? -1 : fd;
}

static PyObject *
add_watch(const char *method, rl_direction direction, watch_mode mode, RL_KEYWORD_PARAMETERS)
{
    rl_signature signature = {method, {"fd", "callback"}, 2, true};
    PyObject *values[2], *context = NULL;
    if (rl_parse_arguments(&signature, args, nargs, kwnames, values,
                           mode == PRIVATE ? &context : NULL) < 0 ||
        rl_loop_check_open(loop) < 0) {
        return NULL;
    }
    int fd = resolve_descriptor(loop, values[0], mode);
    Py_ssize_t parsed_count = Py_MIN(nargs, 2);
    rl_handle *handle = fd < 0 ? NULL
                               : rl_handle_new(loop, 0, context, values[1], args + parsed_count,
                                               nargs - parsed_count);
    if (handle == NULL) {
        return NULL;
    }
    handle->background = mode == BACKGROUND;
    int status = rl_watch_add(loop, fd, direction, handle, false, values[0]);
    if (status == 0 && mode == PRIVATE) {
        return (PyObject *)handle;
    }
    Py_DECREF(handle);
    return rl_status_to_none(status);
}

static PyObject *
remove_watch(const char *method, rl_direction direction, watch_mode mode, RL_KEYWORD_PARAMETERS)
{
    rl_signature signature = {method, {"fd"}, 1, false};
    PyObject *file;
    if (rl_parse_arguments(&signature, args, nargs, kwnames, &file, NULL) < 0) {
        return NULL;
    }
    if (loop->closed) {
        Py_RETURN_FALSE;
    }
    int fd = resolve_descriptor(loop, file, mode);
    return fd < 0 ? NULL : PyBool_FromLong(rl_watch_remove(loop, fd, direction, NULL));
}

PyObject *
rl_loop_check_fd_unowned(rl_loop *loop, PyObject *file)
{
    return rl_status_to_none(resolve_descriptor(loop, file, PUBLIC));
}

#define DEFINE_METHOD(function, implementation, method, direction, mode)            \
    PyObject *function(RL_KEYWORD_PARAMETERS)                                       \
    {                                                                               \
        return implementation(method, direction, mode, loop, args, nargs, kwnames); \
    }

DEFINE_METHOD(rl_loop_add_reader, add_watch, "add_reader", RL_READER, PUBLIC)
DEFINE_METHOD(rl_loop_add_writer, add_watch, "add_writer", RL_WRITER, PUBLIC)
DEFINE_METHOD(rl_loop_add_background_reader, add_watch, "add_reader", RL_READER, BACKGROUND)
DEFINE_METHOD(rl_loop_add_reader_unchecked, add_watch, "add_reader", RL_READER, PRIVATE)
DEFINE_METHOD(rl_loop_add_writer_unchecked, add_watch, "add_writer", RL_WRITER, PRIVATE)
DEFINE_METHOD(rl_loop_remove_reader, remove_watch, "remove_reader", RL_READER, PUBLIC)
DEFINE_METHOD(rl_loop_remove_writer, remove_watch, "remove_writer", RL_WRITER, PUBLIC)
DEFINE_METHOD(rl_loop_remove_reader_unchecked, remove_watch, "remove_reader", RL_READER, PRIVATE)
DEFINE_METHOD(rl_loop_remove_writer_unchecked, remove_watch, "remove_writer", RL_WRITER, PRIVATE)
