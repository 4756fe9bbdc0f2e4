#include "os/sockets.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/ioctl.h>
#if RL_LINUX
#include <linux/sockios.h>
#endif

int
rl_socket_accept(int listener, struct sockaddr *address, socklen_t *size)
{
    int fd;
#if RL_LINUX
    fd = accept4(listener, address, size, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (fd >= 0 || errno != ENOSYS) {
        return fd;
    }
#endif
    fd = accept(listener, address, size);
    if (fd >= 0 && (fcntl(fd, F_SETFD, FD_CLOEXEC) < 0 || fcntl(fd, F_SETFL, O_NONBLOCK) < 0)) {
        close(fd);
        errno = ECONNABORTED;
        return -1;
    }
    return fd;
}

bool
rl_socket_has_pending_connection(int listener)
{
    return poll(&(struct pollfd){.fd = listener, .events = POLLIN}, 1, 0) != 0;
}

/* Returns 1 for any non-empty queue whose length the system does not report. */
static unsigned
get_accept_queue_length(int listener)
{
#if RL_LINUX
    struct tcp_info info;
    if (getsockopt(listener, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info}) == 0) {
        return info.tcpi_unacked; /* the queue length, on a listening socket */
    }
#endif
    return rl_socket_has_pending_connection(listener) ? 1 : 0;
}

bool
rl_socket_yield_accept_queue(int listener, uint64_t duration_ns)
{
    unsigned length = get_accept_queue_length(listener);
    if (length == 0) { /* another process has just emptied the queue */
        return true;
    }
    nanosleep(&(struct timespec){.tv_nsec = (long)duration_ns}, NULL);
    return get_accept_queue_length(listener) < length;
}

int
rl_socket_take_error(int fd, int *code)
{
    return getsockopt(fd, SOL_SOCKET, SO_ERROR, code, &(socklen_t){sizeof *code});
}

int
rl_socket_get_unsent_size(int fd)
{
    int unsent = 0;
#if RL_LINUX
    ioctl(fd, SIOCOUTQNSD, &unsent);
#else
    (void)fd;
#endif
    return unsent;
}
