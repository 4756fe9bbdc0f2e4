#include "loop/ready.h"

#define MIN_RING_CAPACITY 64

int
rl_ready_grow(rl_ready *ready, size_t additional_count)
{
    size_t capacity = MIN_RING_CAPACITY;
    while (capacity < ready->count + additional_count) {
        capacity *= 2;
    }
    rl_handle **ring = PyMem_New(rl_handle *, capacity);
    if (ring == NULL) {
        return -1;
    }
    for (size_t i = 0; i < ready->count; i++) {
        ring[i] = *rl_ready_get_slot(ready, i);
    }
    PyMem_Free((void *)ready->ring);
    *ready = (rl_ready){.ring = ring, .capacity = capacity, .count = ready->count};
    return 0;
}

void
rl_ready_trim(rl_ready *ready, size_t max_capacity)
{
    if (ready->count == 0 && ready->capacity > max_capacity) {
        PyMem_Free((void *)ready->ring);
        *ready = (rl_ready){0};
    }
}
