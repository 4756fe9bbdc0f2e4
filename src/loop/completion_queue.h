/* completion_queue.h: how work that finishes on another thread returns to a loop.
 *
 * The work is a callable Python object, the `owner`, that embeds an rl_completion and has a
 * reference to the loop. Each completion is registered once and unregistered once, and may be
 * posted once in between. While it is registered, the loop counts it as a pending job and lists its
 * owner, whose `name` attribute describes the job. */
#pragma once

#include "os/threads.h"

struct rl_loop;

typedef struct rl_completion {
    PyObject *owner;                   /* NULL unless registered */
    struct rl_completion *prev, *next; /* guarded by the loop's lock */
    struct rl_completion *next_posted; /* guarded by the queue's mutex */
} rl_completion;

typedef enum { RL_AWAKE, RL_SPINNING, RL_SLEEPING } rl_wait_state;

typedef struct {
    rl_mutex mutex; /* also keeps the loop's reactor open while another thread wakes it */
    rl_completion *first_posted, *last_posted;
    bool open;
    atomic_bool has_completions;
    _Atomic rl_wait_state wait_state; /* RL_AWAKE whenever the loop holds the GIL */
    rl_completion *registered;        /* guarded by the loop's lock */
    _Atomic size_t registered_count;
} rl_completion_queue;

/* Needs the GIL. The loop keeps a reference to `owner` until the completion is unregistered. */
void rl_completion_register(struct rl_loop *loop, rl_completion *completion, PyObject *owner);

/* Any thread, no GIL needed. After true, the caller must not access `completion`: the loop
 * unregisters it and calls `owner()` in the next iteration, or only unregisters it if the loop
 * closes first. False means that the loop is closed, and the caller must unregister
 * `completion`. */
bool rl_completion_post(struct rl_loop *loop, rl_completion *completion);

/* Needs the GIL, and a completion that was not posted. Releases the reference to its owner. */
void rl_completion_unregister(struct rl_loop *loop, rl_completion *completion);

/* Any thread, no GIL needed. Ends the loop's wait. Costs one load if the loop is not waiting. */
void rl_loop_wake(struct rl_loop *loop);

/* Any thread, no GIL needed. Returns a counter that changes whenever a loop with a pending job
 * releases the GIL to wait. At that moment a worker can acquire the GIL without sleeping. */
unsigned rl_completions_get_wait_count(void);

/* The remaining functions are private to src/loop. */
int rl_completions_drain(struct rl_loop *loop);
void rl_completions_record_wait(struct rl_loop *loop); /* called just after the GIL is released */
void rl_completions_close(struct rl_loop *loop);
int rl_completions_traverse(struct rl_loop *loop, visitproc visit, void *arg);
PyObject *rl_completions_list(struct rl_loop *loop, PyObject *unused);
