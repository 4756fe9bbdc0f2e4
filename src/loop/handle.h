/* handle.h: a callback with its arguments and context. The loop runs nothing but handles. */
#pragma once

#include "python/state.h"

struct rl_loop;

#define RL_INLINE_ARGUMENTS 3

/* A real subclass of asyncio.Handle or TimerHandle. The fields before `loop` overlay the slots of
 * those classes, so each must be an object or NULL. The loop's lock guards all fields. */
typedef struct rl_handle {
    PyObject_HEAD
    PyObject *callback;
    PyObject *context; /* NULL means a new, empty context */
    PyObject *source_traceback;
    PyObject *repr;
    PyObject *args[RL_INLINE_ARGUMENTS]; /* NULL-padded; args[0] is a tuple if `packed` */
    PyObject *unused_slots[2];

    struct rl_loop *loop;
    double when;
    uint32_t heap_position; /* the heap index plus 1, or 0 if the handle is not in the heap */
    bool timer : 1;
    bool due : 1;              /* the timer has moved from the heap to the ready queue */
    bool in_exported_heap : 1; /* the timer is in the exported `_scheduled` list */
    bool packed : 1;
    bool cancelled : 1;
    bool running : 1;
    bool background : 1; /* the handle does not keep run_until_idle() running */
    bool untracked : 1;  /* hidden from the cycle collector; see rl_handle_new */
} rl_handle;

/* The free list is unused on free-threaded builds, where any thread may release a handle. */
typedef struct {
    rl_handle *free_list; /* free handles are linked through `callback` */
    unsigned free_count;
    size_t untracked_count;
    PyObject *empty_context; /* reused by callbacks that have no context; loop thread only */
} rl_handle_cache;

typedef enum {
    RL_HANDLE_TIMER = 1,
    /* The caller puts the handle in the ready queue or timer heap, which later calls
     * rl_handle_release. */
    RL_HANDLE_SCHEDULED = 2,
    RL_HANDLE_THREADSAFE = 4, /* cancelling from another thread waits for the callback to end */
} rl_handle_options;

/* Returns a new handle. A NULL or None `context` selects a copy of the current context. */
rl_handle *rl_handle_new(struct rl_loop *loop, unsigned options, PyObject *context,
                         PyObject *callback, PyObject *const *args, Py_ssize_t nargs);

/* Makes a scheduled handle visible to the cycle collector. */
void rl_handle_track(rl_handle *handle);

static inline void
rl_handle_release(rl_handle *handle)
{
    if (Py_REFCNT(handle) > 1) {
        rl_handle_track(handle);
    }
    Py_DECREF(handle);
}

/* Loop thread. Returns 1 if the callback ran, 0 if it was cancelled, or -1 with an exception that
 * must end the run. Any other exception goes to the exception handler. */
int rl_handle_run(rl_handle *handle);

/* Releases the callback, which can run Python code. Preserves the current exception. */
void rl_handle_cancel(rl_handle *handle);

void rl_handle_cache_clear(rl_handle_cache *cache);

/* These are the slots that handle_type.c uses. */
void rl_handle_dealloc(rl_handle *handle);
int rl_handle_clear(rl_handle *handle);
int rl_handle_exec(PyObject *module);
