/* ready.h: the FIFO ring buffer of handles that are ready to run. The caller holds the loop's
 * lock. */
#pragma once

#include "loop/handle.h"

#define RL_PREFETCH_DISTANCE 4

typedef struct {
    rl_handle **ring; /* owns a reference to each handle */
    size_t capacity;  /* 0 or a power of two */
    size_t head, count;
} rl_ready;

/* Reserves capacity for `additional_count` handles. On failure, returns -1 without setting an
 * exception. */
int rl_ready_grow(rl_ready *ready, size_t additional_count);

static inline int
rl_ready_reserve(rl_ready *ready, size_t additional_count)
{
    return RL_UNLIKELY(ready->count + additional_count > ready->capacity)
               ? rl_ready_grow(ready, additional_count)
               : 0;
}

static inline rl_handle **
rl_ready_get_slot(const rl_ready *ready, size_t index)
{
    return &ready->ring[(ready->head + index) & (ready->capacity - 1)];
}

/* Steals the reference to `handle`. The caller must have reserved capacity. */
static inline void
rl_ready_push(rl_ready *ready, rl_handle *handle)
{
    *rl_ready_get_slot(ready, ready->count++) = handle;
}

static inline rl_handle *
rl_ready_pop(rl_ready *ready)
{
    rl_handle *handle = *rl_ready_get_slot(ready, 0);
    if (ready->count > RL_PREFETCH_DISTANCE) { /* handles are rarely in the CPU cache */
        rl_handle *upcoming_handle = *rl_ready_get_slot(ready, RL_PREFETCH_DISTANCE);
        __builtin_prefetch(upcoming_handle, 1);
        __builtin_prefetch(&upcoming_handle->heap_position, 1);
    }
    ready->head++;
    ready->count--;
    return handle;
}

/* Frees the ring if it is empty and its capacity exceeds `max_capacity`. */
void rl_ready_trim(rl_ready *ready, size_t max_capacity);
