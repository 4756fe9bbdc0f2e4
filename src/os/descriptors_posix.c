#define _DARWIN_UNLIMITED_SELECT /* otherwise select() rejects descriptors from 1,024 up */

#include "os/descriptors.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/select.h>
#include <sys/stat.h>

int
rl_descriptor_check(int fd)
{
    return fcntl(fd, F_GETFD) < 0 ? -1 : 0;
}

rl_pipe_kind
rl_pipe_prepare(int fd)
{
    struct stat file_status;
    int flags = fcntl(fd, F_GETFL);
    if (flags < 0 || fstat(fd, &file_status) < 0) {
        return RL_PIPE_FAILED;
    }
    if (!S_ISFIFO(file_status.st_mode) && !S_ISSOCK(file_status.st_mode) &&
        !S_ISCHR(file_status.st_mode)) {
        return RL_NOT_A_PIPE;
    }
    if (fcntl(fd, F_SETFL, flags | O_NONBLOCK) < 0) {
        return RL_PIPE_FAILED;
    }
    bool reads_own_writes =
        RL_FIFO_WRITER_POLLS_READABLE && S_ISFIFO(file_status.st_mode) && file_status.st_nlink > 0;
    return S_ISCHR(file_status.st_mode) || reads_own_writes ? RL_DEVICE : RL_PIPE;
}

#if RL_LINUX
int
rl_descriptor_wait(int fd, bool for_writing, uint64_t timeout_ns)
{
    struct pollfd poll_entry = {.fd = fd, .events = for_writing ? POLLOUT : POLLIN};
    struct timespec duration = {(time_t)(timeout_ns / RL_SECOND_NS),
                                (long)(timeout_ns % RL_SECOND_NS)};
    int ready_count = ppoll(&poll_entry, 1, timeout_ns == RL_FOREVER ? NULL : &duration, NULL);
    if (ready_count < 0) {
        return errno == EINTR ? 0 : -errno;
    }
    return poll_entry.revents & POLLNVAL ? -EBADF : ready_count;
}
#else
#define MAX_TIMEOUT_NS (86400 * RL_SECOND_NS) /* macOS rejects a timeout of years */

/* This uses select() because macOS implements poll() with kqueue, which cannot reliably watch
 * another kqueue, rejects terminals, and misses EOF on a named FIFO. */
int
rl_descriptor_wait(int fd, bool for_writing, uint64_t timeout_ns)
{
    /* An array of fd_set acts as one larger set. */
    fd_set stack_set;
    fd_set *sets = fd < FD_SETSIZE ? &stack_set : calloc(fd / FD_SETSIZE + 1, sizeof stack_set);
    if (sets == NULL) {
        return -ENOMEM;
    }
    FD_ZERO(sets);
    FD_SET(fd % FD_SETSIZE, &sets[fd / FD_SETSIZE]);
    uint64_t timeout_us = (Py_MIN(timeout_ns, MAX_TIMEOUT_NS) + 999) / 1000;
    struct timeval duration = {(time_t)(timeout_us / 1000000), (suseconds_t)(timeout_us % 1000000)};
    int ready_count =
        select(fd + 1, for_writing ? NULL : sets, for_writing ? sets : NULL, NULL, &duration);
    if (ready_count < 0) {
        ready_count = errno == EINTR ? 0 : -errno;
    }
    if (sets != &stack_set) {
        free(sets);
    }
    return ready_count;
}
#endif
