/* sockets_windows.h: the Winsock declarations of sockets.h. */
#pragma once

#include <winsock2.h>
#include <ws2tcpip.h>

#include <afunix.h>

/* These describe Python's socket module on Windows. */
#define RL_HAS_SENDMSG false
#define RL_HAS_UNIX_SOCKETS false
/* A datagram sent to a closed port makes a later read fail, even on an unconnected socket. */
#define RL_RESETS_UNCONNECTED_SOCKETS true

#define SHUT_WR SD_SEND
#define SHUT_RDWR SD_BOTH

typedef ADDRESS_FAMILY sa_family_t;

struct iovec {
    void *iov_base;
    size_t iov_len;
};

ssize_t rl_socket_receive(int fd, char *buffer, size_t size, struct sockaddr *sender,
                          socklen_t *sender_size);
ssize_t rl_socket_send(int fd, struct iovec *vectors, int count);
ssize_t rl_socket_send_to(int fd, const char *data, size_t size, const struct sockaddr *recipient,
                          socklen_t recipient_size);
int rl_socket_shut_down(int fd);
int rl_socket_close(int fd);
int rl_socket_raise(void);
