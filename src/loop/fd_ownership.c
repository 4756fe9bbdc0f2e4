/* Tracks the descriptors that transports own, which add_reader and the sock_* calls must reject. */
#include "loop/watch_table.h"

int
rl_watch_set_owner(rl_loop *loop, int fd, PyObject *transport)
{
    rl_lock(&loop->lock);
    int status = rl_watch_reserve(loop, fd);
    if (status == 0) {
        rl_watch_get_entry(loop, fd)->owner = transport;
    }
    rl_unlock(&loop->lock);
    return rl_loop_raise_status(loop, status);
}

void
rl_watch_clear_owner(rl_loop *loop, int fd, PyObject *transport)
{
    rl_lock(&loop->lock);
    rl_watch *watch = rl_watch_get_entry(loop, fd);
    if (watch != NULL && watch->owner == transport) {
        watch->owner = NULL;
    }
    rl_unlock(&loop->lock);
}

int
rl_watch_check_unowned(rl_loop *loop, int fd, PyObject *reported_file)
{
    PyObject *transport = NULL; /* set only if a handle keeps the transport alive */
    rl_lock(&loop->lock);
    rl_watch *watch = rl_watch_get_entry(loop, fd);
    PyObject *owner = watch == NULL ? NULL : (PyObject *)watch->owner;
    for (int direction = RL_READER; owner != NULL && direction <= RL_WRITER; direction++) {
        if (transport == NULL && watch->handles[direction] &&
            rl_handle_has_owner(watch->handles[direction], owner)) {
            transport = Py_NewRef(owner);
        }
    }
    rl_unlock(&loop->lock);
    if (owner == NULL) {
        return 0;
    }
    PyObject *file = reported_file != NULL ? Py_NewRef(reported_file) : PyLong_FromLong(fd);
    if (file != NULL) {
        PyErr_Format(PyExc_RuntimeError,
                     transport != NULL ? "File descriptor %R is used by transport %R"
                                       : "File descriptor %R is used by transport <idle>",
                     file, transport);
    }
    Py_XDECREF(file);
    Py_XDECREF(transport);
    return -1;
}
