#include "os/file_streams.h"

#include "os/platform.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

/* macOS refuses a transfer of 2 GiB or more. */
#define MAX_TRANSFER_BYTES ((size_t)1024 * 1024 * 1024)

typedef struct {
    int fd;
    struct iovec data;
    bool is_write;
    struct stat file_status;
} transfer;

static ssize_t
convert_syscall_result(ssize_t byte_count)
{
    if (byte_count >= 0) {
        return byte_count;
    }
    return errno == EINTR ? -EAGAIN : -errno;
}

static ssize_t
call_read_or_write(int fd, const transfer *request)
{
    const struct iovec *data = &request->data;
    return convert_syscall_result(request->is_write ? write(fd, data->iov_base, data->iov_len)
                                                    : read(fd, data->iov_base, data->iov_len));
}

/* Sets O_NONBLOCK for one call, as a fallback. Other users of the open file description see the
 * flag during that call. */
static ssize_t
transfer_with_temporary_nonblock(const transfer *request)
{
    int flags = fcntl(request->fd, F_GETFL);
    if (flags >= 0 && (flags & O_NONBLOCK)) {
        return call_read_or_write(request->fd, request);
    }
    if (flags < 0 || fcntl(request->fd, F_SETFL, flags | O_NONBLOCK) < 0) {
        return -errno;
    }
    ssize_t result = call_read_or_write(request->fd, request);
    fcntl(request->fd, F_SETFL, flags);
    return result;
}

#if RL_LINUX
#include <sys/sysmacros.h>

#define PTY_SLAVE_MAJOR 136

/* Uses a private open file description. Opening any other device can have side effects: it creates
 * a new pseudo-terminal from a master, and raises the control lines of a serial port. */
static ssize_t
transfer_by_reopening(const transfer *request)
{
    mode_t mode = request->file_status.st_mode;
    bool is_pty_slave = S_ISCHR(mode) && major(request->file_status.st_rdev) == PTY_SLAVE_MAJOR;
    int required_access = request->is_write ? O_WRONLY : O_RDONLY;
    int permitted_access = fcntl(request->fd, F_GETFL) & O_ACCMODE;
    if (!(S_ISFIFO(mode) || is_pty_slave) ||
        (permitted_access != required_access && permitted_access != O_RDWR)) {
        return -ENOTSUP;
    }
    char path[32];
    PyOS_snprintf(path, sizeof(path), "/proc/self/fd/%d", request->fd);
    int private_fd = open(path, required_access | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
    if (private_fd < 0) {
        return -ENOTSUP;
    }
    ssize_t result = call_read_or_write(private_fd, request);
    close(private_fd);
    return result;
}

/* Leaves the flags of the descriptor unchanged. Returns -ENOTSUP if no method can do that. */
static ssize_t
transfer_without_setting_nonblock(const transfer *request)
{
    int fd = request->fd;
    const struct iovec *data = &request->data;
    if (S_ISSOCK(request->file_status.st_mode)) {
        return convert_syscall_result(request->is_write
                                          ? send(fd, data->iov_base, data->iov_len, MSG_DONTWAIT)
                                          : recv(fd, data->iov_base, data->iov_len, MSG_DONTWAIT));
    }
#ifdef RWF_NOWAIT
    if (S_ISFIFO(request->file_status.st_mode)) {
        ssize_t result =
            convert_syscall_result(request->is_write ? pwritev2(fd, data, 1, -1, RWF_NOWAIT)
                                                     : preadv2(fd, data, 1, -1, RWF_NOWAIT));
        if (result != -ENOTSUP && result != -ENOSYS && result != -EPERM) {
            return result;
        }
    }
#endif
    return transfer_by_reopening(request);
}
#else
static ssize_t
transfer_without_setting_nonblock(const transfer *Py_UNUSED(request))
{
    return -ENOTSUP;
}
#endif

Py_ssize_t
rl_stream_transfer(int fd, void *buffer, size_t size, bool is_write)
{
    /* Keeps one thread from clearing O_NONBLOCK during another thread's call. The holder stays
     * attached to the interpreter, so os.fork() cannot copy a locked mutex. */
    static PyMutex flag_mutex;
    transfer request = {fd, {buffer, Py_MIN(size, MAX_TRANSFER_BYTES)}, is_write, {0}};
    if (fstat(fd, &request.file_status) < 0) {
        return -errno;
    }
    mode_t mode = request.file_status.st_mode;
    ssize_t result;
    if (!S_ISFIFO(mode) && !S_ISSOCK(mode) && !isatty(fd)) {
        Py_BEGIN_ALLOW_THREADS /* A device may ignore O_NONBLOCK. */
        result = transfer_with_temporary_nonblock(&request);
        Py_END_ALLOW_THREADS
        return result;
    }
    result = transfer_without_setting_nonblock(&request);
    if (result == -ENOTSUP) {
        PyMutex_Lock(&flag_mutex);
        result = transfer_with_temporary_nonblock(&request);
        PyMutex_Unlock(&flag_mutex);
    }
    return result;
}
