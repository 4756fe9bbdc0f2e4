#include "reactor/reactor.h"

#include "os/platform.h"

#define MIN_EVENT_COUNT 8

extern const rl_backend rl_epoll_backend, rl_libuv_backend;

const rl_backend *const rl_backends[] = {
#if RL_LINUX
    &rl_epoll_backend,
#endif
    &rl_libuv_backend,
    NULL,
};

int
rl_reactor_open(const rl_backend *backend, rl_reactor **result)
{
    rl_reactor *reactor;
    int status = backend->open(&reactor);
    if (status < 0) {
        return status;
    }
    reactor->backend = backend;
    rl_reactor_reserve(reactor, MIN_EVENT_COUNT);
    if (reactor->events == NULL) {
        rl_reactor_close(reactor, false);
        return -ENOMEM;
    }
    *result = reactor;
    return 0;
}

void
rl_reactor_close(rl_reactor *reactor, bool inherited)
{
    free(reactor->events);
    reactor->events = NULL;
    reactor->capacity = 0;
    reactor->backend->close(reactor, inherited);
}

void
rl_reactor_reserve(rl_reactor *reactor, size_t event_count)
{
    if (event_count <= reactor->capacity) {
        return;
    }
    rl_event *events = realloc(reactor->events, 2 * event_count * RL_EVENT_SLOT_BYTES);
    if (events != NULL) {
        reactor->events = events;
        reactor->capacity = 2 * event_count;
    }
}
