/* The libuv back end on Windows. Each socket has a poll handle, and the loop waits on libuv's I/O
 * completion port.
 *
 * A poll is a request to the socket driver. libuv would resubmit the request as soon as it
 * completes, before the data has been read. on_event therefore stops the handle, and the next wait
 * restarts the handle.
 *
 * libuv is linked statically, so the private fields of its handles have a known layout. add_watcher
 * and close_watcher set those fields to keep libuv from modifying the program's sockets. */
#include "reactor/reactor.h"
#include "reactor/watchers.h"

#include "os/descriptors.h"
#include "os/threads.h"

#include <mswsock.h>

#define PACKETS_PER_RUN 128 /* libuv's batch size for dequeuing completion packets */
#define RESET_CHECK_INTERVAL_MS 250
#define IDLE_RUNS_BEFORE_SLEEP 4

typedef struct watcher {
    uv_poll_t poll;
    rl_event event;
    unsigned interest;
    bool pending, closed;
    struct watcher *next_pending;
} watcher;

typedef struct {
    rl_reactor base;
    uv_loop_t uv;
    uv_async_t waker;
    uv_timer_t timeout_timer, reset_timer;
    SOCKET placeholder;
    rl_mutex mutex;            /* held across libuv calls, including the wait */
    atomic_uint mutex_waiters; /* threads waiting for `mutex`; the loop must not block */
    rl_watchers watchers;
    watcher *pending;   /* the list of watchers that the next wait starts */
    size_t event_count; /* the number of events from the current wait */
    unsigned idle_runs; /* consecutive blocking uv_run calls that ran no callback */
} libuv_reactor;

static void
on_closed(uv_handle_t *handle)
{
    watcher *entry = (watcher *)handle;
    ((libuv_reactor *)handle->data)->idle_runs = 0;
    entry->closed = true;
    if (!entry->pending) {
        free(entry);
    }
}

/* Closes the watcher of `fd`, if there is one. libuv cancels a poll request by submitting another
 * request on the same socket, which may have been closed or reused by now. The request is therefore
 * cancelled here, and libuv gets the placeholder socket. */
static void
close_watcher(libuv_reactor *self, size_t fd)
{
    if (fd >= self->watchers.size || self->watchers.by_fd[fd] == NULL) {
        return;
    }
    uv_poll_t *poll = &self->watchers.by_fd[fd]->poll;
    if (poll->submitted_events_1 != 0) { /* poll_req_2 is used only if an interest grows */
        CancelIoEx((HANDLE)poll->peer_socket, &poll->poll_req_1.u.io.overlapped);
    }
    poll->socket = self->placeholder;
    uv_close((uv_handle_t *)poll, on_closed);
    self->watchers.by_fd[fd] = NULL;
}

static void
mark_pending(libuv_reactor *self, watcher *entry)
{
    if (!entry->pending) {
        entry->pending = true;
        entry->next_pending = self->pending;
        self->pending = entry;
    }
}

static void
on_event(uv_poll_t *poll, int status, int events)
{
    watcher *entry = (watcher *)poll;
    libuv_reactor *self = poll->data;
    self->idle_runs = 0;
    uv_poll_stop(poll);
    if (status < 0 && rl_descriptor_check(entry->event.fd) < 0) {
        return; /* the socket was closed, and no back end reports a close */
    }
    bool has_capacity = self->event_count < self->base.capacity;
    if (has_capacity) {
        entry->event.ready = (status < 0 || events & UV_READABLE ? RL_READABLE : 0) |
                             (status < 0 || events & UV_WRITABLE ? RL_WRITABLE : 0);
        self->base.events[self->event_count++] = entry->event;
    }
    if (!has_capacity || !(entry->interest & RL_ONCE)) {
        mark_pending(self, entry);
    }
}

static bool
is_write_only(const watcher *entry)
{
    return !(entry->interest & RL_READABLE);
}

/* Polls the sockets that are watched only for writing. libuv subscribes to connection resets only
 * for readers, so such a writer would otherwise wait forever. */
static void
check_for_resets(uv_timer_t *timer)
{
    libuv_reactor *self = timer->data;
    bool has_writers = false;
    self->idle_runs = 0;
    for (size_t fd = 0; fd < self->watchers.size; fd++) {
        watcher *entry = self->watchers.by_fd[fd];
        if (entry != NULL && is_write_only(entry) && uv_is_active((uv_handle_t *)&entry->poll)) {
            WSAPOLLFD poll_fd = {.fd = fd, .events = POLLOUT};
            if (WSAPoll(&poll_fd, 1, 0) > 0 && poll_fd.revents & POLLERR) {
                on_event(&entry->poll, 0, UV_WRITABLE);
            }
            has_writers = true;
        }
    }
    if (!has_writers) {
        uv_timer_stop(timer);
    }
}

static void
start_pending_watchers(libuv_reactor *self)
{
    while (self->pending != NULL) {
        watcher *entry = self->pending;
        self->pending = entry->next_pending;
        entry->pending = false;
        if (entry->closed) {
            free(entry);
        }
        else if (!uv_is_closing((uv_handle_t *)&entry->poll)) {
            uv_poll_start(&entry->poll,
                          (entry->interest & RL_READABLE ? UV_READABLE : 0) |
                              (entry->interest & RL_WRITABLE ? UV_WRITABLE : 0),
                          on_event);
            if (is_write_only(entry) && !uv_is_active((uv_handle_t *)&self->reset_timer)) {
                uv_timer_start(&self->reset_timer, check_for_resets, RESET_CHECK_INTERVAL_MS,
                               RESET_CHECK_INTERVAL_MS);
            }
        }
    }
}

static void
on_timeout(uv_timer_t *timeout_timer)
{
    ((libuv_reactor *)timeout_timer->data)->idle_runs = 0;
}

static void
on_wake(uv_async_t *waker)
{
    ((libuv_reactor *)waker->data)->idle_runs = 0;
}

/* Calls uv_run once. Returns true if the completion port may have more packets. */
static bool
run_uv_loop(libuv_reactor *self, uv_run_mode mode)
{
    uv_metrics_t before, after;
    uv_metrics_info(&self->uv, &before);
    uv_run(&self->uv, mode);
    uv_metrics_info(&self->uv, &after);
    return after.events - before.events >= PACKETS_PER_RUN;
}

/* Clears RL_READABLE from the events whose socket has no data. A poll request can complete while
 * callbacks run, and a callback may then read the data, so the sockets are polled again in batches.
 * RL_ONCE events are kept, because their owners retry. */
static void
discard_stale_read_events(libuv_reactor *self)
{
    rl_event *events = self->base.events;
    size_t kept_count = 0;
    for (size_t first = 0; first < self->event_count; first += PACKETS_PER_RUN) {
        WSAPOLLFD poll_fds[PACKETS_PER_RUN];
        size_t size = Py_MIN(self->event_count - first, PACKETS_PER_RUN);
        for (size_t i = 0; i < size; i++) {
            poll_fds[i] = (WSAPOLLFD){.fd = events[first + i].fd, .events = POLLIN};
        }
        bool poll_succeeded = WSAPoll(poll_fds, (ULONG)size, 0) >= 0;
        for (size_t i = 0; i < size; i++) {
            rl_event event = events[first + i];
            if (poll_succeeded && poll_fds[i].revents == 0 &&
                !(self->watchers.by_fd[event.fd]->interest & RL_ONCE)) {
                event.ready &= ~(unsigned)RL_READABLE;
            }
            events[kept_count] = event;
            if (event.ready != 0) {
                kept_count++;
            }
        }
    }
    self->event_count = kept_count;
}

static int
wait_for_events(rl_reactor *reactor, uint64_t timeout_ns)
{
    libuv_reactor *self = (libuv_reactor *)reactor;
    /* A libuv poll request cancels any other request on the same socket. Two loops that watch one
     * socket, as a server's worker processes do, would keep waking each other to resubmit their
     * requests. The sleep limits that rate. */
    if (timeout_ns != 0 && self->idle_runs >= IDLE_RUNS_BEFORE_SLEEP) {
        uv_sleep(1);
    }
    rl_mutex_lock(&self->mutex);
    uv_update_time(&self->uv);
    start_pending_watchers(self);
    self->event_count = 0;
    bool should_block = timeout_ns != 0 && self->mutex_waiters == 0;
    if (should_block && timeout_ns != RL_FOREVER) {
        uv_timer_start(&self->timeout_timer, on_timeout,
                       (timeout_ns + RL_MILLISECOND_NS - 1) / RL_MILLISECOND_NS, 0);
    }
    if (should_block) {
        self->idle_runs++;
    }
    bool has_more_packets = run_uv_loop(self, should_block ? UV_RUN_ONCE : UV_RUN_NOWAIT);
    uv_timer_stop(&self->timeout_timer);
    for (size_t runs_left = self->watchers.size / PACKETS_PER_RUN;
         has_more_packets && runs_left > 0; runs_left--) {
        has_more_packets = run_uv_loop(self, UV_RUN_NOWAIT);
    }
    discard_stale_read_events(self);
    rl_mutex_unlock(&self->mutex);
    return (int)self->event_count;
}

static void
wake_reactor(rl_reactor *reactor)
{
    uv_async_send(&((libuv_reactor *)reactor)->waker);
}

static void
lock_reactor(libuv_reactor *self)
{
    self->mutex_waiters++;
    if (rl_mutex_trylock(&self->mutex) < 0) {
        wake_reactor(&self->base);
        rl_mutex_lock(&self->mutex);
    }
    self->mutex_waiters--;
}

/* uv_poll_init_socket makes its socket non-blocking, and Windows cannot query the previous mode.
 * The handle is therefore initialized with the placeholder socket, which is then replaced with the
 * base handle of `fd`. */
static int
add_watcher(libuv_reactor *self, int fd, uint32_t tag, unsigned interest)
{
    SOCKET base_socket;
    if (WSAIoctl(fd, SIO_BASE_HANDLE, NULL, 0, &base_socket, sizeof base_socket, &(DWORD){0}, NULL,
                 NULL) < 0) {
        if (rl_descriptor_check(fd) < 0) {
            return -errno;
        }
        base_socket = fd;
    }
    if (rl_watchers_reserve(&self->watchers, (size_t)fd) < 0) {
        return -ENOMEM;
    }
    watcher *entry = calloc(1, sizeof *entry);
    if (entry == NULL) {
        return -ENOMEM;
    }
    if (uv_poll_init_socket(&self->uv, &entry->poll, self->placeholder) < 0) {
        free(entry);
        return -WSAENOTSOCK;
    }
    entry->poll.socket = base_socket;
    entry->poll.data = self;
    entry->event = (rl_event){.fd = fd, .tag = tag};
    entry->interest = interest;
    close_watcher(self, (size_t)fd);
    self->watchers.by_fd[fd] = entry;
    mark_pending(self, entry);
    return 0;
}

/* Windows cannot report whether `fd` is still the same socket, so each change creates a new
 * handle. */
static int
watch_descriptor(rl_reactor *reactor, int fd, uint32_t tag, unsigned interest,
                 bool Py_UNUSED(is_registered))
{
    libuv_reactor *self = (libuv_reactor *)reactor;
    lock_reactor(self);
    int status = interest == 0 ? 0 : add_watcher(self, fd, tag, interest);
    if (interest == 0 || status == -WSAENOTSOCK) {
        close_watcher(self, (size_t)fd);
    }
    rl_mutex_unlock(&self->mutex);
    return status;
}

static void
close_reactor(rl_reactor *reactor, bool Py_UNUSED(inherited))
{
    libuv_reactor *self = (libuv_reactor *)reactor;
    for (size_t fd = 0; fd < self->watchers.size; fd++) {
        close_watcher(self, fd);
    }
    start_pending_watchers(self);
    uv_close((uv_handle_t *)&self->waker, NULL);
    uv_close((uv_handle_t *)&self->timeout_timer, NULL);
    uv_close((uv_handle_t *)&self->reset_timer, NULL);
    uv_run(&self->uv, UV_RUN_DEFAULT); /* waits until the driver releases every request */
    uv_loop_close(&self->uv);
    closesocket(self->placeholder);
    rl_mutex_destroy(&self->mutex);
    free((void *)self->watchers.by_fd);
    free(self);
}

static int
open_reactor(rl_reactor **result)
{
    libuv_reactor *self = calloc(1, sizeof *self);
    UINT error_mode = GetErrorMode();
    int status = self == NULL ? UV_ENOMEM : uv_loop_init(&self->uv);
    /* libuv sets an error mode that suppresses crash reports, in child processes too. */
    SetErrorMode(error_mode);
    if (status < 0) { /* libuv's error codes are not errno values on Windows */
        free(self);
        return status == UV_ENOMEM ? -ENOMEM : -EMFILE;
    }
    /* These four calls cannot fail on Windows. */
    rl_mutex_init(&self->mutex);
    uv_async_init(&self->uv, &self->waker, on_wake);
    uv_timer_init(&self->uv, &self->timeout_timer);
    uv_timer_init(&self->uv, &self->reset_timer);
    self->waker.data = self->timeout_timer.data = self->reset_timer.data = self;
    self->base.fd = -1;
    self->placeholder = WSASocketW(AF_INET, SOCK_DGRAM, 0, NULL, 0,
                                   WSA_FLAG_OVERLAPPED | WSA_FLAG_NO_HANDLE_INHERIT);
    if (self->placeholder == INVALID_SOCKET) {
        status = -WSAGetLastError();
        close_reactor(&self->base, false);
        return status;
    }
    *result = &self->base;
    return 0;
}

const rl_backend rl_libuv_backend = {
    .name = "libuv",
    .open = open_reactor,
    .close = close_reactor,
    .watch = watch_descriptor,
    .wait = wait_for_events,
    .wake = wake_reactor,
};
