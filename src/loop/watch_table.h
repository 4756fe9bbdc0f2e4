/* watch_table.h: the table that watch.c, events.c and fd_ownership.c share, under the loop's
 * lock. */
#pragma once

#include "loop/methods.h"

/* The low bit of a tag is set if the registration reports only one event. */
#define RL_TAG_ONCE 1U

typedef struct rl_watch {
    rl_handle *handles[2];
    PyObject *file;
    const void *owner; /* the owning transport; never dereferenced without a handle */
    uint32_t tag;      /* distinguishes this registration's events from stale events */
    bool once[2];
    bool armed;      /* the reactor may report an event */
    bool registered; /* the reactor has an entry, which may be disarmed */
} rl_watch;

static inline rl_watch *
rl_watch_get_entry(rl_loop *loop, int fd)
{
    return fd >= 0 && (size_t)fd < loop->watches.size ? &loop->watches.by_fd[fd] : NULL;
}

static inline bool
rl_handle_has_owner(rl_handle *handle, PyObject *owner)
{
    PyObject *callback = handle->callback;
    return owner == NULL || callback == owner ||
           (callback != NULL && PyCFunction_Check(callback) &&
            PyCFunction_GET_SELF(callback) == owner);
}

/* Grows the table to include `fd`. Returns 0 or a negative errno value. */
int rl_watch_reserve(rl_loop *loop, int fd);

/* Registers with the reactor the events that the handles of `watch` wait for. Returns 0 or a
 * negative errno value. */
int rl_watch_synchronize(rl_loop *loop, int fd, rl_watch *watch);
