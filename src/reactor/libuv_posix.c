/* The libuv back end on POSIX. Each descriptor has a poll handle, which is cached for the next
 * descriptor with the same number.
 *
 * libuv registers a started handle in the next uv_run, and aborts if the descriptor has been closed
 * by then. Handles are therefore started only in commit_changes, and only if the descriptor still
 * refers to the same file. libuv also restarts a wait that a signal interrupts, so wait_for_events
 * blocks on libuv's backend descriptor and not in uv_run. */
#include "reactor/reactor.h"
#include "reactor/watchers.h"

#include "os/descriptors.h"
#include "os/platform.h"
#include "os/threads.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#define STDIO_COUNT 3
#ifdef O_PATH
#define PATH_ONLY_FLAG O_PATH
#else
#define PATH_ONLY_FLAG 0
#endif

typedef struct watcher {
    uv_poll_t poll;
    rl_event event;
    unsigned interest;  /* 0 while the handle is cached and unused */
    size_t event_index; /* the index in base.events, while event.ready is nonzero */
    dev_t device;
    ino_t inode;
    bool changed, started, closed;
    struct watcher *next_changed;
} watcher;

typedef struct {
    rl_reactor base;
    uv_loop_t uv;
    uv_async_t waker;
    rl_mutex mutex; /* held across libuv calls, since any thread may change an interest */
    rl_watchers watchers;
    _Atomic(watcher *) changed;  /* the list of watchers that the next commit starts */
    bool has_stale_registration; /* the kernel may still watch a closed descriptor */
    size_t event_count;          /* the number of events from the current uv_run */
} libuv_reactor;

static bool
is_same_file(const watcher *entry)
{
    struct stat file_status;
    if (fstat(entry->event.fd, &file_status) < 0) {
        /* Only EBADF proves a close. Dropping the watch on another error would hang its owner. */
        return errno != EBADF;
    }
    return file_status.st_dev == entry->device && file_status.st_ino == entry->inode;
}

static void
on_closed(uv_handle_t *handle)
{
    watcher *entry = (watcher *)handle;
    entry->closed = true;
    if (!entry->changed) {
        free(entry);
    }
}

static void
stop_watcher(libuv_reactor *self, watcher *entry)
{
    if (entry->started) {
        if (RL_KEEPS_CLOSED_DESCRIPTORS && !is_same_file(entry)) {
            self->has_stale_registration = true;
        }
        uv_poll_stop(&entry->poll);
    }
    entry->started = false;
    entry->interest = 0;
}

static void
close_watcher(libuv_reactor *self, size_t fd)
{
    if (fd < self->watchers.size && self->watchers.by_fd[fd] != NULL) {
        self->watchers.by_fd[fd]->interest = 0;
        uv_close((uv_handle_t *)&self->watchers.by_fd[fd]->poll, on_closed);
        self->watchers.by_fd[fd] = NULL;
    }
}

static void
mark_changed(libuv_reactor *self, watcher *entry)
{
    if (!entry->changed) {
        entry->changed = true;
        entry->next_changed = self->changed;
        self->changed = entry;
    }
}

static void
on_event(uv_poll_t *poll, int status, int events)
{
    watcher *entry = (watcher *)poll;
    libuv_reactor *self = poll->data;
    if (status < 0) { /* libuv has stopped the handle */
        mark_changed(self, entry);
        events = UV_READABLE | UV_WRITABLE;
    }
    if (entry->event.ready == 0) {
        if (self->event_count == self->base.capacity) {
            return;
        }
        entry->event_index = self->event_count++;
    }
    /* kqueue reports readability and writability in separate callbacks. */
    entry->event.ready |=
        (events & UV_READABLE ? RL_READABLE : 0) | (events & UV_WRITABLE ? RL_WRITABLE : 0);
    self->base.events[entry->event_index] = entry->event;
}

static void
start_changed_watchers(libuv_reactor *self)
{
    while (self->changed != NULL) {
        watcher *entry = self->changed;
        self->changed = entry->next_changed;
        entry->changed = false;
        if (entry->closed) {
            free(entry);
        }
        else if (entry->interest != 0 && is_same_file(entry)) {
            entry->started = true;
            uv_poll_start(&entry->poll,
                          (entry->interest & RL_READABLE ? UV_READABLE : 0) |
                              (entry->interest & RL_WRITABLE ? UV_WRITABLE : 0),
                          on_event);
        }
    }
}

static int
poll_events(libuv_reactor *self, bool apply_changes)
{
    rl_mutex_lock(&self->mutex);
    if (apply_changes) {
        start_changed_watchers(self);
    }
    self->event_count = 0;
    uv_run(&self->uv, UV_RUN_NOWAIT);
    for (size_t i = 0; i < self->event_count; i++) {
        watcher *entry = self->watchers.by_fd[self->base.events[i].fd];
        entry->event.ready = 0;
        if (entry->interest & RL_ONCE) {
            stop_watcher(self, entry);
        }
    }
    if (self->has_stale_registration && self->event_count < self->base.capacity) {
        /* An event for no descriptor makes the loop replace this reactor. */
        self->base.events[self->event_count++] = (rl_event){.fd = -1};
        self->has_stale_registration = false;
    }
    rl_mutex_unlock(&self->mutex);
    return (int)self->event_count;
}

/* Calls poll_events after checking that libuv's backend descriptor is open, since libuv aborts if
 * that descriptor is closed. A successful wait on the descriptor makes the check unnecessary. */
static int
poll_events_if_open(libuv_reactor *self, bool apply_changes)
{
    return fcntl(self->base.fd, F_GETFD) < 0 ? -errno : poll_events(self, apply_changes);
}

static int
commit_changes(rl_reactor *reactor)
{
    libuv_reactor *self = (libuv_reactor *)reactor;
    return self->changed == NULL ? 0 : poll_events_if_open(self, true);
}

static int
wait_for_events(rl_reactor *reactor, uint64_t timeout_ns)
{
    libuv_reactor *self = (libuv_reactor *)reactor;
    if (timeout_ns == 0) {
        return poll_events_if_open(self, false);
    }
    int ready = rl_descriptor_wait(reactor->fd, false, timeout_ns);
    return ready > 0 ? poll_events(self, false) : ready;
}

static void
wake_reactor(rl_reactor *reactor)
{
    uv_async_send(&((libuv_reactor *)reactor)->waker);
}

/* With kqueue, uv_poll_init rejects a regular file, and on macOS also a named FIFO, because the
 * kernel does not report their EOF. The standard loop accepts both. This function therefore
 * initializes `poll` with a temporary socket, and then replaces the handle's descriptor with
 * `fd`. */
static int
init_poll_with_placeholder(libuv_reactor *self, uv_poll_t *poll, int fd)
{
    int placeholder = socket(AF_UNIX, SOCK_STREAM, 0);
    if (placeholder < 0) {
        return -errno;
    }
    int status = uv_poll_init(&self->uv, poll, placeholder);
    poll->io_watcher.fd = fd;
    close(placeholder);
    return status;
}

static int
create_watcher(libuv_reactor *self, int fd, int flags, mode_t file_mode)
{
    close_watcher(self, (size_t)fd);
    if (rl_watchers_reserve(&self->watchers, (size_t)fd) < 0) {
        return -ENOMEM;
    }
    watcher *entry = calloc(1, sizeof *entry);
    if (entry == NULL) {
        return -ENOMEM;
    }
    int status = uv_poll_init(&self->uv, &entry->poll, fd);
    if (status == UV_EINVAL && (S_ISFIFO(file_mode) || S_ISREG(file_mode))) {
        status = init_poll_with_placeholder(self, &entry->poll, fd);
    }
    if (status < 0) {
        free(entry);
        return status;
    }
    if (!(flags & O_NONBLOCK)) {
        fcntl(fd, F_SETFL, flags); /* uv_poll_init made `fd` non-blocking */
    }
    entry->poll.data = self;
    self->watchers.by_fd[fd] = entry;
    return 0;
}

static int
add_watcher(libuv_reactor *self, int fd, uint32_t tag, unsigned interest)
{
    struct stat file_status;
    int flags = fcntl(fd, F_GETFL);
    if (flags < 0 || fstat(fd, &file_status) < 0) {
        return -errno;
    }
    /* uv_poll_init is the only test of whether a file can be polled. A socket always can be, so a
     * socket reuses the cached handle. */
    bool reusable = (size_t)fd < self->watchers.size && self->watchers.by_fd[fd] != NULL &&
                    S_ISSOCK(file_status.st_mode) && !(flags & PATH_ONLY_FLAG);
    int status = reusable ? 0 : create_watcher(self, fd, flags, file_status.st_mode);
    if (status < 0) {
        return status;
    }
    watcher *entry = self->watchers.by_fd[fd];
    entry->event = (rl_event){.fd = fd, .tag = tag};
    entry->interest = interest;
    entry->device = file_status.st_dev;
    entry->inode = file_status.st_ino;
    mark_changed(self, entry);
    return 0;
}

static int
watch_descriptor(rl_reactor *reactor, int fd, uint32_t tag, unsigned interest,
                 bool Py_UNUSED(is_registered))
{
    libuv_reactor *self = (libuv_reactor *)reactor;
    rl_mutex_lock(&self->mutex);
    watcher *entry = (size_t)fd < self->watchers.size ? self->watchers.by_fd[fd] : NULL;
    int status = 0;
    if (interest != 0 && entry != NULL && entry->interest != 0 && is_same_file(entry)) {
        /* Update the watcher in place, which cannot fail: removing the reader must not lose the
         * writer, or the reverse. */
        entry->event.tag = tag;
        entry->interest = interest;
        mark_changed(self, entry);
    }
    else {
        if (entry != NULL) {
            stop_watcher(self, entry);
        }
        status = interest == 0 ? 0 : add_watcher(self, fd, tag, interest);
    }
    rl_mutex_unlock(&self->mutex);
    return status;
}

/* Closing a handle unregisters its descriptor, so a forked child first needs its own epoll or
 * kqueue instance. Returns false if the reactor was in use during the fork, if the child has closed
 * the backend descriptor, or if uv_loop_fork fails. The caller then leaks the reactor. */
static bool
detach_from_parent(libuv_reactor *self)
{
    if (rl_mutex_trylock(&self->mutex) < 0) {
        return false;
    }
    if (fcntl(self->base.fd, F_GETFD) < 0) {
        return false;
    }
    if (uv_loop_fork(&self->uv) < 0) {
        return false;
    }
    rl_mutex_unlock(&self->mutex);
    return true;
}

static void
close_reactor(rl_reactor *reactor, bool inherited)
{
    libuv_reactor *self = (libuv_reactor *)reactor;
    if (inherited) {
        bool is_detached = detach_from_parent(self);
        if (!is_detached) {
            return;
        }
    }
    for (size_t fd = 0; fd < self->watchers.size; fd++) {
        close_watcher(self, fd);
    }
    start_changed_watchers(self);
    if (self->waker.data != NULL) {
        uv_close((uv_handle_t *)&self->waker, NULL);
    }
    uv_run(&self->uv, UV_RUN_NOWAIT);
    uv_loop_close(&self->uv);
    rl_mutex_destroy(&self->mutex);
    free((void *)self->watchers.by_fd);
    free(self);
}

/* libuv aborts if its own descriptors get the number 0, 1 or 2, or if it cannot create its first
 * pipe. This function checks that a pipe can be created, and fills each unused standard descriptor
 * with a pipe end. The caller closes the descriptors that are marked in `reserved`. */
static int
reserve_stdio_descriptors(bool reserved[STDIO_COUNT])
{
    for (bool found_unused = true; found_unused;) {
        int pipe_fds[2];
        if (pipe(pipe_fds) < 0) {
            return -errno;
        }
        found_unused = false;
        for (int i = 0; i < 2; i++) {
            if (pipe_fds[i] < STDIO_COUNT) {
                reserved[pipe_fds[i]] = true;
                found_unused = true;
            }
            else {
                close(pipe_fds[i]);
            }
        }
    }
    return 0;
}

static int
create_reactor(rl_reactor **result)
{
    libuv_reactor *self = calloc(1, sizeof *self);
    if (self == NULL) {
        return -ENOMEM;
    }
    int status = rl_mutex_init(&self->mutex);
    if (status < 0) {
        free(self);
        return status;
    }
    status = uv_loop_init(&self->uv);
    if (status < 0) {
        rl_mutex_destroy(&self->mutex);
        free(self);
        return status;
    }
    self->base.fd = uv_backend_fd(&self->uv);
    status = uv_async_init(&self->uv, &self->waker, NULL);
    if (status < 0) {
        close_reactor(&self->base, false);
        return status;
    }
    self->waker.data = self;
    uv_run(&self->uv, UV_RUN_NOWAIT); /* registers the waker */
    *result = &self->base;
    return 0;
}

static int
open_reactor(rl_reactor **result)
{
    bool reserved[STDIO_COUNT] = {false};
    int status = reserve_stdio_descriptors(reserved);
    if (status == 0) {
        status = create_reactor(result);
    }
    for (int fd = 0; fd < STDIO_COUNT; fd++) {
        if (reserved[fd]) {
            close(fd);
        }
    }
    return status;
}

const rl_backend rl_libuv_backend = {
    .name = "libuv",
    .open = open_reactor,
    .close = close_reactor,
    .watch = watch_descriptor,
    .commit = commit_changes,
    .wait = wait_for_events,
    .wake = wake_reactor,
};
