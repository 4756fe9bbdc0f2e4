#include "loop/watch_table.h"

#include "os/descriptors.h"

int
rl_watch_reserve(rl_loop *loop, int fd)
{
    rl_watches *watches = &loop->watches;
    if (loop->closed) {
        return -ESHUTDOWN;
    }
    if (rl_watch_get_entry(loop, fd) != NULL) {
        return 0;
    }
    if (rl_descriptor_check(fd) < 0) { /* an invalid `fd` must not grow the table */
        return -errno;
    }
    size_t size = (size_t)fd + (size_t)fd / 4 + 16;
    rl_watch *by_fd = PyMem_Realloc(watches->by_fd, size * sizeof *by_fd);
    if (by_fd == NULL) {
        return -ENOMEM;
    }
    memset(by_fd + watches->size, 0, (size - watches->size) * sizeof *by_fd);
    watches->by_fd = by_fd;
    watches->size = size;
    return 0;
}

int
rl_watch_synchronize(rl_loop *loop, int fd, rl_watch *watch)
{
    unsigned interest = RL_ONCE;
    for (int direction = RL_READER; direction <= RL_WRITER; direction++) {
        if (watch->handles[direction] != NULL) {
            interest |= direction == RL_READER ? RL_READABLE : RL_WRITABLE;
            interest &= watch->once[direction] ? ~0U : ~(unsigned)RL_ONCE;
        }
    }
    interest = interest == RL_ONCE ? 0 : interest;
    /* An inherited reactor is shared with the parent. Its replacement is filled from this table. */
    if ((interest == 0 && !watch->armed) || rl_loop_is_inherited(loop)) {
        return 0;
    }
    uint32_t tag = (watch->tag | RL_TAG_ONCE) + 1 + (interest & RL_ONCE ? RL_TAG_ONCE : 0);
    int status =
        loop->poller.backend->watch(loop->poller.reactor, fd, tag, interest, watch->registered);
    if (status == 0 || interest == 0) {
        watch->tag = tag;
        watch->armed = watch->registered = interest != 0;
    }
    return status;
}

static rl_handle *
exchange_handle(rl_loop *loop, rl_watch *watch, rl_direction direction, rl_handle *handle)
{
    rl_handle *previous = watch->handles[direction];
    watch->handles[direction] = handle;
    if ((handle == NULL) != (previous == NULL)) {
        atomic_store_explicit(&loop->watches.count, loop->watches.count + (handle ? 1 : -1),
                              memory_order_relaxed);
    }
    loop->watches.background_count += (size_t)(handle != NULL && handle->background);
    loop->watches.background_count -= (size_t)(previous != NULL && previous->background);
    return previous;
}

static void
cancel_and_release(rl_handle *handle)
{
    if (handle != NULL) {
        rl_handle_cancel(handle);
        Py_DECREF(handle);
    }
}

int
rl_watch_add(rl_loop *loop, int fd, rl_direction direction, rl_handle *handle, bool is_one_shot,
             PyObject *file)
{
    if (RL_UNLIKELY(rl_loop_is_inherited(loop)) && rl_poller_reopen(loop) < 0) {
        return -1;
    }
    rl_handle *previous = NULL;
    rl_lock(&loop->lock);
    int status = rl_watch_reserve(loop, fd);
    if (status == 0) {
        rl_watch *watch = rl_watch_get_entry(loop, fd);
        bool previous_once = watch->once[direction];
        previous = exchange_handle(loop, watch, direction, handle);
        watch->once[direction] = is_one_shot;
        status = rl_watch_synchronize(loop, fd, watch);
        if (status < 0) {
            exchange_handle(loop, watch, direction, previous);
            watch->once[direction] = previous_once;
            previous = NULL;
        }
        else {
            Py_INCREF(handle);
            watch->file = watch->file != NULL ? watch->file : Py_XNewRef(file);
        }
    }
    rl_unlock(&loop->lock);
    cancel_and_release(previous);
    rl_counter_add(&loop->counters.traffic, 1);
    rl_loop_wake(loop); /* another thread's change may need a poll to take effect */
    if (RL_WINDOWS && status < 0 && !loop->closed && rl_descriptor_check(fd) < 0) {
        return rl_socket_raise();
    }
    return rl_loop_raise_status(loop, status);
}

int
rl_watch_rearm(rl_loop *loop, int fd)
{
    rl_lock(&loop->lock);
    rl_watch *watch = rl_watch_get_entry(loop, fd);
    int status = watch == NULL || watch->armed ? 0 : rl_watch_synchronize(loop, fd, watch);
    rl_unlock(&loop->lock);
    return rl_loop_raise_status(loop, status);
}

bool
rl_watch_remove(rl_loop *loop, int fd, rl_direction direction, PyObject *owner)
{
    rl_handle *handle = NULL;
    PyObject *file = NULL;
    rl_lock(&loop->lock);
    rl_watch *watch = rl_watch_get_entry(loop, fd);
    if (watch != NULL && watch->handles[direction] != NULL &&
        rl_handle_has_owner(watch->handles[direction], owner)) {
        handle = exchange_handle(loop, watch, direction, NULL);
        rl_watch_synchronize(loop, fd, watch); /* fails if the descriptor has been closed */
        if (watch->handles[!direction] == NULL) {
            file = watch->file;
            watch->file = NULL;
        }
    }
    rl_unlock(&loop->lock);
    cancel_and_release(handle);
    Py_XDECREF(file);
    return handle != NULL;
}

int
rl_watch_find_file(rl_loop *loop, PyObject *file)
{
    rl_lock(&loop->lock);
    int fd = (int)loop->watches.size - 1;
    while (fd >= 0 && loop->watches.by_fd[fd].file != file) {
        fd--;
    }
    rl_unlock(&loop->lock);
    return fd;
}

void
rl_watch_register_all(rl_loop *loop)
{
    for (int fd = 0; (size_t)fd < loop->watches.size; fd++) {
        rl_watch *watch = rl_watch_get_entry(loop, fd);
        watch->armed = watch->registered = false;
        rl_watch_synchronize(loop, fd, watch);
    }
}

void
rl_watch_close(rl_loop *loop)
{
    rl_lock(&loop->lock);
    rl_watch *by_fd = loop->watches.by_fd;
    size_t size = loop->watches.size;
    loop->watches.by_fd = NULL;
    loop->watches.size = loop->watches.background_count = 0;
    loop->watches.count = 0;
    rl_poller_replace(loop, NULL);
    rl_unlock(&loop->lock);
    for (size_t fd = 0; fd < size; fd++) {
        Py_XDECREF(by_fd[fd].handles[RL_READER]);
        Py_XDECREF(by_fd[fd].handles[RL_WRITER]);
        Py_XDECREF(by_fd[fd].file);
    }
    PyMem_Free(by_fd);
}

int
rl_watch_traverse(rl_loop *loop, visitproc visit, void *arg)
{
    for (size_t fd = 0; fd < loop->watches.size; fd++) {
        Py_VISIT(loop->watches.by_fd[fd].handles[RL_READER]);
        Py_VISIT(loop->watches.by_fd[fd].handles[RL_WRITER]);
        Py_VISIT(loop->watches.by_fd[fd].file);
    }
    return 0;
}

/* Returns a list of (descriptor, "read" or "write", handle). */
PyObject *
rl_watch_list(rl_loop *loop, PyObject *Py_UNUSED(unused))
{
    PyObject *rows = PyList_New(0);
    for (int index = 0; rows != NULL; index++) {
        int fd = index / 2, direction = index % 2;
        rl_lock(&loop->lock);
        rl_watch *watch = rl_watch_get_entry(loop, fd);
        PyObject *handle = watch == NULL ? NULL : Py_XNewRef(watch->handles[direction]);
        rl_unlock(&loop->lock);
        if (watch == NULL) {
            break;
        }
        if (handle != NULL) {
            PyObject *row =
                Py_BuildValue("isN", fd, direction == RL_READER ? "read" : "write", handle);
            if (row == NULL || PyList_Append(rows, row) < 0) {
                Py_CLEAR(rows);
            }
            Py_XDECREF(row);
        }
    }
    return rows;
}
