/* watch.h: which handle runs when a descriptor is readable or writable.
 *
 * Every function acquires the loop's lock. A handle that is replaced or removed is cancelled, so an
 * event that was already queued for it is dropped. */
#pragma once

#include "loop/handle.h"

typedef enum { RL_READER, RL_WRITER } rl_direction;

typedef struct {
    struct rl_watch *by_fd;
    size_t size;
    _Atomic size_t count; /* the number of reader and writer handles in `by_fd` */
    size_t background_count;
} rl_watches;

/* If `is_one_shot` is set, the caller must remove the handle or call rl_watch_rearm each time that
 * the handle runs, and removal needs no system call. `file` is NULL or the object that `fd` came
 * from: the table keeps it, so that it still identifies the entry after it is closed. */
int rl_watch_add(struct rl_loop *loop, int fd, rl_direction direction, rl_handle *handle,
                 bool is_one_shot, PyObject *file);
int rl_watch_rearm(struct rl_loop *loop, int fd);

/* Removes the handle whose callback is `owner` or is bound to `owner`, or any handle if `owner` is
 * NULL. Returns whether a handle was removed. Cannot fail, and preserves the current exception. */
bool rl_watch_remove(struct rl_loop *loop, int fd, rl_direction direction, PyObject *owner);

/* fd_ownership.c. While a transport owns `fd`, rl_watch_check_unowned raises RuntimeError. */
int rl_watch_set_owner(struct rl_loop *loop, int fd, PyObject *transport);
void rl_watch_clear_owner(struct rl_loop *loop, int fd, PyObject *transport);
int rl_watch_check_unowned(struct rl_loop *loop, int fd, PyObject *reported_file);

/* The remaining functions are private to src/loop. */
int rl_watch_find_file(struct rl_loop *loop, PyObject *file);
int rl_watch_queue_events(struct rl_loop *loop, int event_count);
/* Requires the loop's lock. Registers every watched descriptor with a new reactor. */
void rl_watch_register_all(struct rl_loop *loop);
void rl_watch_close(struct rl_loop *loop);
int rl_watch_traverse(struct rl_loop *loop, visitproc visit, void *arg);
PyObject *rl_watch_list(struct rl_loop *loop, PyObject *unused);
