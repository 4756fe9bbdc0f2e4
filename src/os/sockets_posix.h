/* sockets_posix.h: the per-packet calls of sockets.h, inlined for speed. */
#pragma once

#include <arpa/inet.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <sys/un.h>
#include <unistd.h>

#define RL_HAS_SENDMSG true
#define RL_HAS_UNIX_SOCKETS true
#define RL_RESETS_UNCONNECTED_SOCKETS false

#define RL_SEND_FLAGS (MSG_DONTWAIT | MSG_NOSIGNAL)

#define rl_socket_receive(fd, buffer, size, sender, sender_size) \
    recvfrom(fd, buffer, size, MSG_DONTWAIT, sender, sender_size)
#define rl_socket_send_to(fd, data, size, recipient, recipient_size) \
    sendto(fd, data, size, RL_SEND_FLAGS, recipient, recipient_size)
#define rl_socket_shut_down(fd) shutdown(fd, SHUT_WR)
#define rl_socket_close close
#define rl_socket_raise() rl_raise_errno(errno)

static inline ssize_t
rl_socket_send(int fd, struct iovec *vectors, int count)
{
    struct msghdr message = {.msg_iov = vectors, .msg_iovlen = count};
    return count == 1 ? send(fd, vectors->iov_base, vectors->iov_len, RL_SEND_FLAGS)
                      : sendmsg(fd, &message, RL_SEND_FLAGS);
}
