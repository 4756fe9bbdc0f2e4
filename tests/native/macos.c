/* Emulates the known differences of macOS on Linux. The test build links this file with --wrap for
 * each function here. The differences come from libuv's and CPython's sources and issue trackers,
 * so passing with this emulation does not prove that a test passes on macOS. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <poll.h>
#include <stdbool.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <uv.h>

#define PIPEFS_MAGIC 0x50495045
#define ANON_INODE_FS_MAGIC 0x09041934
#define SUSPEND_TIME_NS (3600 * UINT64_C(1000000000))

#define WRAPPER(type, name, parameters) \
    type __real_##name parameters;      \
    type __wrap_##name parameters

static bool
is_on_file_system(int fd, long file_system)
{
    struct statfs status;
    return fstatfs(fd, &status) == 0 && status.f_type == file_system;
}

/* On macOS an anonymous pipe has a link count of 0, which distinguishes it from a named FIFO. */
WRAPPER(int, fstat64, (int fd, struct stat64 *status))
{
    int result = __real_fstat64(fd, status);
    if (result == 0 && is_on_file_system(fd, PIPEFS_MAGIC)) {
        status->st_nlink = 0;
    }
    return result;
}

static bool
is_named_fifo(int fd)
{
    struct stat64 status;
    return __wrap_fstat64(fd, &status) == 0 && S_ISFIFO(status.st_mode) && status.st_nlink > 0;
}

/* On macOS libuv rejects named FIFOs. It rejects regular files too, but the extension's fallback
 * for them could not work on epoll, so that is not emulated. */
WRAPPER(int, uv_poll_init, (uv_loop_t * loop, uv_poll_t *handle, int fd))
{
    return is_named_fifo(fd) ? UV_EINVAL : __real_uv_poll_init(loop, handle, fd);
}

static _Atomic uv_poll_cb real_callback; /* the extension uses a single callback */

/* kqueue reports readability and writability as separate events. */
static void
report_events_separately(uv_poll_t *handle, int status, int events)
{
    int fd = handle->io_watcher.fd, unread_bytes = 0;
    if (status == 0 && handle->io_watcher.pevents & POLLIN && is_named_fifo(fd) &&
        ioctl(fd, FIONREAD, &unread_bytes) == 0 && unread_bytes > 0) {
        events |= UV_READABLE; /* macOS reports unread data at the write end too */
    }
    if (events == (UV_READABLE | UV_WRITABLE)) {
        real_callback(handle, status, UV_READABLE);
        events = UV_WRITABLE;
    }
    real_callback(handle, status, events);
}

WRAPPER(int, uv_poll_start, (uv_poll_t * handle, int events, uv_poll_cb callback))
{
    real_callback = callback;
    return __real_uv_poll_start(handle, events, report_events_separately);
}

/* On macOS poll() reports neither a kqueue's events (an epoll set here) nor a named FIFO's EOF. */
WRAPPER(int, poll, (struct pollfd * fds, nfds_t count, int timeout))
{
    bool is_kqueue = count == 1 && is_on_file_system(fds->fd, ANON_INODE_FS_MAGIC);
    int ready = __real_poll(fds, is_kqueue ? 0 : count, timeout);
    return ready == 1 && fds->revents == POLLHUP && is_named_fifo(fds->fd) ? 0 : ready;
}

/* On macOS libuv's clock advances during system suspend, and Python's clock does not. */
WRAPPER(uint64_t, uv_hrtime, (void))
{
    return __real_uv_hrtime() + SUSPEND_TIME_NS;
}
