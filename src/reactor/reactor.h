/* reactor.h: the interface of the back ends, which watch descriptors and wait for I/O events.
 *
 * No function here uses Python objects. A failure is returned as a negative errno value. Any thread
 * may call `watch` and `wake`; only the loop's thread may call the other functions. */
#pragma once

#include "os/clock.h"

enum { RL_READABLE = 1, RL_WRITABLE = 2, RL_ONCE = 4 /* disarm after one event */ };

typedef struct {
    int fd;
    uint32_t tag;
    unsigned ready; /* an error or a hang-up is both readable and writable */
} rl_event;

/* The first member of each back end's reactor struct. */
typedef struct rl_reactor {
    const struct rl_backend *backend;
    int fd;           /* readable when `wait` would return; -1 on Windows */
    rl_event *events; /* the results of the last `commit` or `wait` */
    size_t capacity;
} rl_reactor;

typedef struct rl_backend {
    const char *name;
    int (*open)(rl_reactor **reactor);

    /* Frees `reactor`. `inherited` is true in a forked child, where the reactor shares its kernel
     * objects with the parent process. */
    void (*close)(rl_reactor *reactor, bool inherited);

    /* Sets the events to watch on `fd`; an `interest` of 0 unregisters `fd`. `is_registered` is
     * true if the previous call for `fd` set a nonzero interest. */
    int (*watch)(rl_reactor *reactor, int fd, uint32_t tag, unsigned interest, bool is_registered);

    /* Applies pending `watch` calls, and returns the number of events found while doing so. The
     * loop calls `commit` before each wait, while no descriptor is being closed. NULL if `watch`
     * takes effect immediately. */
    int (*commit)(rl_reactor *reactor);

    /* Waits for at most `timeout_ns`, which may be RL_FOREVER, and returns the number of events.
     * The call returns early after `wake` or a signal, and may also return spuriously. */
    int (*wait)(rl_reactor *reactor, uint64_t timeout_ns);
    void (*wake)(rl_reactor *reactor);
} rl_backend;

/* The back ends of this build, with the default first. NULL-terminated. */
extern const rl_backend *const rl_backends[];

int rl_reactor_open(const rl_backend *backend, rl_reactor **reactor);
void rl_reactor_close(rl_reactor *reactor, bool inherited);

/* Grows reactor->events to at least `event_count` entries. An allocation failure is ignored,
 * because the next wait reports the events that did not fit. */
void rl_reactor_reserve(rl_reactor *reactor, size_t event_count);

/* The bytes allocated per entry of `events`, so that a back end can read kernel events in place. */
#define RL_EVENT_SLOT_BYTES 16
