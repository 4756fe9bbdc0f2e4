/* watchers.h: the table that maps a descriptor to its `struct watcher` in a libuv back end. */
#pragma once

#include "python/compat.h"

typedef struct {
    struct watcher **by_fd;
    size_t size;
} rl_watchers;

/* Grows `table` so that `fd` is a valid index. Returns 0 or -ENOMEM. */
static inline int
rl_watchers_reserve(rl_watchers *table, size_t fd)
{
    if (fd < table->size) {
        return 0;
    }
    size_t size = 2 * fd + 1;
    size_t entry_size = sizeof(struct watcher *);
    struct watcher **by_fd = (struct watcher **)realloc((void *)table->by_fd, size * entry_size);
    if (by_fd == NULL) {
        return -ENOMEM;
    }
    memset((void *)(by_fd + table->size), 0, (size - table->size) * entry_size);
    *table = (rl_watchers){by_fd, size};
    return 0;
}
