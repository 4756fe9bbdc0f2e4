/* The epoll back end. A reactor has two descriptors: an epoll instance and an eventfd for wake-ups.
 * Changing a watch takes one system call.
 *
 * The back end uses only long-established system calls, which seccomp filters allow. */
#include "reactor/reactor.h"

#include "os/descriptors.h"
#include "os/platform.h"

#if RL_LINUX
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#define WAKEUP_EVENT_DATA UINT64_MAX
/* epoll_wait has a resolution of 1 ms, and the kernel may extend a timeout by 0.1%. A long wait
 * therefore ends early by 1/EARLY_WAKEUP_DIVISOR of its timeout. The remainder is a short wait,
 * which is precise but takes a second system call. */
#define MAX_PRECISE_WAIT_NS (100 * RL_MILLISECOND_NS)
#define EARLY_WAKEUP_DIVISOR 64

_Static_assert(sizeof(rl_event) <= sizeof(struct epoll_event) &&
                   sizeof(struct epoll_event) <= RL_EVENT_SLOT_BYTES,
               "convert_events needs rl_event <= epoll_event <= RL_EVENT_SLOT_BYTES in size");

typedef struct {
    rl_reactor base;
    int wakeup_fd;
} epoll_reactor;

static void
close_reactor(rl_reactor *reactor, bool Py_UNUSED(inherited))
{
    epoll_reactor *self = (epoll_reactor *)reactor;
    if (self->wakeup_fd >= 0) {
        close(self->wakeup_fd);
    }
    if (reactor->fd >= 0) {
        close(reactor->fd);
    }
    free(self);
}

static int
open_reactor(rl_reactor **result)
{
    epoll_reactor *self = calloc(1, sizeof *self);
    if (self == NULL) {
        return -ENOMEM;
    }
    /* The eventfd is edge-triggered and each write is an edge, so its counter is never read. */
    struct epoll_event wakeup_event = {.events = EPOLLIN | EPOLLET, .data.u64 = WAKEUP_EVENT_DATA};
    self->base.fd = epoll_create1(EPOLL_CLOEXEC);
    self->wakeup_fd = self->base.fd < 0 ? -1 : eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (self->wakeup_fd < 0 ||
        epoll_ctl(self->base.fd, EPOLL_CTL_ADD, self->wakeup_fd, &wakeup_event) < 0) {
        int status = -errno;
        close_reactor(&self->base, false);
        return status;
    }
    *result = &self->base;
    return 0;
}

static int
watch_descriptor(rl_reactor *reactor, int fd, uint32_t tag, unsigned interest, bool is_registered)
{
    struct epoll_event event = {
        .events = (interest & RL_READABLE ? EPOLLIN : 0) | (interest & RL_WRITABLE ? EPOLLOUT : 0) |
                  (interest & RL_ONCE ? EPOLLONESHOT : 0),
        .data.u64 = (uint64_t)tag << 32 | (uint32_t)fd,
    };
    int operation = is_registered ? EPOLL_CTL_MOD : EPOLL_CTL_ADD;
    if (interest == 0) {
        operation = EPOLL_CTL_DEL;
    }
    int status = epoll_ctl(reactor->fd, operation, fd, &event);
    /* `is_registered` is stale if `fd` was closed and has been reused for another file. */
    if (status < 0 && interest != 0 && errno == (is_registered ? ENOENT : EEXIST)) {
        status = epoll_ctl(reactor->fd, is_registered ? EPOLL_CTL_ADD : EPOLL_CTL_MOD, fd, &event);
    }
    return status < 0 ? -errno : 0;
}

/* Converts `event_count` epoll events to rl_event in place, and skips the wake-up event. Returns
 * the number of events that remain. */
static int
convert_events(rl_reactor *reactor, int event_count)
{
    int converted_count = 0;
    for (int i = 0; i < event_count; i++) {
        struct epoll_event event;
        memcpy(&event, (char *)reactor->events + (size_t)i * sizeof event, sizeof event);
        if (event.data.u64 != WAKEUP_EVENT_DATA) {
            reactor->events[converted_count++] = (rl_event){
                .fd = (int)(uint32_t)event.data.u64,
                .tag = (uint32_t)(event.data.u64 >> 32),
                .ready = (event.events & ~EPOLLOUT ? RL_READABLE : 0) |
                         (event.events & ~EPOLLIN ? RL_WRITABLE : 0),
            };
        }
    }
    return converted_count;
}

static int
poll_events(rl_reactor *reactor, int timeout_ms)
{
    int event_count = epoll_wait(reactor->fd, (struct epoll_event *)reactor->events,
                                 (int)reactor->capacity, timeout_ms);
    if (event_count < 0) {
        return errno == EINTR ? 0 : -errno;
    }
    return convert_events(reactor, event_count);
}

static int
wait_for_events(rl_reactor *reactor, uint64_t timeout_ns)
{
    if (timeout_ns == 0 || timeout_ns == RL_FOREVER) {
        return poll_events(reactor, timeout_ns == 0 ? 0 : -1);
    }
    if (timeout_ns <= MAX_PRECISE_WAIT_NS) {
        return rl_descriptor_wait(reactor->fd, false, timeout_ns) != 0 ? poll_events(reactor, 0)
                                                                       : 0;
    }
    uint64_t timeout_ms = (timeout_ns - timeout_ns / EARLY_WAKEUP_DIVISOR) / RL_MILLISECOND_NS;
    return poll_events(reactor, (int)Py_MIN(timeout_ms, INT_MAX));
}

static void
wake_reactor(rl_reactor *reactor)
{
    eventfd_write(((epoll_reactor *)reactor)->wakeup_fd, 1);
}

const rl_backend rl_epoll_backend = {
    .name = "epoll",
    .open = open_reactor,
    .close = close_reactor,
    .watch = watch_descriptor,
    .wait = wait_for_events,
    .wake = wake_reactor,
};
#endif
